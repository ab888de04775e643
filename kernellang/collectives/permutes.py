"""Permutes: each rank sends to one other, by explicit pairs or around a ring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernellang.collectives.groups import Groups, ReplicaGroup, groups_of, require_launched
from kernellang.collectives.operands import Tensors, apply_rules, issue, tensors
from kernellang.ir.memory import View
from kernellang.ir.ops import NOBODY, Collective
from kernellang.isa.handle import NkiInstruction
from kernellang.isa.operators import name_of
from kernellang.tensor.arguments import as_ints
from kernellang.tracing.builder import Builder, begin

ByChannel = Sequence[Tensors]


def collective_permute(
    srcs: Tensors,
    dsts: Tensors,
    source_target_pairs: Sequence[tuple[int, int]],
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Sends one tensor in HBM from the first rank of each pair to the second. A rank that is no target gets nothing."""
    builder = begin("ncc.collective_permute", "dma")
    rings = _rings(builder, source_target_pairs)
    sources, targets = tensors(builder, "srcs", srcs, one=True), tensors(builder, "dsts", dsts, one=True)
    has_chains = any(NOBODY in ring[2:] for ring in rings)
    apply_rules(builder, sources, targets, open_chains=has_chains, priority=priority)
    return issue(builder, Collective(builder.instruction, tuple(targets), tuple(sources), "permute", rings))


def collective_permute_implicit(
    srcs_by_channel: ByChannel,
    dsts_by_channel: ByChannel,
    replica_group: ReplicaGroup,
    channel_ids: Sequence[int] = (0,),
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """One step around each group's ring: a rank receives what the one before it sends, a tensor on each channel."""
    builder = begin("ncc.collective_permute_implicit", "dma")
    operands = {"srcs_by_channel": srcs_by_channel, "dsts_by_channel": dsts_by_channel}
    return _ring_step(builder, operands, replica_group, None, channel_ids, priority)


def collective_permute_implicit_reduce(
    srcs0_by_channel: ByChannel,
    srcs1_by_channel: ByChannel,
    dsts_by_channel: ByChannel,
    replica_group: ReplicaGroup,
    op: Any,
    channel_ids: Sequence[int] = (0,),
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """As `collective_permute_implicit`, but each rank sends `op` of its two sources."""
    builder = begin("ncc.collective_permute_implicit_reduce", "dma")
    sources = {"srcs0_by_channel": srcs0_by_channel, "srcs1_by_channel": srcs1_by_channel}
    operands = sources | {"dsts_by_channel": dsts_by_channel}
    return _ring_step(builder, operands, replica_group, name_of(op), channel_ids, priority)


def _ring_step(
    builder: Builder, operands: dict[str, Any], group: Any, function: str | None, channel_ids: Any, priority: Any
) -> NkiInstruction:
    rings, channels = groups_of(builder, group), as_ints(channel_ids, "a channel")
    views: list[View] = []
    for role, given in operands.items():
        if not isinstance(given, list | tuple) or not given or len(given) != len(channels):
            message = f"{role} must have a list for each of the {len(channels)} channel(s) of channel_ids"
            builder.fail("illegal-operand", message, "write [[tensor]] for one channel, and [[a], [b]] for two")
        for channel, listed in enumerate(given):
            views += tensors(builder, f"{role}[{channel}]", listed, bool(function), one=True)
    srcs, dsts = views[: -len(channels)], views[-len(channels) :]
    apply_rules(builder, srcs, dsts, channel_ids=list(channels), op=function, priority=priority)
    return issue(builder, Collective(builder.instruction, tuple(dsts), tuple(srcs), "permute", rings, function))


def _rings(builder: Builder, given: Any) -> Groups:
    """The pairs as rings, and as chains that end with `NOBODY`."""
    pairs = [as_ints(pair, "a rank") for pair in given] if hasattr(given, "__iter__") else []
    if not pairs or any(len(pair) != 2 for pair in pairs):
        message = f"source_target_pairs must be a list of (source, target) pairs, not {given!r}"
        builder.fail("illegal-operand", message, "write [(0, 1), (1, 0)] to swap two ranks' tensors")
    require_launched(builder, "source_target_pairs", (rank for pair in pairs for rank in pair))
    following = {pair[0]: pair[1] for pair in pairs}
    targets = set(following.values())
    if len(targets) < len(pairs):
        message = "source_target_pairs has a rank twice as a source, or twice as a target"
        builder.fail(
            "illegal-operand", message, "each rank sends to one and receives from one; use all_gather for more"
        )
    left, rings = dict.fromkeys(range(builder.launch.ranks)), []
    heads = [rank for rank in left if rank not in targets]
    for rank in [*heads, *left]:
        ring = []
        while rank in left:
            del left[rank]
            ring.append(rank)
            rank = following.get(rank, NOBODY)
        if ring:
            rings.append((*ring, NOBODY) if rank == NOBODY else tuple(ring))
    return tuple(rings)
