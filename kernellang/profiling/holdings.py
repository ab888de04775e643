"""Who holds what, for how long: the lines on a resource or on the critical path, and the tiles in PSUM's banks."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernellang.profiling.record import Activity, CallStack, Detail, Frame, Timeline

_NEGLIGIBLE = 0.005


@dataclass(frozen=True, kw_only=True)
class Holding:
    """For `seconds` in all, a line holds `resource`. `place` names the line with its caller, or a model's node.

    `file` and `line` are the innermost outside the library, where there is such a line.
    """

    resource: str
    place: str
    file: str
    line: int
    seconds: float


class Tenant(NamedTuple):
    """The tiles that one line allocates in PSUM. `seconds` is their mean stay."""

    tile: str
    place: str
    banks: str
    seconds: float

    @property
    def where(self) -> str:
        return f"in bank{'s' * (not self.banks.isdigit())} {self.banks}"


def holdings(spent: Mapping[Activity, float]) -> list[Holding]:
    """In the order given. An activity's name is its resource."""
    sums: dict[tuple[str, str, Frame], float] = collections.defaultdict(float)
    for (resource, call), seconds in spent.items():
        own = [frame for frame in call.frames if not frame.in_library] or call.frames
        sums[resource, str(call), own[-1] if own and not call.is_generated else Frame("", 0)] += seconds
    return [
        Holding(resource=resource, place=place, file=frame.file, line=frame.line, seconds=seconds)
        for (resource, place, frame), seconds in sums.items()
        if seconds
    ]


def holders_of(detail: Detail, busy: Mapping[str, float]) -> dict[str, list[Holding]]:
    """The busiest resource first, and its longest holder first."""
    held = {**(_by_track(detail.timeline) if detail.timeline and not detail.holders else {}), **detail.holders}
    found = {
        name: holdings({Activity(name, call): seconds for call, seconds in held.get(name, {}).items()})
        for name in sorted(busy, key=lambda name: -busy[name])
    }
    return {name: sorted(each, key=lambda holding: -holding.seconds) for name, each in found.items() if each}


def _by_track(timeline: Timeline) -> dict[str, dict[CallStack, float]]:
    held: dict[str, dict[CallStack, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for name, rows in timeline.by_track():
        sums = np.bincount(timeline.activity[rows], timeline.end[rows] - timeline.start[rows])
        for number in np.flatnonzero(sums).tolist():
            held[name][timeline.activities[number].call] += float(sums[number])
    return held


def longest(found: Sequence[Holding], most: int) -> list[Holding]:
    """In their order, and without those too short to matter."""
    least = _NEGLIGIBLE * sum(each.seconds for each in found)
    places = sorted(range(len(found)), key=lambda place: -found[place].seconds)[:most]
    return [found[place] for place in sorted(places) if found[place].seconds >= least]


def tenants(banks: Timeline) -> list[Tenant]:
    """Those that hold the most bank time first. A track's name ends in its bank's number."""
    lengths, numbers = banks.end - banks.start, np.array([int(name.rpartition(" ")[2]) for name in banks.tracks])
    spent, counts = np.bincount(banks.activity, lengths), np.bincount(banks.activity)
    held: dict[int, list[int]] = collections.defaultdict(list)
    for activity, bank in np.unique(np.column_stack([banks.activity, numbers[banks.track]]), axis=0).tolist():
        held[activity].append(bank)
    return [
        Tenant(banks.activities[n].name, str(banks.activities[n].call), _ranges(held[n]), float(spent[n] / counts[n]))
        for n in sorted(held, key=lambda n: -spent[n])
    ]


def _ranges(numbers: Sequence[int]) -> str:
    """As in `0-3, 6`."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return ", ".join(str(run[0]) + f"-{run[-1]}" * (len(run) > 1) for run in runs)
