"""The races of gathers and scatters that are certain whatever their indices are."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from kernellang.checks.races.agreement import Pair, touching
from kernellang.checks.races.happens_before import Conflict, SegmentUse, SharedAccess, read_write_sets
from kernellang.checks.races.value_numbering import ValueNumbering
from kernellang.ir import regions
from kernellang.ir.analysis.footprints import cover, geometry
from kernellang.ir.memory import View, extent
from kernellang.ir.regions import Region


class _Side:
    """One side's accesses. An index that may skip is certain to touch nothing."""

    def __init__(self, use: SegmentUse, numbering: ValueNumbering) -> None:
        self.plain = [access for access in use.accesses if access.view.index is None]
        self.scattered: set[Hashable] = set()
        self.by_place: dict[Hashable, list[SharedAccess]] = {}
        for access in use.accesses:
            index = access.view.index
            if index is None:
                continue
            place = (geometry(access.view), numbering.indices[access.position])
            if access.writes:
                self.scattered.add(place)
            if not index.skip:
                self.by_place.setdefault(place, []).append(access)


def at_same_indices(conflict: Conflict, numbering: ValueNumbering) -> Iterator[Pair]:
    """Accesses through equal indices, a scatter first. Two scatters race only if their sources differ."""
    first, second = _Side(conflict.first, numbering), _Side(conflict.second, numbering)
    for ours, theirs in ((first, second), (second, first)):
        for place, accesses in ours.by_place.items():
            others = theirs.by_place.get(place, [])
            writes = [access for access in accesses if access.writes]
            if not writes or not others:
                continue
            if not others[0].writes:
                yield writes[0], others[0]
            rivals = [access for access in others if access.writes]
            values = numbering.values
            if ours is first and rivals and values[writes[-1].position] != values[rivals[-1].position]:
                yield writes[-1], rivals[-1]


def at_every_index(conflict: Conflict, numbering: ValueNumbering, own_writes: list[Region]) -> Iterator[Pair]:
    """Indexed accesses that meet a plain one wherever they go, a write first.

    `own_writes` is what each side's core may have written itself: reading that back can be harmless.
    """
    first, second = _Side(conflict.first, numbering), _Side(conflict.second, numbering)
    for ours, theirs, (own, their_own) in ((first, second, own_writes), (second, first, own_writes[::-1])):
        if not ours.by_place or not theirs.plain:
            continue
        read, written = (patch.from_row(0) for patch in read_write_sets(theirs.plain))
        against_gather = regions.subtract(written, own)
        against_scatter = regions.union(read, written)
        against_twin = regions.subtract(against_scatter, their_own)  # the other core goes on to store the very same
        tried = set()
        for place, access in ((place, access) for place, accesses in ours.by_place.items() for access in accesses):
            has_twin = place in theirs.scattered
            if (key := (geometry(access.view), access.writes, has_twin)) in tried:
                continue
            tried.add(key)
            against = against_gather if not access.writes else against_twin if has_twin else against_scatter
            for line in _lines(access.view):
                if not regions.subtract(line, against):
                    other = next(each for each in touching(theirs.plain, line) if each.writes or access.writes)
                    yield (other, access) if other.writes else (access, other)
                    break


def _lines(view: View) -> Iterator[Region]:
    """All the places that the lowest element may have, then those of the highest."""
    assert view.index is not None
    for corner in extent(view.shape, view.strides):
        yield cover([View(view.storage, view.dtype, (view.index.limit,), (view.index.scale,), view.offset + corner)])
