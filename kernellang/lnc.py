"""How the cores of one launch wait for and talk to each other, as in `nki.lnc` of NKI 0.8."""

from __future__ import annotations

from typing import Any

from kernellang.isa import constants
from kernellang.isa.cores import exchange, exchange_and_reduce, wait_for_cores
from kernellang.isa.handle import NkiInstruction
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import begin

__all__ = ["core_barrier", "sendrecv", "sendrecv_compute"]


def core_barrier(
    data: NkiTensor, cores: Any, engine: constants.engine = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    """As `nisa.core_barrier`."""
    builder = begin("lnc.core_barrier", "sync")
    return wait_for_cores(builder, data, cores, engine)


def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: constants.dma_engine = constants.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """As `nisa.sendrecv`, with messages paired in program order. `priority` (trn3) changes no modelled time."""
    builder = begin("lnc.sendrecv", "dma")
    return exchange(builder, src, dst, send_to_rank, recv_from_rank, 0, dma_engine, priority)


def sendrecv_compute(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Any,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """As `nisa.sendrecv_compute`."""
    builder = begin("lnc.sendrecv_compute", "dma")
    return exchange_and_reduce(builder, src, dst, send_to_rank, recv_from_rank, reduce_op, priority)
