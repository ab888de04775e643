"""The `_v` collectives, whose counts are run-time values. Each is a prepare and a trigger, in one call or in two.

A prepare reads the metadata and tells each rank how much it will receive. The trigger moves the data.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from kernellang.collectives.groups import ReplicaGroup, groups_of
from kernellang.collectives.operands import Tensors, apply_rules, issue, tensors
from kernellang.ir.dtypes import uint32
from kernellang.ir.memory import View, restrided
from kernellang.ir.ops import Collective
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import DMA_REACH, illegal, read, write
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, Scope, begin

_ONE_SLOT = "follow each prepare with its own trigger, once, in the same loop body and before any other prepare"


@dataclasses.dataclass(eq=False)
class Prepared(NkiInstruction):
    """What a trigger has left to do: the `transfer`, and writing the received counts to `counts` if that is given."""

    transfer: Collective
    counts: View | None
    scope: Scope


def all_gather_v(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Sends one chunk of a flat tensor to every rank of the group. Each sender has an equal slot of `dsts[0]`."""
    builder = begin("ncc.all_gather_v", "dma")
    flags = recv_counts_known, has_rdispls, priority
    return _move(builder, _prepare(builder, "all_gather_v", srcs, dsts, replica_group, metadata_tensor, *flags))


def all_to_all_v(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Sends each rank of the group its own chunk of a flat tensor, with counts and displacements from the metadata."""
    builder = begin("ncc.all_to_all_v", "dma")
    flags = recv_counts_known, has_rdispls, priority
    return _move(builder, _prepare(builder, "all_to_all_v", srcs, dsts, replica_group, metadata_tensor, *flags))


def all_gather_v_prepare(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """The first half of `all_gather_v`, which reads only the metadata. Give its result to the trigger."""
    builder = begin("ncc.all_gather_v_prepare", "dma")
    flags = recv_counts_known, has_rdispls, priority
    return _hold(builder, _prepare(builder, "all_gather_v", srcs, dsts, replica_group, metadata_tensor, *flags))


def all_to_all_v_prepare(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """The first half of `all_to_all_v`, which reads only the metadata. Give its result to the trigger."""
    builder = begin("ncc.all_to_all_v_prepare", "dma")
    flags = recv_counts_known, has_rdispls, priority
    return _hold(builder, _prepare(builder, "all_to_all_v", srcs, dsts, replica_group, metadata_tensor, *flags))


def all_gather_v_trigger(prepare_instr: NkiInstruction, name: str | None = None) -> NkiInstruction:
    """Moves the data of an `all_gather_v_prepare`."""
    return _trigger(begin("ncc.all_gather_v_trigger", "dma"), "all_gather_v", prepare_instr)


def all_to_all_v_trigger(prepare_instr: NkiInstruction, name: str | None = None) -> NkiInstruction:
    """Moves the data of an `all_to_all_v_prepare`."""
    return _trigger(begin("ncc.all_to_all_v_trigger", "dma"), "all_to_all_v", prepare_instr)


def _prepare(
    builder: Builder,
    kind: str,
    srcs: Any,
    dsts: Any,
    group: Any,
    metadata: Any,
    counts_known: bool,
    has_starts: bool,
    priority: Any,
) -> Prepared:
    groups, instruction = groups_of(builder, group, equal=True), builder.instruction
    operands, count = (
        (tensors(builder, "srcs", srcs, one=True), tensors(builder, "dsts", dsts, one=True)),
        len(groups[0]),
    )
    table = (read if counts_known else write)(builder, "metadata_tensor", metadata, DMA_REACH)
    apply_rules(builder, *operands, metadata_tensor=metadata, members=count, has_rdispls=has_starts, priority=priority)
    src, dst = (restrided(view, (view.size,), (1,)) for (view,) in operands)

    def row(number: int, length: int, step: int = 1) -> View:
        return restrided(table, (length, 1), (step, 1), number * count)

    def column(source: View | None = None) -> View:
        """Named as a register, so that the timing model follows it from one instruction to the next."""
        held = builder.scratch((count, 1) if source is None else source.shape, uint32, "register")
        return held if source is None else builder.map(held, 0, source, compute=uint32)

    builder.instruction = dataclasses.replace(instruction, engine="sync")
    chunks = 1 if kind == "all_gather_v" else count
    sent, starts, received = column(row(0, chunks)), column(row(1, chunks)), column()
    plan = (sent, starts, received, *([column(row(3, count))] if has_starts else []))
    builder.instruction = instruction
    issue(builder, Collective(instruction, (received,), (sent,), kind.removesuffix("_v"), groups))
    transfer = Collective(instruction, (dst,), (src, *plan), kind, groups)
    return Prepared(transfer, None if counts_known else row(2, count), builder.scope)


def _hold(builder: Builder, prepared: Prepared) -> Prepared:
    if builder.launch.unfinished.get(builder.core):
        illegal(builder, "an earlier prepare has had no trigger, and prepares share one slot", _ONE_SLOT)
    message = f"{builder.instruction.name}: no trigger follows it, so its data never moves"
    builder.launch.unfinished[builder.core] = (
        prepared,
        builder.instruction.site.finding("illegal-operand", message, _ONE_SLOT),
    )
    return prepared


def _trigger(builder: Builder, kind: str, prepared: Any) -> NkiInstruction:
    if not isinstance(prepared, Prepared) or prepared.transfer.kind != kind:
        builder.fail("illegal-operand", f"prepare_instr must be what {kind}_prepare returned", "pass that on")
    held, _ = builder.launch.unfinished.pop(builder.core, (None, None))
    if held is not prepared or prepared.scope is not builder.scope:
        note = prepared.transfer.instruction.site.note("it is prepared here")
        builder.fail("illegal-operand", "its prepare is spent, or stands in another body", _ONE_SLOT, note)
    return _move(builder, prepared)


def _move(builder: Builder, prepared: Prepared) -> NkiInstruction:
    instruction, transfer = builder.instruction, prepared.transfer
    issue(builder, dataclasses.replace(transfer, instruction=instruction))
    if prepared.counts is not None:
        builder.instruction = dataclasses.replace(instruction, engine="sync")
        builder.map(prepared.counts, 0, transfer.srcs[3], compute=uint32)
    return ISSUED
