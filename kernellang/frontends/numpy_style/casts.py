"""NumPy's conversions between dtypes, on values that are carried in at most 32 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellang.callsite import refuse
from kernellang.frontends.jaxpr import marks
from kernellang.frontends.numpy_style.tracing import NumpyType, current, dtype_of, is_array, is_tracer
from kernellang.runtime import narrowing

_BFLOAT16: NumpyType = np.dtype(jnp.bfloat16)


def carrier(dtype: NumpyType) -> NumpyType:
    if dtype.kind in "OSUmM" or dtype.names or (dtype.kind == "f" and dtype.itemsize > 8):
        refuse("unsupported", f"the device has no {dtype}", "convert it to float32 or int32 outside the function")
    narrow: NumpyType = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    return narrow


def is_wide(dtype: NumpyType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def is_float(dtype: NumpyType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def settled(dtype: NumpyType, operands: Sequence[Any]) -> NumpyType:
    """The dtype to compute in, where NumPy's promotion gives `dtype`.

    Data in float32 stays float32 beside a float64 constant, which narrows. NumPy has no bfloat16 of its own, so that
    promotes as it does in JAX.
    """
    if dtype not in (np.float32, np.float64):
        return dtype
    floats = {dtype_of(each) for each in operands if is_array(each) and is_float(dtype_of(each))}
    if floats == {_BFLOAT16}:
        return _BFLOAT16
    traced = {dtype_of(each) for each in operands if is_tracer(each)}
    is_narrow = np.dtype(np.float64) not in traced and traced & {np.dtype(np.float32), _BFLOAT16}
    return np.dtype(np.float32) if is_narrow else dtype


def cast(value: Any, dtype: NumpyType, exact: bool = False) -> Any:
    """`value.astype(dtype)`, in the carrier of that dtype. With `exact`, an integer may not round as a float64."""
    target = carrier(dtype)
    if not isinstance(value, jax.Array):
        return current().snapshots.take(value, dtype, exact)
    source = dtype_of(value)
    if is_float(source) and dtype.kind in "iu":
        return _truncated(value, source, dtype)
    if source.kind in "iu" and is_wide(dtype) and source.kind != dtype.kind:
        if dtype.kind == "u":
            forbid_overflow(value < 0, dtype)
        elif source.itemsize >= 4:
            forbid_overflow(value >= np.uint32(2**31), dtype)
    if source.kind in "iu" and source.itemsize >= 4 and dtype == np.float64:
        _forbid_rounding(value, exact)
    result = lax.convert_element_type(value, target)
    return marks.wrapping(result) if is_wide(source) and dtype in (np.int32, np.uint32) else result


def operand(value: Any, dtype: NumpyType, exact: bool = False) -> Any:
    """`cast`, for arithmetic: what follows from 64-bit integers is checked."""
    result = cast(value, dtype, exact)
    return marks.wide(result) if is_wide(dtype) and is_tracer(result) else result


def forbid_overflow(fault: Any, dtype: NumpyType) -> None:
    marks.forbid(fault, f"{dtype} is carried in 32 bits, and a result does not fit")


def _truncated(x: Any, source: NumpyType, dtype: NumpyType) -> Any:
    """NumPy converts through an integer of at least 32 bits, and leaves a value outside that to the processor."""
    word = np.iinfo(carrier(dtype) if dtype.itemsize >= 4 else np.int32)
    x, low, high = x.astype(np.float32), max(word.min - 256.0, -1.0 if word.min == 0 else -np.inf), word.max + 1.0
    reason = f"a float that is converted to {dtype} is NaN, or outside the range of {word.dtype}"
    if source == np.float64:
        low, high = max(low, -narrowing.WHOLE), narrowing.WHOLE
        reason = f"a float64 that is converted to {dtype} is NaN, out of range, or past the 24 bits that float32 holds"
    marks.forbid(~((x > low) & (x < high)), reason)
    return x.astype(word.dtype).astype(carrier(dtype))


def _forbid_rounding(x: Any, exact: bool) -> None:
    """float64 holds these integers and float32 may not. As for an argument, it is the lost variation that counts."""
    low = (x & np.array(255, x.dtype)).astype(np.float32)
    error = x.astype(np.float32) - (x >> 8).astype(np.float32) * 256 - low  # each part is exact
    reason = "float64 is carried as float32, which would round these integers; subtract their offset first"
    if exact:
        marks.forbid(error != 0, reason)
    for axis in () if exact else (axis for axis in range(x.ndim) if x.shape[axis] > 1):
        slip = jnp.diff(error, axis=axis)
        step = jnp.diff(x.astype(np.float32), axis=axis) - slip
        spoilt = (abs(slip) > narrowing.TOLERATED * abs(step)).sum(axis, dtype=np.float32)
        marks.forbid(spoilt > narrowing.SHARE * (step != 0).sum(axis, dtype=np.float32), reason)


def as_result(value: Any, dtype: NumpyType) -> Any:
    """What a twin gave, as NumPy's array of that dtype."""
    if is_float(np.dtype(value.dtype)) and dtype.kind in "iu":  # the twin went through floats, and NumPy did not
        value = _truncated(value, np.dtype(np.float64), dtype)
    return current().as_numpy(lax.convert_element_type(value, carrier(dtype)), dtype)
