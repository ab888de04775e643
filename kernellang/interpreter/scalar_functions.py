"""The scalar functions that NumPy computes directly. Each is called as `function(*arguments, out)`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernellang.interpreter.formats import Array

_UFUNCS = (
    "add subtract multiply divide power fmod mod equal not_equal less less_equal greater greater_equal "
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift "
    "negative abs sign floor ceil trunc square reciprocal sqrt exp log log1p sin cos tan arctan tanh"
)


def _where(condition: Array, chosen: Array, other: Array, out: Array) -> None:
    out[...] = np.where(condition, chosen, other)


def _erf(values: Array, out: Array) -> None:
    from scipy.special import erf

    erf(values, out)


def _with_out_keyword(ufunc: np.ufunc) -> Callable[[Array, Array, Array], object]:
    return lambda left, right, out: ufunc(left, right, out=out)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNCS.split()},
    "maximum": _with_out_keyword(np.maximum),
    "minimum": _with_out_keyword(np.minimum),
    "where": _where,
    "erf": _erf,
}

REDUCERS = {
    name: getattr(np, name).reduce
    for name in ("add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
}


@functools.lru_cache(maxsize=64)
def iota(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    grids = np.indices(shape, sparse=True)
    terms = (grid * stride for grid, stride in zip(grids, strides, strict=True) if stride)
    return np.asarray(sum(terms)).astype(np.int32)


def largest_positions(out: Array, values: Array) -> None:
    """Each value becomes one sortable integer together with its position, so no stable sort is needed."""
    count, length = out.shape[1], values.shape[1]
    bits = (np.where(np.isnan(values), np.float32(-np.inf), values) + np.float32(0)).view(np.int32)
    keys = ~(bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(length)
    if count < length:
        keys.partition(count - 1)
    out[...] = np.sort(keys[:, :count]) & 0xFFFFFFFF
