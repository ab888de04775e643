"""The faults that only a run can find, worded once for every target."""

from __future__ import annotations

from kernellang.errors import Finding
from kernellang.ir.memory import View
from kernellang.ir.ops import Instruction


def index_out_of_range(instruction: Instruction, view: View, value: int) -> Finding:
    """`value` is the first of the indices of `view`, in row-major order, that is out of range."""
    assert view.index is not None
    storage = view.storage
    shape = f", of shape {storage.shape}" if view.index.scale else ""
    return instruction.site.finding(
        "out-of-bounds",
        f"{instruction.name}: on core {instruction.core}, index {value} is out of range for {storage.label}{shape}: "
        f"this view takes 0 to {view.index.limit - 1}",
        "correct the indices; a DMA can leave such rows out with oob_mode=nisa.oob_mode.skip",
    )


def too_many_trips(instruction: Instruction, limit: int) -> Finding:
    return instruction.site.finding(
        "too-many-trips",
        f"this device loop has not ended after {limit:,} passes",
        "make sure that its body changes the condition, or raise kl.options(max_trips=...)",
    )


def cores_diverge(instruction: Instruction) -> Finding:
    return instruction.site.finding(
        "divergent-control-flow",
        "this device loop ends on one core and goes on on another",
        "every core must make the same number of passes: load the bound from the same place on all of them",
    )
