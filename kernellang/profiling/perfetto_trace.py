"""Profiles as a Perfetto trace. Wall time, uploads and the call are three groups of tracks, which each start at 0."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackDescriptor, TrackEvent  # type: ignore[import-untyped]
from perfetto.trace_builder.proto_builder import TraceProtoBuilder  # type: ignore[import-untyped]

from kernellang.profiling.record import Floats, Level, Timeline
from kernellang.profiling.units import printable

if TYPE_CHECKING:
    from kernellang.profiling.profile import Profile

_SEQUENCE = 1


def _nanoseconds(seconds: Floats) -> list[int]:
    return [round(each) for each in (seconds * 1e9).tolist()]


class _TraceWriter:
    def __init__(self) -> None:
        self.builder = TraceProtoBuilder()
        self._numbers = itertools.count(1)

    def track(self, name: str, parent: int | None = None, unit: str | None = None) -> int:
        """With a `unit` it is a counter. Tracks stand in the order in which they are made."""
        number, track = next(self._numbers), self.builder.add_packet().track_descriptor
        track.uuid, track.name, track.sibling_order_rank = number, printable(name), number
        if parent is None:
            track.child_ordering = TrackDescriptor.EXPLICIT
        else:
            track.parent_uuid = parent
        if unit is not None:
            track.counter.unit_name = unit
        return number

    def _event(self, track: int, moment: int, kind: Any) -> Any:
        packet = self.builder.add_packet()
        packet.timestamp, packet.trusted_packet_sequence_id = moment, _SEQUENCE
        event = packet.track_event
        event.type, event.track_uuid = kind, track
        return event

    def slice(self, track: int, start: int, end: int, begin: Any) -> None:
        self._event(track, start, TrackEvent.TYPE_SLICE_BEGIN).MergeFrom(begin)
        self._event(track, end, TrackEvent.TYPE_SLICE_END)

    def in_turn(self, group: str, name: str, parts: Iterable[tuple[str, float]], details: Mapping[str, Any]) -> int:
        """A group whose first track has these slices one after the other."""
        parent = self.track(group)
        track, start = self.track(name, parent), 0.0
        for label, seconds in parts:
            self.slice(track, round(start * 1e9), round((start + seconds) * 1e9), _begin(label, details))
            start += seconds
        return parent

    def timeline(self, timeline: Timeline, parent: int) -> None:
        begins = [
            _begin(
                name,
                {
                    "node": call.node,
                    "source": " > ".join(map(str, call.frames)),
                    "region": "|".join(each.label for each in call.regions),
                },
            )
            for name, call in timeline.activities
        ]
        for name, rows in timeline.by_track():
            # The slices of a track must nest, so those that overlap go on further tracks, which Perfetto shows as one.
            free_at: dict[int, int] = {}
            starts, ends = _nanoseconds(timeline.start[rows]), _nanoseconds(timeline.end[rows])
            for start, end, activity in zip(starts, ends, timeline.activity[rows].tolist(), strict=True):
                lane = next((lane for lane, free in free_at.items() if free <= start), 0) or self.track(name, parent)
                free_at[lane] = end
                self.slice(lane, start, end, begins[activity])

    def counter(self, level: Level, parent: int) -> None:
        track, changes = self.track(level.name, parent, level.unit), np.diff(level.values, prepend=np.nan) != 0
        for moment, value in zip(_nanoseconds(level.times[changes]), level.values[changes].tolist(), strict=True):
            self._event(track, moment, TrackEvent.TYPE_COUNTER).double_counter_value = value


def _begin(name: str, details: Mapping[str, Any]) -> Any:
    event = TrackEvent(name=printable(name))
    for key, value in details.items():
        if value != "":
            event.debug_annotations.add(name=key, string_value=printable(str(value)))
    return event


def trace_of(profiles: Iterable[Profile]) -> bytes:
    writer = _TraceWriter()
    for profile in profiles:
        report, detail = profile.report, profile.report.detail
        if profile.seconds is not None:
            whole = [(report.name or "call", profile.seconds)]
            call = writer.in_turn(f"{profile.target}: the call (modelled time)", "call", whole, report.machine)
            for timeline in filter(None, (profile.causes.path, detail.timeline, detail.banks)):
                writer.timeline(timeline, call)
            for level in detail.levels:
                writer.counter(level, call)
        if detail.uploads:
            writer.in_turn(f"{profile.target}: before the call (modelled time)", "host transfers", detail.uploads, {})
        if report.phases:
            writer.in_turn(f"{profile.target}: compiler (wall time)", "phases", report.phases, {})
    return bytes(writer.builder.serialize())
