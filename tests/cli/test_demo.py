import jax
from typer.testing import CliRunner

from kernellang.cli.main import app


def demo(*flags):
    done = CliRunner().invoke(app, ["demo", *flags])
    table = done.stdout.partition("limited by\n")[2].partition("\n\n")[0]
    return done, {line.split()[0]: line for line in table.splitlines()}


def test_one_screen_shows_agreement_and_modelled_time_on_all_four_machines():
    done, rows = demo()
    assert done.exit_code == 0 and list(rows) == ["trn3", "jax", "spatial", "pim"]
    assert all(" ok " in row and (" us " in row) == (name != "jax") for name, row in rows.items())
    lines = done.stdout.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100


def test_a_named_target_runs_alone():
    done, rows = demo("--target", "trn1")
    assert done.exit_code == 0 and list(rows) == ["trn1"]


def test_a_disagreement_is_shown_and_fails_the_command(monkeypatch):
    monkeypatch.setattr(jax.nn, "relu", abs)
    done, rows = demo("--target", "trn3")
    assert done.exit_code == 1 and "MISMATCH" in rows["trn3"] and "elements are wrong" in done.stdout
