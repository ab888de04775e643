"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernellang.frontends.pytorch.rules.table import AtenCall, TorchOperand, axis_of, rule, with_an_axis
from kernellang.frontends.terms import NoRule, Shape, Term, stack

_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min", None: "none"}


@rule("embedding")
def _embedding(
    call: AtenCall, table: Term, ids: Term, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Term:
    """The options concern only the gradient."""
    return table.take(call.index(ids, table.shape[0]), 0)


@rule("index_select")
def _index_select(call: AtenCall, x: Term, dim: int, index: Term) -> Term:
    axis, x = axis_of(dim, x), with_an_axis(x)
    return x.take(call.index(index, x.shape[axis]), axis).reshape(call.shape)


@rule("gather")
def _gather(call: AtenCall, x: Term, dim: int, index: Term, *, sparse_grad: bool) -> Term:
    axis, x = axis_of(dim, x), with_an_axis(x)
    index = with_an_axis(call.index(index, x.shape[axis]))
    return x.op("GatherElements", index, shape=index.shape, axis=axis).reshape(call.shape)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(
    call: AtenCall, x: Term, dim: int, index: Term, source: TorchOperand, *, reduce: str | None = None
) -> Term:
    if not index.size:
        return x
    axis, x = axis_of(dim, x), with_an_axis(x)
    index, source = with_an_axis(call.index(index, x.shape[axis])), call.term(source)
    source = source.slice(dict(enumerate(map(range, index.shape)))) if source.ndim else source.broadcast(index.shape)
    result = x.op("ScatterElements", index, source, shape=x.shape, axis=axis, reduction=_REDUCTIONS[reduce])
    return result.reshape(call.shape)


rule("scatter_add")(lambda call, x, dim, index, source: _scatter(call, x, dim, index, source, reduce="add"))


@rule("scatter_reduce.two")
def _scatter_reduce(
    call: AtenCall, x: Term, dim: int, index: Term, source: Term, reduce: str, *, include_self: bool
) -> Term:
    assert include_self and reduce != "mean", "the decomposition leaves neither"
    return _scatter(call, x, dim, index, source, reduce=reduce)


def _advanced(call: AtenCall, x: Term, indices: Sequence[Term | None]) -> tuple[list[int], Term, list[int]]:
    """The order that brings the indexed axes first, the coordinates in those, and the order of the result's axes.

    As in NumPy, the axes of the indices stand where the indexed axes did if those are adjacent, and else first.
    """
    given = {axis: call.index(each, x.shape[axis], wraps=True) for axis, each in enumerate(indices) if each is not None}
    shape: Shape = np.broadcast_shapes(*(each.shape for each in given.values()))
    coordinates = stack([each.broadcast(shape) for each in given.values()], len(shape))
    others = [axis for axis in range(x.ndim) if axis not in given]
    before = min(given) if max(given) - min(given) < len(given) else 0
    rest = range(len(shape), len(shape) + len(others))
    return [*given, *others], coordinates, [*rest[:before], *range(len(shape)), *rest[before:]]


def _refuse_masks(indices: Sequence[Term | None]) -> None:
    if any(each is not None and each.dtype in (bool, np.uint8) for each in indices):
        raise NoRule("a mask as an index makes a shape depend on data")


@rule("index.Tensor _unsafe_index.Tensor")
def _index(call: AtenCall, x: Term, indices: Sequence[Term | None]) -> Term:
    _refuse_masks(indices)
    (axis, index), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    if not others:
        return x.take(call.index(index, x.shape[axis], wraps=True), axis)
    order, coordinates, result_order = _advanced(call, x, indices)
    x = x.transpose(order)
    shape = (*coordinates.shape[:-1], *x.shape[coordinates.shape[-1] :])
    return x.op("GatherND", coordinates, shape=shape).transpose(result_order)


@rule("index_put _unsafe_index_put")
def _index_put(call: AtenCall, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool) -> Term:
    _refuse_masks(indices)
    if not values.size or not all(each.size for each in indices if each is not None):
        return x
    order, coordinates, result_order = _advanced(call, x, indices)
    x = x.transpose(order)
    shape = (*coordinates.shape[:-1], *x.shape[coordinates.shape[-1] :])
    values = call.term(values).reshape(values.shape[max(values.ndim - len(shape), 0) :])
    values = values.broadcast([shape[axis] for axis in result_order]).transpose(np.argsort(result_order).tolist())
    result = x.op("ScatterND", coordinates, values, shape=x.shape, reduction="add" if accumulate else "none")
    return result.transpose(np.argsort(order).tolist())


@rule("_assert_async _assert_async.msg _assert_scalar")
def _assert(call: AtenCall, holds: Term, message: str = "an assertion fails") -> list[Term]:
    call.forbid(~holds.cast(bool), message)
    return []
