"""Linear-scan allocation: the buffers that one operand takes in a loop share a variable, each in a slot while it lives.

    tile0 = copy x[0]                 tile[0] = copy x[0]
    tile1 = copy x[1]        ->       tile[1] = copy x[1]
    y[0] = copy tile0                 y[0] = copy tile[0]
    tile2 = copy x[2]                 tile[0] = copy x[2]

Every other buffer is a variable of its own, which XLA is free never to store.
"""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kernellang.ir.analysis.liveness import LiveRange, lifetimes, maybe_unwritten
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Loop, Op
from lowering.jax.structure.flattening import FlatBody, Forget, LoopEnd, LoopStart, StackNumbers
from lowering.jax.structure.segments import Segment


@dataclass(eq=False)
class Variable:
    """`slots` buffers like `like`, end to end. It starts out unwritten, unless it holds inputs or constants.

    `external` says that they are the program's arguments, outputs or constants, which never share a slot.
    """

    like: Buffer
    external: bool
    ranges: list[LiveRange] = field(repr=False)
    slots: int = 0

    @functools.cached_property
    def _ends(self) -> np.ndarray[Any, Any]:
        return np.sort(np.array([[each.first for each in self.ranges], [each.last for each in self.ranges]]))

    def lives_across(self, gaps: np.ndarray[Any, Any]) -> bool:
        """Whether it holds anything that is still needed just ahead of any of those positions."""
        firsts, lasts = self._ends
        return bool((np.searchsorted(firsts, gaps) > np.searchsorted(lasts, gaps)).any())


class VariableSlot(NamedTuple):
    variable: Variable
    number: int


def allocate(
    segment: Segment, flat: FlatBody, stacks: StackNumbers
) -> tuple[list[Op], dict[Buffer, LiveRange], dict[Buffer, int]]:
    """The flat operations with the `Forget`s that they need, and each buffer's live range and kind.

    Buffers of one kind may share a variable.
    """
    exposed = flat.exposed | maybe_unwritten(segment.body, itertools.chain(*segment.inputs), ())
    ranges, numbers = _live_ranges(segment, flat.ops, exposed), dict[Hashable, int]()
    outside = {buffer: bundle[0] for bundle in (*segment.inputs, *segment.outputs) for buffer in bundle}
    keys = {buffer: outside.get(buffer) or stacks.allocation(buffer) for buffer in ranges}
    kinds = {buffer: numbers.setdefault(key, len(numbers)) for buffer, key in keys.items()}
    # What is alone in its kind needs no `Forget`, which would set the first pass of a loop apart from the others.
    counts = collections.Counter(kind for buffer, kind in kinds.items() if buffer not in outside)
    stale = [live for buffer, live in ranges.items() if buffer in exposed and counts[kinds[buffer]] > 1]
    return _with_forgets(flat.ops, stale, ranges.values()), ranges, kinds


def assign_variables(
    segment: Segment, ranges: Mapping[Buffer, LiveRange], operands: Iterable[Sequence[Buffer]]
) -> dict[Buffer, VariableSlot]:
    """`operands` has the buffers that each operand of a statement takes. Those that meet in one form a web."""
    webs = {buffer: [buffer] for buffer in ranges}
    for buffers in operands:
        web = webs[buffers[0]]
        for buffer in buffers:
            if (other := webs[buffer]) is not web:
                web, other = (web, other) if len(web) >= len(other) else (other, web)
                web += other
                webs.update(dict.fromkeys(other, web))

    def variable_of(buffers: Sequence[Buffer]) -> Variable:
        like = buffers[0]
        return Variable(like, like.data is not None or like in segment.ports, [ranges[each] for each in buffers])

    slots: dict[Buffer, VariableSlot] = {}
    for bundle in dict.fromkeys((*segment.inputs, *segment.outputs)):
        variable = variable_of(bundle)
        variable.slots = len(bundle)
        slots |= {buffer: VariableSlot(variable, number) for number, buffer in enumerate(bundle)}
    for buffer, web in webs.items():
        if buffer not in slots:
            slots |= _assign_slots(variable_of(web))
    return slots


def _live_ranges(segment: Segment, flat: Sequence[Op], exposed: set[Buffer]) -> dict[Buffer, LiveRange]:
    """One for each buffer, from its first use to its last."""
    first, last = lifetimes(flat)
    first.update((buffer, -1) for buffer in last if buffer.data is not None)
    for buffer in itertools.chain(*segment.inputs):
        first[buffer], last[buffer] = -1, last.get(buffer, -1)
    for buffer in itertools.chain(*segment.outputs):
        first[buffer], last[buffer] = first.get(buffer, len(flat)), len(flat)
    starts = {op: position for position, op in enumerate(flat) if type(op) is LoopStart}
    for end, op in enumerate(flat):
        if type(op) is LoopEnd and type(op.start.loop) is Loop:
            begin = starts[op.start]
            # Unless each pass writes a buffer before it reads it and nothing else sees it, it outlasts all passes.
            for buffer in lifetimes(flat[begin:end])[0]:
                if first[buffer] <= begin or last[buffer] >= end or buffer in exposed:
                    first[buffer], last[buffer] = min(first[buffer], begin), max(last[buffer], end)
    return {buffer: LiveRange(buffer, first[buffer], end, buffer not in exposed) for buffer, end in last.items()}


def _with_forgets(flat: list[Op], stale: Sequence[LiveRange], ranges: Iterable[LiveRange]) -> list[Op]:
    """Puts a `Forget` ahead of each stale range, and moves all positions to match."""
    if not stale:
        return flat
    births = collections.defaultdict(list)
    for live in stale:
        births[live.first].append(live)
    result: list[Op] = []
    moved, forgotten = {-1: -1}, {}
    for position, op in enumerate(flat):
        for live in births.get(position, ()):
            forgotten[live] = len(result)
            result.append(Forget(op.instruction, live.tile.whole()))
        moved[position] = len(result)
        result.append(op)
    moved[len(flat)] = len(result)
    for live in ranges:
        live.first, live.last = forgotten.get(live, moved[live.first]), moved[live.last]
    return result


def _assign_slots(variable: Variable) -> dict[Buffer, VariableSlot]:
    """Takes the lowest free slot, so that passes which do the same use the same slots."""
    slots = {}
    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for live in sorted(variable.ranges, key=lambda each: each.first):
        while taken and taken[0][0] < live.first and not variable.external:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if not free:
            free.append(variable.slots)
            variable.slots += 1
        slots[live.tile] = VariableSlot(variable, number := heapq.heappop(free))
        heapq.heappush(taken, (live.last, number))
    return slots
