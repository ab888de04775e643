"""Loop re-rolling: turns a segment's operations into loops, so that XLA compiles each line of a kernel about once.

    tile0 = copy x[0:128]
    y[0:128] = map tile0 * 2              repeat 2:
    tile1 = copy x[128:256]        ->         tile = copy x[at (0, 128)]
    y[128:256] = map tile1 * 3                y[at (0, 128)] = map tile * (2, 3)

Operations fold when they come from one call stack and differ only in numbers: offsets, slots, immediates and whether
a matmul accumulates. A node lists those numbers for each of its *runs*, the times that the flat list has it.
The body of one of the IR's repeats is one run, whose offsets move with the passes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kernellang.ir import ops
from kernellang.ir.functions import Invocation
from kernellang.ir.memory import Buffer, View, without_repeats
from lowering.jax.structure.flattening import FlatBody, LoopEnd, LoopStart, StackNumbers, operation_parts
from lowering.jax.structure.offsets import Offsets
from lowering.jax.structure.segments import Segment
from lowering.jax.structure.tandem_repeats import Folder, Integers
from lowering.jax.structure.variables import Variable, VariableSlot, allocate, assign_variables

LEAST_SAVING = 4
"""A loop is unrolled unless it spares XLA this many statements, since the loop and its slots take compiling too."""


@dataclass(eq=False)
class RolledView:
    """A view over all runs. They share the type, shape and strides of `view`; `index` is where its indices lie.

    `variable` and `slots` say where the `buffers` lie. They are set once all loops are known.
    """

    view: View
    buffers: list[Buffer]
    offsets: Offsets
    index: RolledView | None
    variable: Variable = field(init=False)
    slots: Integers = field(init=False)


@dataclass(eq=False)
class Statement:
    """`runs` has the operation of each run. `sources` are the views among its operands, in the order of its fields."""

    runs: list[Any]
    dst: RolledView | None
    sources: list[RolledView]
    iotas: list[Offsets]


@dataclass(eq=False)
class LoopNode:
    """What both kinds of loop have. `gaps` are the positions in the flat list at which a pass starts or ends.

    `written` are the variables that the body writes, and `carried` those of them whose contents outlast a pass.
    `sliced` are the variables that it only reads, and in parts.
    """

    body: list[Node]
    gaps: Integers
    written: list[Variable] = field(default_factory=list, init=False)
    carried: list[Variable] = field(default_factory=list, init=False)
    sliced: list[Variable] = field(default_factory=list, init=False)

    @property
    def varies(self) -> bool:
        """Whether its number of passes is known only when it runs."""
        raise NotImplementedError


@dataclass(eq=False)
class RolledLoop(LoopNode):
    """In each of its own runs it goes through the next `counts[run]` runs of its body.

    Where it holds repeats, `passes` says how often each run of the body is executed, and the loop is a level of the
    `Offsets` in it.
    """

    counts: Integers
    passes: Integers | None

    @property
    def lengths(self) -> Integers:
        """How many passes it makes in each of its runs."""
        if self.passes is None:
            return self.counts
        before: Integers = np.append(0, self.passes).cumsum()[np.append(0, self.counts).cumsum()]
        return before[1:] - before[:-1]

    @property
    def varies(self) -> bool:
        return bool(np.ptp(self.lengths))


@dataclass(eq=False)
class DeviceLoop(LoopNode):
    """A loop of the IR. Its body has the same runs as the loop itself."""

    runs: list[ops.Loop]
    conditions: list[RolledView]

    @property
    def varies(self) -> bool:
        return self.runs[0].trips is None


Node = Statement | RolledLoop | DeviceLoop


@dataclass(frozen=True, eq=False)
class Rolled:
    """The body has one run. The occurrences of the segment are the first level of all its `Offsets`."""

    body: list[Node]
    slots: dict[Buffer, VariableSlot]


class _Levels(NamedTuple):
    """For each level and each run: the repeat that it lies in, if any, and the number of that repeat's last pass."""

    repeats: np.ndarray[Any, Any]
    last: Integers


def reroll(segment: Segment, flat: FlatBody) -> Rolled:
    roller = _Roller(segment, flat)
    tokens, starts, _ = roller.fold(iter(enumerate(roller.ops)))
    levels = _Levels(np.array([[None]]), np.array([[segment.passes - 1]]))
    body, _ = roller.nodes(tokens.tolist(), starts[np.newaxis], levels)
    slots = assign_variables(segment, roller.ranges, (place.buffers for place in places_in(body)))
    for place in places_in(body):
        place.variable = slots[place.view.storage].variable
        place.slots = np.array([slots[buffer].number for buffer in place.buffers])
    for node in walk(body):
        if isinstance(node, LoopNode):
            _note_variables(node)
    return Rolled(body, slots)


def walk(body: Sequence[Node]) -> Iterator[Node]:
    """Every node in order, each loop followed by its body."""
    for node in body:
        yield node
        if isinstance(node, LoopNode):
            yield from walk(node.body)


class _Roller:
    def __init__(self, segment: Segment, flat: FlatBody) -> None:
        self._stacks = StackNumbers()
        self._folder = Folder()
        self._flat = flat
        self._loop_bodies: dict[int, tuple[list[int], Integers, int]] = {}
        self._repeats: dict[tuple[int, int], LoopStart] = {}
        self.ops, self.ranges, self._kinds = allocate(segment, flat, self._stacks)

    def fold(self, positions: Iterator[tuple[int, ops.Op]]) -> tuple[Integers, Integers, int]:
        """Folds the operations up to the end of the innermost open loop, and also gives the position of that."""
        tokens, starts, folder = [], [], self._folder
        end = len(self.ops)
        for position, op in positions:
            if type(op) is LoopEnd:
                end = position
                break
            starts.append(position)
            if type(op) is LoopStart and isinstance(op.loop, Invocation):
                body, inner, _ = self.fold(positions)
                tokens.append(folder.add_loop(body, inner, position, op.loop.count))
                self._repeats[tokens[-1], int(inner[0])] = op
                continue
            details, dst, sources = operation_parts(op)
            if type(op) is LoopStart:
                body, inner, last = self.fold(positions)
                details, self._loop_bodies[position] = (details, body.tobytes()), (body.tolist(), inner, last)
            site = op.instruction.site
            views = sources if dst is None else (dst, *sources)
            key: Hashable = (type(op).__name__, self._stacks.number(site), details, *map(self._form, views))
            if key not in folder.known:
                folder.add(key, tuple(each.offset for each in site.stack())[::-1])
            tokens.append(folder.known[key])
        return *folder.fold(np.array(tokens, np.int64), np.array(starts, np.int64)), end

    def _form(self, view: View) -> Hashable:
        form, index = (self._kinds[view.storage], view.dtype, view.shape, view.strides), view.index
        return form if index is None else (form, self._form(index.values), index.scale, index.limit, index.skip)

    def nodes(self, tokens: Sequence[int], starts: Integers, levels: _Levels) -> tuple[list[Node], Integers]:
        """`starts` has a row for each run and a column for each token. Also gives the position after each run."""
        body: list[Node] = []
        ends = np.zeros(len(starts), np.int64)
        for token, column in zip(tokens, starts.T, strict=True):
            if token in self._folder.bodies:
                nodes, ends = self._loop(token, column, levels)
                body += nodes
                continue
            runs: list[Any] = [self.ops[position] for position in column.tolist()]
            _, dsts, operands = zip(*map(operation_parts, runs), strict=True)
            sources = [self._view(views, levels) for views in zip(*operands, strict=True)]
            if type(runs[0]) is LoopStart:
                inner_tokens, inner, lasts = zip(*(self._loop_bodies[start] for start in column.tolist()), strict=True)
                nodes, _ = self.nodes(inner_tokens[0], np.stack(inner), levels)
                body.append(DeviceLoop(nodes, np.concatenate([column + 1, lasts]), [op.loop for op in runs], sources))
                ends = np.array(lasts) + 1
                continue
            given = zip(*(op.operands for op in runs), strict=True) if type(runs[0]) is ops.Map else ()
            iotas = [self._offsets(each, levels, 1) for each in given if type(each[0]) is ops.Iota]
            body.append(Statement(runs, None if dsts[0] is None else self._view(dsts, levels), sources, iotas))
            ends = column + 1
        return body, ends

    def _loop(self, token: int, starts: Integers, levels: _Levels) -> tuple[list[Node], Integers]:
        rows = [self._folder.rows[token, start] for start in starts.tolist()]
        counts, inner = np.array([len(each) for each in rows]), np.concatenate(rows)
        if not len(inner):
            return [], starts
        keys = [(token, start) for start in inner[:, 0].tolist()]
        passes = np.array([self._folder.passes.get(key, 1) for key in keys])
        has_repeats, tokens, count = bool((passes > 1).any()), self._folder.bodies[token], counts[0]
        if not has_repeats and (counts == count).all() and (count - 1) * self._folder.size(token) < LEAST_SAVING:
            unrolled = [self.nodes(tokens, inner[number::count], levels) for number in range(count)]
            return [node for nodes, _ in unrolled for node in nodes], unrolled[-1][1]
        levels = _Levels._make(np.repeat(each, counts, 1) for each in levels)
        if has_repeats:
            repeats = np.array([self._repeats.get(key) for key in keys])
            levels = _Levels(np.vstack([levels.repeats, repeats]), np.vstack([levels.last, passes - 1]))
        body, ends = self.nodes(tokens, inner, levels)
        loop = RolledLoop(body, np.concatenate([starts, ends]), counts, passes if has_repeats else None)
        # A repeat has a `LoopEnd` after its body.
        return [loop], np.where(counts, (ends + (passes > 1))[np.cumsum(counts) - 1], starts)

    def _view(self, views: Sequence[Any], levels: _Levels) -> RolledView:
        first, buffers = views[0], [view.storage for view in views]
        index = first.index and self._view([view.index.values for view in views], levels)
        return RolledView(first, buffers, self._offsets(views, levels, first.dtype.itemsize), index)

    def _offsets(self, operands: Sequence[View | ops.Iota], levels: _Levels, unit: int) -> Offsets:
        steps = np.zeros_like(levels.last)
        for run, operand in enumerate(operands):
            if motion := self._flat.motion(operand):
                steps[:, run] = [motion.get(repeat, 0) // unit for repeat in levels.repeats[:, run]]
        return Offsets(np.array([each.offset for each in operands], np.int64), steps * (levels.last > 0), levels.last)


def places_in(body: Sequence[Node]) -> Iterator[RolledView]:
    for node in walk(body):
        if isinstance(node, DeviceLoop):
            yield from node.conditions
        elif isinstance(node, Statement):
            for place in filter(None, (node.dst, *node.sources)):
                yield from (place,) if place.index is None else (place, place.index)


def _note_variables(nest: LoopNode) -> None:
    written = dict.fromkeys(node.dst.variable for node in walk(nest.body) if isinstance(node, Statement) and node.dst)
    nest.written = list(written)
    nest.carried = [variable for variable in written if variable.lives_across(nest.gaps)]
    in_parts = (place.variable for place in places_in(nest.body) if _is_part(place))
    nest.sliced = [variable for variable in dict.fromkeys(in_parts) if variable not in written]


def _is_part(place: RolledView) -> bool:
    view = place.view
    return view.index is not None or without_repeats(view).size < place.variable.slots * view.storage.size
