"""Reductions within a tile, over the passes of a loop and over a launch's cores, and the functions built on them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir import dtypes
from kernellang.ir.memory import Shape
from kernellang.older import assignment
from kernellang.older.boxes import conditions_of
from kernellang.older.creation import full
from kernellang.older.declaration import Declaration
from kernellang.older.elementwise import accumulate, binary_call, broadcast, operator_name
from kernellang.older.emission import OlderCall, in_sbuf, into_sbuf
from kernellang.older.instance import current_instance
from kernellang.older.tensor import OlderTensor, as_tile
from kernellang.tensor.arguments import as_axis, as_ints
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail

_IDENTITIES = {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf, "logical_and": 1, "logical_or": 0}


def _axes(name: str, tile: OlderTensor, axis: Any) -> Shape:
    axes = tuple(sorted({as_axis(each, tile.ndim, "axis") for each in as_ints(axis, "an axis")}))
    if not axes or 0 in axes:
        advice = "transpose first, multiply by a column of ones, or use nisa.tensor_partition_reduce"
        fail("illegal-operand", f"{name} reduces free axes, and axis 0 lies across the partitions", advice)
    return axes


def _last(view: NkiTensor, axes: Shape) -> tuple[NkiTensor, list[int]]:
    """The view with those axes moved to the end, and their new numbers."""
    order = [axis for axis in range(view.ndim) if axis not in axes] + list(axes)
    return view if order == sorted(order) else view.permute(order), list(range(view.ndim - len(axes), view.ndim))


def _reduction(
    name: str, tile: OlderTensor, axes: Shape, mask: Any, keepdims: bool, run: Callable[..., Any]
) -> OlderCall:
    call = OlderCall(name, tile.shape, mask, lambda dst, view: run(dst, *_last(view, axes)), tile)
    follows = [None if axis in axes else axis for axis in range(tile.ndim) if keepdims or axis not in axes]
    follows += [None] * (len(follows) < 2)
    call.result = tuple(1 if axis is None else tile.shape[axis] for axis in follows), follows
    return call


def reduce(
    name: str, function: str, x: Any, axis: Any, dtype: Any, mask: Any, keepdims: bool, negate: bool = False
) -> OlderTensor:
    """Elements that the mask hides stay out of the result."""
    tile = as_tile(x, "x")
    axes = _axes(name, tile, axis)

    def run(dst: NkiTensor, view: NkiTensor, last: list[int]) -> None:
        nisa.tensor_reduce(dst, getattr(nl, function), view, last, negate)

    call = _padded(function, tile, mask, lambda tile, mask: _reduction(name, tile, axes, mask, keepdims, run))
    is_count = function == "add" and tile.element is dtypes.bool_
    return call.value(dtypes.int32 if is_count else tile.element, dtype)


def _padded(function: str, tile: OlderTensor, mask: Any, make: Callable[[OlderTensor, Any], OlderCall]) -> OlderCall:
    """Where the mask cuts the elements of one result apart, the hidden ones are replaced by the identity."""
    call = make(tile, mask)
    if call.boxes is None or function not in _IDENTITIES or not call.splits_results():
        return call
    padded = full(tile.shape, _IDENTITIES[function], dtypes.float32)
    assignment.copy(call.name, padded, tile, call.conditions)
    return make(padded, [each.moved(call.result[1] or (), tile.shape) for each in call.kept()])


def reducing(name: str, function: str) -> Callable[..., OlderTensor]:
    def reduction(
        x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False, **kwargs: Any
    ) -> OlderTensor:
        return reduce(f"nl.{name}", function, x, axis, dtype, mask, keepdims)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = f"Folds the free axes `axis` with nl.{function}."
    reduction.operator = function  # type: ignore[attr-defined]
    return reduction


def all(x: Any, axis: Any, *, dtype: Any = bool, mask: Any = None, **kwargs: Any) -> OlderTensor:
    """Whether every element along the free axes `axis` is nonzero."""
    return reduce("nl.all", "logical_and", x, axis, dtype, mask, False)


def _composite(function: Any, x: Any, axis: Any, dtype: Any, mask: Any, keepdims: bool) -> OlderTensor:
    name, tile = f"nl.{function.__name__}", as_tile(x, "x")
    call = _reduction(name, tile, _axes(name, tile, axis), mask, keepdims, lambda dtype, *rest: function(*rest, dtype))
    call.makes_tile = True
    return call.value(tile.element if tile.element.kind == "float" else dtypes.float32, dtype)


def mean(
    x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False, **kwargs: Any
) -> OlderTensor:
    """The mean over the free axes `axis`."""
    return _composite(nl.mean, x, axis, dtype, mask, keepdims)


def var(
    x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False, **kwargs: Any
) -> OlderTensor:
    """The variance over the free axes `axis`."""
    return _composite(nl.var, x, axis, dtype, mask, keepdims)


def _normalised(name: str, axis: Any, mask: Any, run: Callable[..., NkiTensor], *tiles: OlderTensor) -> OlderCall:
    shape, operands = broadcast(name, tiles)
    axes = _axes(name, operands[0], axis)
    call = OlderCall(name, shape, mask, lambda dtype, *views: run(*views, list(axes), dtype), *operands)
    call.makes_tile, call.whole_axes = True, axes
    return call


def softmax(
    x: Any, axis: Any, *, dtype: Any = None, compute_dtype: Any = None, mask: Any = None, **kwargs: Any
) -> OlderTensor:
    """The softmax over the last free axes, which `axis` lists."""
    tile = as_tile(x, "x")
    return _normalised("nl.softmax", axis, mask, nl.softmax, tile).value(
        tile.element, compute_dtype if dtype is None else dtype
    )


def rms_norm(
    x: Any,
    w: Any,
    axis: Any,
    n: int,
    epsilon: float = 1e-06,
    *,
    dtype: Any = None,
    compute_dtype: Any = None,
    mask: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """`x * w / sqrt(sum(x * x) / n + epsilon)`."""

    def run(x: NkiTensor, w: NkiTensor, axes: list[int], dtype: Any) -> NkiTensor:
        return nl.rms_norm(x, w, axes, n, epsilon, dtype)

    tile = as_tile(x, "x")
    call = _normalised("nl.rms_norm", axis, mask, run, tile, as_tile(w, "w"))
    return call.value(tile.element, compute_dtype if dtype is None else dtype)


def tensor_reduce(
    op: Any,
    data: Any,
    axis: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    negate: bool = False,
    keepdims: bool = False,
    **kwargs: Any,
) -> OlderTensor:
    """Folds the free axes `axis` with `op`."""
    return reduce("nisa.tensor_reduce", operator_name(op), data, axis, dtype, mask, keepdims, negate)


def tensor_partition_reduce(op: Any, data: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """Folds the partitions into one."""
    tile, function = as_tile(data, "data"), operator_name(op)

    def run(dst: NkiTensor, view: NkiTensor) -> None:
        nisa.tensor_partition_reduce(dst, getattr(nl, function), in_sbuf(view))

    def make(tile: OlderTensor, mask: Any) -> OlderCall:
        call = OlderCall("nisa.tensor_partition_reduce", tile.shape, mask, run, tile)
        call.result = (1, *tile.shape[1:]), (None, *range(1, tile.ndim))
        return into_sbuf(call)

    return _padded(function, tile, mask, make).value(tile.element, dtype)


@dataclass
class _LoopReduction:
    """What a line that calls `loop_reduce` last gave its `variable`, and the loop indices at which it starts anew."""

    variable: str | None
    total: Declaration | None = None
    first: Shape | None = None
    is_assigned: bool = False


def loop_reduce(
    x: Any, op: Any, loop_indices: Any, *, dtype: Any = None, mask: Any = None, **kwargs: Any
) -> OlderTensor:
    """`t[key] = loop_reduce(x, op, ...)` is `t[key] = op(t[key], x)`, and just `x` where nothing is written yet.

    `t = loop_reduce(x, op, ...)` does the same with the tile that `t` named before.
    """
    name, function, tile = "nl.loop_reduce", operator_name(op), as_tile(x, "x")
    if function not in ("add", "maximum", "minimum"):
        fail("illegal-operand", f"{name} cannot take nl.{function}", "use np.add, np.max or np.min")
    instance, conditions = current_instance(name), conditions_of(mask, tile.shape) + assignment.kept_of(tile)
    site, indices = instance.site(), as_ints(loop_indices, "a loop index")
    line = instance.reductions.get(site) or instance.reductions.setdefault(site, _LoopReduction(site.variable()))
    before = sys._getframe(2).f_locals.get(line.variable)  # past the check of the call
    is_own = type(before) is OlderTensor and before.declaration is line.total

    def fold_into(dst: OlderTensor) -> None:
        line.is_assigned = True
        accumulate(name, function, dst, tile, conditions)

    if type(before) is not OlderTensor or (is_own and (line.is_assigned or indices == line.first)):
        call = OlderCall(name, tile.shape, list(conditions), nisa.tensor_copy, tile)
        call.fold_into, line.first = fold_into, indices
        result = call.value(tile.element, dtype)
    else:
        before.declaration.made_in, line.first = None, line.first if is_own else None
        if is_own or conditions:
            accumulate(name, function, result := before, tile, conditions)
        else:
            call, dtype_of_both = binary_call(name, function, before, tile, None)
            result = call.value(dtype_of_both, dtype)
    result.declaration.made_in, line.total, line.is_assigned = None, result.declaration, False
    return result


def all_reduce(
    x: Any, op: Any, program_axes: Any, *, dtype: Any = None, mask: Any = None, **kwargs: Any
) -> OlderTensor:
    """Folds a tile over the instances along those axes of the launch grid, which must run on different cores."""
    tile, function, instance = as_tile(x, "x"), operator_name(op), current_instance("nl.all_reduce")
    axes = {as_axis(axis, len(instance.grid), "program_axes") for axis in as_ints(program_axes, "an axis")}
    cores = instance.builder.launch.cores if instance.cores_axis in axes else 1
    if math.prod(instance.grid[axis] for axis in axes) != cores:
        advice = "launch that axis as nl.nc(2), or sum in a loop within one instance"
        fail("unsupported", "nl.all_reduce cannot join instances that run in turn on one core", advice)

    def run(dst: NkiTensor, view: NkiTensor) -> None:
        core, total = nl.program_id(0), in_sbuf(view)
        own = total
        for step in range(1, cores):
            nisa.sendrecv(
                own, other := NkiTensor(own.shape, own.dtype), (core + step) % cores, (core - step) % cores, step
            )
            total = getattr(nl, function)(total, other, dst.dtype if step == cores - 1 else dtypes.float32)
        nisa.tensor_copy(dst, total)

    return OlderCall("nl.all_reduce", tile.shape, mask, run, tile).value(tile.element, dtype)
