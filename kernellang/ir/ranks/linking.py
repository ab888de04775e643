"""Links the programs of several ranks into one without collectives, which any target runs and any check examines.

Each rank gets buffers of its own, and the ranks take turns on the same cores. They share their functions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernellang.ir.faults import LoopOfRanks
from kernellang.ir.inline import Callers, Substitution
from kernellang.ir.memory import SCRATCH, Buffer
from kernellang.ir.ops import Collective, Copy, Instruction, Loop, Op, Print, Printer
from kernellang.ir.program import Program
from kernellang.ir.ranks.matching import JointLoop, MatchedStep, Meeting, Stretch, match
from kernellang.ir.ranks.messages import performed, ring_positions
from kernellang.ir.verify import after_pass


class Linked(NamedTuple):
    """`outputs` has, for each rank, the places of its outputs among those of `program`."""

    program: Program
    outputs: dict[int, list[int]]


def link(
    programs: Mapping[int, Program], arguments: Mapping[int, Sequence[int]] | None = None, count: int = 0
) -> Linked:
    """It takes the arguments of one rank after another, or else `count` among which `arguments` places each rank's.

    Where several share an argument and any writes it, the first that does has it, and the others have copies.
    """
    labels: dict[object, str] = {}
    copiers = {rank: _RankCopier(rank, labels) for rank in programs}
    users = [[(copiers[rank], each)] for rank, program in programs.items() for each in program.arguments]
    if arguments is not None:
        users = [[] for _ in range(count)]
        for rank, numbers in arguments.items():
            for number, buffer in zip(numbers, programs[rank].arguments, strict=True):
                users[number].append((copiers[rank], buffer))
    schedule: list[Op] = []
    given = [_shared_argument(each, schedule) for each in users]
    schedule += _linked(match(programs), copiers)
    made = {rank: [copiers[rank].buffer(each)[0] for each in program.outputs] for rank, program in programs.items()}
    places = {
        buffer: place for place, buffer in enumerate(dict.fromkeys(each for own in made.values() for each in own))
    }
    first = next(iter(programs.values()))
    program = dataclasses.replace(
        first,
        cores=[[op for op in schedule if op.instruction.core == core] for core in range(len(first.cores))],
        schedule=schedule,
        arguments=given,
        outputs=list(places),
        returned=[copiers[rank].view(view) for rank, program in programs.items() for view in program.returned],
        max_instructions=first.max_instructions * len(programs),
    )
    return Linked(after_pass(program), {rank: [places[each] for each in own] for rank, own in made.items()})


def _shared_argument(users: list[tuple[_RankCopier, Buffer]], schedule: list[Op]) -> Buffer:
    (copier, owned), *others = sorted(users, key=lambda user: not user[1].written)
    argument = copier.buffer(owned)[0]
    for copier, buffer in others:
        if argument.written:
            copy = copier.buffer(buffer)[0]
            copy.written, copy.core = True, None
            schedule.append(Copy(Instruction("argument", "dma", buffer.site, 0), copy.whole(), argument.whole()))
        else:
            copier.bound[buffer] = argument, 0
            argument.name = owned.name
            argument.punned, argument.grain = argument.punned or buffer.punned, min(argument.grain, buffer.grain)
    return argument


def _linked(steps: Sequence[MatchedStep], copiers: Mapping[int, _RankCopier]) -> Iterator[Op]:
    for step in steps:
        if isinstance(step, Stretch):
            yield from copiers[step.rank].body(step.ops)
        elif isinstance(step, Meeting):
            members = {rank: copiers[rank].collective(op) for rank, op in step.members.items()}
            for half in performed(members, step.group):
                yield from half
        elif isinstance(step, JointLoop):
            first = next(iter(step.members.values()))
            sites = {rank: loop.instruction.site for rank, loop in step.members.items()}
            own = first.instruction
            conditions = [copiers[rank].view(each) for rank, loop in step.members.items() for each in loop.conditions]
            instruction = LoopOfRanks(own.name, own.engine, own.site, own.core, sites=sites)
            yield Loop(instruction, tuple(conditions), list(_linked(step.body, copiers)), first.trips)
        else:
            yield step


class _RankCopier(Substitution):
    """Every operation and buffer keeps its core. The names of buffers and the labels of prints say whose they are."""

    def __init__(self, rank: int, labels: dict[object, str]) -> None:
        super().__init__({}, 0, Callers(None, None, {}))
        self._rank, self._labels = rank, labels

    def buffer(self, old: Buffer) -> tuple[Buffer, int]:
        if old not in self.bound:
            new = old.alike(old.site, old.core)
            if old.space is not SCRATCH:
                label = old.name or self._labels.get(old.site) or self._labels.setdefault(old.site, old.label)
                new.name = f"{label} of rank {self._rank}"
            self.bound[old] = new, 0
        return self.bound[old]

    def collective(self, op: Collective) -> Collective:
        return op.copied(op.instruction, self.view)

    def body(self, ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            self.core = op.instruction.core
            if type(op) is Collective:
                yield from ring_positions(self.collective(op), self._rank)
            elif type(op) is Loop:
                yield Loop(op.instruction, tuple(map(self.view, op.conditions)), list(self.body(op.body)), op.trips)
            elif type(op) is Print and isinstance(op.sink, Printer):
                yield Print(
                    op.instruction, tuple(map(self.view, op.values)), Printer(f"rank {self._rank}: {op.sink.label}")
                )
            else:
                yield self.op(op)
