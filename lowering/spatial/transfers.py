"""Moves units between DRAM and the PEs, with the fewest transfers that serve all the cores at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, PIECE, Chip
from backends.spatial.links import STAGED_LONG_WORDS
from lowering.spatial.lanes import UNIT, UNIT_ROWS
from lowering.spatial.moves import Mover, in_memory
from lowering.spatial.scheduler import Scheduler

STRIPED = -1
"""In place of a group: dealt over all the DRAMs, from where one transfer reaches every L2B."""


class Home(NamedTuple):
    """Where a unit lies in DRAM."""

    group: int
    address: int


class Region(NamedTuple):
    """A part of DRAM that is relocated as one. The instructions hold addresses as if it began at `start`."""

    number: int
    start: int


Homes = Mapping[int, Sequence[Home]]
"""For each core, its units."""


def pitch(group: int, groups: int) -> int:
    """The distance between neighbouring units."""
    return UNIT // groups if group == STRIPED else UNIT


class Transfers:
    def __init__(self, chip: Chip, scheduler: Scheduler, mover: Mover) -> None:
        self._chip, self._scheduler, self._mover = chip, scheduler, mover

    def receive(self, region: Region, homes: Homes, address: int) -> None:
        """To consecutive rows of local memory. Cores that take a striped unit must all take the same one."""
        for first, count in self._runs(homes):
            staged = self._mover.l2.take(count * UNIT)
            wanted = _relocated(region, homes, first)
            self._scheduler.transfer(self._loads(wanted, staged, count * UNIT), region.number)
            for unit in range(count):
                start = address + (first + unit) * UNIT_ROWS
                self._mover.deal(staged + unit * UNIT, in_memory(tuple(range(start, start + UNIT_ROWS, 2))))

    def send(self, region: Region, homes: Homes, long_words: Sequence[int]) -> None:
        """The four long words of each unit lie in one local memory."""
        for first, count in self._runs(homes):
            staged, size = self._mover.l2.take(count * UNIT), count * UNIT
            for unit in range(count):
                start = (first + unit) * CYCLES
                self._mover.collect(in_memory(tuple(long_words[start : start + CYCLES])), staged + unit * UNIT)
            wanted = _relocated(region, homes, first)
            for core, home in wanted.items():
                if home.group == STRIPED:
                    self._stripe(region, self._l2bm(core, staged), home.address, size)
            if homed := {core: home for core, home in wanted.items() if home.group != STRIPED}:
                stores = [isa.Transfer("p", size, near, far) for far, near in self._pairs(homed, staged)]
                self._scheduler.transfer(stores, region.number)

    def gather(self, region: Region, core: int, entries: isa.Local, pieces: int, units: int) -> int:
        """Fetches one core's pieces from group 0, whose address table only its own L2Bs can fill.

        Gives the L2BM address of the units. `pieces`, like every transfer's size, makes whole blocks.
        """
        staged, scheduler = self._mover.l2.take(UNIT), self._scheduler
        self._mover.collect(entries, staged)
        group, side = divmod(core, self._chip.l2bs_per_group)
        if group:
            pdm = isa.Place("pdm", 0, 0)
            for source, destination in ((self._l2bm(core, staged), pdm), (pdm, self._l2bm(side, staged))):
                scheduler.transfer([isa.Transfer("p", STAGED_LONG_WORDS, source, destination)], region.number)
        scheduler.issue(isa.StageAddresses(staged, side, 0))
        for _ in range(0, pieces, CYCLES):
            scheduler.issue(isa.WriteAddresses())
        arrival, table = self._mover.l2.take(units * UNIT), isa.Place("dram", 0, 0, indirect=True)
        fetch = isa.Transfer("p", pieces * PIECE, table, self._l2bm(core, arrival), pieces_per_entry=1)
        scheduler.transfer([fetch], region.number)
        return arrival

    def _stripe(self, region: Region, source: isa.Place, address: int, size: int) -> None:
        """Only a PDM can deal one stream over the DRAMs."""
        pdm = isa.Place("pdm", 0, source.group)
        self._scheduler.transfer([isa.Transfer("p", size, source, pdm)], region.number)
        self._scheduler.transfer([isa.Transfer("d", size, pdm, isa.Place("dram", address))], region.number)

    def _runs(self, homes: Homes) -> Iterator[tuple[int, int]]:
        """Runs of units that are consecutive for every core. One takes at most half of L2BM, so two can alternate."""
        longest, total = self._chip.l2bm_size // 2 // UNIT, len(next(iter(homes.values())))
        first = 0
        for unit in range(1, total + 1):
            if (
                unit == total
                or unit - first == longest
                or not all(self._follows(each, unit) for each in homes.values())
            ):
                yield first, unit - first
                first = unit

    def _follows(self, units: Sequence[Home], position: int) -> bool:
        group, address = units[position - 1]
        return units[position] == (group, address + pitch(group, self._chip.groups))

    def _loads(self, wanted: Mapping[int, Home], staged: int, size: int) -> list[isa.Transfer]:
        group, address = next(iter(wanted.values()))
        everywhere = isa.Place("dram", address), isa.Place("l2bm", staged)
        if group == STRIPED:
            return [isa.Transfer("b", size, *everywhere)]
        if len(wanted) > 1 and self._at_home(wanted):
            return [isa.Transfer("b2", size, *everywhere)]
        return [isa.Transfer("p", size, far, near) for far, near in self._pairs(wanted, staged)]

    def _at_home(self, wanted: Mapping[int, Home]) -> bool:
        """Whether all these cores use one address, each in its own group's DRAM."""
        address = next(iter(wanted.values())).address
        return all(home == (core // self._chip.l2bs_per_group, address) for core, home in wanted.items())

    def _pairs(self, wanted: Mapping[int, Home], staged: int) -> Iterator[tuple[isa.Place, isa.Place]]:
        for side in range(self._chip.l2bs_per_group):
            cores = {core: home for core, home in wanted.items() if core % self._chip.l2bs_per_group == side}
            if len(cores) == self._chip.groups and self._at_home(cores):
                yield isa.Place("dram", cores[side].address), isa.Place("l2bm", staged, l2b=side)
                continue
            for core, home in cores.items():
                yield isa.Place("dram", home.address, home.group), self._l2bm(core, staged)

    def _l2bm(self, core: int, address: int) -> isa.Place:
        return isa.Place("l2bm", address, *divmod(core, self._chip.l2bs_per_group))


def _relocated(region: Region, homes: Homes, unit: int) -> dict[int, Home]:
    return {core: Home(units[unit].group, region.start + units[unit].address) for core, units in homes.items()}
