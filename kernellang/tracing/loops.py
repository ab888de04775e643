"""Device loops and the arms of branches: opening and closing a body, which is traced once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType

from kernellang.errors import KernelError
from kernellang.ir import ops, regions
from kernellang.ir.faults import too_many_trips
from kernellang.ir.memory import Buffer, View
from kernellang.tracing.builder import Builder, Scope


@dataclass(eq=False)
class OpenLoop:
    """`frame` and `line` identify a `while register:` statement, whose second test closes the loop.

    `accumulator_lost`, and `overwritten` for the sums in PSUM that the body writes over, are the state before it.
    """

    instruction: ops.Instruction
    condition: View
    trips: int | None
    accumulator_lost: bool
    overwritten: dict[Buffer, regions.Region] = field(default_factory=dict)
    frame: FrameType | None = None
    line: int | None = None


def open_loop(builder: Builder, condition: View, trips: int | None = None) -> OpenLoop:
    if builder.pinned_order:
        builder.report("unsupported", "a device loop or branch cannot stand inside nl.no_reorder()", "move it outside")
    loop = OpenLoop(builder.instruction, condition, trips, builder.accumulator_lost)
    builder.open_loops.append(loop)
    builder.scope = Scope([], len(builder.scopes))
    builder.scopes.append(builder.scope)
    return loop


def close_loop(builder: Builder, loop: OpenLoop) -> None:
    if builder.open_loops[-1] is not loop:
        refuse_open_loop(builder)
    if builder.placed is not None:
        builder.placed.leave_loop(may_not_run=not loop.trips)
    if loop.instruction.name == ops.BRANCH:  # what an arm spoils is not spoilt in the other, nor for certain after it
        builder.accumulator_lost &= loop.accumulator_lost
        for tile, before in loop.overwritten.items():
            tile.overwritten = regions.intersect(before, tile.overwritten)
    builder.open_loops.pop()
    body = builder.scopes.pop()
    body.open = False
    builder.scope = builder.scopes[-1]
    builder.emit(ops.Loop(loop.instruction, (loop.condition,), body.ops, loop.trips))


def refuse_open_loop(builder: Builder) -> None:
    if builder.open_loops:
        raise KernelError(
            builder.open_loops[-1].instruction.site.finding(
                "unsupported",
                "Python left this device loop's body early, by break or return",
                "the body is traced once and must run to its end; end the loop through its register instead",
            )
        )


def take_eager_trip(builder: Builder, condition: View, loop: Hashable, counted: bool = False) -> bool:
    """Eager mode runs a device loop as a Python loop, on the real value of its condition."""
    assert builder.launch.eager is not None
    if not builder.launch.eager.value(builder, condition).item():
        builder.launch.eager.loops[builder.core].append((builder.instruction, builder.eager_trips.pop(loop, 0)))
        return False
    builder.eager_trips[loop] += 1
    if not counted and builder.eager_trips[loop] > builder.launch.options.max_trips:
        raise KernelError(too_many_trips(builder.instruction, builder.launch.options.max_trips))
    return True
