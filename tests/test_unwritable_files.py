"""Every writer, on a read-only file and on a full disk, for which a limit on a file's size stands in."""

import contextlib
import errno
import os
import resource
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import kernellang as kl
from kernellang.cli.main import app
from stdlib_kernels import copy
from tests.tiles import refused

X = np.ones((2, 2), np.float32)


def sweep(count=1, out=None):
    grid = {"n": list(range(1, count + 1))}
    return kl.sweep(copy, "float32[n,16]", grid=grid, executor=ThreadPoolExecutor(1), out=out)


WRITERS = {
    "a.klb": lambda: kl.compile(copy, X),
    **dict.fromkeys(["a.html", "a.pftrace", "a.json"], lambda: kl.profile(copy, X)),
    **dict.fromkeys(["a.csv", "a.svg"], sweep),
}


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def precious(path, mode=0o644):
    path.write_bytes(b"precious")
    path.chmod(mode)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, name):
    subject, path = WRITERS[name](), precious(tmp_path / name)
    with refused("bad-file", "make room"), room_for(20):
        subject.save(path)
    path.chmod(0o444)
    with refused("bad-file", "the file is read-only"):
        subject.save(path)
    assert contents(tmp_path) == {name: b"precious"}


def test_a_sweep_refuses_a_read_only_table_before_it_starts(tmp_path):
    with pytest.raises(kl.KernelError, match="read-only"):
        sweep(out=precious(tmp_path / "s.csv", 0o444))
    assert contents(tmp_path) == {"s.csv": b"precious"}


def test_the_sweep_command_refuses_a_read_only_plot_before_it_starts(tmp_path):
    precious(tmp_path / "s.png", 0o444)
    words = ["sweep", "stdlib_kernels:copy", "float32[n,16]", "--grid=n=1", f"--out={tmp_path}/s.csv"]
    assert "read-only" in str(CliRunner().invoke(app, words).exception)
    assert contents(tmp_path) == {"s.png": b"precious"}


def test_a_sweep_that_fills_the_disk_goes_on_once_there_is_room(tmp_path, capsys):
    with pytest.raises(kl.KernelError, match=r"(?s)s\.csv\.resume.*after the [1-7] points") as caught, room_for(600):
        sweep(8, tmp_path / "s.csv")
    assert caught.value.file == __file__
    assert sweep(8, tmp_path / "s.csv").rows == sweep(8).rows
    assert "going on after" in capsys.readouterr().err and list(contents(tmp_path)) == ["s.csv"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has a device that is always full")
def test_a_command_says_that_its_output_has_no_room():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "kernellang", "explain", "race"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 2
    assert done.stderr.startswith(f"error[bad-file]: cannot write the standard output: {os.strerror(errno.ENOSPC)}")


def test_a_command_escapes_what_the_encoding_of_its_output_lacks():
    binary = os.path.join(os.path.dirname(__file__), "binary/binaries/model1-trn3.klb")
    assert "\\u2b05" in CliRunner(charset="ascii").invoke(app, ["inspect", binary, "--stage=onnx"]).stdout


def loop_adding(number, folder):
    source = f"from kernellang.native import njit\n@njit()\ndef add(x):\n    return x + {number}\n"
    (folder / "loop.py").write_text(source)
    return runpy.run_path(str(folder / "loop.py"), run_name=__name__)["add"]


def test_loops_compile_where_no_cache_can_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(precious(tmp_path / "__pycache__")))
    assert loop_adding(1, tmp_path)(2) == 3


def test_a_disk_that_fills_leaves_no_stale_loop_in_the_cache(tmp_path):
    assert loop_adding(1, tmp_path)(2) == 3
    changed = loop_adding(10, tmp_path)
    with room_for(3000):  # enough for the cache's index, but not for the code
        assert changed(2) == 12
    assert loop_adding(10, tmp_path)(2) == 12
    cached = loop_adding(10, tmp_path)
    assert cached(2) == 12 and cached.stats.cache_hits
