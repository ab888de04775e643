"""The happens-before order of the cores' operations, and the conflicting accesses that it leaves unordered.

Each core's operations are cut into segments at barriers and messages, and each segment has a vector clock. A call
lies within one segment, where its summary stands for its accesses.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kernellang.ir import regions
from kernellang.ir.analysis.accesses import BoundParameter, bound_parameters
from kernellang.ir.analysis.footprints import cover
from kernellang.ir.functions import Call, Repeat
from kernellang.ir.memory import SCRATCH, Buffer, View, is_message
from kernellang.ir.ops import Barrier, Copy, Loop, Op, walk
from kernellang.ir.regions import EMPTY, Region


def is_shared(buffer: Buffer) -> bool:
    """Whether it is a tensor that every core can reach."""
    return buffer.core is None and buffer.space is not SCRATCH


class SharedAccess(NamedTuple):
    """`position` is the operation's place in `HappensBefore.ops`."""

    position: int
    view: View
    writes: bool


@dataclass(slots=True, eq=False)
class CoreSegment:
    """`clock[other]` is the last segment of that core that is ordered before this one, and `clock[core]` its own
    number. `era` counts the barriers of all cores so far; `informed` says whether it has heard from a core since."""

    core: int
    clock: list[int]
    era: int
    informed: bool = False
    uses: dict[Buffer, SegmentUse] = field(default_factory=dict)

    def follows(self, other: CoreSegment) -> bool:
        return self.clock[other.core] >= other.clock[other.core]


@dataclass(slots=True, eq=False)
class SegmentUse:
    """What one segment does to one shared buffer, in order. `calls` has each invocation's position."""

    segment: CoreSegment
    accesses: list[SharedAccess] = field(default_factory=list)
    calls: list[tuple[int, BoundParameter]] = field(default_factory=list)
    reach: ReadWriteSets | None = None


class Patch(NamedTuple):
    """A region whose rows count from `top`, so that a tile far down a tall tensor is as cheap as the first."""

    region: Region
    top: int

    def from_row(self, top: int) -> Region:
        return self.region if top == self.top else regions.shifted(self.region, self.top - top, 0)

    def common(self, other: Patch) -> Region:
        top = max(self.top, other.top)
        return regions.shifted(regions.intersect(self.from_row(top), other.from_row(top)), top, 0)

    def join(self, other: Patch) -> Patch:
        if not self.region or not other.region:
            return self if self.region else other
        top = min(self.top, other.top)
        return Patch(regions.union(self.from_row(top), other.from_row(top)), top)


_NOWHERE = Patch(EMPTY, 0)


def _patch(views: list[View]) -> Patch:
    if not views:
        return _NOWHERE
    lowest = min([0 if _runs_backwards(view) else view.offset * view.dtype.itemsize for view in views])
    top = lowest // regions.row_bytes(views[0].storage)
    return Patch(cover(views, top), top)


def _runs_backwards(view: View) -> bool:
    return min(view.strides) < 0 or (view.index is not None and view.index.scale < 0)


class ReadWriteSets(NamedTuple):
    read: Patch
    written: Patch

    def clash(self, other: ReadWriteSets) -> Region:
        """The bytes that one writes and the other touches."""
        found = EMPTY
        for left, right in ((self.written, other.written), (self.written, other.read), (self.read, other.written)):
            if left.region and right.region:
                found = regions.union(found, left.common(right))
        return found

    def join(self, other: ReadWriteSets) -> ReadWriteSets:
        return ReadWriteSets(self.read.join(other.read), self.written.join(other.written))


def read_write_sets(accesses: list[SharedAccess]) -> ReadWriteSets:
    return ReadWriteSets(
        _patch([access.view for access in accesses if not access.writes]),
        _patch([access.view for access in accesses if access.writes]),
    )


def sets_of(use: SegmentUse, indexed: bool = True) -> ReadWriteSets:
    """Without `indexed`, the gathers and scatters inside calls are left out."""
    sets = read_write_sets(use.accesses)
    for effects in (bound.effects() for _, bound in use.calls):
        read, written = (effects.read, effects.written) if indexed else (effects.loaded, effects.stored)
        sets = sets.join(ReadWriteSets(Patch(read, 0), Patch(written, 0)))
    return sets


class Conflict(NamedTuple):
    """Two uses that nothing orders, and the bytes that one may write and the other may touch."""

    buffer: Buffer
    first: SegmentUse
    second: SegmentUse
    region: Region


class HappensBefore:
    """`ops` is the schedule without barriers, and with a few passes in place of each loop; `segments` goes with it.

    Only a run tells which branches are taken, so the accesses inside them are left out, unless `with_branches`.
    """

    def __init__(self, schedule: list[Op], cores: int, with_branches: bool = False) -> None:
        self._with_branches, self._is_certain = with_branches, True
        self.ops: list[Op] = []
        self.segments: list[CoreSegment] = []
        self._now = [CoreSegment(core, [int(core == other) for other in range(cores)], 0) for core in range(cores)]
        self._all = list(self._now)
        self._sent: dict[Buffer, list[int]] = {}
        self._follow(schedule)

    def _follow(self, body: list[Op]) -> None:
        ops, segments, now = self.ops, self.segments, self._now
        for op in body:
            if type(op) is Barrier:
                self._meet(op.cores)
                continue
            if type(op) is Loop:
                outer = self._is_certain
                self._is_certain &= self._with_branches or not op.is_branch
                for _ in range(1 if op.is_branch else _passes(op, len(now))):
                    self._follow(op.body)
                self._is_certain = outer
                continue
            core = op.instruction.core
            position = len(ops)
            ops.append(op)
            segments.append(now[core])
            if type(op) is Call or type(op) is Repeat:
                uses = now[core].uses
                for buffer, bound in bound_parameters(op):
                    if buffer.written and is_shared(buffer):
                        uses.setdefault(buffer, SegmentUse(now[core])).calls.append((position, bound))
                continue
            for view in op.reads():
                if view.storage.core is None and view.storage.written:
                    self._touch(core, SharedAccess(position, view, False))
            for view in op.writes():
                if view.storage.core is None:
                    self._touch(core, SharedAccess(position, view, True))

    def _touch(self, core: int, access: SharedAccess) -> None:
        segment, storage = self._now[core], access.view.storage
        if storage.space is not SCRATCH:
            if not self._is_certain:
                return
            use = segment.uses.get(storage)
            if use is None:
                use = segment.uses[storage] = SegmentUse(segment)
            use.accesses.append(access)
        elif access.writes:  # a message
            self._sent[storage] = segment.clock
            self._begin(core, segment.clock, segment.era, segment.informed)
        else:
            self._begin(core, list(map(max, segment.clock, self._sent.pop(storage))), segment.era, True)

    def _meet(self, cores: tuple[int, ...]) -> None:
        members = [self._now[core] for core in cores]
        clock = [max(times) for times in zip(*(member.clock for member in members), strict=True)]
        everyone = len(cores) == len(self._now)
        for member in members:
            self._begin(member.core, clock, member.era + everyone, not everyone)

    def _begin(self, core: int, known: list[int], era: int, informed: bool) -> None:
        clock = known.copy()
        clock[core] += 1
        self._now[core] = segment = CoreSegment(core, clock, era, informed)
        self._all.append(segment)

    @functools.cached_property
    def uses(self) -> dict[Buffer, list[SegmentUse]]:
        """Those of each shared buffer, in the order in which their segments begin."""
        uses: dict[Buffer, list[SegmentUse]] = {}
        for segment in self._all:
            for buffer, use in segment.uses.items():
                uses.setdefault(buffer, []).append(use)
        return uses

    def conflicts(self) -> Iterator[Conflict]:
        for buffer, listed in self.uses.items():
            histories = [_History() for _ in self._now]
            for use in listed:
                segment = use.segment
                for core, history in enumerate(histories):
                    if core != segment.core and history.uses:
                        yield from history.conflicts(buffer, use, segment.clock[core], segment.core)
                histories[segment.core].uses.append(use)


class _History:
    """One core's uses of a buffer. For each other core it keeps those that are not yet ordered, and their joint reach,
    so that cores which never hear from each other still cost one comparison a segment."""

    def __init__(self) -> None:
        self.uses: list[SegmentUse] = []
        self._windows: dict[int, tuple[int, int, ReadWriteSets]] = {}

    def conflicts(self, buffer: Buffer, later: SegmentUse, known: int, asker: int) -> Iterator[Conflict]:
        uses = self.uses
        start, stop, reach = self._windows.get(asker, (0, 0, _NOTHING))
        while start < len(uses) and uses[start].segment.clock[uses[start].segment.core] <= known:
            start = stop = start + 1
            reach = _NOTHING
        for use in uses[stop:]:
            reach = _reach(use) if reach is _NOTHING else reach.join(_reach(use))
        self._windows[asker] = (start, len(uses), reach)
        if start < len(uses) and reach.clash(_reach(later)):
            for use in uses[start:]:
                if region := _reach(use).clash(_reach(later)):
                    yield Conflict(buffer, use, later, region)


_NOTHING = ReadWriteSets(_NOWHERE, _NOWHERE)


def _reach(use: SegmentUse) -> ReadWriteSets:
    if use.reach is None:
        use.reach = sets_of(use)
    return use.reach


def _passes(loop: Loop, cores: int) -> int:
    """Two passes show what races between passes. Order that is handed from core to core can take a pass a core."""
    hands_on = any(
        (type(op) is Barrier and len(op.cores) < cores) or (type(op) is Copy and is_message(op.dst.storage))
        for op in walk(loop.body)
    )
    enough = max(2, cores) if hands_on else 2
    return enough if loop.trips is None else min(loop.trips, enough)
