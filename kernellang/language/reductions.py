"""Reductions over the last free dimensions, and the normalisations built on them. Each gives a new SBUF tile."""

from __future__ import annotations

from typing import Any

from kernellang.ir.memory import Shape, View, broadcast
from kernellang.isa.operands import judged, number, read
from kernellang.isa.reductions import fold, trailing_axes
from kernellang.language.elementwise import token
from kernellang.releases import Spelling
from kernellang.tensor.arguments import as_dtype, as_ints
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin, kept_shape

_MEAN_OF_PARTITIONS = Spelling(
    what="nl.mean with axis=0",
    instead="call nisa.tensor_partition_reduce",
    source="the release notes of NKI 0.7",
    since="0.7",
)
_WHOLE_TILE = Spelling(
    what="a reduction of nl over all axes",
    instead="reduce the free axes, and then call nisa.tensor_partition_reduce",
    source="the API reference",
    since=None,
    contested=True,
)


def _start(name: str, x: Any, axis: Any) -> tuple[Builder, View, Shape]:
    builder = begin(name, "vector")
    source = read(builder, "x", x)
    return builder, source, trailing_axes(builder, source, axis)


def _reduce(name: str, function: str, x: Any, axis: Any, dtype: Any, keepdims: bool) -> NkiTensor:
    if isinstance(axis, tuple | list) and isinstance(x, NkiTensor) and as_ints(axis, "an axis") == (*range(x.ndim),):
        builder, axes = begin(name, "gpsimd"), tuple(range(x.ndim))
        source = read(builder, "x", x)
        builder.uses(_WHOLE_TILE)
        message = "axis 0 lies across the partitions, which only NKI's simulator reduces here"
        builder.report("unsupported", message, _WHOLE_TILE.instead, severity="warning")
    else:
        builder, source, axes = _start(name, x, axis)
    shape = kept_shape(source.shape, axes) if keepdims else source.shape[: axes[0]] or (1,)
    result = NkiTensor(shape if len(shape) > 1 else (*shape, 1), dtype or source.dtype)
    fold(builder, result, function, source, axes)
    return result


@token("add")
@memoised
def sum(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The sum over `axis`, an int or a list that ends at the last dimension."""
    return _reduce("nl.sum", "add", x, axis, dtype, keepdims)


@token("multiply")
def prod(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The product over `axis`."""
    return _reduce("nl.prod", "multiply", x, axis, dtype, keepdims)


@token("maximum")
@memoised
def max(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The largest value over `axis`."""
    return _reduce("nl.max", "maximum", x, axis, dtype, keepdims)


@token("minimum")
@memoised
def min(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The smallest value over `axis`."""
    return _reduce("nl.min", "minimum", x, axis, dtype, keepdims)


@token("average")
@memoised
def mean(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The mean over `axis`. It may also be 0 alone, for the mean of the partitions, which keeps that dimension."""
    if as_ints(axis, "an axis") == (0,):
        builder = begin("nl.mean", "gpsimd")
        builder.uses(_MEAN_OF_PARTITIONS)
        source = read(builder, "x", x)
        result = NkiTensor((1, *source.shape[1:]), dtype or source.dtype)
        fold(builder, result, "average", source, (0,))
        return result
    return _reduce("nl.mean", "average", x, axis, dtype, keepdims)


def all(x: NkiTensor, axis: Any, dtype: Any = None) -> NkiTensor:
    """1 where every value over `axis` is nonzero, else 0."""
    return _reduce("nl.all", "logical_and", x, axis, dtype, False)


def _spread(builder: Builder, function: str, source: View, axes: Shape) -> View:
    """The fold, broadcast back to the shape of `source`."""
    return broadcast(
        fold(builder, builder.scratch(kept_shape(source.shape, axes)), function, source, axes), source.shape
    )


def var(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The variance over `axis`. As in NKI, the reduced dimensions are always kept."""
    builder, source, axes = _start("nl.var", x, axis)
    squares = builder.computed(
        source.shape, ("square", ("subtract", 0, 1)), source, _spread(builder, "average", source, axes)
    )
    result = NkiTensor(kept_shape(source.shape, axes), dtype or source.dtype)
    fold(builder, result, "average", squares, axes)
    return result


def softmax(x: NkiTensor, axis: Any = -1, dtype: Any = None) -> NkiTensor:
    """The softmax over `axis`."""
    builder, source, axes = _start("nl.softmax", x, axis)
    powers = builder.computed(
        source.shape, ("exp", ("subtract", 0, 1)), source, _spread(builder, "maximum", source, axes)
    )
    result = NkiTensor(source.shape, dtype or source.dtype)
    builder.map(result, ("divide", 0, 1), powers, _spread(builder, "add", powers, axes))
    return result


def rms_norm(
    x: NkiTensor, w: NkiTensor, axis: Any, n: int, epsilon: float = 1e-06, dtype: Any = None, compute_dtype: Any = None
) -> NkiTensor:
    """`x * w / sqrt(sum(x * x) / n + epsilon)`, with the squares held in `compute_dtype` (default float32)."""
    builder, source, axes = _start("nl.rms_norm", x, axis)
    weight = read(builder, "w", w)
    judged(builder, "nl.rms_norm", {"x": source, "w": weight})
    squares = builder.map(builder.scratch(source.shape, as_dtype(compute_dtype or "float32")), ("square", 0), source)
    sums = builder.reduced("add", squares, axes)
    constants = number(builder, "n", n), number(builder, "epsilon", epsilon)
    factors = builder.computed(sums.shape, ("rsqrt", ("add", ("divide", 0, 1), 2)), sums, *constants)
    result = NkiTensor(source.shape, dtype or source.dtype)
    builder.map(result, ("multiply", ("multiply", 0, 1), 2), source, broadcast(factors, source.shape), weight)
    return result
