"""The microscaling formats of trn3: 8 partitions of 4 packed values share one power-of-two scale.

The scales of each 32 partitions lie in the first 4 partitions of the same quadrant of the scale tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir import dtypes, ops
from kernellang.ir.dtypes import DType, float32, int32, uint8, uint32
from kernellang.ir.memory import Shape, View, broadcast, permuted, restrided, retyped, row_major
from kernellang.ir.scalars import const
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.matmul import tiling
from kernellang.isa.operands import (
    as_rows,
    judged,
)
from kernellang.isa.partitions import QUADRANT, row_length
from kernellang.isa.psum import multiply
from kernellang.isa.rules.products import MX_GROUP
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

# The type of one lane, and the largest exponent that it holds.
_LANES = {dtypes.float8_e4m3fn_x4: (dtypes.float8_e4m3fn, 8), dtypes.float8_e5m2_x4: (dtypes.float8_e5m2, 15)}


def _bits_as(view: View, dtype: DType, shape: Shape) -> View:
    """A whole scratch buffer, reinterpreted."""
    return retyped(view.storage, dtype, shape, row_major(shape), 0)


def _scale_rows(builder: Builder, view: View, partitions: int) -> View:
    """The scale bytes that belong to a data tile, as [quadrants, 4, free dimensions...]."""
    if view.index is not None:
        view = builder.source(view, view.shape)
    row = view.storage.partition_bytes
    shape = (partitions // QUADRANT, QUADRANT // MX_GROUP, *view.shape[1:])
    return retyped(view.storage, uint8, shape, (QUADRANT * row, row, *view.strides[1:]), view.offset)


def quantize_mx(dst: NkiTensor, src: NkiTensor, dst_scale: NkiTensor, name: str | None = None) -> NkiInstruction:
    """bfloat16 or float16 to an 8-bit x4 type, a quarter as wide, and its scales (trn3).

    A group's scale is `2 ** (floor(log2(largest magnitude)) - largest exponent of the type + 1)`.
    """
    builder = begin("nisa.quantize_mx", "vector")
    tensors = {"dst": dst, "src": src, "dst_scale": dst_scale}
    target, source, scale = judged(builder, "quantize_mx", tensors, packed=("dst", "dst_scale"))
    partitions, length = target.shape[0], row_length(target)
    scale_bytes = _scale_rows(builder, scale, partitions)
    lane, largest_exponent = _LANES[target.dtype]
    groups = builder.source(source, (partitions // MX_GROUP, MX_GROUP, length, 4))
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


def _dequantize(builder: Builder, data: View, scale: View) -> View:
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
    groups = (partitions // MX_GROUP, 1, 1, length)
    exponents = builder.source(_scale_rows(builder, scale, partitions), groups)
    # Byte 0 is 2**-127, a subnormal float32, and 255 is NaN: both set the top bit of the mantissa.
    at_an_end = ("logical_or", ("equal", 0, const(0)), ("equal", 0, const(255)))
    bits = ("bitwise_or", ("left_shift", 0, const(23)), ("left_shift", at_an_end, const(22)))
    factors = builder.source(
        _bits_as(builder.computed(groups, bits, exponents, compute=uint32), float32, groups), groups
    )
    full = (partitions // MX_GROUP, MX_GROUP, 4, length)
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
    inputs = {
        "stationary": stationary,
        "moving": moving,
        "stationary_scale": stationary_scale,
        "moving_scale": moving_scale,
    }
    target, left, right, left_scale, right_scale = judged(
        builder,
        "nc_matmul_mx",
        {"dst": dst} | inputs,
        packed=tuple(inputs),
        accumulate=accumulate,
        **tiling(tile_position, tile_size),
    )
    left, right = as_rows(builder, left), as_rows(builder, right)
    wide = _dequantize(builder, left, left_scale), _dequantize(builder, right, right_scale)
    multiply(builder, dst, target, *wide, accumulate, lanes=4)
    return ISSUED
