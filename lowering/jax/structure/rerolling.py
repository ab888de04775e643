"""Turns the unrolled schedule back into loops, so that a target compiles each line of the kernel about once.

    tile0 = copy x[0:128]
    y[0:128] = map tile0 * 2              repeat 2:
    tile1 = copy x[128:256]        ->         tile = copy x[at (0, 128)]
    y[128:256] = map tile1 * 3                y[at (0, 128)] = map tile * (2, 3)

Operations fold when they come from one call stack and differ only in numbers: offsets, slots, immediates and whether
a matmul accumulates. A node lists those numbers for each of its *runs*, the times that the unrolled schedule has it.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernellang.ir import ops
from kernellang.ir.memory import Buffer, View, without_repeats
from kernellang.ir.program import Program
from lowering.jax.structure.tandem_repeats import Folder, Integers
from lowering.jax.structure.variables import EndOfLoop, Forget, SourcePlaces, Tenancy, Variable, assign_variables


@dataclass(eq=False)
class RolledView:
    """A view over all runs. They share the type, shape and strides of `view`; `index` is where its indices lie."""

    view: View
    variable: Variable
    slots: Integers
    offsets: Integers
    index: RolledView | None


@dataclass(eq=False)
class Statement:
    """`runs` has the operation of each run. `sources` are the views among its operands, in the order of its fields."""

    runs: list[Any]
    dst: RolledView | None
    sources: list[RolledView]


@dataclass(eq=False)
class LoopNode:
    """What both kinds of loop have. `gaps` are the positions in the flat schedule at which a pass starts or ends.

    `written` are the variables that the body writes, and `carried` those of them whose contents outlast a pass.
    `sliced` are the variables that it only reads, and in parts.
    """

    body: list[Node]
    gaps: Integers
    written: list[Variable] = field(default_factory=list, init=False)
    carried: list[Variable] = field(default_factory=list, init=False)
    sliced: list[Variable] = field(default_factory=list, init=False)


@dataclass(eq=False)
class RolledLoop(LoopNode):
    """Makes `counts[run]` passes. The runs of its body are all those passes, in order."""

    counts: Integers


@dataclass(eq=False)
class DeviceLoop(LoopNode):
    """A loop of the IR. Its body has the same runs as the loop itself."""

    runs: list[ops.Loop]
    conditions: list[RolledView]


Node = Statement | RolledLoop | DeviceLoop


@dataclass(frozen=True, eq=False)
class Rolled:
    """The body has one run."""

    body: list[Node]
    tenancies: dict[Buffer, Tenancy]


def reroll(program: Program) -> Rolled:
    roller = _Roller(program)
    tokens, starts = roller.fold(iter(enumerate(roller.flat)))
    body, _ = roller.nodes(tokens.tolist(), starts[np.newaxis])
    _split_variables(body)
    for node in walk(body):
        if isinstance(node, LoopNode):
            _note_variables(node)
    return Rolled(body, roller.tenancies)


def walk(body: Sequence[Node]) -> Iterator[Node]:
    """Every node in order, each loop followed by its body."""
    for node in body:
        yield node
        if isinstance(node, LoopNode):
            yield from walk(node.body)


def _parts(op: Any) -> tuple[Hashable, View | None, Sequence[View]]:
    """What must be equal, apart from views, for operations to fold; the destination; and the other views."""
    match type(op):
        case ops.Copy | ops.Sort:
            return None, op.dst, (op.src,)
        case ops.Map:
            kinds = [each.strides if type(each) is ops.Iota else isinstance(each, View) for each in op.operands]
            return (op.expr, op.compute, *kinds), op.dst, op.reads()
        case ops.Matmul:
            return None, op.dst, (op.stationary, op.moving)
        case ops.Reduce:
            return (op.function, op.compute), op.dst, (op.src,)
        case ops.Scan:
            return (op.inner, op.outer, op.reverse_inner, op.reverse_outer), op.dst, op.reads()
        case ops.Loop:
            return op.trips, None, op.conditions
        case ops.Print:
            return None, None, op.values
    assert type(op) is Forget, f"a schedule has no {type(op).__name__}"
    return None, op.dst, ()


class _Roller:
    def __init__(self, program: Program) -> None:
        self._places = SourcePlaces()
        self._folder = Folder()
        self._loop_bodies: dict[int, tuple[list[int], Integers, int]] = {}
        self.flat, self.tenancies = assign_variables(program, self._places)

    def fold(self, positions: Iterator[tuple[int, ops.Op]], loop: int | None = None) -> tuple[Integers, Integers]:
        """Folds the operations up to the end of the schedule, or of the device loop at the position `loop`."""
        tokens, starts, known = [], [], self._folder.known
        end = len(self.flat)
        for position, op in positions:
            if type(op) is EndOfLoop:
                end = position
                break
            details, dst, sources = _parts(op)
            if type(op) is ops.Loop:
                details = (details, self.fold(positions, position)[0].tobytes())
            site = op.instruction.site
            views = sources if dst is None else (dst, *sources)
            key: Hashable = (type(op).__name__, self._places.number(site), details, *map(self._form, views))
            token = known.get(key)
            if token is None:
                token = self._folder.add(key, tuple(each.offset for each in site.stack())[::-1])
            tokens.append(token)
            starts.append(position)
        folded = self._folder.fold(np.array(tokens, np.int64), np.array(starts, np.int64))
        if loop is not None:
            self._loop_bodies[loop] = (folded[0].tolist(), folded[1], end)
        return folded

    def _form(self, view: View) -> Hashable:
        form, index = (self.tenancies[view.storage].variable, view.dtype, view.shape, view.strides), view.index
        return form if index is None else (form, self._form(index.values), index.scale, index.limit, index.skip)

    def nodes(self, tokens: Sequence[int], starts: Integers) -> tuple[list[Node], Integers]:
        """`starts` has a row for each run and a column for each token. Also gives the position after each run."""
        body: list[Node] = []
        ends = np.zeros(len(starts), np.int64)
        for token, column in zip(tokens, starts.T, strict=True):
            if token in self._folder.bodies:
                nodes, ends = self._repeat(token, column)
                body += nodes
                continue
            runs = [self.flat[position] for position in column.tolist()]
            parts = [_parts(op) for op in runs]
            sources = [self._place(views) for views in zip(*(part[2] for part in parts), strict=True)]
            if type(runs[0]) is ops.Loop:
                loop, ends = self._device_loop(runs, sources, column)
                body.append(loop)
            else:
                dst = None if parts[0][1] is None else self._place([part[1] for part in parts])
                body.append(Statement(runs, dst, sources))
                ends = column + 1
        return body, ends

    def _repeat(self, token: int, starts: Integers) -> tuple[list[Node], Integers]:
        passes = [self._folder.passes[token, start] for start in starts.tolist()]
        counts, inner = np.array([len(each) for each in passes]), np.concatenate(passes)
        body, ends = self.nodes(self._folder.bodies[token], inner)
        if len(inner) == len(starts):
            return body, ends
        return [RolledLoop(body, np.concatenate([starts, ends]), counts)], ends[np.cumsum(counts) - 1]

    def _device_loop(
        self, runs: list[Any], conditions: list[RolledView], starts: Integers
    ) -> tuple[DeviceLoop, Integers]:
        tokens, inner, ends = zip(*(self._loop_bodies[start] for start in starts.tolist()), strict=True)
        body, _ = self.nodes(tokens[0], np.stack(inner))
        return DeviceLoop(body, np.concatenate([starts + 1, ends]), runs, conditions), np.array(ends) + 1

    def _place(self, views: Sequence[Any]) -> RolledView:
        first, tenancies = views[0], self.tenancies
        return RolledView(
            first,
            tenancies[first.storage].variable,
            np.array([tenancies[view.storage].slot for view in views]),
            np.array([view.offset for view in views], np.int64),
            first.index and self._place([view.index.values for view in views]),
        )


def places_in(body: Sequence[Node]) -> Iterator[RolledView]:
    for node in walk(body):
        if isinstance(node, DeviceLoop):
            yield from node.conditions
        elif isinstance(node, Statement):
            for place in filter(None, (node.dst, *node.sources)):
                yield from (place,) if place.index is None else (place, place.index)


def _split_variables(body: list[Node]) -> None:
    """Where no place moves between a variable's slots, each slot becomes a variable of its own."""
    uses = collections.defaultdict(list)
    for place in places_in(body):
        uses[place.variable].append(place)
    for variable, places in uses.items():
        if variable.slots == 1 or any(np.ptp(place.slots) for place in places):
            continue
        parts = [Variable(variable.like, variable.external, slots=1) for _ in range(variable.slots)]
        for tenancy in variable.tenants:
            tenancy.variable, tenancy.slot = parts[tenancy.slot], 0
            tenancy.variable.tenants.append(tenancy)
        for place in places:
            place.variable, place.slots = parts[place.slots[0]], np.zeros_like(place.slots)


def _note_variables(nest: LoopNode) -> None:
    written = dict.fromkeys(node.dst.variable for node in walk(nest.body) if isinstance(node, Statement) and node.dst)
    nest.written = list(written)
    nest.carried = [variable for variable in written if variable.lives_across(nest.gaps)]
    in_parts = (place.variable for place in places_in(nest.body) if _is_part(place))
    nest.sliced = [variable for variable in dict.fromkeys(in_parts) if variable not in written]


def _is_part(place: RolledView) -> bool:
    view = place.view
    return view.index is not None or without_repeats(view).size < place.variable.slots * view.storage.size
