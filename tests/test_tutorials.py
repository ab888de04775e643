import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "tutorials"
TUTORIALS = sorted(FOLDER.glob("*.py"))


@pytest.mark.parametrize("script", TUTORIALS, ids=lambda script: script.stem)
def test_a_tutorial_passes_its_own_checks_and_saves_what_it_says(script, tmp_path):
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "KernelWarning" not in done.stderr
    for name in re.findall(r"^saved (\S+)$", done.stdout, re.MULTILINE):
        assert (tmp_path / name).stat().st_size


def test_the_index_lists_the_tutorials_in_order():
    listed = re.findall(r"\]\((\w+\.py)\)", (FOLDER / "README.md").read_text())
    assert listed == [script.name for script in TUTORIALS] != []
