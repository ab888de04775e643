"""The older API's element types, which are NumPy's, and its rules for the type of a result."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import ml_dtypes
import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.dtypes import DType
from kernellang.tensor.arguments import as_dtype

tfloat32 = np.dtype("V4")
_BY_RANGE = (dtypes.uint8, dtypes.int8, dtypes.uint16, dtypes.int16, dtypes.uint32, dtypes.int32)


def element_type(spec: Any) -> DType:
    return _element_type(spec) if isinstance(spec, np.dtype | type) else as_dtype(spec)


@functools.cache
def _element_type(spec: Any) -> DType:
    return dtypes.tfloat32 if isinstance(spec, np.dtype) and spec == tfloat32 else as_dtype(spec)


def numpy_type(dtype: DType) -> np.dtype[Any]:
    return tfloat32 if dtype is dtypes.tfloat32 else dtype.host


def is_number(value: Any) -> bool:
    if isinstance(value, np.generic | np.ndarray):
        return value.shape == () and value.dtype.kind not in "OSUc"
    return isinstance(value, numbers.Real)


def type_of_number(value: Any) -> DType:
    """A NumPy scalar keeps its type. Python's numbers count as uint8, int32 and float32."""
    if own := dtypes.find_dtype(getattr(value, "dtype", None)):
        return own
    return (
        dtypes.uint8 if type(value) is bool else dtypes.int32 if isinstance(value, numbers.Integral) else dtypes.float32
    )


@functools.cache
def promoted(left: DType, right: DType) -> DType:
    """A float over an integer; otherwise the narrowest type that holds both."""
    if left is right or right.kind == "bool" or (left.kind, right.kind) == ("float", "int"):
        return left
    if left.kind == "bool" or (left.kind, right.kind) == ("int", "float"):
        return right
    if left.kind == "int":
        holding = (
            each for each in _BY_RANGE if np.can_cast(left.numpy, each.numpy) and np.can_cast(right.numpy, each.numpy)
        )
        return next(holding, dtypes.float32)
    if left.itemsize == right.itemsize:
        return dtypes.bfloat16 if left.itemsize == 1 else dtypes.float32
    return left if left.itemsize > right.itemsize else right


def finfo(dtype: Any) -> Any:
    """The limits of a float type, the narrow ones included."""
    return ml_dtypes.finfo(element_type(dtype).numpy)


def sizeinbytes(dtype: Any) -> int:
    """The bytes of one element."""
    return element_type(dtype).itemsize


def static_cast(input_data: Any, dtype: Any) -> Any:
    """On the host: an array or a number as another type. As tfloat32 it stays a float32."""
    known = dtypes.tfloat32 if dtype is tfloat32 else dtypes.find_dtype(dtype)
    return np.asarray(input_data).astype(dtype if known is None else known.host)[()]


class fp32:
    """`min` is the lowest finite float32."""

    min = np.finfo(np.float32).min


class bfp16:
    """`min` is minus infinity."""

    min = -np.inf
