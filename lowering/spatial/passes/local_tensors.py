"""Promotes an intermediate tensor to local memory if each core reaches only its own part, and all do so alike.

    y[c] = a;  barrier;  b = y[c, 1:, ::2]      ->      pages = a;  b = the same elements of pages

Its pages are those that it would have in DRAM, as the rows of one tile, so any view of it stays possible.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernellang.ir.dtypes import uint32
from kernellang.ir.memory import Buffer, View, extent
from kernellang.ir.ops import Copy
from lowering.spatial.layout.dram import Home
from lowering.spatial.layout.lanes import LANES, LM_WORDS, NOTHING, SEGMENT, UNIT_ROWS, Array
from lowering.spatial.layout.layouts import Layout, ViewPattern, pattern_of
from lowering.spatial.layout.paging import Page, Paging, sides
from lowering.spatial.layout.tasks import Task

_MOST_ROWS = LM_WORDS
"""Half of local memory. A larger tensor would only be spilled."""


class LocalTensor(NamedTuple):
    """`places` are those of the first core's elements from `start` on, and `occupancy` counts them by row.

    `last_uses` gives the segments that a task is the last to touch.
    """

    start: int
    places: Array
    occupancy: Array
    last_uses: dict[Task, list[int]]

    def places_of(self, view: View) -> Array:
        return _from(self.start, view).of(self.places).reshape(-1)


def _from(start: int, view: View) -> ViewPattern:
    return pattern_of(view)._replace(offset=view.offset - start)


def find_local_tensors(
    tasks: Sequence[Task], layouts: Mapping[Buffer, Layout], excluded: Collection[Buffer]
) -> dict[Buffer, LocalTensor]:
    uses: dict[Buffer, list[tuple[Task, View, View]]] = defaultdict(list)
    for task in tasks:
        if type(task.op) is Copy:
            in_dram, tile = sides(task.op)
            for tensor in dict.fromkeys(form.storage for form in task.of_each_core(in_dram)):
                uses[tensor].append((task, in_dram, tile))
    candidates = (tensor for tensor in uses if tensor not in excluded and tensor.data is None)
    return {tensor: local for tensor in candidates if (local := _as_local(tensor, uses[tensor], layouts))}


def _own_part(tensor: Buffer, uses: Sequence[tuple[Task, View, View]]) -> range | None:
    """The elements that the first core reaches, if the others reach the same ones further on, apart from each other."""
    arrangements, ends = set(), []
    for task, view, _ in uses:
        forms = task.of_each_core(view)
        if any(form.storage is not tensor for form in forms):
            return None
        arrangements.add((task.cores, tuple(form.offset - view.offset for form in forms)))
        ends += [view.offset + end for end in extent(view.shape, view.strides)]
    part, (_, shifts) = range(min(ends), max(ends) + 1), arrangements.pop()
    apart = all(later - earlier >= len(part) for earlier, later in itertools.pairwise(sorted(shifts)))
    return part if apart and not arrangements else None


def _as_local(
    tensor: Buffer, uses: Sequence[tuple[Task, View, View]], layouts: Mapping[Buffer, Layout]
) -> LocalTensor | None:
    part = _own_part(tensor, uses)
    if part is None or len(part) > _MOST_ROWS * LANES:
        return None
    paging, last = Paging(len(part), uint32, 1), {}
    for task, view, tile in uses:
        pattern = _from(part.start, view)
        paging.add(Page(pattern, layouts[tile.storage], pattern_of(tile), Home(0, paging.length)))
        if len(paging.homes) * UNIT_ROWS > _MOST_ROWS:
            return None
        touched = np.bincount(pattern.of(paging.places).reshape(-1) // (SEGMENT * LANES))
        last.update(dict.fromkeys(np.flatnonzero(touched).tolist(), task))
    last_uses = defaultdict(list)
    for segment, task in last.items():
        last_uses[task].append(segment)
    occupancy = np.bincount(paging.places[paging.places != NOTHING] // LANES, minlength=len(paging.homes) * UNIT_ROWS)
    return LocalTensor(part.start, paging.places, occupancy, dict(last_uses))
