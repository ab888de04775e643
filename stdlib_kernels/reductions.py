"""Sums, products and extremes over any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor, TileFunction, as_axis, check_choice, check_tensors, refuse
from stdlib_kernels.blocks import fold, my_packed_rows
from stdlib_kernels.output import Destination
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.tiling import PARTITIONS, boxes, ceil_div, wait_for_cores
from stdlib_kernels.transfers import SHORTEST_TRANSPOSE, WORDS, load
from stdlib_kernels.views import fastest_axis, memory_order, merged_sizes

_OPERATORS = {"sum": nl.add, "mean": nl.add, "prod": nl.multiply, "max": nl.maximum, "min": nl.minimum}
_CHUNK = 4096
_SHORTEST_PIECE = 512


@kl.jit
@reads_first(in_place="extras")
def reduce(
    x: Tensor,
    op: str,
    axes: int | Sequence[int] | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
    epilogue: TileFunction | None = None,
    extras: Sequence[Tensor] = (),
) -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" over `axes` (default: all). Integers wrap at 32 bits."""
    check_tensors(x=x)
    check_choice(op, _OPERATORS, "a reduction")
    listed = range(x.ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    folded = memory_order(x, [as_axis(axis, x.ndim) for axis in listed])
    if len(set(folded)) < len(folded):
        refuse(f"axes {axes} repeat an axis", "name each axis once")
    kept = [axis for axis in range(x.ndim) if axis not in folded]
    shape = [1 if axis in folded else size for axis, size in enumerate(x.shape) if keepdims or axis in kept]

    if x.dtype.kind == "float" or op == "mean":
        work, natural = nl.float32, x.dtype if x.dtype.kind == "float" else nl.float32
    elif op in ("max", "min"):
        work, natural = x.dtype if x.dtype in WORDS else nl.int32, x.dtype
    else:
        work = natural = nl.uint32 if x.dtype.startswith("uint") else nl.int32
    result = Destination(out, shape, natural, epilogue, extras)

    rows, sizes = [x.shape[axis] for axis in kept] or [1], merged_sizes([x], folded)
    source = x.permute([*kept, *folded]).reshape((*rows, *sizes))
    if math.prod(rows) < PARTITIONS // 2 and math.prod(sizes) > _CHUNK:
        source = _reduce_pieces(source, len(rows), _OPERATORS[op], work)
    scale = 1 / math.prod(sizes) if op == "mean" else None
    _reduce_rows(result.apply(lambda view: view.reshape(rows)), source, _OPERATORS[op], work, scale)
    return result.tensor


def _fold_tile(tile: Tensor, op: Any) -> Tensor:
    """Reduces the last axis of a [P, rows, length] tile, which it may overwrite."""
    if tile.dtype not in WORDS:
        folded = nl.ndarray(tile.shape[:2], nl.float32)
        nisa.tensor_reduce(folded, op, tile, axis=2)
        return folded
    # tensor_reduce works in float32. Only tensor_tensor is exact for 32-bit integers, so the rows fold in halves.
    size = tile.shape[2]
    while half := size // 2:
        nisa.tensor_tensor(tile[:, :, :half], tile[:, :, :half], tile[:, :, size - half : size], op)
        size -= half
    return nl.copy(tile[:, :, 0])


def _reduce_rows(result: Destination, x: Tensor, op: Any, work: nl.DType, scale: float | None = None) -> None:
    """`x` has the axes of `result`, and then those that are reduced."""
    columns = x.ndim - len(result.shape)
    sizes = x.shape[-columns:]
    most, across_rows = _CHUNK // math.prod(sizes), (fastest_axis(x.shape, x.strides) or 0) < x.ndim - columns
    if across_rows and min(most, math.prod(result.shape) // PARTITIONS) < SHORTEST_TRANSPOSE:
        most = 1  # one row to a partition lets the load transpose
    for (block, target), first in my_packed_rows(x, result, columns=columns, most=most):
        _reduce_block(target, block, first, op, work, scale, across_rows)


@kl.function
def _reduce_block(
    target: Destination, block: Tensor, first: int, op: Any, work: nl.DType, scale: float | None, across_rows: bool
) -> None:
    """The block's `first` axes lie across the partitions."""
    height, count = math.prod(target.shape[:first]), math.prod(target.shape[first:])
    total, rows = None, range(first, len(target.shape))
    for box in boxes(block.shape[rows.stop :], _CHUNK):
        piece = block[(..., *box)]
        if across_rows:
            piece = piece.permute([*range(first), *range(rows.stop, piece.ndim), *rows])
        tile = load(piece, work, piece.ndim - first)
        tile = tile.reshape((height, -1, count) if across_rows else (height, count, -1))
        part = _fold_tile(tile.permute((0, 2, 1)) if across_rows else tile, op)
        total = part if total is None else op(total, part)
    assert total is not None
    target.store(total if scale is None else nl.multiply(total, scale))


def _reduce_pieces(x: Tensor, rows: int, op: Any, work: nl.DType) -> Tensor:
    """A few long rows would leave most partitions and cores idle, so pieces of them are reduced first, as rows."""
    width = max(_SHORTEST_PIECE, min(_CHUNK, ceil_div(x.size, PARTITIONS * nl.num_programs(0))))
    parts = [(part, first) for (part,), first in fold([x], width, first=rows)]
    counts = [math.prod(part.shape[rows:first]) for part, first in parts]
    partial = nl.ndarray((*x.shape[:rows], sum(counts)), work, buffer=nl.shared_hbm)
    for (part, first), span in zip(parts, (slice(counts[0]), slice(counts[0], None)), strict=False):
        _reduce_rows(
            Destination(partial[..., span].reshape(part.shape[:first]), part.shape[:first], work), part, op, work
        )
    wait_for_cores(partial)
    return partial
