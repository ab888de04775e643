"""Reductions, scans and sorting"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

import stdlib_kernels as kernels
from lowering.graph.builder import in_words
from lowering.graph.operators.arrays import apply, checked, flipped, is_float, pad, where, widened
from lowering.graph.operators.table import Ints, Operation, axes_of, axis_of, one_int, rule
from lowering.graph.values import Value

Axes = tuple[int, ...]


def _fold(op: str, x: Value, axes: Axes) -> Value:
    return x.graph.reduce(op, x, axes, keepdims=True)


def mean(x: Value, axes: Axes) -> Value:
    if is_float(x) and x.ndim == 4 and set(axes) == {2, 3} and x.size and min(x.shape[2:]) > 1:
        # Pooling sums in the layout that a convolution leaves.
        return x.graph.call(kernels.average_pool, x, x.shape[2:], like=((*x.shape[:2], 1, 1), x.dtype))
    if is_float(x):
        return _fold("mean", x, axes)
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return (checked(lambda x: _fold("sum", x, axes), in_words(x)) / count).astype(x.dtype)


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    top = _fold("max", x, axes)
    shift = where(apply("abs", top) < math.inf, top, 0)
    return apply("log", _fold("sum", apply("exp", x - shift), axes)) + shift


def _exact(function: Callable[[Value, Axes], Value]) -> Callable[[Value, Axes], Value]:
    return lambda x, axes: checked(lambda x: function(x, axes), x)


def _in_floats(function: Callable[[Value, Axes], Value]) -> Callable[[Value, Axes], Value]:
    return lambda x, axes: function(widened(x), axes).astype(x.dtype)


def _sum_of_squares(x: Value, axes: Axes) -> Value:
    wide = widened(x) if is_float(x) else x
    return _fold("sum", wide * wide, axes).astype(x.dtype)


_REDUCTIONS: dict[str, Callable[[Value, Axes], Value]] = {
    "ReduceSum": _exact(lambda x, axes: _fold("sum", x, axes)),
    "ReduceProd": _exact(lambda x, axes: _fold("prod", x, axes)),
    "ReduceMean": mean,
    "ReduceMax": lambda x, axes: _fold("max", x, axes),
    "ReduceMin": lambda x, axes: _fold("min", x, axes),
    "ReduceL1": _exact(lambda x, axes: _fold("sum", apply("abs", x), axes)),
    "ReduceSumSquare": _exact(_sum_of_squares),
    "ReduceL2": _in_floats(lambda x, axes: apply("sqrt", _sum_of_squares(x, axes))),
    "ReduceLogSum": _in_floats(lambda x, axes: apply("log", _fold("sum", x, axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def _enter(name: str, function: Callable[[Value, Axes], Value]) -> None:
    @rule(name)
    def reduce(
        op: Operation, x: Value, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = () if axes is None else axes_of(axes, x.ndim)
        chosen = chosen if chosen or noop_with_empty_axes else tuple(range(x.ndim))
        result = function(x, chosen)
        return result if keepdims else result.reshape([n for axis, n in enumerate(x.shape) if axis not in chosen])


for _row in _REDUCTIONS.items():
    _enter(*_row)


def argmax(x: Value, axis: int) -> Value:
    """int32, with the axis kept."""
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} is empty")
    rows = x if x.ndim > 1 else x[None]
    shape = rows.along(axis - x.ndim, 0).shape
    places = x.graph.call(kernels.argmax, rows, axis + rows.ndim - x.ndim, like=(shape, np.int32))
    return places.reshape(x.along(axis, slice(1)).shape)


@rule("ArgMax")
def arg_max(op: Operation, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    places = x.shape[axis] - 1 - argmax(flipped(x, axis), axis) if select_last_index else argmax(x, axis)
    return (places if keepdims else places.along(axis, 0)).astype(np.int64)


@rule("ArgMin")
def arg_min(op: Operation, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    x = x.astype(np.uint32) if x.dtype == np.uint64 and x.data is None else x  # or no inverse would fit
    reversed_order = -x if is_float(x) else ~x  # negating the lowest integer would overflow
    return arg_max(op, reversed_order, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@rule("TopK")
def top_k(
    op: Operation, x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    count, axis = one_int(k, "k"), axis_of(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, for an axis of {x.shape[axis]}")
    like = [(x.along(axis, slice(count)).shape, dtype) for dtype in (x.dtype, np.int32)]
    values, places = op.graph.call_several(kernels.top_k, x, count, axis, like=like, largest=bool(largest))
    return values, places.astype(np.int64)


def _shifted(x: Value, axis: int, places: int, filler: int) -> Value:
    return pad(x, [(places, -places) if each == axis else (0, 0) for each in range(x.ndim)], filler)


def _scan(x: Value, axis: Value, exclusive: int, reverse: int, start: int, run: Callable[[Value, int], Value]) -> Value:
    along = axis_of(one_int(axis, "axis"), x.ndim)
    if not x.size:
        return x
    x = flipped(x, along) if reverse else x
    result = checked(lambda x: run(x, along), _shifted(x, along, 1, start) if exclusive else x)
    return flipped(result, along) if reverse else result


@rule("CumSum")
def cum_sum(op: Operation, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    def run(x: Value, axis: int) -> Value:
        terms = in_words(x)
        return op.graph.call(kernels.cumsum, terms, axis, like=(x.shape, terms.dtype)).astype(x.dtype)

    return _scan(x, axis, exclusive, reverse, 0, run)


@rule("CumProd")
def cum_prod(op: Operation, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    def run(x: Value, axis: int) -> Value:
        products = widened(x) if is_float(x) else x
        for doubling in range((x.shape[axis] - 1).bit_length()):
            products = products * _shifted(products, axis, 1 << doubling, 1)
        return products.astype(x.dtype)

    return _scan(x, axis, exclusive, reverse, 1, run)
