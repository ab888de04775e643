"""List scheduling: each expression goes into the earliest step that its dependences and the chip's rules allow.

    load a; load b; c = a * a      ->      mvp a;  mvp b;  wait a;  (a moves down; c = a * a);  wait b;  ...

Expressions arrive in program order, and a later one may fill a gap that earlier ones left. That alone overlaps
transfers with arithmetic, as long as neighbouring operations use different memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, Chip
from backends.spatial.emulator import relocated
from backends.spatial.routes import TransferRoute, route_of
from backends.spatial.rules.hazards import REACH
from backends.spatial.rules.legality import MAX_TAG
from lowering.spatial.codegen.reservations import ADDRESS_TABLE, CELLS, cells, reservation_of
from lowering.spatial.layout.lanes import UNIT

_WINDOW = 4096
"""How many steps back a gap can still be filled. The bound keeps the time linear in the number of instructions."""


class Placed(NamedTuple):
    """An instruction, its node of a model, and for a transfer the DRAM region whose address it holds."""

    instruction: isa.Instruction
    node: str = ""
    region: int | None = None


def is_indirect(transfer: isa.Transfer) -> bool:
    return transfer.source.indirect or transfer.destination.indirect


class ListScheduler:
    def __init__(self, chip: Chip) -> None:
        self.origin: isa.Source | None = None
        self.node = ""
        """The line, and the node of a model, that the next instructions come from."""
        self._chip = chip
        self._steps: dict[int, list[isa.Expression]] = defaultdict(list)
        self._origins: dict[int, tuple[isa.Source | None, str]] = {}
        self._marked: dict[str, int] = defaultdict(int)
        """For each resource, bit `n` is step `n + self._base`."""
        self._base = -REACH
        self._too_soon = [-1] * CELLS
        """For each cell, the last cycle at which a read would come too soon after its write."""
        self._last_use = [-1] * CELLS
        self._transfers: dict[int, list[tuple[isa.Transfer, int, str]]] = defaultdict(list)
        self._waits: dict[int, int] = {}
        self._awaited = [-1] * MAX_TAG
        self._transfer_count = 0
        self._next_issue = 0
        self._port_free: dict[str, int] = defaultdict(int)
        self._outer_written: dict[tuple[str, int, int], int] = {}
        self._outer_used: dict[tuple[str, int, int], int] = {}

    def issue(self, *chain: isa.Expression, also_reads: Sequence[int] = (), earliest: int = 0) -> int:
        """Places the expressions in consecutive steps, so that each can read the one before it by forwarding.

        `also_reads` are the cells that an address from the T register may reach. Gives the step after the last.
        """
        demands = [reservation_of(expression) for expression in chain]
        demands[0].reads.extend((cell, 0) for cell in also_reads)
        too_soon, last_use, marked = self._too_soon, self._last_use, self._marked
        step, taken = max(earliest, self._base + REACH), 0
        for offset, (slots, reads, writes) in enumerate(demands):
            if reads:
                step = max(step, max([too_soon[cell] - cycle for cell, cycle in reads]) // CYCLES + 1 - offset)
            if writes:
                step = max(step, max([last_use[cell] for cell, _ in writes]) + 1 - offset)
            for resource in slots.needs:
                taken |= marked[resource] >> offset
        taken >>= step - self._base
        step += (~taken & (taken + 1)).bit_length() - 1
        for expression, (slots, reads, writes) in zip(chain, demands, strict=True):
            self._steps[step].append(expression)
            self._origins.setdefault(step, (self.origin, self.node))
            for resource, pattern in slots.marks:
                marked[resource] |= pattern << step - self._base - REACH
            for cell, _ in reads:
                if last_use[cell] < step:
                    last_use[cell] = step
            for cell, cycle in writes:
                last_use[cell], too_soon[cell] = step, CYCLES * step + cycle
            step += 1
        if step - self._base > 2 * _WINDOW:
            passed = step - self._base - _WINDOW
            self._base += passed
            for resource in marked:
                marked[resource] >>= passed
        return step

    def transfer(self, batch: Sequence[isa.Transfer], region: int) -> None:
        """Starts transfers that touch different L2Bs, as early as they can go, and awaits each where it will end."""
        routes = [route_of(transfer, self._chip) for transfer in batch]
        ready = max(map(self._ready, routes))
        if is_indirect(batch[0]):
            # It may reach any address, so it runs alone.
            ready = max(ready, self._last_use[ADDRESS_TABLE] + REACH, max(self._awaited) + 1)
        for transfer, route in zip(batch, routes, strict=True):
            slot = self._transfer_count % MAX_TAG
            self._transfer_count += 1
            start = max(ready, self._next_issue, self._awaited[slot] + 1)
            self._next_issue = start - (-self._chip.transfer_interval // CYCLES)
            self._transfers[start].append((replace(transfer, tag=slot + 1, origin=self.origin), region, self.node))
            ports = route.ports()
            end = max(CYCLES * start, *(self._port_free[port] for port in ports))
            end += self._chip.transfer_latency + route.data_cycles(self._chip)
            self._port_free.update(dict.fromkeys(ports, end))
            wait = -(-end // CYCLES)
            while wait in self._waits:
                wait += 1
            self._waits[wait], self._awaited[slot] = slot + 1, wait
            self._origins.setdefault(wait, (self.origin, self.node))
            self._record(route, wait)
            if is_indirect(transfer):
                self._last_use[ADDRESS_TABLE], self._next_issue = wait, wait + 1

    def _pieces(self, route: TransferRoute, written: bool) -> tuple[list[int], list[tuple[str, int, int]]]:
        """One side of a transfer, as cells of L2BM or as pieces of DRAM and PDM."""
        memory, units, address, length = route.destination if written else route.source
        if memory == "l2bm":
            return cells(memory, address, length), []
        piece = UNIT // self._chip.groups
        starts = range(address - address % piece, address + length, piece)
        return [], [(memory, unit, start) for unit in units for start in starts]

    def _ready(self, route: TransferRoute) -> int:
        (read_cells, read_pieces), (written_cells, written_pieces) = (
            self._pieces(route, side) for side in (False, True)
        )
        return 1 + max(
            *(self._too_soon[cell] // CYCLES + 1 for cell in read_cells),
            *(self._last_use[cell] for cell in written_cells),
            *(self._outer_written.get(piece, -1) for piece in read_pieces),
            *(self._outer_used.get(piece, -1) for piece in written_pieces),
        )

    def _record(self, route: TransferRoute, wait: int) -> None:
        for written in (False, True):
            touched, pieces = self._pieces(route, written)
            for cell in touched:
                self._last_use[cell] = max(self._last_use[cell], wait)
                if written:
                    self._too_soon[cell] = max(self._too_soon[cell], CYCLES * wait - 1)
            for piece in pieces:
                self._outer_used[piece] = max(self._outer_used.get(piece, -1), wait)
                if written:
                    self._outer_written[piece] = wait

    def finish(self, shifts: Mapping[int, int]) -> list[Placed]:
        """The program, with the addresses in some regions moved by so many long words."""
        program: list[Placed] = []
        done = 0
        for step in sorted({*self._steps, *self._waits, *self._transfers}):
            # A wait stalls for as long as it must, so only the idle steps that a hazard may need stay before it.
            idle = min(step - done, REACH) if step in self._waits else step - done
            started = self._transfers.get(step, [])
            origin, node = self._origins.get(step) or (started[0][0].origin, started[0][2])
            if idle:
                program.append(Placed(isa.Step(repeat=idle, origin=origin), node))
            for transfer, region, owner in started:
                if "dram" in (transfer.source.memory, transfer.destination.memory) and not is_indirect(transfer):
                    program.append(Placed(relocated(transfer, shifts.get(region, 0)), owner, region))
                else:
                    program.append(Placed(transfer, owner))
            done = step
            if step in self._origins:
                expressions = tuple(self._steps.get(step, ()))
                program.append(Placed(isa.Step(expressions, self._waits.get(step), origin=origin), node))
                done += 1
        return program
