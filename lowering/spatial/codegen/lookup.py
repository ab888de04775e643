"""A gather within partitions: every PE gets a copy of its partition's table, and reads it at run-time addresses."""

from __future__ import annotations

import functools

import numpy as np

from lowering.spatial.codegen.fetching import Fetcher, Input, Tile
from lowering.spatial.codegen.vector import VectorFormula
from lowering.spatial.layout.lanes import NOTHING, SEGMENT
from lowering.spatial.layout.layouts import domain, pattern_of
from lowering.spatial.limits import LOOKUP_ENTRIES
from lowering.spatial.scalars.graph import WordGraph, alu, less, minimum, select


@functools.lru_cache(maxsize=256)
def _formulas(first: int, count: int) -> tuple[VectorFormula, VectorFormula]:
    """An index's offset in one part of the table, and the choice between what was found before and there."""
    index, before, here = map(WordGraph().input, range(3))
    offset = minimum(alu("sub", index, first), count - 1, "u")
    return VectorFormula(offset), VectorFormula(select(less(index, first, "u"), before, here) if first else here)


def look_up(fetcher: Fetcher, result: Tile, table: Input, indices: Input, limit: int) -> None:
    """`result` is a new tile in row layout, so each lane serves one partition."""
    memory, mover = fetcher.memory, fetcher.mover
    rows, elements, _ = domain(result.layout, pattern_of(result.storage.whole()))
    partitions = elements.max(axis=0) // result.layout.shape[1]
    for first in range(0, limit, LOOKUP_ENTRIES):
        entries = np.arange(first, min(first + LOOKUP_ENTRIES, limit))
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
