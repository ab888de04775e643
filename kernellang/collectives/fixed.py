"""The collectives whose sizes are known while tracing."""

from __future__ import annotations

from typing import Any

from kernellang.collectives.groups import ReplicaGroup, groups_of
from kernellang.collectives.operands import Tensors, apply_rules, issue, tensors
from kernellang.ir.ops import Collective
from kernellang.isa.handle import NkiInstruction
from kernellang.isa.operators import name_of
from kernellang.tensor.arguments import as_axis
from kernellang.tracing.builder import Builder, begin


def all_reduce(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    op: Any,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Gives every rank of a group the sum, maximum or minimum of their sources."""
    builder = begin("ncc.all_reduce", "dma")
    return _collective(builder, "all_reduce", srcs, dsts, replica_group, 0, name_of(op), priority)


def all_gather(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Gives every rank of a group their sources, joined along `collective_dim` in the order of its list."""
    builder = begin("ncc.all_gather", "dma")
    return _collective(builder, "all_gather", srcs, dsts, replica_group, collective_dim, None, priority)


def reduce_scatter(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    op: Any,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Reduces a group's sources, and gives its `i`th rank the `i`th chunk of the result."""
    builder = begin("ncc.reduce_scatter", "dma")
    return _collective(builder, "reduce_scatter", srcs, dsts, replica_group, collective_dim, name_of(op), priority)


def all_to_all(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Sends chunk `j` of a group's `i`th rank to chunk `i` of its `j`th rank, in HBM."""
    builder = begin("ncc.all_to_all", "dma")
    return _collective(builder, "all_to_all", srcs, dsts, replica_group, collective_dim, None, priority)


def _collective(
    builder: Builder, kind: str, srcs: Any, dsts: Any, group: Any, dim: Any, function: str | None, priority: Any
) -> NkiInstruction:
    groups = groups_of(builder, group, equal=kind != "all_reduce")
    sources, targets = tensors(builder, "srcs", srcs, bool(function)), tensors(builder, "dsts", dsts, bool(function))
    axis = as_axis(dim, min(view.ndim for view in sources), "collective_dim")
    apply_rules(builder, sources, targets, members=len(groups[0]), axis=axis, op=function, priority=priority)
    return issue(builder, Collective(builder.instruction, tuple(targets), tuple(sources), kind, groups, function, axis))
