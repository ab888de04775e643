"""The tensor engine: matrix products and transposes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import PSUM, Index, View, broadcast, permuted, restrided
from kernellang.ir.scalars import const
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    as_rows,
    choose_engine,
    judged,
    member,
)
from kernellang.isa.partitions import row_length
from kernellang.isa.psum import multiply, note_transposed
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_PLAIN_MODE = constants.matmul_perf_mode.none


@memoised
def nc_matmul(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Sequence[int] | None = (),
    tile_size: Sequence[int] | None = (),
    perf_mode: constants.matmul_perf_mode = _PLAIN_MODE,
    name: str | None = None,
) -> NkiInstruction:
    """`dst[M, N] = stationary[K, M].T @ moving[K, N]`, from SBUF to PSUM, summed in float32.

    With `accumulate=None`, the first matmul to an element of a tile overwrites it and later ones add.
    """
    builder = begin("nisa.nc_matmul", "tensor")
    doubles = (
        perf_mode is not _PLAIN_MODE and member(builder, "perf_mode", perf_mode, type(_PLAIN_MODE)) is not _PLAIN_MODE
    )
    target, left, right = judged(
        builder,
        "nc_matmul",
        {"dst": dst, "stationary": stationary, "moving": moving},
        double_row=doubles,
        is_transpose=bool(is_transpose),
        accumulate=accumulate,
        **tiling(tile_position, tile_size),
    )
    depth = left.shape[0]
    if doubles:
        left, right = (builder.source(view, (2 * depth, view.size // (2 * depth))) for view in (left, right))
    elif len(left.shape) != 2 or len(right.shape) != 2 or left.index or right.index:
        left, right = as_rows(builder, left), as_rows(builder, right)
    if is_transpose and not accumulate and builder.rules.generation >= 3:
        _route(builder, target, left, right)
        note_transposed(builder, dst, target)
    else:
        adds = False if is_transpose and accumulate is None else accumulate
        multiply(builder, dst, target, left, right, adds, lanes=left.shape[0] // depth)
    return ISSUED


def tiling(position: Any, size: Any) -> dict[str, Any]:
    """The settings of a matmul that uses a part of the array."""
    if not position and not size:
        return {}
    return {"tile_position": as_ints(position or (), "tile_position"), "tile_size": as_ints(size or (), "tile_size")}


def _route(builder: Builder, dst: View, left: View, right: View) -> None:
    """Transpose mode moves values untouched, NaN included: column n takes the row that `moving[:, n]` marks."""
    (depth, rows), columns = left.shape, right.shape[1]
    marks = permuted(builder.source(right, right.shape), (1, 0))
    chosen = builder.scratch((columns, 1), dtypes.uint32)
    builder.emit(ops.Sort(builder.instruction, chosen, marks), chosen)
    left, shape = builder.source(left, left.shape), (rows, columns)
    picked = restrided(left, shape, (left.strides[1], 0))
    picked.index = Index(restrided(chosen, shape, (0, 1)), left.strides[0], depth)
    marked = broadcast(permuted(builder.reduced("maximum", marks, (1,)), (1, 0)), shape)
    builder.map(dst, ("where", 0, 1, const(0)), marked, picked)


def identity(builder: Builder, dst: View) -> View:
    return builder.map(dst, ("equal", 0, const(0)), ops.Iota((1, -1), 0))


@memoised
def nc_transpose(
    dst: NkiTensor, data: NkiTensor, engine: constants.engine = constants.engine.unknown, name: str | None = None
) -> NkiInstruction:
    """Swaps the partitions with the free elements: up to 128x128 from SBUF to PSUM, else up to 32x32."""
    builder = begin("nisa.nc_transpose", "vector")
    if isinstance(dst, NkiTensor) and dst.storage.space is PSUM and getattr(data, "buffer", None) is not PSUM:
        builder.instruction.engine = "tensor"
    transpose(builder, dst, data, choose_engine(builder, engine, ("tensor", "vector")))
    return ISSUED


def transpose(builder: Builder, tile: NkiTensor, src: View, named: str | None = None) -> None:
    dst, src = judged(builder, "nc_transpose", {"dst": tile, "data": src}, named=named, packed=True)
    on_tensor, partitions, length = builder.instruction.engine == "tensor", src.shape[0], row_length(src)
    multiplies = on_tensor and builder.rules.generation == 2 and src.dtype.kind == "float"
    rows = as_rows(builder, src)
    if multiplies:  # by an identity matrix, so one NaN or infinity spreads
        out = builder.destination(dst, (length, partitions))
        ones = identity(builder, builder.scratch((partitions, partitions)))
        builder.emit(ops.Matmul(builder.instruction, out, rows, ones, False), out)
        builder.deliver(dst, out)
    else:
        builder.copy(dst, permuted(rows, (1, 0)))
    if on_tensor:
        note_transposed(builder, tile, dst)
