"""Moves pieces between a table in DRAM and a tile through the chip's address table, whatever the table's size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from backends.spatial.chip import BLOCK, CYCLES, PIECE
from lowering.spatial.codegen import formulas
from lowering.spatial.codegen.fetching import Fetcher, Input, Tile, Units
from lowering.spatial.codegen.moves import in_memory
from lowering.spatial.codegen.transfers import Transfers
from lowering.spatial.codegen.vector import VectorFormula
from lowering.spatial.layout.dram import DramRegion, Home
from lowering.spatial.layout.lanes import LANES, NOTHING, UNIT, UNIT_ROWS, round_up
from lowering.spatial.layout.tasks import NO_PIECE
from lowering.spatial.scalars.graph import WordGraph, alu, is_zero, select


class Table(NamedTuple):
    """It lies `offset` long words into its area. `bases` is where the host leaves each area's address."""

    region: DramRegion
    offset: int
    is_packed: bool
    bases: DramRegion


def entries_for(pieces: int) -> int:
    """A transfer moves whole blocks."""
    return round_up(pieces, BLOCK // PIECE)


def _entries(
    fetcher: Fetcher, table: Table, numbers: Input, cores: tuple[int, ...], spare: DramRegion
) -> tuple[int, int]:
    """The address of a long word that holds the entries, and their count. NO_PIECE names the start of `spare`."""
    count = entries_for(len(numbers.places))
    # Entry 2n is the upper word of lane n. Entries that only fill a block name no piece.
    positions = np.arange(2 * LANES).reshape(-1, 2).T
    wanted = np.where(positions < len(numbers.places), positions, NOTHING)
    inputs = [fetcher.long_words(fetcher.fetch(numbers, wanted)), fetcher.mask(wanted)]
    for region in dict.fromkeys((table.region, spare)):
        unit, place = divmod(region.number, UNIT_ROWS * LANES)
        bases = Units(table.bases, {core: [Home(0, unit * UNIT)] for core in cores}, UNIT_ROWS)
        base = fetcher.fetch(Input(bases, np.array([place])), np.where(positions < count, 0, NOTHING))
        inputs.append(fetcher.long_words(base))
    number, mask, first, otherwise = map(WordGraph().input, (0, 1, 2, len(inputs) - 1))
    entry = alu("add", alu("add", number, first), table.offset // PIECE)
    address = int(fetcher.memory.temporary(2)[0])
    fetcher.vector.apply(
        VectorFormula(select(is_zero((number ^ NO_PIECE) & mask), otherwise, entry)), inputs, [address]
    )
    return address, count


def gather_pieces(
    fetcher: Fetcher, transfers: Transfers, result: Tile, table: Table, numbers: Input, cores: tuple[int, ...]
) -> None:
    """Two L2Bs share an address table, and a transfer has one source, so the cores take turns."""
    memory, (entries, count) = fetcher.memory, _entries(fetcher, table, numbers, cores, table.region)
    units = -(-count * PIECE // UNIT)
    rows = np.arange(min(result.layout.rows, units * UNIT_ROWS * (1 + table.is_packed)))
    targets = fetcher.pinned(result, rows, writes=True)[::2].tolist()
    for core in cores:
        with memory.scope():
            # Making room may spill through L2BM, so it comes before anything waits there.
            arrived = memory.temporary(units * UNIT_ROWS)[::2]
            transfers.fill_address_table(table.region, core, in_memory((entries,) * CYCLES), count)
            transfers.gather(table.region, core, count, arrived.tolist())
            parts = (formulas.UPPER_HALF, formulas.LOWER_HALF) if table.is_packed else (formulas.SAME,)
            for position, part in enumerate(parts):
                into = targets[position :: len(parts)]
                fetcher.vector.apply(part, [arrived[: len(into)].tolist()], into, (core,) if core != cores[0] else None)


def scatter_pieces(
    fetcher: Fetcher, transfers: Transfers, source: Tile, table: Table, numbers: Input, core: int, spare: DramRegion
) -> None:
    entries, count = _entries(fetcher, table, numbers, (core,), spare)
    units, parts = -(-count * PIECE // UNIT), 1 + table.is_packed
    rows = np.arange(units * UNIT_ROWS * parts)
    long_words = fetcher.long_words(fetcher.rows(source, np.where(rows < source.layout.rows, rows, NOTHING)))
    leaving = fetcher.memory.temporary(units * UNIT_ROWS)[::2].tolist()
    formula = formulas.BOTH_HALVES if table.is_packed else formulas.SAME
    fetcher.vector.apply(formula, [long_words[part::parts] for part in range(parts)], leaving)
    transfers.fill_address_table(table.region, core, in_memory((entries,) * CYCLES), count)
    transfers.scatter(table.region, core, count, leaving)
