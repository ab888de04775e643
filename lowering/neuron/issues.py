"""A schedule as the instructions that the machine issues, each with the memory that it reads and writes.

The IR spells one instruction as several operations joined by scratch buffers, and adds operations that no engine
performs, such as copies between placed tiles that are the same memory. Those drop out here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernellang.ir.analysis.branches import with_larger_arms
from kernellang.ir.memory import SCRATCH, Buffer, View, is_message
from kernellang.ir.ops import Barrier, Collective, Copy, Instruction, Loop, Op, Print


@dataclass(slots=True, eq=False)
class Issue:
    """`views` are the `reads` and then the `writes`."""

    instruction: Instruction
    ops: list[Op]
    reads: Sequence[View]
    writes: Sequence[View]
    views: Sequence[View]

    def changed(self, **fields: Any) -> Issue:
        """The same work, by an instruction with those fields changed."""
        return replace(self, instruction=replace(self.instruction, **fields))


@dataclass(slots=True, eq=False)
class PassEnd:
    loop: Loop


@dataclass(slots=True, eq=False)
class KeepAlive(Op):
    """A use of a tile that takes no time. In a sampled program it stands for the uses that are left out."""

    tile: Buffer

    def reads(self) -> Sequence[View]:
        return (self.tile.whole(),)


TimedStep = Issue | Barrier | Loop | PassEnd


def steps_of(schedule: Sequence[Op], run_time_trips: int) -> list[TimedStep]:
    """The schedule, flat. A loop's body stands once, between its `Loop` and `PassEnd`, unless it never runs."""
    steps: list[TimedStep] = []
    ops: list[Op] = []
    for op in with_larger_arms(schedule):
        if ops and (op.instruction is not ops[0].instruction or type(op) in (Loop, Barrier) or _sends(ops[-1])):
            steps.append(_issue(ops))
            ops = []
        if type(op) is Loop:
            runs = run_time_trips if op.trips is None else op.trips
            steps += [op, *(steps_of(op.body, run_time_trips) if runs else ()), PassEnd(op)]
        elif type(op) is Barrier:
            steps.append(op)
        elif type(op) is not Print and op.instruction.name not in ("nl.ndarray", "nl.device_print"):
            ops.append(op)
    return [*steps, _issue(ops)] if ops else steps


def _sends(op: Op) -> bool:
    return type(op) is Collective or (type(op) is Copy and is_message(op.dst.storage))


def _issue(ops: list[Op]) -> Issue:
    last = ops[-1]
    if len(ops) == 1:
        reads, writes = last.reads(), last.writes()
        views = (*reads, *writes)
        for view in views:
            if view.storage.space is SCRATCH:
                break
        else:
            return Issue(last.instruction, ops, reads, writes, views)
    ops = [op for op in ops if op is last or not _joins_aliases(op)]
    written: dict[Buffer, list[View]] = {}
    inputs = []
    for op in ops:
        inputs += [view for view in op.reads() if view.storage not in written and _lasts(view.storage)]
        for view in op.writes():
            written.setdefault(view.storage, []).append(view)
    outputs = [view for buffer, listed in written.items() if _lasts(buffer) for view in listed]
    return Issue(last.instruction, ops, inputs, outputs, inputs + outputs)


def _lasts(buffer: Buffer) -> bool:
    """Whether it is memory, a register or a message. An engine's own state needs no waiting for."""
    return buffer.space is not SCRATCH or buffer.core is None or buffer.name == "register"


def _joins_aliases(op: Op) -> bool:
    if type(op) is not Copy or op.dst.storage.space is not op.src.storage.space:
        return False
    return None not in (op.dst.storage.address, op.src.storage.address) and corner(op.dst) == corner(op.src)


def corner(view: View) -> tuple[int, int]:
    """The partition and the byte of an on-chip view's first element. A tile that is not placed starts at (0, 0)."""
    top, left = view.storage.address or (0, 0)
    row, column = divmod(view.offset * view.dtype.itemsize, view.storage.partition_bytes)
    return top + row, left + column
