"""What the checks add to a first launch, and how that grows with a kernel's instructions.

    python -m benchmarks.checks

Times are CPU time, the best of three fresh traces. The smallest size is too short for its loops to be folded.
"""

import jax
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from benchmarks.cpu_time import timed
from kernellang.checks import find_faults
from kernellang.collector import collector_paused
from kernellang.ir.functions import count_instructions
from kernellang.targets.options import current_options

ROWS, COLUMNS, ACROSS = 128, 512, 8


def tiles(x, share=False):
    """The index of each tile of `x`; with `share`, this core's."""
    first, step = (nl.program_id(0), nl.num_programs(0)) if share else (0, 1)
    for row in range(first * ROWS, x.shape[0], step * ROWS):
        for column in range(0, x.shape[1], COLUMNS):
            yield np.s_[row : row + ROWS, column : column + COLUMNS]


def like(x):
    return nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)


def normalized(tile):
    weights = nl.exp(tile)
    nisa.tensor_scalar(weights, weights, nl.multiply, nl.reciprocal(nl.sum(weights, axis=1, keepdims=True)))
    return weights


def plain(x, share=True):
    out = like(x)
    for place in tiles(x, share):
        nl.store(out[place], normalized(nl.load(x[place])))
    return out


def matmul(x):
    out = like(x)
    for place in tiles(x):
        total = nl.ndarray((ROWS, COLUMNS), nl.float32, buffer=nl.psum)
        for _ in range(2):
            nisa.nc_matmul(total, nl.load(x[place][:, :ROWS]), nl.load(x[place]))
        nl.store(out[place], nl.copy(total))
    return out


def ragged(x, masked=False):
    """Every tile is partly loaded, so every instruction computes on padding."""
    out = like(x)
    for place in tiles(x):
        for rows in (np.s_[:100], np.s_[100:]):
            height = x[place][rows].shape[0]
            tile = nl.ndarray((ROWS, COLUMNS + 8 * masked), x.dtype)
            nisa.dma_copy(tile[:height, :COLUMNS], x[place][rows])
            if masked:
                nisa.affine_select(tile, [[-1, COLUMNS + 8]], 0, tile, -np.inf, nl.greater, COLUMNS)
            nl.store(out[place][rows], normalized(tile)[:height, :COLUMNS])
    return out


def staged(x):
    """Each core reads back what the other wrote, with a barrier for every tile."""
    between, out = like(x), like(x)
    half = x.shape[0] // 2
    mine, theirs = (nl.ds(half * core, half) for core in (nl.program_id(0), 1 - nl.program_id(0)))
    for place in tiles(x[mine]):
        nl.store(between[mine][place], normalized(nl.load(x[mine][place])))
        nisa.core_barrier(between, (0, 1))
        nl.store(out[mine][place], nl.load(between[theirs][place]))
    return out


def exchanging(x):
    out, other = like(x), 1 - nl.program_id(0)
    for place in tiles(x, share=True):
        mine, theirs = normalized(nl.load(x[place])), nl.ndarray((ROWS, COLUMNS), x.dtype)
        nisa.sendrecv(mine, theirs, other, other, 0)
        nl.store(out[place], nl.add(mine, theirs))
    return out


def scattering(x):
    out = like(x)
    for place in tiles(x, share=True):
        rows, pattern = nl.load(x[place][:, :1], dtype=nl.int32), [[x.shape[1], ROWS], [1, COLUMNS]]
        nl.store(out.ap(pattern, place[1].start, vector_offset=rows), normalized(nl.load(x[place])))
    return out


KERNELS = {
    "elementwise": kl.jit(plain),
    "matmul": kl.jit(matmul),
    "ragged": kl.jit(ragged),
    "ragged, masked by a select": kl.jit(lambda x: ragged(x, masked=True)),
    "two cores": kl.jit(plain)[2],
    "two cores, a barrier a tile": kl.jit(staged)[2],
    "two cores, a message a tile": kl.jit(exchanging)[2],
    "two cores, scattering": kl.jit(scattering)[2],
    "two redundant cores": kl.jit(lambda x: plain(x, share=False))[2],
}


SIZES = (2_000, 20_000, 200_000)


def traced(kernel, bands):
    return kl.trace(kernel, jax.ShapeDtypeStruct((bands * ROWS, ACROSS * COLUMNS), np.float32), target="trn3")


def milliseconds(kernel, instructions):
    bands = 2 * round(instructions / count_instructions(traced(kernel, 2).schedule))
    rules, options = kl.target("trn3").machine.rules, current_options()
    with collector_paused():
        runs = [timed(find_faults, traced(kernel, bands), rules, options) for _ in range(3)]
    assert not any(findings for findings, _ in runs)
    return min(seconds for _, seconds in runs) * 1e3


if __name__ == "__main__":
    print("| Kernel |", *(f"{size:,} instructions |" for size in SIZES), "\n|---|---|---|---|")
    for name, kernel in KERNELS.items():
        print(f"| {name} |", *(f"{milliseconds(kernel, size):,.1f} ms |" for size in SIZES), flush=True)
