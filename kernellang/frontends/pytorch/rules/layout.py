"""The operators that make constants or only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernellang.frontends.jaxpr.layout import RULES as JAX_RULES
from kernellang.frontends.pytorch.rules.table import AtenCall, TorchOperand, axis_of, resized, rule
from kernellang.frontends.terms import NoRule, Term, concatenate, unstack

# The converter broadcasts a result to torch's shape.
rule("alias detach clone lift_fresh lift_fresh_copy")(lambda call, x: x)
rule("expand")(lambda call, x, size: x)
rule("full full_like fill.Scalar fill.Tensor")(lambda call, like, value, *, dtype=None: call.term(value))
rule("scalar_tensor")(lambda call, value, *, dtype: call.term(value))
rule("empty.memory_format empty_like empty_strided empty_permuted")(lambda call, *sizes, dtype: call.term(0))
rule("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")(lambda call, x, *sizes: x.reshape(call.shape))
rule("permute")(lambda call, x, dims: x.transpose([axis_of(dim, x) for dim in dims]))
rule("t")(lambda call, x: x.transpose(range(x.ndim)[::-1]))
rule("unbind.int")(lambda call, x, dim: unstack(x, axis_of(dim, x)))
rule("split_with_sizes")(lambda call, x, sizes, dim: JAX_RULES["split"](x, sizes=sizes, axis=axis_of(dim, x)))
rule("triu")(lambda call, x, diagonal: x.op("Trilu", call.term(diagonal, np.int64), shape=x.shape, upper=1))
rule("tril")(lambda call, x, diagonal: x.op("Trilu", call.term(diagonal, np.int64), shape=x.shape, upper=0))


@rule("transpose.int")
def _transpose(call: AtenCall, x: Term, first: int, second: int) -> Term:
    swapped = {axis_of(first, x): axis_of(second, x), axis_of(second, x): axis_of(first, x)}
    return x.transpose([swapped.get(axis, axis) for axis in range(x.ndim)])


@rule("flip")
def _flip(call: AtenCall, x: Term, dims: Sequence[int]) -> Any:
    return JAX_RULES["rev"](x, dimensions=[axis_of(dim, x) for dim in dims if x.ndim])


@rule("slice.Tensor")
def _slice(call: AtenCall, x: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    return x.slice({axis_of(dim, x): range(x.shape[dim])[start:end:step]})


@rule("select.int")
def _select(call: AtenCall, x: Term, dim: int, index: int | Term) -> Term:
    return x.take(call.term(index, np.int64), axis_of(dim, x))


@rule("cat")
def _cat(call: AtenCall, parts: Sequence[Term], dim: int) -> Term:
    return concatenate([call.term(part) for part in parts if part.size], dim % len(call.shape))


@rule("repeat")
def _repeat(call: AtenCall, x: Term, repeats: Sequence[int]) -> Any:
    return JAX_RULES["tile"](x.reshape((*[1] * (len(repeats) - x.ndim), *x.shape)), reps=repeats)


@rule("slice_scatter")
def _slice_scatter(call: AtenCall, x: Term, new: Term, dim: int, start: int | None, end: int | None, step: int) -> Term:
    axis, size = axis_of(dim, x), x.shape[dim]
    cut = range(size)[start:end:step]
    if not cut:
        return x
    new = call.term(new).broadcast(resized(x.shape, axis, len(cut)))
    if step == 1:
        return concatenate([x.slice({axis: range(cut.start)}), new, x.slice({axis: range(cut.stop, size)})], axis)
    sources = np.arange(size)
    sources[cut] = size + np.arange(len(cut))
    return concatenate([x, new], axis).take(call.writer.constant(sources), axis)


@rule("select_scatter")
def _select_scatter(call: AtenCall, x: Term, new: Term, dim: int, index: int) -> Term:
    axis, start = axis_of(dim, x), index % x.shape[dim]
    return _slice_scatter(call, x, new.reshape(resized(x.shape, axis, 1)), axis, start, start + 1, 1)


def _edges(x: Term, widths: Sequence[int]) -> list[tuple[int, int]]:
    """torch lists them from the last axis backwards."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return [*[(0, 0)] * (x.ndim - len(pairs)), *reversed(pairs)]


@rule("constant_pad_nd")
def _pad(call: AtenCall, x: Term, widths: Sequence[int], value: TorchOperand) -> Term:
    return x.pad(call.term(value), [(*edges, 0) for edges in _edges(x, widths)])


def _border(kind: str, mode: str) -> None:
    @rule(" ".join(f"{kind}_pad{rank}d" for rank in (1, 2, 3)))
    def pad(call: AtenCall, x: Term, widths: Sequence[int]) -> Term:
        """torch crops after it pads."""
        edges = _edges(x, widths)
        grown = np.maximum(edges, 0)
        padded = x.op("Pad", grown.T.ravel().tolist(), shape=(grown.sum(1) + x.shape).tolist(), mode=mode)
        return padded.pad(0, [(min(low, 0), min(high, 0), 0) for low, high in edges])


_border("reflection", "reflect")
_border("replication", "edge")


def _addresses(sizes: Sequence[int], strides: Sequence[int], offset: int) -> Any:
    steps = (np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True))
    return np.asarray(sum(np.ix_(*steps), offset))


def _elements(call: AtenCall, sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Term:
    """Which elements of the first operand a view of its memory shows."""
    base = call.samples[0]
    own = _addresses(base.shape, base.stride(), base.storage_offset()).ravel()
    wanted = _addresses(sizes, strides, base.storage_offset() if offset is None else offset)
    numbers = np.full(max(own.max(), wanted.max()) + 1, -1)
    numbers[own] = np.arange(own.size)
    if (numbers[wanted] < 0).any():
        raise NoRule("it reaches memory outside its operand")
    return call.writer.constant(numbers[wanted])


@rule("as_strided")
def _as_strided(call: AtenCall, x: Term, sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Term:
    return x.reshape((x.size,)).take(_elements(call, sizes, strides, offset), 0)


@rule("as_strided_scatter")
def _as_strided_scatter(
    call: AtenCall, x: Term, new: Term, sizes: Sequence[int], strides: Sequence[int], offset: int | None
) -> Term:
    if not new.size:
        return x
    places, flat = _elements(call, sizes, strides, offset).reshape((new.size,)), x.reshape((x.size,))
    return flat.op("ScatterElements", places, call.term(new).reshape((new.size,)), shape=flat.shape).reshape(x.shape)


@rule("unfold")
def _unfold(call: AtenCall, x: Term, dim: int, size: int, step: int) -> Term:
    if not x.ndim:
        return x
    axis = axis_of(dim, x)
    windows = x.take(call.writer.constant(_addresses((call.shape[axis], size), (step, 1), 0)), axis)
    return windows.transpose([*(each for each in range(windows.ndim) if each != axis + 1), axis + 1])


@rule("diagonal")
def _diagonal(call: AtenCall, x: Term, offset: int, dim1: int, dim2: int) -> Term:
    axes = axis_of(dim1, x), axis_of(dim2, x)
    rows, columns = (x.shape[axis] for axis in axes)
    x = x.transpose([*itertools.filterfalse(axes.__contains__, range(x.ndim)), *axes])
    places = _addresses(call.shape[-1:], [columns + 1], offset if offset >= 0 else -offset * columns)
    return x.reshape((*x.shape[:-2], rows * columns)).take(call.writer.constant(places), x.ndim - 2)
