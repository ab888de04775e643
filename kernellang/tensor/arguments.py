"""Turning what a user wrote into an int, a shape, a dtype or a memory, or saying why it is not one."""

from __future__ import annotations

import operator
from typing import Any

from kernellang.ir.dtypes import DTYPES, DType, find_tensor_dtype, int64_half
from kernellang.ir.memory import SCRATCH, Shape, Space
from kernellang.tracing.builder import fail


def as_int(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    try:
        return operator.index(value)
    except TypeError:
        advice = "use // to divide integers" if isinstance(value, float) else "it must be known while tracing"
    fail("illegal-operand", f"{what} must be an integer, not {value!r}", advice)


def as_ints(values: Any, what: str) -> Shape:
    if not isinstance(values, tuple | list | range) and not getattr(values, "ndim", 0):
        values = (values,)
    return tuple([as_int(value, what) for value in values])


def as_axis(value: Any, rank: int, what: str = "dim") -> int:
    axis = as_int(value, what)
    if not -rank <= axis < rank:
        fail("out-of-bounds", f"{what} {axis} does not exist among {rank} dimensions", f"use 0 to {rank - 1}")
    return axis % rank


def as_dtype(spec: Any) -> DType:
    dtype = spec if type(spec) is DType else find_tensor_dtype(spec)
    if dtype is None:
        name = getattr(spec, "__name__", spec)
        known = ", ".join("int64" if each is int64_half else each for each in DTYPES.values())
        fail("illegal-operand", f"the device has no dtype {name}", f"use one of {known}")
    return dtype


def as_space(buffer: Any) -> Space:
    if type(buffer) is not Space or buffer is SCRATCH:
        advice = "pass nl.sbuf, nl.psum, nl.shared_hbm or nl.private_hbm, not a string"
        fail("illegal-operand", f"buffer={buffer!r} is not a memory", advice)
    return buffer
