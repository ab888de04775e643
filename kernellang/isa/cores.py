"""What a core knows of the machine, and how cores wait for and talk to each other."""

from __future__ import annotations

from typing import Any

from kernellang.ir import ops
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    SBUF_ONLY,
    choose_engine,
    illegal,
    member,
    need_generation,
    read,
    resolved,
    row_length,
    same_dtype,
    same_size,
    write,
)
from kernellang.targets.environment import rules_in_force
from kernellang.targets.machine import Rules
from kernellang.targets.selection import current_target
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, active, begin

_GPSIMD_DMA_MAX = 256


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
    builder = begin("nisa.core_barrier", "sync")
    need_generation(builder, 3)
    resolved(builder, "data", data)
    choose_engine(builder, engine, ("gpsimd", "vector", "scalar", "tensor", "sync"))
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
    need_generation(builder, 3)
    source, target = read(builder, "src", src, SBUF_ONLY, True), write(builder, "dst", dst, SBUF_ONLY, True)
    same_size(builder, "src", source, "dst", target)
    same_dtype(builder, "src", source, "dst", target)
    if not isinstance(dma_engine, bool):  # in NKI 0.2 this place held use_gpsimd_dma
        dma_engine = member(builder, "dma_engine", dma_engine, constants.dma_engine).name == "gpsimd_dma"
    if (dma_engine or use_gpsimd_dma) and row_length(source) > _GPSIMD_DMA_MAX:
        message = f"src has {row_length(source)} elements a partition, and gpsimd_dma moves {_GPSIMD_DMA_MAX}"
        illegal(builder, message, "use dma_engine.dma")
    send_to = _launched(builder, as_int(send_to_rank, "send_to_rank"))
    receive_from = _launched(builder, as_int(recv_from_rank, "recv_from_rank"))
    out, source = builder.destination(target, target.shape), builder.source(source, source.shape)
    builder.emit(ops.Exchange(builder.instruction, out, source, send_to, receive_from, as_int(pipe_id, "pipe_id")), out)
    builder.deliver(target, out)
    return ISSUED
