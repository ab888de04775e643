"""The NeuronCore's number formats, on NumPy arrays.

A float narrower than float32 is held either *wide*, as float32 values that the narrow type can represent, or *raw*,
as its own bits in unsigned integers. Going between the two keeps every bit, a NaN's payload too, because kernels move
packed data through float tiles. Every function takes `(out, values)`, and the two may be the same array.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.dtypes import DType

Array = np.ndarray[Any, Any]
Conversion = Callable[[Array, Array], object]

_EXPONENT, _QUIET_NAN = np.uint32(0x7F800000), np.uint32(0x7FC00000)
_ONE, _SIXTEEN = np.uint32(1), np.uint32(16)


def is_narrow(dtype: DType) -> bool:
    return dtype.kind == "float" and dtype.itemsize < 4


def _has_nan(values: Array) -> bool:
    peak = np.maximum.reduce(values, None)
    return bool(peak != peak)


def _shorten_mantissa(dropped: int) -> Conversion:
    """For the types with float32's exponent: round to nearest even on the bits themselves."""
    shift, half = np.uint32(dropped), np.uint32((1 << dropped - 1) - 1)
    keep = np.uint32(0xFFFFFFFF >> dropped << dropped)

    def shorten(out: Array, values: Array) -> None:
        bits = values.view(np.uint32)
        rounded = np.right_shift(bits, shift)
        rounded &= _ONE
        rounded += half
        rounded += bits
        if _has_nan(values):  # the carry could turn one into an infinity or a zero
            np.copyto(rounded, _QUIET_NAN, where=np.isnan(values))
        np.bitwise_and(rounded, keep, out.view(np.uint32))

    return shorten


def _round_by_adding(dtype: DType) -> Conversion:
    """Adding a number whose last place is the narrow type's spacing makes the processor round to that spacing."""
    info = ml_dtypes.finfo(dtype.numpy)
    lowest, highest = np.float32(info.smallest_normal), np.float32(2.0**info.maxexp)
    lift, largest = np.float32(2.0 ** (23 - info.nmant)), np.float32(info.max)
    overflow = np.float32(np.nan if dtype is dtypes.float8_e4m3fn else np.inf)

    def round_(out: Array, values: Array) -> None:
        addend = np.bitwise_and(values.view(np.uint32), _EXPONENT).view(np.float32)
        np.clip(addend, lowest, highest, addend)
        addend *= lift
        size = np.abs(values)
        size += addend
        size -= addend
        np.copyto(size, overflow, where=size > largest)
        np.copysign(size, values, out)

    return round_


def _saturate(dtype: DType) -> Conversion:
    limits = np.iinfo(dtype.numpy)

    def saturate(out: Array, values: Array) -> None:
        whole = np.rint(values, dtype=np.float64 if dtype.itemsize == 4 else np.float32)
        np.copyto(whole, 0, where=np.isnan(whole))
        np.copyto(out, np.clip(whole, limits.min, limits.max, whole), "unsafe")

    return saturate


def _cast(out: Array, values: Array) -> None:
    out[...] = values


@functools.cache
def narrowing(dtype: DType) -> Conversion:
    """From float32 to that type. A narrow float comes out wide."""
    if dtype is dtypes.bfloat16 or dtype is dtypes.tfloat32:
        return _shorten_mantissa(16 if dtype is dtypes.bfloat16 else 13)
    if is_narrow(dtype):
        return _round_by_adding(dtype)
    return _saturate(dtype) if dtype.kind == "int" else _cast


def _decode_bfloat16(out: Array, bits: Array) -> None:
    np.left_shift(bits, _SIXTEEN, out.view(np.uint32))


def _encode_bfloat16(out: Array, values: Array) -> None:
    np.right_shift(values.view(np.uint32), _SIXTEEN, out, casting="unsafe")


@functools.cache
def decoding(dtype: DType) -> Conversion:
    """From raw to wide."""
    if dtype is dtypes.bfloat16:
        return _decode_bfloat16
    width, mantissa = 8 * dtype.itemsize, ml_dtypes.finfo(dtype.numpy).nmant
    codes = np.arange(1 << width, dtype=np.uint32)
    table = codes.astype(dtypes.UNSIGNED[dtype.itemsize].numpy).view(dtype.numpy).astype(np.float32)
    payloads = codes >> width - 1 << 31 | _EXPONENT | (codes & (1 << mantissa) - 1) << 23 - mantissa
    np.copyto(table.view(np.uint32), payloads, where=np.isnan(table))

    def decode(out: Array, bits: Array) -> None:
        out[...] = table.take(bits)

    return decode


@functools.cache
def encoding(dtype: DType) -> Conversion:
    """From wide to raw."""
    if dtype is dtypes.bfloat16:
        return _encode_bfloat16
    width, mantissa = 8 * dtype.itemsize, ml_dtypes.finfo(dtype.numpy).nmant
    fraction = (1 << mantissa) - 1
    exponent = (1 << width - 1) - 1 - (0 if dtype is dtypes.float8_e4m3fn else fraction)

    def encode(out: Array, values: Array) -> None:
        np.copyto(out.view(dtype.numpy), values, "unsafe")
        if _has_nan(values):
            bits = values.view(np.uint32)
            codes = bits >> 31 << width - 1 | exponent | bits >> 23 - mantissa & fraction
            np.copyto(out, codes, "unsafe", where=np.isnan(values))

    return encode
