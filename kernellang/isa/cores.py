"""What a core knows of the machine, and how cores wait for and talk to each other."""

from __future__ import annotations

from typing import Any

from kernellang.ir import ops
from kernellang.ir.memory import View
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    choose_engine,
    judged,
    member,
    usable,
)
from kernellang.isa.operators import (
    name_of,
)
from kernellang.releases import Spelling
from kernellang.targets.environment import rules_in_force
from kernellang.targets.machine import Rules
from kernellang.targets.selection import current_target
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, active, begin

_GPSIMD_SWITCH = Spelling(
    what="sendrecv with use_gpsimd_dma",
    instead="pass dma_engine=nisa.dma_engine.gpsimd_dma",
    source="the migration guide of NKI 0.3",
    until="0.2",
)


def current_rules() -> Rules:
    builder = active.get()
    return rules_in_force(current_target().machine.rules) if builder is None else builder.rules


def get_nc_version() -> constants.nc_version:
    """The generation whose rules the current target follows."""
    return constants.nc_version(current_rules().generation)


def get_nc_sub_version() -> int:
    """The silicon revision. kernellang models the first, 0."""
    return 0


def _launched(builder: Builder, core: int) -> int:
    cores = builder.launch.cores
    if not 0 <= core < cores:
        advice = "launch it as kernel[2](...), or skip this where nl.num_programs() is 1"
        builder.fail("deadlock", f"waits for core {core}, and the launch has {cores} core(s)", advice)
    return core


def core_barrier(
    data: NkiTensor, cores: Any, engine: constants.engine = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    """Waits until all of `cores` have arrived, after which each sees what the others wrote (trn2 on)."""
    return wait_for_cores(begin("nisa.core_barrier", "sync"), data, cores, engine)


def wait_for_cores(builder: Builder, data: NkiTensor, cores: Any, engine: constants.engine) -> NkiInstruction:
    usable(builder, "data", data)
    judged(builder, "core_barrier", {}, named=choose_engine(builder, engine, ("gpsimd", "vector", "scalar", "tensor")))
    group = tuple(sorted({_launched(builder, core) for core in as_ints(cores, "a core")}))
    if builder.core in group:
        builder.emit(ops.Barrier(builder.instruction, group))
    else:
        message = f"core {builder.core} is at a barrier of cores {list(group)}, which it is not one of"
        builder.report("deadlock", message, "list every core that runs this line, as in cores=(0, 1)")
    return ISSUED


def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: Any = constants.dma_engine.dma,
    name: str | None = None,
    *,
    use_gpsimd_dma: bool = False,
) -> NkiInstruction:
    """Sends `src` to one core while receiving `dst` from one (trn2 on). Note that `src` comes first."""
    builder = begin("nisa.sendrecv", "dma")
    if use_gpsimd_dma or isinstance(dma_engine, bool):  # in NKI 0.2 that place held use_gpsimd_dma
        builder.uses(_GPSIMD_SWITCH)
        is_chosen = use_gpsimd_dma or dma_engine
        dma_engine = constants.dma_engine.gpsimd_dma if is_chosen else constants.dma_engine.dma
    return exchange(builder, src, dst, send_to_rank, recv_from_rank, as_int(pipe_id, "pipe_id"), dma_engine, None)


def sendrecv_compute(
    src: NkiTensor, dst: NkiTensor, send_to_rank: int, recv_from_rank: int, reduce_op: Any, name: str | None = None
) -> NkiInstruction:
    """Sends `src` to one core, and writes to `dst` the sum, maximum or minimum of `src` and what it receives (trn2 on).

    Both tensors are in SBUF, or both in private HBM.
    """
    builder = begin("nisa.sendrecv_compute", "dma")
    return exchange_and_reduce(builder, src, dst, send_to_rank, recv_from_rank, reduce_op, None)


def exchange(
    builder: Builder, src: Any, dst: Any, send_to: Any, receive_from: Any, pipe: int, dma_engine: Any, priority: Any
) -> NkiInstruction:
    by_gpsimd = member(builder, "dma_engine", dma_engine, constants.dma_engine) is constants.dma_engine.gpsimd_dma
    tensors = {"src": src, "dst": dst}
    source, target = judged(builder, "sendrecv", tensors, by_gpsimd=by_gpsimd, priority=priority, packed=True)
    out = builder.destination(target, target.shape)
    _send(builder, source, out, send_to, receive_from, pipe)
    builder.deliver(target, out)
    return ISSUED


def exchange_and_reduce(
    builder: Builder, src: Any, dst: Any, send_to: Any, receive_from: Any, reduce_op: Any, priority: Any
) -> NkiInstruction:
    function, tensors = name_of(reduce_op), {"src": src, "dst": dst}
    source, target = judged(builder, "sendrecv_compute", tensors, reduce_op=function, priority=priority)
    if builder.launch.cores == 1:
        builder.fail("deadlock", "the launch has no other core", "launch it as kernel[2](...)")
    received = builder.scratch(source.shape, source.dtype)
    _send(builder, source, received, send_to, receive_from, 0)
    builder.map(target, (function, 0, 1), source, received)
    return ISSUED


def _send(builder: Builder, source: View, out: View, send_to: Any, receive_from: Any, pipe: int) -> None:
    to = _launched(builder, as_int(send_to, "send_to_rank"))
    origin = _launched(builder, as_int(receive_from, "recv_from_rank"))
    builder.emit(ops.Exchange(builder.instruction, out, builder.source(source, source.shape), to, origin, pipe), out)
