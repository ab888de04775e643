"""Layout assignment: the order of each edge's axes in memory, chosen so that kernels need not transpose their loads.

    t = matmul(x, w1)   t: ((128:512), (512:1))               t: ((128:1), (512:128))
    y = matmul(t, w2)   (transposes each tile of t)    ->     (the contracted axis lies on the partitions)

A kernel puts an edge's contiguous axis along the free dimension, and the others on the partitions. Edges are settled
from the last back, each by the wishes of the launches that read and write it. The model's inputs and outputs, and what
is changed in place, are row-major.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import numpy as np

import stdlib_kernels as library
from kernellang.ir.memory import row_major
from lowering.graph.hints import HintChoices
from lowering.graph.launches import Launch, matrix_operands
from lowering.graph.splice import UserKernel
from lowering.graph.values import Tensor, Value
from stdlib_kernels.views import fastest_axis


class Layouts:
    def __init__(self) -> None:
        self.orders: dict[Tensor, tuple[int, ...]] = {}

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape of its buffer."""
        return tuple(tensor.shape[axis] for axis in self.orders.get(tensor, range(len(tensor.shape)))) or (1,)

    def stored(self, value: Value) -> Value:
        """The view, with the strides that it has in memory."""
        found = self.strided(value)
        assert found is not None, "every view that a launch takes is allowed for"
        return found

    def strided(self, value: Value) -> Value | None:
        """As `stored`, or None for a reshape that only passes data on, and that the chosen order does not allow."""
        order = self.orders.get(value.tensor)
        return value if order is None else _under(value, order)


def plan_layouts(launches: Sequence[Launch], row_major_only: Collection[Tensor], choices: HintChoices) -> Layouts:
    layouts, fixed = Layouts(), set(row_major_only)
    wishes: dict[Tensor, list[tuple[Value, int | None]]] = collections.defaultdict(list)
    for launch in launches:
        if launch.updates or isinstance(launch.kernel, UserKernel):
            whole = [value for name, value in launch.named_reads() if name in launch.updates or not launch.updates]
            fixed.update(launch.results(), (value.tensor for value in whole))
    for launch in reversed(launches):
        for out in launch.outs:
            uses = [(out, _wish(launch, "out", out, None)), *wishes.pop(out.tensor, ())]
            if out.tensor in choices.orders:
                layouts.orders[out.tensor] = _hinted(out.tensor, uses, out.tensor in fixed, choices)
            elif out.tensor not in fixed:
                layouts.orders[out.tensor] = _best(out.tensor, uses)
        for name, value in launch.named_reads():
            wishes[value.tensor].append((value, wished_axis(launch, name, value, layouts)))
    for tensor, view in choices.orders.items():
        if tensor not in layouts.orders and not view.is_whole:
            choices.unmet(tensor, "it is an input, or is changed in place, and so is row-major")
    return layouts


def wished_axis(launch: Launch, name: str, value: Value, layouts: Layouts) -> int | None:
    """The axis of that argument which the kernel loads best if it is the contiguous one."""
    return _wish(launch, name, value, layouts.stored(launch.outs[0]) if launch.outs else None)


def _wish(launch: Launch, name: str, value: Value, out: Value | None) -> int | None:
    kernel, operands = launch.kernel, matrix_operands(launch)
    axis: int | None = -1
    if name in operands:
        axis = operands[name]
    elif kernel in (library.rowwise, library.softmax):
        axis = launch.arguments.get("axis", -1)
    elif kernel in (library.elementwise, library.copy) or name == "extras":
        axis = None if out is None else fastest_axis(out.shape, out.strides)
    elif name == "out" and kernel in (library.matmul, library.reduce):
        axis = None
    if axis is None or not -value.ndim <= axis < value.ndim or value.shape[axis] == 1 or not value.strides[axis]:
        return None
    return axis % value.ndim


def _under(value: Value, order: Sequence[int]) -> Value | None:
    shape = value.tensor.shape
    strides = row_major(tuple(shape[axis] for axis in order))
    return value.through(Value(value.tensor, shape, tuple(strides[place] for place in np.argsort(order)), 0))


def _best(tensor: Tensor, uses: Sequence[tuple[Value, int | None]]) -> tuple[int, ...]:
    """Of row-major order and the orders that bring one axis last, that under which the least is transposed."""
    axes = tuple(range(len(tensor.shape)))
    candidates = [axes]
    for axis in axes[:-1]:
        if tensor.shape[axis] > 1:
            candidates += [(*axes[:axis], *axes[axis + 1 :], axis), (*axes[axis + 1 :], *axes[: axis + 1])]

    def transposed(order: tuple[int, ...]) -> float:
        total = 0
        for value, axis in uses:
            if (stored := _under(value, order)) is None:
                return np.inf
            total += value.size * (axis not in (None, fastest_axis(stored.shape, stored.strides)))
        return total

    return axes if not transposed(axes) else min(dict.fromkeys(candidates), key=transposed)


def _hinted(
    tensor: Tensor, uses: Sequence[tuple[Value, int | None]], fixed: bool, choices: HintChoices
) -> tuple[int, ...]:
    """The order of the tensor's axes under which the hint's view, which may split and merge them, is contiguous."""
    view, strides = choices.orders[tensor], row_major(tensor.shape)

    def place(axis: int) -> tuple[int, int]:
        reaches = zip(view.shape, map(abs, view.strides), strict=True)
        within = [at for at, (size, stride) in enumerate(reaches) if size > 1 and strides[axis] < size * stride]
        return min(within, key=lambda at: abs(view.strides[at]), default=-1), axis

    order = tuple(sorted(range(len(strides)), key=place))
    stored = _under(view, order)
    if stored is None or not stored.is_whole:
        choices.unmet(tensor, "the result is a view of another node's, whose axes cannot be put in that order")
    if fixed and not view.is_whole:
        choices.unmet(tensor, "it is an output, or is changed in place, and so is row-major")
    if any(_under(value, order) is None for value, _ in uses):
        choices.unmet(tensor, "a later reshape of it would need a copy in that order")
    return order
