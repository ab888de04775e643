import linecache
import subprocess
import sys

import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.tensor import allocation
from tests.tiles import refused

UNDER_A_CAP = """
import resource
import kernellang as kl
import kernellang.language as nl

@kl.jit
def endless(make):
    while True:
        make((1, 1), nl.float32, nl.shared_hbm)

kl.trace(nl.num_programs)
with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + (12 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for make in (nl.zeros, nl.ndarray):
    try:
        endless(make)
    except kl.KernelError as error:
        print(error.code, error.line, error.finding.notes[0].line)
print(len(kl.trace(kl.jit(nl.num_programs)[2]).cores))
"""


def clear_twice(tile):
    for _ in range(2):
        nisa.memset(tile, 0.0)


def endless(kept):
    kept(tile := nl.ndarray((1, 1), nl.float32))
    while True:
        clear_twice(tile)


def test_a_trace_past_the_limit_is_refused_with_the_loops_around_it_and_freed():
    tiles = []
    with kl.options(max_instructions=1000), pytest.raises(kl.KernelError, match="past 1,000") as caught:
        kl.trace(endless, tiles.append)
    error = caught.value
    lines = [linecache.getline(error.file, place.line).strip() for place in (error, *error.finding.notes[:2])]
    assert lines == ["nisa.memset(tile, 0.0)", "for _ in range(2):", "while True:"]
    assert error.code == "too-many-instructions" and not tiles[0].scope.ops


def test_a_loop_of_any_length_is_legal_if_it_ends_early():
    def search():
        for position in nl.affine_range(10**12):
            nl.zeros((1, 1), nl.float32)
            if position == 9:
                return position

    with kl.options(max_instructions=10):
        assert kl.jit(search)() == 9


def test_a_loop_that_only_allocates_warns_while_it_runs(monkeypatch):
    def allocate(make, count):
        for _ in range(count):
            make((1, 1), nl.float32)

    monkeypatch.setattr(allocation, "_ENDLESS_ALLOCATIONS", 100)
    with pytest.warns(kl.KernelWarning, match="100 tensors .* no instruction between"):
        kl.trace(allocate, nl.ndarray, 250)
    with kl.options(checks={"too-many-instructions": "error"}):
        kl.trace(allocate, nl.zeros, 250)
        with refused("too-many-instructions", "for _ in range(count)", at="make("):
            kl.trace(allocate, nl.ndarray, 10**12)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_running_out_of_memory_names_the_loop_and_leaves_the_process_usable(tmp_path):
    (tmp_path / "capped.py").write_text(UNDER_A_CAP)
    done = subprocess.run([sys.executable, tmp_path / "capped.py"], capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["out-of-memory 9 8", "out-of-memory 9 8", "2"], done.stderr
