"""A model's inputs: which arrays each takes, and how they narrow to the device's 32 bits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernellang.callsite import refuse
from kernellang.runtime import arrays
from kernellang.runtime.arrays import Array
from kernellang.tracing.trees import replace_leaves

_NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def takes(self, dtype: Any) -> bool:
        """A 64-bit type and its 32-bit one are the same on the device."""
        return narrow_name(dtype) == narrow_name(self.dtype)

    def __str__(self) -> str:
        return f"{arrays.dtype_of(self.dtype) or self.dtype}{list(self.shape)}"


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy, JAX or torch type."""
    return np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype).removeprefix("torch.")


def narrow_name(dtype: Any) -> str:
    name = dtype_name(dtype)
    return _NARROWER.get(name, name)


def narrowed(array: Array, label: str) -> Array:
    """The array in at most 32 bits. An integer that does not fit is an error."""
    if array.dtype.name not in _NARROWER:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(_NARROWER[array.dtype.name])
    if array.dtype.kind != "f" and (lost := np.argwhere(narrow != array)).shape[0]:
        index = tuple(map(int, lost[0]))
        message = f"{label} holds {array[index]} at {list(index)}, which does not fit in {narrow.dtype}"
        refuse("bad-argument", message, f"the device carries {array.dtype} as {narrow.dtype}")
    return narrow


def with_scalars_as_arrays(value: Any) -> Any:
    """A copy of the tree in which each NumPy scalar is an array with no dimensions."""

    def leaf(value: Any, path: str) -> Any:
        if isinstance(value, np.generic) and not isinstance(value, np.character):
            return np.asarray(value)
        return None if arrays.kind_of(value) is None else value

    return replace_leaves(value, "", leaf)


def by_name(args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The inputs of an ONNX model, given as one dict, in order, or as keywords."""
    given = dict(args[0]) if len(args) == 1 and isinstance(args[0], Mapping) else dict(zip(names, args, strict=False))
    if len(args) > max(len(names), not args or isinstance(args[0], Mapping)) or given.keys() & kwargs.keys():
        refuse("bad-argument", "the call has too many arguments", f"the model's inputs are {', '.join(names)}")
    return {**given, **kwargs}


def as_array(value: Any, name: str, dtype: np.dtype[Any]) -> Any:
    """An input of an ONNX model. As in ONNX Runtime, it may be nested lists."""
    if arrays.kind_of(value) is not None:
        return value
    try:
        array = np.asarray(value)
        if isinstance(value, np.generic):
            return array
        if array.dtype.kind in ("biu" if dtype.kind in "biu" and array.size else "biuf"):
            return np.asarray(value, dtype)
    except (ValueError, OverflowError):
        pass
    refuse("bad-argument", f"input {name} is a {type(value).__name__} that is no array of {dtype}", "pass an array")
