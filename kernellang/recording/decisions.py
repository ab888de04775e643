"""What only a run decides about a program's time: the passes of its loops and branches, and what its transfers move."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from kernellang.ir.faults import PATTERN_ADDRESS
from kernellang.ir.memory import SCRATCH, Index, Shape, View, extent
from kernellang.ir.ops import Collective, Copy, Instruction, Loop, Op
from kernellang.targets.arrays import Array


class Moved(NamedTuple):
    """The part of a transfer that took place: a box whose rows lie `row_step` apart.

    `strides` has those of each indexed view of a run-time pattern.
    """

    shape: Shape
    row_step: int = 1
    strides: tuple[Shape, ...] = ()


RunPath: TypeAlias = "tuple[Moved | Passes, ...]"
"""The outcome of each decision of a body, in order."""
Passes: TypeAlias = tuple[tuple[RunPath, int], ...]
"""Of one loop or arm: each path that its body took, and how often."""


@dataclass(frozen=True, eq=False)
class IndexedTransfer:
    """A DMA that may skip rows or has a run-time pattern. `views` are its indexed ones, and `shape` is its largest."""

    ops: list[Op]
    views: list[View]
    shape: Shape
    is_pattern: bool

    @staticmethod
    def of(ops: list[Op]) -> IndexedTransfer | None:
        sides = [view for op in ops if type(op) is Copy for view in (op.dst, op.src) if view.index is not None]
        views = [view for view in sides if view.storage.space is not SCRATCH]
        is_pattern = any(view.storage.name == PATTERN_ADDRESS for op in ops for view in op.writes())
        skipping = [view for view in views if _index(view).skip]
        if len({_index(view).values.offset for view in skipping}) != 1 and not (is_pattern and views):
            return None
        return IndexedTransfer(ops, views, (skipping or views)[0].shape, is_pattern)

    @property
    def watched(self) -> tuple[View, ...]:
        """The indices of each view, without their repeats."""
        return tuple(_distinct(_index(view).values) for view in self.views)

    def outcome(self, indices: Sequence[Array]) -> Moved:
        moved = Moved(self.shape)
        for view, values in zip(self.views, indices, strict=True):
            if _index(view).skip:
                moved = _box(self.shape, (values >= 0) & (values.astype(np.int64) < _index(view).limit))
        if not self.is_pattern:
            return moved
        return moved._replace(
            strides=tuple(self._strides(*each, moved) for each in zip(self.views, indices, strict=True))
        )

    def _strides(self, view: View, addresses: Array, moved: Moved) -> Shape:
        """A pattern's addresses are affine, so the first step along each axis gives its stride."""
        lengths = moved.shape if view.shape == self.shape else view.shape
        steps = [
            int(addresses.take(1, axis).flat[0]) - int(addresses.flat[0]) if min(size, lengths[axis]) > 1 else 0
            for axis, size in enumerate(addresses.shape)
        ]
        return tuple(stride + step * _index(view).scale for stride, step in zip(view.strides, steps, strict=True))

    def as_run(self, moved: Moved) -> list[Op]:
        """Operations that take the time of what was moved. They are not meant to be run."""
        strides = dict(zip(map(id, self.views), moved.strides, strict=False))
        shape = tuple(max(size, 1) for size in moved.shape)  # with nothing to move, it is still issued

        def cut(view: View) -> View:
            if id(view) in strides:
                return _strided(view, shape if view.shape == self.shape else view.shape, strides[id(view)])
            if view.shape == self.shape:
                return _cut(view, shape, moved.row_step)
            if view.size != math.prod(self.shape):
                return view
            if view.shape[0] != self.shape[0]:
                return _cut(view, _filled(view.shape, math.prod(shape)), 1)
            return _cut(view, (shape[0], *_filled(view.shape[1:], math.prod(shape[1:]))), moved.row_step)

        is_whole = not strides and shape == self.shape
        return self.ops if is_whole else [op.copied(op.instruction, cut) for op in self.ops]


@dataclass(frozen=True, eq=False)
class VaryingCollective:
    """One whose chunks have the lengths that its metadata give."""

    ops: list[Op]
    op: Collective

    @property
    def shape(self) -> Shape:
        return (self.op.srcs[0].size,)

    @property
    def watched(self) -> tuple[View, ...]:
        return (self.op.srcs[1],)

    def outcome(self, counts: Sequence[Array]) -> Moved:
        sent = counts[0].max() if self.op.kind == "all_gather_v" else counts[0].sum()
        return Moved((min(int(sent), *self.shape),))

    def as_run(self, moved: Moved) -> list[Op]:
        data = self.op.srcs[0]
        sent = View(data.storage, data.dtype, (max(*moved.shape, 1),), (1,), data.offset)
        shorter = self.op.copied(self.op.instruction, lambda view: sent if view is data else view)
        return [shorter if op is self.op else op for op in self.ops]


@dataclass(frozen=True, eq=False)
class DecidedLoop:
    """A loop or an arm of a branch, whose passes or whose body a run decides."""

    loop: Loop
    body: list[BodyPart]


SizedByRun = IndexedTransfer | VaryingCollective
Decision = SizedByRun | DecidedLoop
BodyPart = Decision | list[Op]


def parts_of(body: Sequence[Op], with_transfers: bool) -> list[BodyPart]:
    """The body as its decisions, and the operations between them. It does not enter functions."""
    parts: list[BodyPart] = []
    for _, grouped in itertools.groupby(body, lambda op: op if type(op) is Loop else op.instruction):
        ops, decision = list(grouped), None
        if type(last := ops[-1]) is Loop:
            inner = parts_of(last.body, with_transfers)
            parts.append(DecidedLoop(last, inner) if last.trips is None or any(decisions_in(inner)) else ops)
            continue
        varying = [op for op in ops if type(op) is Collective and op.varies]
        if with_transfers and varying:
            parts.append(VaryingCollective(ops, varying[0]))
            continue
        if with_transfers and any(map(is_sized_by_run, ops)):
            decision = IndexedTransfer.of(ops)
        parts.append(decision or ops)
    return parts


def decisions_in(parts: Sequence[BodyPart]) -> Iterator[Decision]:
    return (part for part in parts if not isinstance(part, list))


def instruction_of(decision: Decision) -> Instruction:
    return (decision.loop if isinstance(decision, DecidedLoop) else decision.ops[-1]).instruction


def is_sized_by_run(op: Op) -> bool:
    if type(op) is Copy and op.index is not None and op.instruction.engine == "dma":
        return op.index.skip or op.src.storage.name == PATTERN_ADDRESS
    return type(op) is Collective and op.varies


def _index(view: View) -> Index:
    assert view.index is not None
    return view.index


def _distinct(view: View) -> View:
    shape = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
    return View(view.storage, view.dtype, shape, view.strides, view.offset)


def _box(shape: Shape, valid: Array) -> Moved:
    """One with as many rows and about as many elements as are valid. `valid` has size 1 where it does not vary."""
    if valid.all():
        return Moved(shape)
    if not valid.any():
        return Moved((0,) * len(shape))
    sizes, others = list(shape), 1
    *outer, inner = (axis for axis, size in enumerate(valid.shape) if size > 1)
    for axis in outer:
        sizes[axis] = len(np.unique(valid.nonzero()[axis]))
        others *= sizes[axis]
    sizes[inner] = math.ceil(np.count_nonzero(valid) / others)
    rows = valid.nonzero()[0]
    return Moved(tuple(sizes), max(int(rows[-1] - rows[0]) // max(sizes[0] - 1, 1), 1))


def _filled(shape: Shape, count: int) -> Shape:
    """A part of the shape with exactly `count` elements, as wide as it can be in its last axes."""
    sizes: list[int] = []
    for size in reversed(shape):
        sizes.append(math.gcd(size, count) if len(sizes) < len(shape) - 1 else count)
        count //= sizes[-1]
    return tuple(reversed(sizes))


def _cut(view: View, shape: Shape, row_step: int) -> View:
    index = view.index and Index(_cut(view.index.values, shape, row_step), view.index.scale, view.index.limit)
    return View(view.storage, view.dtype, shape, (view.strides[0] * row_step, *view.strides[1:]), view.offset, index)


def _strided(view: View, shape: Shape, strides: Shape) -> View:
    """An ordinary pattern at a run-time offset, which may be anywhere in its tensor."""
    values, (low, high) = _index(view).values, extent(shape, strides)
    offset = View(values.storage, values.dtype, shape, (0,) * len(shape), values.offset)
    places = max(view.storage.nbytes // view.dtype.itemsize - (high - low), 1)
    return View(view.storage, view.dtype, shape, strides, -low, Index(offset, 1, places))
