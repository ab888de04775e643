"""What a rank knows of itself. All ranks that trace alike share one program, so these are run-time values."""

from __future__ import annotations

import math
from typing import Any

from kernellang.collectives.groups import Groups, ReplicaGroup, groups_of
from kernellang.collectives.operands import issue
from kernellang.ir.dtypes import int32
from kernellang.ir.memory import Index, View
from kernellang.ir.ops import Collective
from kernellang.isa.integers import divide
from kernellang.isa.operands import judged
from kernellang.isa.registers import VirtualRegister, integer_operand
from kernellang.isa.scalars import NkiScalar
from kernellang.tensor.arguments import as_int
from kernellang.tracing.builder import Builder, begin


def rank_id(name: str | None = None) -> VirtualRegister:
    """The number of this rank in the whole launch, in a register."""
    builder = begin("ncc.rank_id", "sync")
    register = VirtualRegister(builder)
    _ask(builder, register.cell, "rank", (tuple(range(builder.launch.ranks)),))
    return register


def self_index_in_replica_group(replica_group: ReplicaGroup, name: str | None = None) -> NkiScalar:
    """The place of this rank in its own list of the group, as an int32 scalar."""
    builder = begin("ncc.self_index_in_replica_group", "sync")
    scalar = NkiScalar(builder)
    _ask(builder, scalar.cell, "place", groups_of(builder, replica_group))
    return scalar


def collective_permute_implicit_current_processing_rank_id(
    iteration_id: Any,
    replica_group: ReplicaGroup,
    channel_id: int = 0,
    name: str | None = None,
    *,
    num_channels: int = 1,
) -> VirtualRegister:
    """The rank whose data this one holds after that many steps of `collective_permute_implicit`, in a register.

    Every channel has the same ring here. `num_channels` is a keyword of NKI 0.2.
    """
    builder = begin("ncc.collective_permute_implicit_current_processing_rank_id", "sync")
    rings, steps = groups_of(builder, replica_group), integer_operand(builder, "iteration_id", iteration_id)
    known = steps if isinstance(steps, int) else 0
    judged(builder, builder.instruction.name, {}, iteration_id=known, channel_id=as_int(channel_id, "channel_id"))
    register = VirtualRegister(builder)
    if isinstance(steps, int):
        _ask(builder, register.cell, "rank", rings, steps)
    else:
        period = math.lcm(*map(len, rings))
        ring = builder.scratch((1, period), int32, "the steps of the ring")
        _ask(builder, ring, "rank", rings)
        step = builder.scratch((1, 1), int32)
        divide(builder, "fmod", step, steps, period, signed=True)
        builder.copy(register.cell, View(ring.storage, int32, (1, 1), (0, 0), 0, Index(step, 1, period)))
    return register


def _ask(builder: Builder, dst: View, kind: str, groups: Groups, offset: int = 0) -> None:
    issue(builder, Collective(builder.instruction, (dst.storage.whole(),), (), kind, groups, None, offset))
