"""The microscaling formats of trn3: 8 partitions of 4 packed values share one power-of-two scale.

The scales of each 32 partitions lie in the first 4 partitions of the same quadrant of the scale tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.dtypes import DType, float32, int32, uint8, uint32
from kernellang.ir.memory import Shape, View, broadcast, permuted, restrided, retyped, row_major
from kernellang.ir.scalars import const
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.matmul import check_result, check_tiling, tiles_columns
from kernellang.isa.operands import (
    PSUM_ONLY,
    QUADRANT,
    SBUF_ONLY,
    as_rows,
    has_dtype,
    has_size,
    illegal,
    need_generation,
    not_indexed,
    partitions_from,
    read,
    resolved,
    row_length,
    write,
)
from kernellang.isa.psum import multiply
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

# The type of one lane, and the largest exponent that it holds.
_LANES = {dtypes.float8_e4m3fn_x4: (dtypes.float8_e4m3fn, 8), dtypes.float8_e5m2_x4: (dtypes.float8_e5m2, 15)}
_GROUP = 8


def _bits_as(view: View, dtype: DType, shape: Shape) -> View:
    """A whole scratch buffer, reinterpreted."""
    return retyped(view.storage, dtype, shape, row_major(shape), 0)


def _check_data(builder: Builder, role: str, view: View, allowed: Sequence[DType]) -> None:
    if view.dtype not in allowed:
        builder.fail("illegal-operand", f"{role} is {view.dtype}", f"it must be {' or '.join(allowed)}")
    if view.shape[0] % QUADRANT:
        builder.fail("illegal-operand", f"{role} has {view.shape[0]} partitions", "pad it to a multiple of 32")


def _scale_rows(builder: Builder, role: str, tile: Any, partitions: int, length: int) -> View:
    """The scale bytes that belong to a data tile, as [quadrants, 4, free dimensions...]."""
    view = resolved(builder, role, tile)
    if view.storage.space not in SBUF_ONLY:
        read(builder, role, tile, SBUF_ONLY, True)
    if view.dtype not in (uint8, dtypes.float8_e8m0fnu):
        builder.fail("illegal-operand", f"{role} is {view.dtype}", "it must be float8_e8m0fnu or uint8")
    needed = partitions - QUADRANT + QUADRANT // _GROUP
    if row_length(view) != length or needed > (partitions_from(view) if view.index is None else view.shape[0]):
        advice = f"it needs {length} elements in each of {needed} partitions: 4 at the start of each 32"
        builder.fail("illegal-operand", f"{role} has shape {view.shape}", advice)
    if view.index is not None:
        view = builder.source(view, view.shape)
    row = view.storage.partition_bytes
    shape = (partitions // QUADRANT, QUADRANT // _GROUP, *view.shape[1:])
    return retyped(view.storage, uint8, shape, (QUADRANT * row, row, *view.strides[1:]), view.offset)


def quantize_mx(dst: NkiTensor, src: NkiTensor, dst_scale: NkiTensor, name: str | None = None) -> NkiInstruction:
    """bfloat16 or float16 to an 8-bit x4 type, a quarter as wide, and its scales (trn3).

    A group's scale is `2 ** (floor(log2(largest magnitude)) - largest exponent of the type + 1)`.
    """
    builder = begin("nisa.quantize_mx", "vector")
    need_generation(builder, 4)
    target, source = write(builder, "dst", dst, SBUF_ONLY, True), read(builder, "src", src, SBUF_ONLY)
    has_dtype(builder, "src", source, (dtypes.bfloat16, dtypes.float16))
    _check_data(builder, "dst", target, tuple(_LANES))
    partitions, length = target.shape[0], row_length(target)
    has_size(builder, "src", source, partitions, 4 * length, "four of its elements become one of dst")
    not_indexed(builder, "dst_scale", resolved(builder, "dst_scale", dst_scale))
    scale_bytes = _scale_rows(builder, "dst_scale", dst_scale, partitions, length)
    lane, largest_exponent = _LANES[target.dtype]
    groups = builder.source(source, (partitions // _GROUP, _GROUP, length, 4))
    peaks = builder.reduced("maximum", builder.computed(groups.shape, ("abs", 0), groups), (1, 3))
    biased = ("subtract", ("right_shift", 0, const(23)), const(largest_exponent - 1))
    scales = builder.computed(
        peaks.shape, ("maximum", biased, const(0)), _bits_as(peaks, int32, peaks.shape), compute=int32
    )
    inverse = builder.computed(
        peaks.shape, ("left_shift", ("subtract", const(254), 0), const(23)), scales, compute=uint32
    )
    factors = broadcast(builder.source(_bits_as(inverse, float32, peaks.shape), peaks.shape), groups.shape)
    lanes = builder.map(builder.scratch(groups.shape, lane), ("multiply", 0, 1), groups, factors)
    builder.copy(target, _bits_as(lanes, target.dtype, target.shape))
    builder.map(scale_bytes, 0, scales, compute=uint32)
    return ISSUED


def _dequantize(builder: Builder, role: str, data: View, scale: Any) -> View:
    """float32 [4 * partitions, free elements]: the packed lanes join the contraction."""
    partitions, length = data.shape[0], row_length(data)
    packed = builder.scratch((partitions, length), data.dtype)
    builder.copy(packed, data)
    shape = (partitions, length, 4)
    if data.dtype in _LANES:
        values = builder.source(_bits_as(packed, _LANES[data.dtype][0], shape), shape)
    else:
        nibble = ("bitwise_and", ("right_shift", 0, 1), const(15))
        codes = builder.computed(shape, nibble, broadcast(packed, shape), ops.Iota((0, 0, 4), 0), compute=uint32)
        code = ("fmod", 0, const(8))  # 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6
        small = ("maximum", ("multiply", code, const(0.5)), ("subtract", code, const(2)))
        size = ("maximum", small, ("subtract", ("multiply", code, const(2)), const(8)))
        values = builder.computed(shape, ("where", ("less", 0, const(8)), size, ("negative", size)), codes)
    groups = (partitions // _GROUP, 1, 1, length)
    exponents = builder.source(_scale_rows(builder, f"{role}_scale", scale, partitions, length), groups)
    # Byte 0 is 2**-127, a subnormal float32, and 255 is NaN: both set the top bit of the mantissa.
    at_an_end = ("logical_or", ("equal", 0, const(0)), ("equal", 0, const(255)))
    bits = ("bitwise_or", ("left_shift", 0, const(23)), ("left_shift", at_an_end, const(22)))
    factors = builder.source(
        _bits_as(builder.computed(groups, bits, exponents, compute=uint32), float32, groups), groups
    )
    full = (partitions // _GROUP, _GROUP, 4, length)
    lanes = permuted(builder.source(values, (*full[:2], length, 4)), (0, 1, 3, 2))
    product = builder.computed(full, ("multiply", 0, 1), lanes, broadcast(factors, full))
    return restrided(product, (4 * partitions, length), (length, 1))


def nc_matmul_mx(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    stationary_scale: NkiTensor,
    moving_scale: NkiTensor,
    tile_position: Sequence[int] | None = None,
    tile_size: Sequence[int] | None = None,
    accumulate: bool | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """`nc_matmul` on x4 tiles with their scales (trn3). It contracts the partitions and the four packed lanes."""
    builder = begin("nisa.nc_matmul_mx", "tensor")
    need_generation(builder, 4)
    target = write(builder, "dst", dst, PSUM_ONLY)
    left = as_rows(builder, read(builder, "stationary", stationary, SBUF_ONLY, True))
    right = as_rows(builder, read(builder, "moving", moving, SBUF_ONLY, True))
    for role, view in (("stationary", left), ("moving", right)):
        _check_data(builder, role, view, (*_LANES, dtypes.float4_e2m1fn_x4))
    has_size(builder, "moving", right, left.shape[0], right.shape[1], "the contraction runs over both's partitions")
    check_result(builder, target, left, right)
    if left.shape[1] % 2:
        illegal(builder, f"stationary has {left.shape[1]} elements a partition", "pad it to an even number")
    if tile_position or tile_size:
        check_tiling(builder, left.shape[0], left.shape[1], tile_position, tile_size)
        if tiles_columns(tile_size):
            illegal(builder, f"tile_size is {tile_size}", "an MX matmul tiles rows only: use (rows, 128)")
    wide = (
        _dequantize(builder, "stationary", left, stationary_scale),
        _dequantize(builder, "moving", right, moving_scale),
    )
    multiply(builder, dst, target, *wide, accumulate, lanes=4)
    return ISSUED
