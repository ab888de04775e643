"""The first advice, followed to the letter, gains at least half of what it said.

Each kernel has a parameter for each change. `follow` reads a sentence as a user would, and sets that parameter.
"""

import re

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.profiling.subjects import halves
from tests.tiles import stored

pytestmark = pytest.mark.slow

UNITS = {"B": 1, "KiB": 1024}


def strip(matrix, top, tiles, left, width):
    part = matrix[top : top + 128 * tiles, left : left + width]
    return nl.load(part.rearrange((("k", "p"), "w"), ("p", "k", "w"), {"p": 128}))


@kl.jit
def matmul(a_t, b, joined=1, run=0, kept="", block_m=128, block_n=512):
    """With these defaults it is the tutorial's `tiled`. With all of K joined it is `strips`, and then `blocked`."""
    (depth, rows), columns = a_t.shape, b.shape[1]
    out, on_chip = nl.ndarray((rows, columns), b.dtype, buffer=nl.shared_hbm), {}

    def operand(name, k, left, width, stays):
        wide = max(width, run // 2)
        key = (name, k, left // wide, name in kept or stays)
        if key not in on_chip:
            on_chip[key] = strip({"a_t": a_t, "b": b}[name], k, joined, left // wide * wide, wide)
        return on_chip[key][:, :, nl.ds(left % wide, width)]

    for m in range(nl.program_id(0) * block_m, rows, nl.num_programs(0) * block_m):
        for n in range(0, columns, block_n):
            for i, j in np.ndindex(block_m // 128, block_n // 512):
                sums = nl.ndarray((128, 512), nl.float32, buffer=nl.psum)
                for k in range(0, depth, 128 * joined):
                    left = operand("a_t", k, m, block_m, -1 if run or 128 * joined == depth else (n,))
                    right = operand("b", k, n, block_n, (m,))
                    for part in range(joined):
                        nisa.nc_matmul(sums, left[:, part, nl.ds(128 * i, 128)], right[:, part, nl.ds(512 * j, 512)])
                nl.store(out[nl.ds(m + 128 * i, 128), nl.ds(n + 512 * j, 512)], nl.copy(sums, dtype=b.dtype))
    return out


@kl.jit
def scale(x, height=128, width=2048, steps=1, is_reused=False):
    out, one = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.ndarray((height, width), x.dtype)
    for row in range(height * nl.program_id(0), x.shape[0], height * nl.num_programs()):
        for column in range(0, x.shape[1], width):
            tile = one if is_reused else nl.ndarray((height, width), x.dtype)
            nisa.dma_copy(tile, x[row : row + height, column : column + width])
            for _ in range(steps):
                nisa.tensor_scalar(tile, tile, nl.multiply, 2.0)
            nisa.dma_copy(out[row : row + height, column : column + width], tile)
    return out


@kl.jit
def whole_rows(x, rows=1):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    source, result = (each.reshape((x.shape[0] // (128 * rows), 128, rows * x.shape[1])) for each in (x, out))
    for number in range(source.shape[0]):
        nl.store(result[number], nl.exp(nl.load(source[number])))
    return out


@kl.jit
def on_chip(x, width=8, depth=0):
    tile, total = nl.load(x), nl.zeros(x.shape, nl.float32, buffer=nl.psum)
    for _ in range(100 if depth else 10):
        for k in range(0, 128, depth) if depth else ():
            nisa.nc_matmul(total, tile[k : k + depth, :128], tile[k : k + depth])
        for column in () if depth else range(0, x.shape[1], width):
            nisa.tensor_scalar(total[:, column : column + width], tile[:, column : column + width], nl.add, 1.0)
    return stored(total)


@kl.jit
def hoards(x, alive=48):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for first in range(0, x.shape[0], alive):
        for number, tile in enumerate([nl.exp(nl.load(x[first + number])) for number in range(alive)]):
            nl.store(out[first + number], tile)
    return out


def follow(kernel, advice, given):
    """The cores and the keywords that do as it says."""
    assert re.search(r"test_taking_advice\.py:\d+", advice)
    width = given.get("width", 2048)
    cures = {
        r"launch with \[(\d+)\]": lambda cores: {"cores": int(cores)},
        r"Each tile of (\w+) .* load each once": lambda name: {"kept": name},
        r"tiles of (\d+) passes": lambda n: {"joined": int(n)} if kernel is matmul else {"width": width * int(n)},
        r"each partition takes (\d+) of its rows": lambda rows: {"rows": int(rows)},
        r"runs of (\d+) (\w+)": lambda size, unit: (
            {"run": int(size) * UNITS[unit]} if kernel is matmul else {"width": int(size) * UNITS[unit] // 2}
        ),
        r"make them (\d+) rows high": lambda height: {"height": int(height)},
        r"a (\d+) times longer free axis": lambda times: {"width": width * int(times)},
        r"make K and M (\d+)": lambda depth: {"depth": int(depth)},
        r"allocate its tile inside the loop": lambda: {"is_reused": False},
        r"twice as large": lambda: {"width": 2 * width},
        r"keep fewer or smaller tiles": lambda: {"alive": 8},
    }
    change = next(cure(*found.groups()) for pattern, cure in cures.items() if (found := re.search(pattern, advice)))
    return change.pop("cores", 1), given | change


def take_first_advice(kernel, shapes, given, target):
    with kl.options(checks={"capacity": "off"}):
        before = kl.profile(kernel, *halves(*shapes), kwargs=given, target=target)
        advice, promised = next(iter(before.savings.items()))
        cores, changed = follow(kernel, advice, given)
        after = kl.profile(kernel[cores], *halves(*shapes), kwargs=changed, target=target)
    assert advice == before.advice[0] and before.seconds - after.seconds >= promised / 2, advice
    return advice


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize("given", [{}, {"joined": 8}])
def test_the_tutorials_first_matmuls(given, target):
    take_first_advice(matmul, [(1024, 2048)] * 2, given, target)


def test_the_tutorials_blocked_matmul():
    take_first_advice(matmul, [(1024, 2048)] * 2, {"joined": 8, "block_m": 1024, "block_n": 2048}, "trn2")


@pytest.mark.parametrize(
    ("kernel", "shape", "given", "target", "words"),
    [
        (scale, (512, 8192), {"width": 128}, "trn1", "runs are short"),
        (scale, (512, 8192), {"width": 64}, kl.target("trn2", dma_issue_nanoseconds=2000), "to issue"),
        (scale, (2048, 2048), {"height": 8}, "trn1", "8 of the 128 partitions"),
        (scale, (8192, 2048), {}, "trn2", "1 of the 2 cores"),
        (scale, (8192, 2048), {"is_reused": True}, "trn1", "refills a tile"),
        (whole_rows, (32768, 64), {}, "trn1", "reshape the tensor"),
        (on_chip, (128, 512), {"width": 8}, "trn1", "longer free axis"),
        (on_chip, (128, 512), {"depth": 32}, "trn1", "K=32"),
        (hoards, (48, 128, 8192), {}, "trn1", "Spills"),
    ],
)
def test_each_kind_of_advice(kernel, shape, given, target, words):
    assert words in take_first_advice(kernel, [shape], given, target)


def test_a_chain_of_instructions_that_wait_for_each_other():
    @kl.jit
    def chained(x, width):
        tile = nl.load(x[:, :width])
        for _ in range(16384 // width):
            tile = nl.exp(nl.multiply(tile, 0.5))
        return stored(tile)

    assert "wait for each other" in take_first_advice(chained, [(128, 1024)], {"width": 72}, "trn1")
