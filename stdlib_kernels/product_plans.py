"""How a matrix product is divided among the cores, and cut into blocks that fit on the chip."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Shape, Tensor
from stdlib_kernels.tiling import (
    PARTITIONS,
    WIDTH,
    ceil_div,
    even_tiles,
    has_one_stream,
    length,
    shares,
    turns,
    usual_share,
)

LONGEST_LOAD = 4096
"""Elements of each partition that one DMA brings in."""
_SHORTEST_CHAIN = 4
"""With fewer matmuls to each partial sum, the vector engine cannot add them up as fast as they come."""
_SIZES = (128, 256, 512, 1024, 2048, 4096)
_EPILOGUE_TILES, _FINISHING_TILES = 12, 4
# Weights that rank the plans, as numbers of elements loaded.
_MATMUL_COST, _PARTIAL_SUM_COST = 4096, 0.25
_FULL_RUN_BYTES, _SHORT_RUN_RATE, _TRANSPOSE_RATE = 4096, 0.4, 0.5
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


def load_costs(left: Tensor, right: Tensor, block: Blocking) -> tuple[float, float]:
    """With the blocks taken row by row, and column by column. A panel that the next block needs too is kept."""
    lefts, rights = _cost_of_a_pass(left, block.depth, block.rows), _cost_of_a_pass(right, block.depth, block.columns)
    down, across = ceil_div(left.shape[-1], block.rows), ceil_div(right.shape[-1], block.columns)
    if block.depth < left.shape[-2]:
        return (lefts * across + rights * down,) * 2
    return lefts + rights * (down if across > 1 else 1), rights + lefts * (across if down > 1 else 1)


def is_turned(operand: Tensor) -> bool:
    """Whether a [..., K, width] operand is contiguous along K, so that loading it takes a transpose."""
    return abs(operand.strides[-2]) < abs(operand.strides[-1])


def _cost_of_a_pass(operand: Tensor, depth: int, width: int) -> float:
    run = (depth if is_turned(operand) else width) * operand.dtype.itemsize
    rate = min(1.0, max(run / _FULL_RUN_BYTES, _SHORT_RUN_RATE)) * (_TRANSPOSE_RATE if is_turned(operand) else 1)
    return operand.shape[-2] * operand.shape[-1] / rate


def choose_blocking(left: Tensor, right: Tensor, dtype: nl.DType, has_epilogue: bool) -> Blocking:
    """The blocks that load the least, with room in SBUF for the next panels while these are multiplied."""
    whole = Blocking(left.shape[-1], right.shape[-1], left.shape[-2])
    if has_one_stream():  # sums stay where they are, and the operands stream past them
        columns = length(even_tiles(ceil_div(whole.columns, PARTITIONS), WIDTH // PARTITIONS)[0]) * PARTITIONS
        banks = ceil_div(min(columns, whole.columns), nl.tile_size.psum_bank_fmax)
        return Blocking(nl.tile_size.psum_num_banks // banks * PARTITIONS, columns, PARTITIONS)
    costs, staging = {}, 0 if left.dtype == right.dtype == dtype else LONGEST_LOAD
    for height, width in itertools.product(reversed(_SIZES), repeat=2):
        block = Blocking(min(height, whole.rows), min(width, whole.columns), whole.depth)
        tile = min(block.columns, moving_width())
        temporaries = tile * (_EPILOGUE_TILES if has_epilogue else _FINISHING_TILES) + staging
        room = nl.tile_size.total_available_sbuf_size - 4 * temporaries
        panels = 2 * dtype.itemsize * (block.rows + block.columns)
        sums = 0.0
        if ceil_div(whole.depth, PARTITIONS) * panels > room:
            steps = (room - 4 * ceil_div(block.rows, PARTITIONS) * block.columns) // panels
            if steps < _SHORTEST_CHAIN:
                continue
            block = block._replace(depth=steps * PARTITIONS)
            sums = whole.rows * whole.columns * ceil_div(whole.depth, block.depth) * _PARTIAL_SUM_COST
        matmuls = math.prod(map(ceil_div, whole, (PARTITIONS, tile, PARTITIONS)))
        costs[block] = min(load_costs(left, right, block)) + sums + matmuls * _MATMUL_COST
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
