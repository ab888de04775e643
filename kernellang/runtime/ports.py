"""A model's inputs: which arrays each takes, and how they narrow to the device's 32 bits."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernellang.callsite import refuse
from kernellang.runtime.narrowing import NARROWER, WHOLE, find_loss, find_loss_between, is_mask
from kernellang.targets import arrays
from kernellang.targets.arrays import Array
from kernellang.tracing.trees import replace_leaves

_LARGEST_ROOT = 2.0**60  # the sum of a few squares past this overflows float32
_LARGE = 2.0**30  # and that of a few fourth powers past this
_HALF_STEP = 2.0**-25  # a value this near 1 becomes 1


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
    return NARROWER.get(name, name)


def narrowed(array: Array, label: str) -> Array:
    """The array in at most 32 bits. It is an error if that loses more than rounding does."""
    if array.dtype.name not in NARROWER:
        return array
    if loss := find_loss(array):
        refuse("bad-argument", f"{label} {loss.text}", loss.advice)
    with np.errstate(under="ignore"):
        return array.astype(NARROWER[array.dtype.name])


def refuse_lost_range(arguments: Mapping[str, Any], read_results: Callable[[], Sequence[Array]]) -> None:
    """A float64 may fit in float32 where its square does not, or vanish unnoticed until its logarithm is taken.

    The results are read only for an argument that is so large, so small or so near 1.
    """
    floats = {name: each for name, each in arguments.items() if "float" in dtype_name(each.dtype)}
    for name in (name for name, each in floats.items() if dtype_name(each.dtype) == "float64"):
        values = arrays.to_numpy(floats[name])
        sizes = np.abs(values[np.isfinite(values) & (values != 0) & (np.abs(values) != 1)])
        odd = sizes[(sizes > _LARGE) | (sizes < 1 / _LARGEST_ROOT) | (np.abs(sizes - 1) < _HALF_STEP)]
        if not odd.size:
            continue
        results = [each for each in read_results() if each.size and "float" in each.dtype.name]
        given, is_tiny = list(map(arrays.to_numpy, floats.values())), np.nanmax(np.abs(values)) < 1 / _LARGEST_ROOT
        tests = [np.isinf, np.isnan] if is_tiny or sizes.max() > _LARGEST_ROOT else [np.isinf]
        advice = "scale it first, or convert it with astype(np.float32) to accept that"
        if any(_has(test, results) and not _has(test, given) for test in tests):
            message = f"argument {name} holds {odd.max():.12g}, and in float32 a result is infinite or NaN"
            refuse("bad-argument", message, advice)
        if is_tiny and not all(each.any() for each in results):
            message = f"argument {name} holds no value above {sizes.max():.3g}, and in float32 a result is zero"
            refuse("bad-argument", message, advice)


def _has(test: Callable[[Array], Any], some: Sequence[Array]) -> bool:
    return any(test(each).any() for each in some)


def refuse_lost_differences(arguments: Mapping[str, Any]) -> None:
    """The start and the end of each event may be far from the next event's, and yet too near one another."""
    large = collections.defaultdict(list)
    for name, argument in arguments.items():
        if dtype_name(argument.dtype) == "float64" and (np.abs(values := arrays.to_numpy(argument)) > WHOLE).any():
            large[values.shape].append((name, values))
    for (first, x), (second, y) in (pair for alike in large.values() for pair in itertools.combinations(alike, 2)):
        if loss := find_loss_between(x, y):
            refuse("bad-argument", f"argument {first} differs from {second} {loss.text}", loss.advice)


def masks_among(arguments: Mapping[str, Any]) -> list[str]:
    """Of those in host memory."""
    hosted = (name for name, each in arguments.items() if arrays.kind_of(each) in ("numpy", "torch", "jax"))
    wide = (name for name in hosted if narrow_name(arguments[name].dtype) == "float32")
    return [name for name in wide if is_mask(arrays.to_numpy(arguments[name]))]


def refuse_narrowed_masks(arguments: Mapping[str, Any], read_results: Callable[[], Sequence[Array]]) -> None:
    """At 16 bits, for a mask that neither the graph nor the sample showed."""
    for name in masks_among(arguments):
        if _has(np.isnan, read_results()) and not _has(np.isnan, list(map(arrays.to_numpy, arguments.values()))):
            message = f"argument {name} holds a value that bfloat16 rounds to an infinity, and a result is NaN"
            refuse("bad-argument", message, "compile with a sample that has such a mask, or without precision=")


def with_scalars_as_arrays(value: Any) -> Any:
    """A copy of the tree in which each NumPy scalar is an array with no dimensions. Its arrays must be plain."""

    def leaf(value: Any, path: str) -> Any:
        arrays.require_plain(value, "an array")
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
    arrays.require_plain(value, f"input {name}")
    if arrays.kind_of(value) is not None:
        return value
    try:
        array = np.asarray(value)
        if isinstance(value, np.generic) or (array.dtype == np.float64 and dtype == np.float32):
            return array  # which narrows as an array does
        if array.dtype.kind in ("biu" if dtype.kind in "biu" and array.size else "biuf"):
            return np.asarray(value, dtype)
    except (ValueError, OverflowError):
        pass
    refuse("bad-argument", f"input {name} is a {type(value).__name__} that is no array of {dtype}", "pass an array")
