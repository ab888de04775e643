"""Collectives as work for the links, which runs beside that of the engines."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from backends.neuron.description import NeuronCore
from backends.neuron.engines import LINKS, Work
from backends.neuron.links import collective_nanoseconds
from kernellang.ir.memory import HBM, SHARED_HBM, View
from kernellang.ir.ops import NOBODY, Barrier, Collective, Loop, Op, walk
from kernellang.ir.program import Program


def as_timed(program: Program) -> Program:
    """Without the barriers around a collective on shared tensors, since it waits only for its own operands."""
    issued = {op.instruction.name for op in walk(program.schedule) if type(op) is Collective}

    def kept(body: list[Op]) -> list[Op]:
        return [
            dataclasses.replace(op, body=kept(op.body)) if type(op) is Loop else op
            for op in body
            if not (op.instruction.name in issued and (type(op) is Barrier or _is_repeated(op)))
        ]

    return dataclasses.replace(program, schedule=kept(program.schedule)) if issued else program


def _is_repeated(op: Op) -> bool:
    """Each core reads the metadata of a `_v` form and has an operation, where the rank has one transfer."""
    return type(op) is Collective and op.varies and op.instruction.core > 0 and _is_shared(op)


def _is_shared(op: Collective) -> bool:
    return all(view.storage.space is SHARED_HBM for view in (*op.dsts, op.srcs[0]))


def link_work(machine: NeuronCore, op: Collective, cores: int) -> Work:
    """That of the slowest group. Counts that only a run knows are taken to be the largest that the tensors hold."""
    kind, sent, received = op.kind.removesuffix("_v"), _bytes(op.srcs[: len(op.dsts)]), _bytes(op.dsts)
    if op.varies:
        sent = received = min(sent * (len(op.groups[0]) if kind == "all_gather" else 1), received)
    size, senders = received if kind == "all_gather" else sent, cores if _is_shared(op) else 1
    groups = (tuple(rank for rank in group if rank != NOBODY) for group in op.groups)
    nanoseconds = max(collective_nanoseconds(machine, kind, group, size, cores, senders) for group in groups)
    return Work(LINKS, nanoseconds, hbm_bytes=(sent + received) * (op.dsts[0].storage.space in HBM))


def _bytes(views: Sequence[View]) -> int:
    return sum(view.size * view.dtype.itemsize for view in views)
