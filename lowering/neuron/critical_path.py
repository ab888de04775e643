"""The critical path: from the task that ends last, back through whatever each task waited for the longest."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from backends.neuron.engines import DMA, INSTRUCTION, LAUNCH, NO_ENGINE, SYNC, Engines, Work
from kernellang.profiling.record import Floats, Integers
from lowering.neuron.charges import (
    DMA_WAIT_LABEL,
    HBM_LABEL,
    ISSUE_LABEL,
    LABELS,
    LAUNCH_LABEL,
    RESULT_WAIT_LABEL,
    SPILL_LABEL,
)

LATER_PASSES_LABEL = "later passes"
_CLOSE = 1e-3
"""Nanoseconds. Times that differ by less are one moment."""


class PathPart(NamedTuple):
    """From `start` to `end`, in nanoseconds, the path is with this task, on a resource or in a wait."""

    task: int
    label: str
    start: float
    end: float


def _last_awaited(engines: Engines, ends: Floats) -> Integers:
    """For each task, the one that ends last of those which it needs, or of all before its batch. -1 is none."""
    awaited, latest = np.full(len(ends), -1), -1
    for first, followers, _ in engines.batches:
        if not followers:
            continue
        stop = first + len(followers)
        earlier = np.repeat(np.arange(first, stop), list(map(len, followers)))
        later = first + np.fromiter(itertools.chain.from_iterable(followers), np.int64)
        order = np.lexsort((ends[earlier], later))
        order = order[np.diff(later[order], append=-1) != 0]
        awaited[first:stop] = latest
        awaited[later[order]] = earlier[order]
        latest = first + int(ends[first:stop].argmax())
    return awaited


def _previous(engines: Engines) -> Integers:
    """For each task, the one that its engine started before it."""
    kinds, cores = np.array([work.engine for work in engines.works]), np.array(engines.cores)
    order = np.lexsort((np.array(engines.ends), np.array(engines.starts), kinds, cores))
    is_alike = (np.diff(kinds[order]) == 0) & (np.diff(cores[order]) == 0)
    previous = np.full(len(order), -1)
    previous[order[1:][is_alike]] = order[:-1][is_alike]
    return previous


def _label(work: Work, nanoseconds: float) -> str:
    if work.purpose != INSTRUCTION:
        return LAUNCH_LABEL if work.purpose == LAUNCH else LATER_PASSES_LABEL if work.engine == SYNC else SPILL_LABEL
    return HBM_LABEL if work.engine == DMA and nanoseconds > work.nanoseconds + _CLOSE else LABELS[work.engine]


def critical_path(engines: Engines) -> list[PathPart]:
    """In order, and without gaps."""
    works, cores, starts, ends = engines.works, engines.cores, engines.starts, engines.ends
    awaited, previous = _last_awaited(engines, np.array(ends)).tolist(), _previous(engines).tolist()
    releases = {(cores[task], ends[task]): task for task, work in enumerate(works) if work.units and work.nanoseconds}
    parts: list[PathPart] = []
    seen = set()
    task, now, holds_queue = int(np.argmax(ends)), engines.now, False
    while task >= 0 and task not in seen:
        seen.add(task)
        work, start, needed, before = works[task], starts[task], awaited[task], previous[task]
        if now > start and work.engine != NO_ENGINE:
            parts.append(PathPart(task, ISSUE_LABEL if holds_queue else _label(work, ends[task] - start), start, now))
            now = start
        ready, holds_queue = ends[needed] if needed >= 0 else 0.0, False
        if start <= ready + engines.delays[work.engine] + _CLOSE:
            if now > ready and work.engine != NO_ENGINE:
                parts.append(PathPart(task, DMA_WAIT_LABEL if work.engine == DMA else RESULT_WAIT_LABEL, ready, now))
                now = ready
            task = needed
        elif work.units and (cores[task], start) in releases:
            task = releases[cores[task], start]
        else:
            task, holds_queue = before if before >= 0 else needed, work.engine == DMA and before >= 0
    return parts[::-1]
