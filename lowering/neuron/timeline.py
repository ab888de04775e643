"""The result of the timing model: when each instruction of a program runs, and on what."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from backends.neuron.description import NeuronCore
from backends.neuron.engines import DMA
from kernellang.checks.capacity import QUADRANTS
from kernellang.ir.memory import PSUM, SBUF, Buffer
from kernellang.ir.ops import Instruction
from kernellang.ir.program import Program
from kernellang.profiling.record import Floats, Integers
from kernellang.targets.machine import Rules
from lowering.neuron.residency import Memory
from lowering.neuron.tasks import Tasks


@dataclass(frozen=True)
class Held:
    """The bytes of a memory that tiles hold from each of `times` on, of `bound` in all.

    A tile holds whole quadrants of the partitions.
    """

    times: Floats
    bytes: Integers
    bound: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Timeline:
    """One row of the arrays is one task, in no particular order. Times are in nanoseconds from the launch.

    `engine` and `purpose` index `ENGINES` and `PURPOSES` of `backends.neuron.engines`. A spill or a reload has the
    instruction that needed the room. The tasks of one engine do not overlap, except transfers that use different DMA
    engines: `dma_engines` is how many each uses. A device loop shows its first pass and then one task of the purpose
    "later passes"; `passes` says how often each task runs in all, so weight any sum with it.

    `peak_nanoseconds` is what a task's multiply-adds would take at the tensor engine's peak for their type. `sbuf` and
    `psum` have an entry for each core. `spilled` names the tile of each spill and reload, and `unbounded` the loops
    whose trips are not known before the run.
    """

    nanoseconds: float
    cores: int
    start: Floats
    end: Floats
    core: Integers
    engine: Integers
    purpose: Integers
    passes: Floats
    dma_engines: Integers
    moved_bytes: Integers
    hbm_bytes: Integers
    multiply_adds: Integers
    peak_nanoseconds: Floats
    instructions: list[Instruction]
    sbuf: list[Held]
    psum: list[Held]
    spilled: list[Buffer]
    unbounded: list[Instruction]


def timeline_of(program: Program, machine: NeuronCore, rules: Rules) -> Timeline:
    tasks = Tasks(program, machine, rules)
    engines, cores = tasks.engines, range(len(program.cores))
    rows = np.fromiter(tasks.origins, np.int64)
    starts, ends = np.array(engines.starts), np.array(engines.ends)
    passes = np.ones(len(starts))
    for first, stop, trips in tasks.passes:
        passes[first:stop] *= trips
    numbers = {work: number for number, work in enumerate(dict.fromkeys(engines.works))}
    kinds = np.array([numbers[work] for work in engines.works])[rows]

    def held(memory: Memory) -> Held:
        first, last, area = np.array(memory.stays, np.int64).reshape(-1, 3).T
        times, moment = np.unique(np.concatenate([starts[first], ends[last]]), return_inverse=True)
        changes = np.bincount(moment, np.concatenate([area, -area]) * (machine.partitions // QUADRANTS))
        return Held(times, changes.cumsum().astype(np.int64), memory.capacity.size * machine.partitions)

    return Timeline(
        nanoseconds=engines.now,
        cores=len(cores),
        start=starts[rows],
        end=ends[rows],
        core=np.array(engines.cores)[rows],
        engine=np.array([work.engine for work in numbers])[kinds],
        purpose=np.array([work.purpose for work in numbers])[kinds],
        passes=passes[rows],
        dma_engines=np.array([len(work.units) * (work.engine == DMA) for work in numbers])[kinds],
        moved_bytes=np.array([work.moved_bytes for work in numbers])[kinds],
        hbm_bytes=np.array([work.hbm_bytes for work in numbers])[kinds],
        multiply_adds=np.array([work.multiply_adds for work in numbers])[kinds],
        peak_nanoseconds=np.array([work.peak_nanoseconds for work in numbers])[kinds],
        instructions=list(tasks.origins.values()),
        sbuf=[held(tasks.memories[core, SBUF]) for core in cores],
        psum=[held(tasks.memories[core, PSUM]) for core in cores],
        spilled=[tile for _, _, tile in tasks.moves],
        unbounded=tasks.unbounded,
    )
