"""How a matrix product is divided among the cores, and cut into blocks that fit on the chip."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Shape
from stdlib_kernels.tiling import (
    PARTITIONS,
    WIDTH,
    ceil_div,
    even_tiles,
    is_spatial,
    length,
    shares,
    turns,
    usual_share,
)

LONGEST_LOAD = 4096
"""Elements of each partition that one DMA brings in."""
_SIZES = (128, 256, 512, 1024, 2048, 4096)
_EPILOGUE_TILES, _FINISHING_TILES = 12, 3
# Weights that rank the plans, as numbers of elements loaded.
_MATMUL_COST, _PARTIAL_SUM_COST = 4096, 0.25
_EXCHANGE_CYCLES = 30_000  # and one more for each element; fitted to two products in a row


class Blocking(NamedTuple):
    """A block of the result is `rows` by `columns`, and takes its operands `depth` at a time."""

    rows: int
    columns: int
    depth: int

    def fits_psum(self) -> bool:
        banks = ceil_div(self.rows, PARTITIONS) * ceil_div(self.columns, nl.tile_size.psum_bank_fmax)
        return banks <= nl.tile_size.psum_num_banks


def moving_width() -> int:
    """The columns of one `nc_matmul`. From trn3 on, its result may span banks."""
    return WIDTH if nisa.get_nc_version() >= nisa.nc_version.gen4 else nl.tile_size.gemm_moving_fmax


def elements_loaded(whole: Blocking, block: Blocking) -> tuple[int, int]:
    """With the blocks taken row by row, and column by column. A panel that the next block needs too is kept."""
    left, right = whole.rows * whole.depth, whole.columns * whole.depth
    down, across = ceil_div(whole.rows, block.rows), ceil_div(whole.columns, block.columns)
    if block.depth < whole.depth:
        return (left * across + right * down,) * 2
    return left + right * (down if across > 1 else 1), right + left * (across if down > 1 else 1)


def choose_blocking(whole: Blocking, itemsize: int, has_epilogue: bool) -> Blocking:
    """The blocks that load the least, with room in SBUF for the next panels while these are multiplied."""
    if is_spatial():  # sums stay where they are, and the operands stream past them
        columns = length(even_tiles(ceil_div(whole.columns, PARTITIONS), WIDTH // PARTITIONS)[0]) * PARTITIONS
        banks = ceil_div(min(columns, whole.columns), nl.tile_size.psum_bank_fmax)
        return Blocking(nl.tile_size.psum_num_banks // banks * PARTITIONS, columns, PARTITIONS)
    costs = {}
    for height, width in itertools.product(reversed(_SIZES), repeat=2):
        block = Blocking(min(height, whole.rows), min(width, whole.columns), whole.depth)
        tile = min(block.columns, moving_width())
        temporaries = tile * (_EPILOGUE_TILES if has_epilogue else _FINISHING_TILES) + block.columns + LONGEST_LOAD
        room = nl.tile_size.total_available_sbuf_size - 4 * temporaries
        panels = 2 * itemsize * (block.rows + block.columns)
        sums = 0.0
        if ceil_div(whole.depth, PARTITIONS) * panels > room:
            steps = (room - 4 * ceil_div(block.rows, PARTITIONS) * block.columns) // panels
            if steps < 1:
                continue
            block = block._replace(depth=steps * PARTITIONS)
            sums = whole.rows * whole.columns * ceil_div(whole.depth, block.depth) * _PARTIAL_SUM_COST
        matmuls = math.prod(map(ceil_div, whole, (PARTITIONS, tile, PARTITIONS)))
        costs[block] = min(elements_loaded(whole, block)) + sums + matmuls * _MATMUL_COST
    return min(costs, key=costs.__getitem__, default=Blocking(PARTITIONS, PARTITIONS, PARTITIONS))


def spatial_plan(shape: Shape, depth: int, itemsize: int) -> tuple[bool, Shape]:
    """For a result [*batch, M, N]: whether to swap the operands, and the shape of each core's share of it.

    A stationary tile streams in bands of 16 rows, and takes as long for any moving width up to 1,024. A core loads
    its own panels, but a panel that all cores share comes in one broadcast. A result that is not divided as other
    kernels divide theirs has to change cores afterwards, and for that the cores take turns.
    """

    def cycles(box: Shape, swap: bool) -> float:
        *batch, rows, columns = box
        stationary, moving = (columns, rows) if swap else (rows, columns)
        product = ceil_div(stationary, 16) * 64 * max(1, moving / 1024) * (3 if itemsize == 4 else 1)
        parts = zip((rows, columns), shape[-2:], strict=True)
        loads = sum(200 + size * itemsize * (0.5 if size == whole and len(shape) == 2 else 2) for size, whole in parts)
        return math.prod(batch) * ceil_div(depth, PARTITIONS) * (max(product, loads) + min(product, loads) / 4)

    def total(plan: tuple[bool, Shape]) -> float:
        swap, share = plan
        exchange = 0 if share == usual_share(shape) else _EXCHANGE_CYCLES + math.prod(shape)
        return exchange + sum(cycles(box, swap) for box in turns(share, shape, True))

    return min(itertools.product((False, True), list(shares(shape, (1,) * len(shape), nl.num_programs(0)))), key=total)
