"""Divides a timeline's time among its tasks.

Resources work side by side, so each moment is charged to one task: that which holds the busiest resource at work then
or, if none is, the task that starts next. Work that is hidden behind a busier resource's costs nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from backends.neuron.description import NeuronCore
from backends.neuron.engines import DMA, ENGINES, LATER_PASSES, SYNC
from kernellang.profiling.record import Floats, Integers
from lowering.neuron.timeline import NeuronTimeline

LABELS = ("tensor engine", "vector engine", "scalar engine", "gpsimd engine", "DMA", "control", "collectives")
ISSUE_LABEL, HBM_LABEL, LAUNCH_LABEL = "DMA issue", "HBM", "start-up and tear-down"
DMA_WAIT_LABEL, RESULT_WAIT_LABEL, SPILL_LABEL = "waiting for DMA to start", "waiting for a result", "spills"


class TaskCharges(NamedTuple):
    """The nanoseconds of each task: while it runs, while it holds the DMA queue, and while all wait for it."""

    working: Floats
    issuing: Floats
    waiting: Floats

    @property
    def total(self) -> Floats:
        return self.working + self.issuing + self.waiting


class _Track(NamedTuple):
    """A resource of one core: its tasks by start, when it is done with each, and the nanoseconds that each holds it."""

    label: str
    rows: Integers
    done: Floats
    held: Floats


def _tracks(timeline: NeuronTimeline) -> list[_Track]:
    def track(label: str, rows: Integers, ends: Floats) -> _Track:
        done = np.maximum.accumulate(ends)
        began = np.maximum(timeline.start[rows], np.append(0, done[:-1]))
        return _Track(label, rows, done, (done - began) * timeline.passes[rows] * (label != LABELS[SYNC]))

    tracks = []
    for core in range(timeline.cores):
        for engine in range(len(ENGINES)):
            rows = np.flatnonzero((timeline.core == core) & (timeline.engine == engine))
            rows = rows[np.argsort(timeline.start[rows], kind="stable")]
            if len(rows):
                tracks.append(track(LABELS[engine], rows, timeline.end[rows]))
            if len(rows := rows[timeline.issue_nanoseconds[rows] > 0]):
                issue = timeline.issue_nanoseconds[rows]
                queue = track(ISSUE_LABEL, rows, timeline.start[rows] + issue)
                tracks.append(queue._replace(held=issue * timeline.passes[rows]))
    return tracks


def held_nanoseconds(timeline: NeuronTimeline, machine: NeuronCore) -> dict[str, Floats]:
    """For how long each task holds each resource, on the core where that is busiest. DMA is any of its engines."""
    count = len(timeline.start)
    held = {label: np.zeros(count) for label in (*LABELS[:SYNC], *[ISSUE_LABEL] * bool(machine.dma_issue_nanoseconds))}
    for label, rows, _, lengths in sorted(_tracks(timeline), key=lambda track: track.held.sum()):
        if label != LABELS[SYNC]:
            held[label] = np.bincount(rows, lengths, count).astype(np.float64)
    return held | {HBM_LABEL: timeline.hbm_bytes * timeline.passes / machine.hbm_bytes_per_nanosecond}


def charges_of(timeline: NeuronTimeline, limit: str | None) -> TaskCharges:
    """They add up to the whole. Where HBM is the limit, it is the transfers that hold it."""
    tracks, first = _tracks(timeline), LABELS[DMA] if limit == HBM_LABEL else limit
    queues = [track.done for track in tracks if track.label == ISSUE_LABEL]
    edges = np.unique(np.minimum(np.concatenate([timeline.start, timeline.end, *queues]), timeline.end.max()))
    weights = timeline.passes * (timeline.purpose != LATER_PASSES)
    moments, lengths = np.tile(edges[:-1], (timeline.cores, 1)), np.diff(edges)
    drawn = timeline.sampling.moments if timeline.sampling else []
    for each in drawn:
        lengths[(each.start <= edges[:-1]) & (edges[:-1] < each.stop)] = 0
    moments = np.hstack([moments, *(each.simulated for each in drawn)])
    by_start = np.argsort(timeline.start, kind="stable")
    following = np.searchsorted(timeline.start[by_start], moments.max(axis=0), "right")
    owner = by_start[np.minimum(following, len(by_start) - 1)]
    running, issuing = np.zeros((2, len(following)), bool)
    for label, rows, done, _ in sorted(tracks, key=lambda track: (track.label == first, track.held.sum())):
        if label == ISSUE_LABEL != limit:  # a queue that has time to spare holds nothing up
            continue
        times = moments[timeline.core[rows[0]]]
        oldest = np.minimum(np.searchsorted(done, times, "right"), len(rows) - 1)
        at_work = (timeline.start[rows[oldest]] <= times) & (times < done[oldest])
        if label == ISSUE_LABEL:  # a loop's later passes, which count for nothing here, start before its queue is free
            at_work &= timeline.purpose[owner] != LATER_PASSES
        owner[at_work], issuing[at_work] = rows[oldest[at_work]], label == ISSUE_LABEL
        running |= at_work
    lengths = lengths * weights[owner[: len(lengths)]]
    lengths = np.concatenate([lengths, *(np.full(each.simulated.shape[1], each.length) for each in drawn)])
    parts = np.array(
        [np.bincount(owner, lengths * part, len(weights)) for part in (running & ~issuing, issuing, ~running)]
    )
    return TaskCharges(*parts * (timeline.nanoseconds / (parts.sum() or 1) if timeline.sampling else 1.0))
