import json

import pytest
from typer.testing import CliRunner

from kernellang.cli.main import app
from kernellang.errors import KernelError

DUMP = "DEBUG-GREG0(n0c0b0m0p0,0):(1.5, 1.5) (0x3fc00000, 0x3fc00000) #d getf $lr0n0c0b0m0p0 1"
PROGRAM = 'mvb2/n1600i01 $d0 $lc0\nimm f"1.5" $lr0; wait i01\nd getf $lr0n0c0b0m0p0 1\n'


@pytest.fixture
def emulate(tmp_path):
    def run(text, *flags, name="program.vsm"):
        (tmp_path / name).write_text(text)
        return CliRunner().invoke(app, ["emulate", str(tmp_path / name), *flags], catch_exceptions=False)

    return run


def test_prints_the_dumps_and_nothing_else(emulate):
    assert emulate(PROGRAM).output == DUMP + "\n"


def test_json_has_steps_cycles_and_dumps(emulate):
    report = json.loads(emulate(PROGRAM, "--json").stdout)
    assert (report["steps"], report["cycles"], report["dumps"], report["warnings"]) == (1, 304, [DUMP], [])


def test_target_and_set_choose_the_machine(emulate, tmp_path):
    (tmp_path / "slow.toml").write_text('base = "spatial"\ngroup_link_rate = 4\ntransfer_latency = 1000')

    def cycles(*flags):
        return json.loads(emulate(PROGRAM, "--json", *flags).stdout)["cycles"]

    assert cycles("--target", "spatial-stacked") == 208
    assert cycles("--target", str(tmp_path / "slow.toml"), "--set", "transfer_latency=0") == 404
    with pytest.raises(KernelError, match="spatial or spatial-stacked"):
        cycles("--target", "trn2")


def test_lenient_turns_a_missing_wait_into_a_warning(emulate):
    text = "mvb2/n64 $d0 $lc0\nl2bmb $lc0 $lb0"
    with pytest.raises(KernelError, match="unwaited-transfer"):
        emulate(text)
    result = emulate(text, "--lenient")
    assert result.exit_code == 0
    assert "warning[unwaited-transfer]" in result.stderr


def test_a_droop_below_the_minimum_is_reported_by_line(emulate):
    result = emulate("# one\n" + "zero $t\n" * 3, "--json", "--set", "alu_amps=100000")
    assert json.loads(result.stdout)["undervolted_lines"] == [2, 3, 4]
    assert "warning[undervoltage]" in result.stderr


def test_a_file_of_another_kind_is_refused(emulate):
    with pytest.raises(KernelError, match=r"must end in .*\.vsm"):
        emulate(PROGRAM, name="program.txt")


def test_a_file_with_no_instruction_is_refused(emulate):
    with pytest.raises(KernelError, match="holds no instruction"):
        emulate("# only a comment\n")


def test_the_environment_chooses_the_machine_where_it_is_of_the_files_kind(tmp_path, monkeypatch):
    (file := tmp_path / "a.trace").write_text("AiM MAC_ABK 64 0x80000000 0\nAiM EOC\n")

    def seconds(*flags):
        return json.loads(CliRunner().invoke(app, ["emulate", str(file), "--json", *flags]).stdout)["seconds"]

    usual, slow = seconds(), seconds("--target", "pim-fpga")
    for name, wanted in (("pim-fpga", slow), ("spatial", usual)):
        monkeypatch.setenv("KERNELLANG_TARGET", name)
        assert seconds() == wanted
    assert slow > usual
