"""BF16 values, which the device holds as uint16, and how its loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import ml_dtypes
import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import ArrayLike

from backends.pim.instructions import Array

Function = TypeVar("Function", bound=Callable[..., Any])

widened = cast(Callable[[Any], int], np.int64)
"""An instruction's field as a signed 64-bit integer. In compiled code, `int` would leave it narrow and unsigned."""


def compiled(function: Function) -> Function:
    """Compiles a loop that allocates nothing: counting references to its arrays would take longer than its work."""
    return cast(Function, numba.njit(cache=True, error_model="numpy", _nrt=False)(function))


def inner(function: Function) -> Function:
    """A part of a compiled loop. It gets no entry from Python and no cache of its own, which are slow to build."""
    return cast(Function, register_jitable(error_model="numpy", _nrt=False)(function))


def to_bf16(values: ArrayLike) -> Array:
    """The bits of the nearest BF16 values, in a new C-contiguous array."""
    return np.asarray(values).astype(ml_dtypes.bfloat16, order="C").view(np.uint16)


def from_bf16(bits: Array) -> Array:
    values: Array = np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return values
