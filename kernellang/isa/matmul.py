"""The tensor engine: matrix products and transposes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import ON_CHIP, PSUM, Index, View, broadcast, permuted, restrided
from kernellang.ir.scalars import const
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    PSUM_ONLY,
    SBUF_ONLY,
    as_rows,
    choose_engine,
    has_dtype,
    has_size,
    illegal,
    member,
    need_generation,
    read,
    row_length,
    same_dtype,
    write,
)
from kernellang.isa.operators import FLOATS
from kernellang.isa.psum import multiply, note_transposed
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

ARRAY_SIZE = 128
MOVING_MAX = 512
_VECTOR_TRANSPOSE_MAX = 32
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
    target = write(builder, "dst", dst, PSUM_ONLY)
    left, right = read(builder, "stationary", stationary, SBUF_ONLY), read(builder, "moving", moving, SBUF_ONLY)
    check_inputs(builder, left, right)
    depth = left.shape[0]
    if perf_mode is not _PLAIN_MODE and member(builder, "perf_mode", perf_mode, type(_PLAIN_MODE)) is not _PLAIN_MODE:
        left, right = _fold_double_rows(builder, left, right, is_transpose, tile_size)
    elif len(left.shape) != 2 or len(right.shape) != 2 or left.index or right.index:
        left, right = as_rows(builder, left), as_rows(builder, right)
    check_result(builder, target, left, right, is_transpose)
    if tile_position or tile_size:
        check_tiling(builder, depth, left.shape[1], tile_position, tile_size)
    if is_transpose and not accumulate and builder.rules.generation >= 3:
        _route(builder, target, left, right)
        note_transposed(builder, target)
    else:
        adds = False if is_transpose and accumulate is None else accumulate
        multiply(builder, dst, target, left, right, adds, lanes=left.shape[0] // depth)
    return ISSUED


def check_inputs(builder: Builder, left: View, right: View) -> None:
    if left.shape[0] != right.shape[0]:
        message = f"stationary has shape {left.shape} and moving has shape {right.shape}"
        advice = "the contraction runs over the partitions of both: stationary is [K, M] and moving is [K, N]"
        builder.fail("illegal-operand", message, advice)
    if left.dtype is right.dtype and left.dtype.kind == "float":
        return
    has_dtype(builder, "stationary", left, FLOATS)
    has_dtype(builder, "moving", right, FLOATS)
    mixes_eights = {left.dtype, right.dtype} == {dtypes.float8_e4m3, dtypes.float8_e4m3fn}
    if mixes_eights or (left.dtype.itemsize == 4) != (right.dtype.itemsize == 4):
        advice = "float32 pairs only with float32, and e4m3 never with e4m3fn: convert one with nisa.tensor_copy"
        illegal(builder, f"stationary is {left.dtype} and moving is {right.dtype}", advice)


def check_result(builder: Builder, dst: View, left: View, right: View, is_transpose: bool = False) -> None:
    rows, columns = left.shape[1], right.shape[1]
    if rows > ARRAY_SIZE:
        advice = f"loop over it in tiles of at most nl.tile_size.gemm_stationary_fmax ({ARRAY_SIZE})"
        builder.fail("illegal-operand", f"stationary has {rows} elements a partition", advice)
    if dst.shape != (rows, columns):
        has_size(builder, "dst", dst, rows, columns, "stationary [K, M] and moving [K, N] give [M, N]")
    if dst.dtype is not dtypes.float32:
        if is_transpose:
            need_generation(builder, 3, f"a transpose into {dst.dtype}")
        elif dst.dtype is dtypes.bfloat16:
            need_generation(builder, 4, "a matmul into bfloat16")
        else:
            has_dtype(builder, "dst", dst, (dtypes.float32, dtypes.bfloat16))
    if columns > MOVING_MAX:
        widest = builder.rules.psum_bytes // dst.dtype.itemsize
        if columns > widest:
            illegal(builder, f"moving has {columns} elements a partition", f"loop over it in tiles of {MOVING_MAX}")
        else:
            need_generation(builder, 4, f"a moving tile of {columns} elements a partition (over {MOVING_MAX})")


def _fold_double_rows(builder: Builder, left: View, right: View, is_transpose: bool, tile: Any) -> tuple[View, View]:
    need_generation(builder, 3, "perf_mode double_row")
    if is_transpose or tiles_columns(tile):
        illegal(builder, "double_row excludes transposing and column tiling", "leave perf_mode out")
    for role, view in (("stationary", left), ("moving", right)):
        has_dtype(builder, role, view, dtypes.FLOAT8)
        if len(view.shape) < 2 or view.shape[1] != 2:
            builder.fail("illegal-operand", f"{role} has shape {view.shape}", "double_row takes [K, 2, free size]")
    depth = 2 * left.shape[0]
    return builder.source(left, (depth, left.size // depth)), builder.source(right, (depth, right.size // depth))


def check_tiling(builder: Builder, depth: int, rows: int, position: Any, size: Any) -> None:
    position, size = as_ints(position or (), "tile_position"), as_ints(size or (), "tile_size")
    if len(position) != 2 or len(size) != 2:
        illegal(builder, "tile_position and tile_size come together", "give both, as (rows, columns)")
        return
    if 32 in size:
        need_generation(builder, 3, "a tile_size of 32")
    for start, length, needed in zip(position, size, (depth, rows), strict=True):
        if length not in (32, 64, 128) or start % length or not 0 <= start < ARRAY_SIZE or needed > length:
            message = f"a stationary tile of ({depth}, {rows}) does not go at {position} with tile_size {size}"
            illegal(builder, message, "a size is 32, 64 or 128 and covers the tile; a position is a multiple of it")


def tiles_columns(tile_size: Any) -> bool:
    return bool(tile_size) and as_ints(tile_size, "tile_size")[-1] != ARRAY_SIZE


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
    on_tensor = choose_engine(builder, engine, ("tensor", "vector")) == "tensor"
    target = write(builder, "dst", dst, PSUM_ONLY if on_tensor else ON_CHIP, True)
    transpose(builder, target, read(builder, "data", data, SBUF_ONLY if on_tensor else ON_CHIP, True))
    return ISSUED


def transpose(builder: Builder, dst: View, src: View) -> None:
    on_tensor = builder.instruction.engine == "tensor"
    partitions, length = src.shape[0], row_length(src)
    limit = ARRAY_SIZE if on_tensor else _VECTOR_TRANSPOSE_MAX
    if max(partitions, length) > limit:
        advice = f"into PSUM it goes up to {ARRAY_SIZE}x{ARRAY_SIZE}; transpose larger tiles in pieces"
        engine = builder.instruction.engine
        illegal(builder, f"data is {partitions}x{length}, and the {engine} engine takes {limit}x{limit}", advice)
    has_size(builder, "dst", dst, length, partitions, f"that is the transpose of {src.shape}")
    multiplies = on_tensor and builder.rules.generation == 2 and src.dtype.kind == "float"
    if not (multiplies and dst.dtype is dtypes.float32):  # on trn1 the tensor engine writes float32
        same_dtype(builder, "dst", dst, "data", src)
    rows = as_rows(builder, src)
    if multiplies:  # by an identity matrix, so one NaN or infinity spreads
        out = builder.destination(dst, (length, partitions))
        ones = identity(builder, builder.scratch((partitions, partitions)))
        builder.emit(ops.Matmul(builder.instruction, out, rows, ones, False), out)
        builder.deliver(dst, out)
    else:
        builder.copy(dst, permuted(rows, (1, 0)))
    if on_tensor:
        note_transposed(builder, dst)
