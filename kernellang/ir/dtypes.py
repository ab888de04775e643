"""Element types."""

from __future__ import annotations

from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["float", "int", "bool", "packed"]


class DType(str):
    """An element type. It is its own name, as in NKI, and equals the NumPy or torch type of that name.

    `numpy` is the type that holds its bits: float32 for tfloat32, an unsigned integer for a packed type.
    `host` is the type of a user's array, which for the x4 types is a record with one field of that name.
    """

    kind: Kind
    numpy: np.dtype[Any]
    host: np.dtype[Any]
    itemsize: int

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        return str.__eq__(self, _name_of(other) or "")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return find_tensor_dtype, (str(self),)

    @property
    def name(self) -> str:
        return str(self)


DTYPES: dict[str, DType] = {}


def _define(name: str, kind: Kind, bits: Any, host: Any = None) -> DType:
    dtype = DTYPES[name] = DType(name)
    dtype.kind = kind
    dtype.numpy = np.dtype(bits)
    dtype.host = np.dtype(host or bits)
    dtype.itemsize = dtype.numpy.itemsize
    return dtype


def _define_x4(name: str, bits: Any) -> DType:
    return _define(name, "packed", bits, [(name, bits)])


float32 = _define("float32", "float", np.float32)
tfloat32 = _define("tfloat32", "float", np.float32)
bfloat16 = _define("bfloat16", "float", ml_dtypes.bfloat16)
float16 = _define("float16", "float", np.float16)
float8_e4m3 = _define("float8_e4m3", "float", ml_dtypes.float8_e4m3)
float8_e4m3fn = _define("float8_e4m3fn", "float", ml_dtypes.float8_e4m3fn)
float8_e5m2 = _define("float8_e5m2", "float", ml_dtypes.float8_e5m2)
int32 = _define("int32", "int", np.int32)
int16 = _define("int16", "int", np.int16)
int8 = _define("int8", "int", np.int8)
uint32 = _define("uint32", "int", np.uint32)
uint16 = _define("uint16", "int", np.uint16)
uint8 = _define("uint8", "int", np.uint8)
bool_ = _define("bool", "bool", np.bool_)
float8_e8m0fnu = _define("float8_e8m0fnu", "packed", np.uint8, ml_dtypes.float8_e8m0fnu)
float8_e4m3fn_x4 = _define_x4("float8_e4m3fn_x4", np.uint32)
float8_e5m2_x4 = _define_x4("float8_e5m2_x4", np.uint32)
float4_e2m1fn_x4 = _define_x4("float4_e2m1fn_x4", np.uint16)

FLOAT8 = (float8_e4m3, float8_e4m3fn, float8_e5m2)
MICROSCALING = frozenset({float8_e4m3fn, *(dtype for dtype in DTYPES.values() if dtype.kind == "packed")})
int64_half = _define("int64_half", "packed", np.uint32, np.int64)
"""What the IR holds of an int64 tensor: a last dimension of two, with the low half first."""
int64 = DTYPES.pop(_define("int64", "int", np.int64))
"""A type of the language alone. No operation of the IR takes it."""
UNSIGNED = {1: uint8, 2: uint16, 4: uint32}


def _name_of(spec: Any) -> str | None:
    if isinstance(spec, str):
        return spec
    if type(spec).__module__ == "torch":
        return str(spec).removeprefix("torch.")
    if not isinstance(spec, np.dtype | type):
        return None
    dtype = np.dtype(spec)
    return dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name


def find_dtype(spec: Any) -> DType | None:
    """The IR's element type that a name or a NumPy, JAX or torch type stands for, if there is one."""
    return DTYPES.get(_name_of(spec) or "")


def find_tensor_dtype(spec: Any) -> DType | None:
    """As `find_dtype`, for a kernel's tensor, which can also be of int64."""
    return int64 if int64 == spec else find_dtype(spec)
