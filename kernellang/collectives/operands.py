"""What collectives share: taking their lists of tensors, and entering the trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from kernellang.ir import ops
from kernellang.ir.memory import HBM, ON_CHIP, SHARED_HBM, View
from kernellang.ir.ranks.messages import performed, ring_positions
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import judged, read, write
from kernellang.targets import environment
from kernellang.tensor.tensor import NkiTensor
from kernellang.tensor.wide import halves
from kernellang.tracing.builder import Builder

Tensors = Sequence[NkiTensor]


def tensors(builder: Builder, role: str, given: Any, reduces: bool = False, one: bool = False) -> list[View]:
    """A list of operands, which are written if `role` names destinations. With `one`, it must hold a single tensor."""
    if not isinstance(given, list | tuple) or not given:
        advice = f"write {role}=[tensor]" if isinstance(given, NkiTensor) else "give at least one tensor"
        builder.fail("illegal-operand", f"{role} must be a list of tensors, not {given!r}", advice)
    if one and len(given) > 1:
        builder.fail("illegal-operand", f"{role} has {len(given)} tensors, and takes one", "call it once for each")
    take = write if role.startswith("dst") else read
    return [take(builder, f"{role}[{at}]", each, (*HBM, *ON_CHIP), not reduces) for at, each in enumerate(given)]


def apply_rules(builder: Builder, srcs: list[View], dsts: list[View], **settings: Any) -> None:
    """Those of `kernellang.isa.rules.collectives`."""
    launch = builder.launch
    settings |= {"cores": launch.cores, "ranks": launch.ranks, "pairs_share_hbm": environment.pairs_share_hbm()}
    judged(builder, builder.instruction.name, {}, srcs=srcs, dsts=dsts, arguments=launch.arguments, **settings)


def issue(builder: Builder, op: ops.Collective) -> NkiInstruction:
    """The cores meet around a collective on shared tensors. A launch of one rank gets its copies at once."""
    op, launch = op.copied(op.instruction, halves), builder.launch
    is_shared = launch.cores > 1 and any(view.storage.space is SHARED_HBM for view in (*op.srcs, *op.dsts))
    meeting: list[ops.Op] = [ops.Barrier(op.instruction, tuple(range(launch.cores)))] * is_shared
    if launch.ranks > 1:
        if launch.eager is not None:
            launch.eager.require_peers(builder)
        _emit(builder, [*meeting, op, *meeting])
    elif not op.communicates:
        _emit(builder, ring_positions(op, 0))
    elif op.varies or (op.kind == "permute" and (op.function or ops.NOBODY in op.groups[0])):
        sends, receives = performed({0: op}, op.groups[0])
        _emit(builder, [*meeting, *sends, *meeting, *receives, *meeting])
    else:
        _emit(builder, meeting)
        for dst, src in zip(op.dsts, op.srcs, strict=True):
            builder.copy(dst, src)
        _emit(builder, meeting)
    return ISSUED


def _emit(builder: Builder, body: Sequence[ops.Op]) -> None:
    for op in body:
        builder.emit(dataclasses.replace(op) if type(op) is ops.Barrier else op)
        for view in op.writes():
            view.storage.written = True
