import pytest
from typer.testing import CliRunner

from kernellang.cli.main import app
from kernellang.progress import progress_bar


@pytest.mark.parametrize(
    "words",
    [["demo"], ["run", __file__], ["compile", "x.onnx"], ["estimate", "gpt3-13b"], ["generate", ".", "--prompt=a"]],
)
def test_a_wrong_setting_is_named_with_no_line_of_ours(words):
    error = CliRunner().invoke(app, [*words, "--set", "chanels=8"]).exception
    assert (error.code, error.file) == ("bad-machine", None) and "chanels" in str(error)


def test_the_progress_bar_shows_the_latest_phase_as_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("reading") as progress:
        progress("[bold]timing", 1, 2000)
        progress("[bold]timing", 1500, 2000)
    shown = capsys.readouterr().err
    assert "[bold]timing" in shown and "1,500/2,000" in shown
