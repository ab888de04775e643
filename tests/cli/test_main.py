import pytest
from typer.testing import CliRunner

from kernellang.cli.main import app


@pytest.mark.parametrize(
    "words",
    [["demo"], ["run", __file__], ["compile", "x.onnx"], ["estimate", "gpt3-13b"], ["generate", ".", "--prompt=a"]],
)
def test_a_wrong_setting_is_named_with_no_line_of_ours(words):
    error = CliRunner().invoke(app, [*words, "--set", "chanels=8"]).exception
    assert (error.code, error.file) == ("bad-machine", None) and "chanels" in str(error)
