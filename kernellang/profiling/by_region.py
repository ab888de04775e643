"""A profile's time and timeline by the regions of `nl.profiler_region_open`."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np

from kernellang.ir.source import Regions
from kernellang.profiling.record import Activity, CallStack, Timeline

MOST_TRACKS = 24
_PLAIN_COLOUR = re.compile(r"#?\w+|(rgb|hsl)a?\([\d\s,.%/]+\)")

Labels = tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegionCost:
    """`labels` lead from the outermost region to this one, and `seconds` includes the regions inside it."""

    labels: Labels
    seconds: float
    color: str

    @property
    def name(self) -> str:
        return "|".join(self.labels)


def _labels(regions: Regions) -> Labels:
    return tuple(region.label for region in regions)


def region_costs(charges: Mapping[CallStack, float]) -> list[RegionCost]:
    """Each region before those inside it, and otherwise the costliest first. A colour goes into a page's styles."""
    seconds: dict[Labels, float] = collections.defaultdict(float)
    colours: dict[Labels, str] = {}
    for call, spent in charges.items():
        for depth, region in enumerate(call.regions, 1):
            labels = _labels(call.regions[:depth])
            seconds[labels] += spent
            if _PLAIN_COLOUR.fullmatch(region.color):
                colours.setdefault(labels, region.color)

    def place(labels: Labels) -> list[tuple[float, str]]:
        return [(-seconds[labels[:depth]], label) for depth, label in enumerate(labels, 1)]

    return [
        RegionCost(labels=each, seconds=seconds[each], color=colours.get(each, ""))
        for each in sorted(seconds, key=place)
    ]


def costliest(costs: Sequence[RegionCost], most: int) -> list[RegionCost]:
    """In their order. A region is kept only with those around it."""
    kept = {cost.labels for cost in sorted(costs, key=lambda cost: (-cost.seconds, len(cost.labels)))[:most]}
    return [cost for cost in costs if cost.labels in kept]


def with_region_tracks(timeline: Timeline, costs: Sequence[RegionCost]) -> Timeline:
    """A track for each of the costliest regions, with a slice wherever one of its instructions is at work."""
    paths = [_labels(activity.call.regions) for activity in timeline.activities]
    tracks, activities = list(timeline.tracks), list(timeline.activities)
    columns = [(timeline.track, timeline.activity, timeline.start, timeline.end)]
    for cost in costliest(costs, MOST_TRACKS):
        is_inside = np.array([path[: len(cost.labels)] == cost.labels for path in paths], bool)
        rows = np.flatnonzero(is_inside[timeline.activity])
        if not len(rows):
            continue
        rows = rows[np.argsort(timeline.start[rows])]
        start, done = timeline.start[rows], np.maximum.accumulate(timeline.end[rows])
        gaps = np.flatnonzero(start[1:] > done[:-1])
        start, end = start[np.append(0, gaps + 1)], done[np.append(gaps, -1)]
        columns.append((np.full(len(start), len(tracks)), np.full(len(start), len(activities)), start, end))
        tracks.append(f"region {cost.name}")
        activities.append(Activity(cost.labels[-1], CallStack("", ())))
    track, activity, start, end = map(np.concatenate, zip(*columns, strict=True))
    return Timeline(tracks=tracks, activities=activities, track=track, activity=activity, start=start, end=end)
