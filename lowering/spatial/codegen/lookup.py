"""A gather within partitions: every PE gets a copy of its partition's table, and reads it at run-time addresses."""

from __future__ import annotations

import functools

import numpy as np

from lowering.spatial.codegen.fetching import Fetcher, Input, Tile
from lowering.spatial.codegen.local_memory import SEGMENT
from lowering.spatial.codegen.vector import Formula
from lowering.spatial.layout.lanes import NOTHING
from lowering.spatial.layout.layouts import domain, pattern_of
from lowering.spatial.scalars.graph import Graph, alu, less, minimum, select

AT_ONCE = 2 * SEGMENT
"""Entries of a table that a PE holds together."""


@functools.lru_cache(maxsize=256)
def _formulas(first: int, count: int) -> tuple[Formula, Formula]:
    """An index's offset in one part of the table, and the choice between what was found before and there."""
    index, before, here = map(Graph().input, range(3))
    offset = minimum(alu("sub", index, first), count - 1, "u")
    return Formula(offset), Formula(select(less(index, first, "u"), before, here) if first else here)


def look_up(fetcher: Fetcher, result: Tile, table: Input, indices: Input, limit: int) -> None:
    """`result` is a new tile in row layout, so each lane serves one partition."""
    memory, mover = fetcher.memory, fetcher.mover
    rows, elements, _ = domain(result.layout, pattern_of(result.storage.whole()))
    partitions = elements.max(axis=0) // result.layout.shape[1]
    for first in range(0, limit, AT_ONCE):
        entries = np.arange(first, min(first + AT_ONCE, limit))
        offset, choice = _formulas(first, len(entries))
        with memory.scope():
            area = memory.temporary(len(entries), lm0=True).tolist()
            with memory.scope():
                wanted = np.where(partitions == NOTHING, NOTHING, partitions * limit + entries[:, None])
                mover.copy(fetcher.fetch(table, wanted).tolist(), area)
            for start in range(0, len(rows), SEGMENT):
                part = slice(start, start + SEGMENT)
                with memory.scope():
                    index = fetcher.long_words(fetcher.fetch(indices, elements[part]))
                    found, spaced = (memory.temporary(count * len(index)).tolist() for count in (2, 4))
                    fetcher.vector.apply(offset, [index], found[::2])
                    mover.copy(found, spaced[1::2])
                    mover.pick(range(area[0], area[-1] + 1), area[:1] * len(found), spaced[::2], found)
                    targets = fetcher.pinned(result, rows[part], writes=True)[::2].tolist()
                    fetcher.vector.apply(choice, [index, targets, found[::2]], targets)
