"""Pages and a notebook's output, from the templates. Whatever a template shows is escaped."""

from __future__ import annotations

import base64
import collections
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from kernellang.errors import short_path
from kernellang.profiling import charts, terminal, units
from kernellang.profiling.record import CallStack, Frame, Timeline
from kernellang.profiling.report import SourceCost, version

if TYPE_CHECKING:
    from kernellang.profiling.profile import Profile

MOST_SLICES = 250_000
"""On one page, at 23 bytes each. Beyond that, neighbours are joined."""
_MOST_LINES = 4000
_LINE_LENGTH = 240


class SourceLine(NamedTuple):
    """`costs` has an entry for each profile. `key` is how the timeline names the line."""

    number: int
    key: str
    text: str
    costs: list[SourceCost | None]
    follows_gap: bool


class SourceFile(NamedTuple):
    name: str
    in_library: bool
    lines: list[SourceLine]


def source_files(profiles: Sequence[Profile]) -> Iterator[SourceFile]:
    """The user's files and then the library's, the costliest first, with the lines around those that are charged."""
    costs = [{Frame(cost.file, cost.line): cost for cost in profile.source} for profile in profiles]
    charged = dict.fromkeys(frame for each in costs for frame in each)
    files: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for frame in sorted(charged, key=lambda frame: frame.in_library):
        files[frame.file][frame.line] = ""
    room = _MOST_LINES
    for file, text in files.items():
        for profile in profiles:
            text.update(profile.report.text.get(file, {}))
        numbers = sorted(number for number in text if len(text) <= room or Frame(file, number) in charged)
        room -= len(numbers)
        lines = [
            SourceLine(
                number,
                line_key(file, number),
                text[number][:_LINE_LENGTH] + "..." * (len(text[number]) > _LINE_LENGTH),
                [each.get(Frame(file, number)) for each in costs],
                number > before + 1,
            )
            for before, number in zip([numbers[0], *numbers], numbers, strict=False)
        ]
        yield SourceFile(short_path(file), Frame(file, 0).in_library, lines)


def line_key(file: str, line: int) -> str:
    """How the page's script names a line."""
    return units.printable(str(Frame(file, line)))


def _packed(values: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(dtype).tobytes()).decode()


def timeline_data(timeline: Timeline, seconds: float, most: int) -> dict[str, Any]:
    """What timeline.js draws. Where `joined` slices are one, it has their longest's activity, and their `fill`."""
    joined, tracks = max(math.ceil(len(timeline.start) / most), 1), []
    by_track = dict(timeline.by_track())
    for name, rows in by_track.items():
        size = joined if len(rows) * len(by_track) * joined > most else 1  # a sparse track stays whole
        start, done = timeline.start[rows], np.maximum.accumulate(timeline.end[rows])
        busy = done - np.maximum(start, np.append(0, done[:-1]))
        firsts = np.arange(0, len(rows), size)
        lengths = np.maximum.reduceat(timeline.end[rows], firsts) - start[firsts]
        longest = firsts + np.pad(busy, (0, -len(rows) % size)).reshape(-1, size).argmax(axis=1)
        fill = np.add.reduceat(busy, firsts) / np.maximum(lengths, 1e-30) if size > 1 else np.ones(len(rows))
        tracks.append(
            {
                "name": units.printable(name),
                "start": _packed(start[firsts], "<f8"),
                "length": _packed(lengths, "<f4"),
                "activity": _packed(timeline.activity[rows[longest]], "<u4"),
                "fill": _packed(np.ceil(255 * np.minimum(fill, 1)), "u1"),
            }
        )
    return {"seconds": seconds, "joined": joined, "tracks": tracks, **_activities(timeline)}


def _group(name: str, call: CallStack) -> str:
    """What has one colour. In a model that is a kind of node: the end of its name, without a number."""
    return call.node.rpartition("/")[2].rstrip("0123456789._") or name


def _activities(timeline: Timeline) -> dict[str, Any]:
    """Each as numbers of `texts`: its name and its node, after its colour and its place in `stacks`."""
    spent = np.bincount(timeline.activity, timeline.end - timeline.start, len(timeline.activities)).tolist()
    groups: dict[str, float] = collections.defaultdict(float)
    for (name, call), seconds in zip(timeline.activities, spent, strict=True):
        groups[_group(name, call)] += seconds
    ranks = {group: rank for rank, group in enumerate(sorted(groups, key=lambda group: -groups[group]))}
    legend = list(map(units.printable, ranks))
    texts: dict[Any, int] = {}
    stacks: dict[tuple[Frame, ...], int] = {}
    activities = [
        [
            min(ranks[_group(name, call)], charts.COLOURS - 1),
            stacks.setdefault(call.frames, len(stacks)),
            *(texts.setdefault(each, len(texts)) for each in (name, call.node)),
        ]
        for name, call in timeline.activities
    ]
    return {
        "activities": activities,
        "stacks": [[texts.setdefault(frame, len(texts)) for frame in frames] for frames in stacks],
        "texts": [units.printable(str(each)) for each in texts],
        "legend": legend if len(legend) <= charts.COLOURS else [*legend[: charts.COLOURS - 1], "the rest"],
    }


def _without_folders(place: str) -> str:
    return " (from ".join(map(os.path.basename, place.split(" (from ")))


def _shown(value: Any) -> Any:
    """A string that is markup already has a type of its own."""
    return units.printable(value) if type(value) is str else value


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernellang.profiling"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(duration=units.duration, quantity=units.quantity, percent="{:.1%}".format)
    environment.filters.update(grouped="{:,}".format, signed=units.signed, without_folders=_without_folders)
    environment.globals.update(charts=charts, terminal=terminal, version=version(), most_slices=MOST_SLICES)
    environment.globals.update(source_files=source_files, timeline_data=timeline_data)
    environment.globals.update(line_key=line_key)
    return environment


def render(template: str, **shown: Any) -> str:
    return _templates().get_template(template).render(**shown)
