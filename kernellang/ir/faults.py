"""The faults that only a run can find, worded once for every target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernellang.errors import Finding, Note
from kernellang.ir.memory import Shape, View
from kernellang.ir.ops import BRANCH, Instruction
from kernellang.ir.source import Site


@dataclass(slots=True, eq=False, kw_only=True)
class LoopOfRanks(Instruction):
    """That of a device loop which holds a collective, and so stands for the loops of several ranks."""

    sites: Mapping[int, Site]


# The names of scratch buffers that are read through an index only so that a wrong value stops the run.
DIVISOR, PATTERN_COUNT, PATTERN_COUNTS, PATTERN_ADDRESS = "the divisor", "the count", "the counts", "the address"
CHUNK_SOURCE, CHUNK_SLOT, CHUNK_DESTINATION = "the end in src", "the end in a slot", "the end in dst"
CHUNK_OVERLAP = "the chunks that overlap"
_GUARDS = {
    **{
        name: (
            f"the metadata take a chunk to element {{value}}, and {room} has {{most}} elements",
            "counts and displacements are in elements, not bytes",
        )
        for name, room in {
            CHUNK_SOURCE: "src",
            CHUNK_SLOT: "one sender's slot of dst",
            CHUNK_DESTINATION: "dst",
        }.items()
    },
    CHUNK_OVERLAP: (
        "the metadata put the chunks of two senders on the same elements of dst",
        "each displacement in row 3 must leave room for the count that its sender gives",
    ),
    DIVISOR: ("the divisor is 0", "divide inside nl.if_else(divisor != 0, ...)"),
    PATTERN_COUNT: ("a pattern's count is {value}, and its tensors have room for 0 to {most}", "correct the count"),
    PATTERN_COUNTS: ("the run-time counts of dst and src differ", "give both patterns the same count"),
    PATTERN_ADDRESS: ("a run-time pattern reaches outside its tensor", "correct its strides, counts or offset"),
}


def index_out_of_range(instruction: Instruction, view: View, value: int) -> Finding:
    """`value` is the first of the indices of `view`, in row-major order, that is out of range."""
    assert view.index is not None
    storage = view.storage
    shape = storage.user_shape if view.index.scale else None
    message, advice = index_fault(storage.label, shape, value, view.index.limit)
    return instruction.site.finding("out-of-bounds", f"{instruction.name}: on {instruction.place}, {message}", advice)


def index_fault(label: str, shape: Shape | None, value: int, limit: int) -> tuple[str, str]:
    """The message and the help for an index into the buffer of that label."""
    if label in _GUARDS:
        message, advice = _GUARDS[label]
        return message.format(value=value, most=limit - 1), advice
    subject = label if shape is None else f"{label}, of shape {shape}"
    return (
        f"index {value} is out of range for {subject}: this view takes 0 to {limit - 1}",
        "correct the indices; a DMA can leave such rows out with oob_mode=nisa.oob_mode.skip",
    )


def too_many_trips(instruction: Instruction, limit: int) -> Finding:
    return instruction.site.finding(
        "too-many-trips",
        f"this device loop has not ended after {limit:,} passes",
        "make sure that its body changes the condition, or raise kl.options(max_trips=...)",
    )


def cores_diverge(instruction: Instruction) -> Finding:
    if isinstance(instruction, LoopOfRanks):
        message = "this device loop holds a collective, and ends on one rank or core while it goes on on another"
        if instruction.name == BRANCH:
            message = "this branch holds a collective, and one rank or core takes it while another does not"
        advice = "every rank of a group must take the same path: agree on the condition first, with ncc.all_reduce"
        lines: dict[tuple[str, int], list[int]] = {}
        for rank, site in instruction.sites.items():
            lines.setdefault((site.file, site.line), []).append(rank)
        notes = [Note(f"ranks {ranks} are here", *line) for line, ranks in lines.items()]
        return instruction.site.finding("deadlock", message, advice, *notes)
    if instruction.name == BRANCH:
        return instruction.site.finding(
            "divergent-control-flow",
            "the cores take different branches, and one branch holds a barrier, an exchange or a device loop",
            "load the condition from the same place on every core, or move those out of the branch",
        )
    return instruction.site.finding(
        "divergent-control-flow",
        "this device loop ends on one core and goes on on another",
        "every core must make the same number of passes: load the bound from the same place on all of them",
    )
