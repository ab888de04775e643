"""Gives all buffers from one allocation site one variable, in which each takes a slot for as long as it lives.

    tile0 = copy x[0]                 tile[0] = copy x[0]
    tile1 = copy x[1]        ->       tile[1] = copy x[1]
    y[0] = copy tile0                 y[0] = copy tile[0]
    tile2 = copy x[2]                 tile[0] = copy x[2]

Operations from different passes of a Python loop then differ in numbers alone.
"""

from __future__ import annotations

import collections
import functools
import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernellang.ir.analysis.liveness import maybe_unwritten
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Barrier, Loop, Op
from kernellang.ir.program import Program
from kernellang.ir.source import Site


@dataclass(slots=True, eq=False)
class Forget(Op):
    """Makes `dst` read as unwritten, where it might otherwise show what an earlier buffer left in its slot."""

    dst: View

    def writes(self) -> Sequence[View]:
        return (self.dst,)


@dataclass(slots=True, eq=False)
class EndOfLoop(Op):
    """Follows the body of a device loop in a flat list of operations."""

    loop: Loop

    def reads(self) -> Sequence[View]:
        return self.loop.conditions


@dataclass(slots=True, eq=False)
class Tenancy:
    """A buffer's stay in a slot, from the position of its first use to that of its last."""

    buffer: Buffer
    variable: Variable
    slot: int
    first: int
    last: int


@dataclass(eq=False)
class Variable:
    """`slots` buffers like `like`, end to end. It starts out unwritten, unless its tenants are arguments or constants.

    `external` says that they are arguments, outputs or constants, which never share a slot.
    """

    like: Buffer
    external: bool
    slots: int = 0
    tenants: list[Tenancy] = field(default_factory=list, repr=False)

    @functools.cached_property
    def _lives(self) -> np.ndarray[Any, Any]:
        return np.sort(np.array([[each.first for each in self.tenants], [each.last for each in self.tenants]]))

    def lives_across(self, gaps: np.ndarray[Any, Any]) -> bool:
        """Whether it holds anything that is still needed just ahead of any of those positions."""
        firsts, lasts = self._lives
        return bool((np.searchsorted(firsts, gaps) > np.searchsorted(lasts, gaps)).any())


class SourcePlaces:
    """Numbers call stacks. Each core has `Site` objects of its own, and the same stack gets the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._by_site: dict[Site, int] = {}

    def number(self, site: Site) -> int:
        number = self._by_site.get(site)
        if number is None:
            stack = tuple((id(each.code), each.offset) for each in site.stack())
            number = self._by_site[site] = self._numbers.setdefault(stack, len(self._numbers))
        return number


def assign_variables(program: Program, places: SourcePlaces) -> tuple[list[Op], dict[Buffer, Tenancy]]:
    """The schedule as a flat list, without barriers and with `Forget` and `EndOfLoop`, and each buffer's tenancy."""
    exposed = maybe_unwritten(program.schedule, program.arguments, ())
    flat: list[Op] = []
    _flatten(program.schedule, flat)
    tenancies = _tenancies(program, flat, exposed, places)
    # What is alone in its variable needs no `Forget`, which would set the first pass of a loop apart from the others.
    stale = {
        buffer for buffer in exposed if not (variable := tenancies[buffer].variable).external and variable.tenants[1:]
    }
    flat = _with_forgets(flat, [tenancy for buffer, tenancy in tenancies.items() if buffer in stale], tenancies)
    for variable in dict.fromkeys(tenancy.variable for tenancy in tenancies.values()):
        _assign_slots(variable)
    return flat, tenancies


def _flatten(body: Sequence[Op], flat: list[Op]) -> None:
    for op in body:
        if type(op) is Loop:
            flat.append(op)
            _flatten(op.body, flat)
            flat.append(EndOfLoop(op.instruction, op))
        elif type(op) is not Barrier:
            flat.append(op)


def _tenancies(program: Program, flat: list[Op], exposed: set[Buffer], places: SourcePlaces) -> dict[Buffer, Tenancy]:
    tenancies: dict[Buffer, Tenancy] = {}
    variables: dict[Hashable, Variable] = {}
    ports = {*program.arguments, *program.outputs}

    def admit(buffer: Buffer, position: int) -> Tenancy:
        constant = buffer.data is not None
        kind = (places.number(buffer.site), buffer.shape, buffer.dtype, buffer.punned, buffer.grain, constant)
        key = buffer if buffer in ports else kind
        variable = variables.get(key)
        if variable is None:
            variable = variables[key] = Variable(buffer, external=constant or buffer in ports)
        tenancy = tenancies[buffer] = Tenancy(buffer, variable, 0, -1 if constant else position, position)
        variable.tenants.append(tenancy)
        return tenancy

    for buffer in program.arguments:
        admit(buffer, -1)
    open_loops: list[tuple[int, dict[Tenancy, None]]] = []
    for position, op in enumerate(flat):
        if type(op) is EndOfLoop:
            begin, used = open_loops.pop()
            _outlive_loop(used, begin, position, exposed)
            if open_loops:
                open_loops[-1][1].update(used)
        for view in (*op.reads(), *op.writes()):
            tenancy = tenancies.get(view.storage) or admit(view.storage, position)
            tenancy.last = position
            if open_loops:
                open_loops[-1][1][tenancy] = None
        if type(op) is Loop:
            open_loops.append((position, {}))
    for buffer in program.outputs:
        (tenancies.get(buffer) or admit(buffer, len(flat))).last = len(flat)
    _cover_loops_left(flat, tenancies)
    return tenancies


def _outlive_loop(used: dict[Tenancy, None], begin: int, end: int, exposed: set[Buffer]) -> None:
    """A later pass may read what is older than the loop, or what the body can read before writing it."""
    for tenancy in used:
        if tenancy.first <= begin or tenancy.buffer in exposed:
            tenancy.first, tenancy.last = min(tenancy.first, begin), end


def _cover_loops_left(flat: list[Op], tenancies: dict[Buffer, Tenancy]) -> None:
    """What is first used in a device loop and is needed after it keeps its slot from the start of the loop."""
    begins: list[int] = []
    for position, op in enumerate(flat):
        if type(op) is Loop:
            begins.append(position)
        elif type(op) is EndOfLoop:
            begin = begins.pop()
            for view in (view for inner in flat[begin:position] for view in inner.writes()):
                tenancy = tenancies[view.storage]
                if tenancy.last >= position:
                    tenancy.first = min(tenancy.first, begin)


def _with_forgets(flat: list[Op], stale: list[Tenancy], tenancies: dict[Buffer, Tenancy]) -> list[Op]:
    """Puts a `Forget` ahead of the first use of each stale tenant, and moves all positions to match."""
    if not stale:
        return flat
    births = collections.defaultdict(list)
    for tenancy in stale:
        births[tenancy.first].append(tenancy)
    result: list[Op] = []
    moved, forgotten = {-1: -1}, {}
    for position, op in enumerate(flat):
        for tenancy in births.get(position, ()):
            forgotten[tenancy] = len(result)
            result.append(Forget(op.instruction, tenancy.buffer.whole()))
        moved[position] = len(result)
        result.append(op)
    moved[len(flat)] = len(result)
    for tenancy in tenancies.values():
        tenancy.first, tenancy.last = forgotten.get(tenancy, moved[tenancy.first]), moved[tenancy.last]
    return result


def _assign_slots(variable: Variable) -> None:
    """Takes the lowest free slot, so that passes which do the same use the same slots."""
    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for tenancy in sorted(variable.tenants, key=lambda each: each.first):
        while taken and taken[0][0] < tenancy.first and not variable.external:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if free:
            tenancy.slot = heapq.heappop(free)
        else:
            tenancy.slot = variable.slots
            variable.slots += 1
        heapq.heappush(taken, (tenancy.last, tenancy.slot))
