"""Runs programs on the whole tree in lockstep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip, real_chip
from backends.spatial.execution import debug, transfers
from backends.spatial.execution.decode import StepDecoder
from backends.spatial.execution.tree import Operation, Tree
from backends.spatial.faults import InstructionSite, RuleError, finding_at
from backends.spatial.memory import PagedMemory
from backends.spatial.routes import route_of
from backends.spatial.rules.checker import check
from backends.spatial.rules.legality import verify_instruction
from backends.spatial.rules.mask_directives import with_explicit_masks
from backends.spatial.rules.races import InFlight
from backends.spatial.timing import ProgramTiming, time_program
from kernellang.errors import Finding, KernelError

MAX_DUMP_LINES = 1_000_000

Offsets = Mapping[int, int]
"""Relocations: for the position of a transfer in the program, the long words to add to its DRAM address."""


@dataclass(frozen=True, kw_only=True)
class Executable:
    """A program that was checked, timed and decoded for one chip. It can run any number of times."""

    chip: Chip
    program: tuple[isa.Instruction, ...] = field(repr=False)
    timing: ProgramTiming
    warnings: list[Finding]
    lenient: bool
    live_l2bs: list[int]
    """The L2Bs whose results a transfer or a dump reads. No other is computed."""
    operations: list[list[Operation]] = field(repr=False)


def _observed_l2bs(instruction: isa.Instruction, chip: Chip) -> list[int]:
    if isinstance(instruction, isa.Transfer) and instruction.source.memory == "l2bm":
        return list(route_of(instruction, chip).source.units)
    if isinstance(instruction, isa.DebugGet):
        return debug.probed_l2bs(instruction.probe, chip)
    expressions = instruction.expressions if isinstance(instruction, isa.Step) else ()
    staged = (each.l2b for each in expressions if isinstance(each, isa.StageAddresses))
    return [l2b for first in staged for l2b in range(first, chip.l2bs, chip.l2bs_per_group)]


def _refuse_long_dumps(program: isa.Program, chip: Chip) -> None:
    lines = 0
    for position, instruction in enumerate(program):
        lines += debug.line_count(instruction, chip) if isinstance(instruction, isa.DebugGet) else 0
        if lines > MAX_DUMP_LINES:
            message = f"the dumps would exceed the limit of {MAX_DUMP_LINES:,} lines"
            advice = "a level left out means all of it: name a position, as in $lm0n0c0b0m0p0"
            raise KernelError(finding_at(InstructionSite(position, instruction), "capacity", message, help=advice))


def load(program: isa.Program, chip: Chip | None = None, lenient: bool = False) -> Executable:
    """Raises `KernelError` if the program breaks one of the assembler's rules."""
    chip = chip or real_chip()
    warnings = check(program, chip, lenient)
    _refuse_long_dumps(program, chip)
    decoder = StepDecoder(chip)
    return Executable(
        chip=chip,
        program=tuple(program),
        timing=time_program(program, chip),
        warnings=warnings,
        lenient=lenient,
        live_l2bs=sorted({l2b for each in program for l2b in _observed_l2bs(each, chip)}) or [0],
        operations=[
            decoder.decode(each) if isinstance(each, isa.Step) else [] for each in with_explicit_masks(program)
        ],
    )


def relocated(transfer: isa.Transfer, offset: int) -> isa.Transfer:
    """The transfer with its DRAM address moved by `offset` long words."""
    source, destination = transfer.source, transfer.destination
    if source.memory == "dram" and not source.indirect:
        return replace(transfer, source=replace(source, address=source.address + offset))
    if destination.memory == "dram" and not destination.indirect:
        return replace(transfer, destination=replace(destination, address=destination.address + offset))
    raise ValueError("only a transfer with a direct DRAM address can be relocated")


class EmulatorRun:
    """One run, which advances as it is iterated and yields each instruction's site after carrying it out."""

    def __init__(self, executable: Executable, dram: PagedMemory, pdm: PagedMemory, offsets: Offsets) -> None:
        self.tree = Tree(executable.chip, executable.live_l2bs, dram, pdm)
        self.dumps: list[str] = []
        self._executable = executable
        self._offsets = offsets
        # The assembler could not see the addresses that relocation and the address table give.
        self._in_flight = InFlight(executable.chip)

    def __iter__(self) -> Iterator[InstructionSite]:
        executable, tree = self._executable, self.tree
        for position, instruction in enumerate(executable.program):
            site = InstructionSite(position, instruction)
            try:
                if isinstance(instruction, isa.Step):
                    if instruction.wait:
                        self._in_flight.wait(instruction.wait)
                    for commit in [operation(tree) for operation in executable.operations[position]]:
                        commit()
                elif isinstance(instruction, isa.Transfer):
                    self._transfer(position, instruction)
                elif isinstance(instruction, isa.DebugSet):
                    debug.set_memory(tree, instruction)
                elif isinstance(instruction, isa.DebugGet):
                    self.dumps += debug.dump(tree, instruction)
            except RuleError as fault:
                raise KernelError(finding_at(site, fault.code, f"{fault}: {site}")) from None
            yield site

    def _transfer(self, position: int, transfer: isa.Transfer) -> None:
        if position in self._offsets:
            transfer = relocated(transfer, self._offsets[position])
            verify_instruction(transfer, self.tree.chip)
        route, site = route_of(transfer, self.tree.chip), InstructionSite(position, transfer)
        moved = transfers.move(self.tree, transfer, route)
        if self._executable.lenient:
            return
        reads, writes = ([span for span in spans if span.memory == "dram"] for spans in moved)
        if finding := self._in_flight.race(site, reads, writes):
            raise KernelError(finding)
        self._in_flight.start(site, transfer.tag, route.ports(), reads, writes)


class Emulator:
    """A chip whose `dram` and `pdm` last from one program to the next. Everything else starts each run as zero."""

    def __init__(self, chip: Chip | None = None) -> None:
        self.chip = chip or real_chip()
        self.dram = PagedMemory("DRAM", self.chip.groups, self.chip.dram_size)
        self.pdm = PagedMemory("PDM", self.chip.groups, self.chip.pdm_size)

    def start(self, executable: Executable, offsets: Offsets | None = None) -> EmulatorRun:
        if executable.chip != self.chip:
            raise ValueError("the program was loaded for another chip")
        for position in offsets or ():
            if not 0 <= position < len(executable.program) or not isinstance(
                executable.program[position], isa.Transfer
            ):
                raise ValueError(f"instruction {position} has a relocation, but is no transfer")
        return EmulatorRun(executable, self.dram, self.pdm, offsets or {})

    def run(self, executable: Executable, offsets: Offsets | None = None) -> list[str]:
        """Run to the end. Returns the lines that `d get` printed."""
        run = self.start(executable, offsets)
        for _ in run:
            pass
        return run.dumps
