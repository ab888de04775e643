"""Float arrays of any library: which are narrow, and copies of them in another type."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernellang.ir.dtypes import DType
from kernellang.targets import arrays
from kernellang.targets.arrays import Array


def is_float(array: Any) -> bool:
    dtype = arrays.dtype_of(array.dtype)
    return dtype.kind == "float" if dtype is not None else "float" in str(array.dtype) or "complex" in str(array.dtype)


def narrow_type(array: Any) -> DType | None:
    """The array's type, if that is a float of 16 bits or fewer."""
    dtype = arrays.dtype_of(array.dtype)
    return dtype if dtype is not None and dtype.kind == "float" and dtype.itemsize < 4 else None


def last_places(*given: Any) -> list[DType]:
    """The narrow types of those that have one: each has lost half a unit in its last place."""
    return [dtype for dtype in map(narrow_type, given) if dtype is not None]


def widened(given: Sequence[Any]) -> list[Any]:
    """The arrays with float32 in place of the narrow floats, each in its own library."""
    return [
        of_kind(arrays.to_numpy(each).astype(np.float32), arrays.kind_of(each)) if narrow_type(each) else each
        for each in given
    ]


def of_kind(host: Array, kind: arrays.Kind | None) -> Any:
    """A host array as an array of that library. What is on a device stays on the host."""
    if kind not in ("jax", "torch"):
        return host
    dtype = arrays.dtype_of(host.dtype)
    if dtype is None:
        return sys.modules["torch"].from_numpy(host) if kind == "torch" else sys.modules["jax"].numpy.asarray(host)
    return arrays.from_carrier(host.view(dtype.numpy), dtype, kind)
