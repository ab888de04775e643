import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_input_past_each_limit_is_refused_with_little_memory(tmp_path):
    from tests.past_limits import CASES

    command = [sys.executable, "-m", "tests.past_limits"]
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {name: code for name, (code, _) in CASES.items()}
