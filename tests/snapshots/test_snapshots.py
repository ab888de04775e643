import pytest

from tests.snapshots.generate import FOLDER, SNAPSHOTS


@pytest.mark.parametrize("file", SNAPSHOTS)
def test_generated_code_equals_its_snapshot(file, request):
    if file.endswith(".ir") and request.config.getoption("--fold-everything"):
        pytest.skip("folding changes the IR, though not the assembly")
    advice = "if the change is meant, run `python -m tests.snapshots.generate` and review the diff"
    assert SNAPSHOTS[file]().splitlines() == (FOLDER / file).read_text().splitlines(), advice


def test_every_stored_snapshot_is_compared():
    assert {path.name for path in FOLDER.glob("*.*") if path.suffix != ".py"} == set(SNAPSHOTS)
