"""Gathers pieces of a table in DRAM through the chip's address table, at a cost that ignores the table's size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from backends.spatial.chip import BLOCK, CYCLES, PIECE
from lowering.spatial import formulas
from lowering.spatial.fetching import Fetcher, Input, Tile, Units
from lowering.spatial.graph import Graph, alu
from lowering.spatial.lanes import LANES, NOTHING, UNIT, UNIT_ROWS, round_up
from lowering.spatial.moves import in_memory
from lowering.spatial.transfers import Home, Region, Transfers
from lowering.spatial.vector import Formula

_SUM = Formula(alu("add", *map(Graph().input, range(2))))


class Table(NamedTuple):
    """`bases` is where the host leaves the address that `region` has in this launch."""

    region: Region
    bases: Region
    is_packed: bool


def gather_pieces(
    fetcher: Fetcher, transfers: Transfers, result: Tile, table: Table, numbers: Input, cores: tuple[int, ...]
) -> None:
    """Two L2Bs share an address table, and a transfer has one source, so the cores take turns."""
    memory, count = fetcher.memory, round_up(len(numbers.places), BLOCK // PIECE)
    units = -(-count * PIECE // UNIT)
    # Entry 2n is the upper word of lane n. Entries that only fill a block repeat the last one.
    wanted = np.full((2, LANES), NOTHING)
    wanted[:, : count // 2] = np.minimum(np.arange(count), len(numbers.places) - 1).reshape(-1, 2).T
    unit, place = divmod(table.region.number, UNIT_ROWS * LANES)
    bases = Units(table.bases, {core: [Home(0, unit * UNIT)] for core in cores}, UNIT_ROWS)
    base = fetcher.fetch(Input(bases, np.array([place])), np.minimum(wanted, 0))
    entries = int(memory.temporary(2)[0])
    fetcher.vector.apply(_SUM, [fetcher.long_words(each) for each in (fetcher.fetch(numbers, wanted), base)], [entries])

    rows = np.arange(min(result.layout.rows, units * UNIT_ROWS * (1 + table.is_packed)))
    targets = fetcher.pinned(result, rows, writes=True)[::2].tolist()
    for core in cores:
        with memory.scope():
            # Making room may spill through L2BM, so it comes before anything waits there.
            arrived = memory.temporary(units * UNIT_ROWS)[::2]
            arrival = transfers.gather(table.region, core, in_memory((entries,) * CYCLES), count, units)
            for unit, four in enumerate(arrived.reshape(units, CYCLES).tolist()):
                fetcher.mover.deal(arrival + unit * UNIT, in_memory(tuple(four)))
            parts = (formulas.UPPER_HALF, formulas.LOWER_HALF) if table.is_packed else (formulas.SAME,)
            for position, part in enumerate(parts):
                into = targets[position :: len(parts)]
                fetcher.vector.apply(part, [arrived[: len(into)].tolist()], into, (core,) if core != cores[0] else None)
