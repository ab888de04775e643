"""Cycles and power of a program. The chip has no branches, so neither depends on data."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from backends.spatial import instructions as isa
from backends.spatial import power
from backends.spatial.chip import CYCLES, Chip
from backends.spatial.routes import route_of

_SETTLED = 1e-12
"""Volts. A supply this near to its final state is taken to have reached it, which makes long stalls cheap."""


@dataclass(frozen=True, kw_only=True)
class ProgramTiming:
    """The lists have one entry for each instruction of the program."""

    steps: int
    cycles: int
    """Until the last step and the last transfer have ended."""
    stall_cycles: int
    """Of those, the cycles in which the stream ran no step."""
    seconds: float
    unit_cycles: dict[str, int]
    link_cycles: dict[str, int]
    """For each memory such as `dram 0`, the cycles in which a transfer's data flowed."""
    held_cycles: dict[str, int]
    """The same with each transfer's latency: the time for which no other transfer could use that memory."""
    joules: float
    peak_amps: float
    lowest_volts: float
    droop_volts: float
    """The supply's voltage less the lowest."""
    undervolted: list[int]
    """The positions of the instructions during which the voltage lay below the minimum."""
    instruction_cycles: list[int] = field(repr=False)
    """They add up to `cycles`: a stall counts for the instruction that waits, and the end for the last transfer."""
    instruction_ends: list[int] = field(repr=False)
    """The cycle in which each is done, which for a transfer is when its last data has arrived."""
    instruction_amps: list[float] = field(repr=False)
    instruction_volts: list[float] = field(repr=False)

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("instruction_")}


class TimingModel:
    """Follows a checked program one instruction at a time. It starts idle, with the supply settled."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.cycle = 0
        """When the next step can start."""
        self._steps = 0
        self._next_issue = 0
        self._free_at: dict[str, int] = defaultdict(int)
        self._tagged_ends: dict[int, list[int]] = defaultdict(list)
        self._units: Counter[str] = Counter()
        self._flowing: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._supply = power.Supply(self.chip)
        self._unit_amps = power.unit_amps(self.chip)
        self._idle = power.idle_amps(self.chip)
        self._background = self._idle
        """The current of the idle chip and of the transfers that are flowing."""
        self._changes: list[tuple[int, float]] = []
        self._state = self._supply.settled(self._idle)
        self._amp_cycles = 0.0
        self._highest = 0.0
        """The highest current since the last instruction began."""
        self._cycles: list[int] = []
        self._ends: list[int] = []
        self._amps: list[float] = []
        self._volts: list[float] = []

    def _ready_at(self, tag: int | None) -> int:
        """The cycle at which a step that waits for this tag could start."""
        return max(self.cycle, _next_step(self._tagged_ends[tag][0])) if tag and self._tagged_ends[tag] else self.cycle

    def volts_if(self, step: isa.Step) -> float:
        """The lowest voltage that adding this step would bring, without adding it."""
        saved = self.cycle, self._state, self._background, self._changes
        end = self._ready_at(step.wait) + CYCLES * step.repeat
        # A heap can be large, and only a change that falls due makes it move.
        if self._changes and self._changes[0][0] < end:
            self._changes = list(self._changes)
        lowest = self._run(step, end, sum(self._unit_amps[power.activity(each)] for each in step.expressions))
        self.cycle, self._state, self._background, self._changes = saved
        return lowest

    def add(self, instruction: isa.Instruction) -> None:
        start, lowest, amps = self.cycle, self._state.volts, 0.0
        self._highest = 0.0
        if isinstance(instruction, isa.Step):
            for unit in map(power.activity, instruction.expressions):
                self._units[unit] += CYCLES
                amps += self._unit_amps[unit]
            tag = instruction.wait
            lowest = self._run(instruction, self._ready_at(tag) + CYCLES * instruction.repeat, amps)
            if tag and self._tagged_ends[tag]:
                heapq.heappop(self._tagged_ends[tag])
            self._amp_cycles += amps * CYCLES
            self._steps += instruction.repeat
        elif isinstance(instruction, isa.Transfer | isa.NoTransfer):
            lowest = min(lowest, self._advance(_next_step(self._next_issue), 0.0))
            self._next_issue = self.cycle + self.chip.transfer_interval
        self._ends.append(self._start(instruction) if isinstance(instruction, isa.Transfer) else self.cycle)
        self._cycles.append(self.cycle - start)
        self._amps.append(max(self._highest, self._background + amps))
        self._volts.append(lowest)

    def _run(self, step: isa.Step, end: int, amps: float) -> float:
        stalled = self._advance(end - CYCLES * step.repeat, 0.0)
        return min(stalled, self._advance(end, amps))

    def _advance(self, end: int, amps: float) -> float:
        """Draw `amps` beside the background until cycle `end`. Returns the lowest voltage."""
        lowest = float("inf")
        while self.cycle < end:
            while self._changes and self._changes[0][0] <= self.cycle:
                self._background += heapq.heappop(self._changes)[1]
            load = self._background + amps
            self._highest = max(self._highest, load)
            self._state, volts = self._supply.step(self._state, load)
            lowest = min(lowest, volts)
            self.cycle += CYCLES
            if self.cycle < end and self._has_settled(load):
                self.cycle = min(end, _next_step(self._changes[0][0])) if self._changes else end
        return lowest

    def _has_settled(self, load: float) -> bool:
        final = self._supply.settled(load)
        return abs(self._state.volts - final.volts) + abs(self._state.amps - load) * 1e-3 < _SETTLED

    def _start(self, transfer: isa.Transfer) -> int:
        """Returns the cycle in which the transfer ends."""
        route = route_of(transfer, self.chip)
        ports, flowing = route.ports(), route.data_cycles(self.chip)
        end = max(self.cycle, *(self._free_at[port] for port in ports)) + self.chip.transfer_latency + flowing
        for port in ports:
            self._free_at[port] = end
            self._flowing[port] += flowing
            self._held[port] += self.chip.transfer_latency + flowing
        if transfer.tag:
            heapq.heappush(self._tagged_ends[transfer.tag], end)
        outer = route.outer()
        amps = power.transfer_amps(outer.length * len(outer.units) / flowing, self.chip)
        self._amp_cycles += amps * flowing
        heapq.heappush(self._changes, (end - flowing, amps))
        heapq.heappush(self._changes, (end, -amps))
        return end

    def finish(self) -> ProgramTiming:
        """Let the transfers that are still running end, and report."""
        end, position = max(((end, position) for position, end in enumerate(self._ends)), default=(0, 0))
        if end > self.cycle:
            self._cycles[position] += _next_step(end) - self.cycle
            self._highest = 0.0
            self._volts[position] = min(self._volts[position], self._advance(_next_step(end), 0.0))
            self._amps[position] = max(self._amps[position], self._highest)
        hertz = self.chip.clock_mhz * 1e6
        lowest = min(self._volts, default=self._state.volts)
        return ProgramTiming(
            steps=self._steps,
            cycles=self.cycle,
            stall_cycles=self.cycle - CYCLES * self._steps,
            seconds=self.cycle / hertz,
            unit_cycles=dict(self._units),
            link_cycles=dict(sorted(self._flowing.items())),
            held_cycles=dict(sorted(self._held.items())),
            joules=self.chip.supply_volts * (self._amp_cycles + self._idle * self.cycle) / hertz,
            peak_amps=max(self._amps, default=self._idle),
            lowest_volts=lowest,
            droop_volts=self.chip.supply_volts - lowest,
            undervolted=[
                position
                for position, (volts, cycles) in enumerate(zip(self._volts, self._cycles, strict=True))
                if cycles and volts < self.chip.minimum_volts
            ],
            instruction_cycles=list(self._cycles),
            instruction_ends=list(self._ends),
            instruction_amps=list(self._amps),
            instruction_volts=list(self._volts),
        )


def _next_step(cycle: int) -> int:
    """The stream resumes only between steps."""
    return -(-cycle // CYCLES) * CYCLES


def time_program(program: Iterable[isa.Instruction], chip: Chip) -> ProgramTiming:
    """The timing of a program that has passed `check`."""
    timeline = TimingModel(chip)
    for instruction in program:
        timeline.add(instruction)
    return timeline.finish()


class _Unpowered(TimingModel):
    """Leaves out the supply, which takes the longest to follow and decides no cycle."""

    def _advance(self, end: int, amps: float) -> float:
        self.cycle = max(self.cycle, end)
        return self._state.volts


def count_cycles(program: Iterable[isa.Instruction], chip: Chip) -> int:
    """The `cycles` of `time_program`, and nothing else."""
    timeline = _Unpowered(chip)
    for instruction in program:
        timeline.add(instruction)
    return timeline.finish().cycles
