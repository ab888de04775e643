"""Whether the two sides of a conflict agree, so that it does not matter which goes first.

They agree on a byte if the last write of each stores the same value, and every write of one stores what each read of
the other would see without it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from kernellang.checks.races.cells import Cells
from kernellang.checks.races.fingerprints import Fingerprints
from kernellang.checks.races.happens_before import Conflict, HappensBefore, SharedAccess, sets_of
from kernellang.checks.races.value_numbering import ValueNumbering
from kernellang.ir import regions
from kernellang.ir.analysis.accesses import Effects, EffectsByBuffer
from kernellang.ir.analysis.footprints import Array, cover, elements_in, geometry
from kernellang.ir.memory import Buffer, View
from kernellang.ir.regions import EMPTY, Region

Pair = tuple[SharedAccess, SharedAccess]


def touching(accesses: list[SharedAccess], region: Region) -> list[SharedAccess]:
    return [access for access in accesses if regions.intersect(regions.footprint(access.view, 1), region)]


def are_twins(conflict: Conflict, numbering: ValueNumbering) -> bool:
    """The quick proof: both sides make the same writes, and read only what they have written for good."""
    first, second, region = conflict.first.accesses, conflict.second.accesses, conflict.region
    return _mirror(first, second, region, numbering) or _mirror(
        touching(first, region), touching(second, region), region, numbering
    )


def are_twin_calls(conflict: Conflict, order: HappensBefore, numbering: ValueNumbering) -> bool:
    """The same proof from summaries, for uses that may have calls and run-time indices."""
    buffer, region = conflict.buffer, conflict.region
    sides: list[tuple[list[Hashable], Effects]] = []
    for use in (conflict.first, conflict.second):
        accesses = touching(use.accesses, region)
        writes: dict[int, Hashable] = {
            position: (geometry(view), view.index and numbering.indices[position], numbering.values[position])
            for position, view, is_write in accesses
            if is_write
        }
        positions = {access.position for access in accesses}
        for position, bound in use.calls:
            effects = bound.effects()
            if regions.intersect(effects.written, region):
                writes[position] = numbering.call_values[position, buffer]
            elif not regions.intersect(effects.read, region):
                continue
            positions.add(position)
        effects = EffectsByBuffer([order.ops[position] for position in sorted(positions)], [buffer])[buffer]
        sides.append(([writes[position] for position in sorted(writes)], effects))
    if sides[0][0] != sides[1][0]:
        return False
    if not any(regions.intersect(effects.read, region) for _, effects in sides):
        return True
    return all(
        not effects.scattered
        and effects.stored_bytes == regions.count(effects.stored)
        and not regions.intersect(effects.exposed, region)
        for _, effects in sides
    )


def stale_bytes(conflict: Conflict, order: HappensBefore) -> Region:
    """The quick disproof: bytes that one side stores without having seen them, and that the other loads.

    The loader sees what they held at the last barrier of all cores, of which the writer knows nothing.
    """
    sides = (conflict.first, conflict.second)
    earlier = [
        sets_of(use)
        for use in order.uses[conflict.buffer]
        if use not in sides
        if any(side.segment.era == use.segment.era and side.segment.follows(use.segment) for side in sides)
    ]
    for writer, reader in (sides, sides[::-1]):
        region = sets_of(writer, indexed=False).written.common(sets_of(reader, indexed=False).read)
        for patch in (sets_of(writer).read, sets_of(reader).written, *(patch for each in earlier for patch in each)):
            region = regions.subtract(region, patch.from_row(0))
        if region:
            return region
    return EMPTY


def _mirror(first: list[SharedAccess], second: list[SharedAccess], region: Region, numbering: ValueNumbering) -> bool:
    ours, theirs = (
        [(geometry(view), numbering.values[position]) for position, view, writes in side if writes]
        for side in (first, second)
    )
    if ours == theirs and len(ours) == len(first) == len(second):
        return True
    if ours == theirs and all(access.position in numbering.idle for access in (*first, *second)):
        return True
    if set(ours) != set(theirs):
        return False
    distinct = list(dict(zip(ours, (access.view for access in first if access.writes), strict=True)).values())
    if sum(view.size * view.dtype.itemsize for view in distinct) != regions.count(cover(distinct)):
        return False
    return _reads_follow_writes(first, region) and _reads_follow_writes(second, region)


def _reads_follow_writes(accesses: list[SharedAccess], region: Region) -> bool:
    places = set()
    deferred: list[View] = []
    for _, view, writes in accesses:
        if writes:
            places.add(geometry(view))
            deferred.append(view)
        elif geometry(view) not in places:
            region, deferred = regions.subtract(region, cover(deferred)), []
            if regions.intersect(regions.footprint(view, 1), region):
                return False
    return True


def sample(conflict: Conflict, sites: Sequence[object]) -> Region:
    """The part of a conflict that each line touches first. `sites` is the line at each position."""
    seen = set()
    chosen = EMPTY
    for position, view, writes in (*conflict.first.accesses, *conflict.second.accesses):
        key = (sites[position], writes)
        if key not in seen and (part := regions.intersect(regions.footprint(view, 1), conflict.region)):
            seen.add(key)
            chosen = regions.union(chosen, part)
    return chosen


class _Written:
    """Cell by cell, the last fingerprint that one side stores and the last other one, with the access that did.

    All are held plus 1, so that zero means untouched.
    """

    def __init__(self, buffer: Buffer, accesses: list[SharedAccess], prints: Fingerprints) -> None:
        self.accesses = accesses
        self._prints = prints
        self._layers = [Cells(buffer.size * prints.span(buffer.whole())) for _ in range(4)]
        for number, access in enumerate(accesses, 1):
            if access.writes:
                last, last_by, earlier, earlier_by = self.at(access.view)
                values = prints.of[access] + 1
                changed = last != values
                now = (
                    values,
                    np.array(number),
                    np.where(changed, last, earlier),
                    np.where(changed, last_by, earlier_by),
                )
                for layer, each in zip(self._layers, now, strict=True):
                    layer.write(access.view, prints.span(access.view), each)

    def at(self, view: View) -> list[Array]:
        return [layer.read(view, self._prints.span(view)) for layer in self._layers]


def disagreements(conflict: Conflict, prints: Fingerprints) -> Iterator[Pair]:
    """The accesses that race within the conflict's region, a write first."""
    first, second = (_Written(conflict.buffer, use.accesses, prints) for use in (conflict.first, conflict.second))
    for ours, theirs in ((second, first), (first, second)):
        for number, access in enumerate(ours.accesses, 1):
            if access.writes and ours is first:
                continue
            last, last_by, _, earlier_by = theirs.at(access.view)
            differs = last != prints.of[access] + 1
            if access.writes:
                culprits = np.where(differs & (ours.at(access.view)[1] == number), last_by, 0)
            else:
                culprits = np.where(differs, last_by, earlier_by)
            if culprits.any():
                for culprit in np.unique(culprits * elements_in(access.view, conflict.region)[..., None]).tolist():
                    if culprit:
                        yield theirs.accesses[culprit - 1], access
