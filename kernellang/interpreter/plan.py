"""The NumPy plan: a program's buffers placed in arrays, and its schedule as a list of calls on them."""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence

import numpy as np

from kernellang.interpreter.copy_propagation import forward_copies
from kernellang.interpreter.formats import Array
from kernellang.interpreter.steps import Step, StepWriter, replay
from kernellang.interpreter.storage import Pool, Slot, flat_bits, held_as, unwritten
from kernellang.ir.analysis.liveness import lifetimes, maybe_unwritten
from kernellang.ir.memory import HBM, Buffer
from kernellang.ir.program import Program
from kernellang.targets.options import Options


class Plan:
    """Tiles live in arrays that the plan keeps and reuses, so one run at a time holds it. HBM is new in each run."""

    def __init__(self, program: Program, precise: bool, options: Options) -> None:
        slots, pool = {buffer: Slot(None, raw=True) for buffer in (*program.arguments, *program.outputs)}, Pool()
        self._lay_out(program, slots, pool, StepWriter(slots, pool, precise, options))

    def _lay_out(self, program: Program, slots: dict[Buffer, Slot], pool: Pool, writer: StepWriter) -> None:
        """`slots` starts with those of the arguments and outputs."""
        self._lock = threading.RLock()
        schedule = forward_copies(program.schedule)
        self._exposed = maybe_unwritten(schedule, program.arguments, program.outputs)
        self._late = list(slots.values())
        first, last = lifetimes(schedule)
        births, deaths = collections.deque(first.items()), collections.defaultdict(list)
        for position, op in enumerate(schedule):
            while births and births[0][1] == position:
                buffer = births.popleft()[0]
                if buffer not in slots:
                    slots[buffer] = self._place(buffer, pool, writer.steps)
                    deaths[last[buffer]].append(buffer)
            writer.write(op)
            for buffer in deaths.pop(position, ()):
                slot = slots.pop(buffer)
                if slot.late:
                    writer.steps.append((setattr, (slot, "array", None)))
                elif buffer.data is None:
                    pool.give_back(slot)
        self._steps = writer.steps
        arguments, outputs = set(program.arguments), set(program.outputs)
        self._outputs = [(buffer, slots[buffer]) for buffer in program.outputs]
        self._arguments = [(buffer, slots[buffer], buffer in outputs) for buffer in program.arguments]
        self._new_outputs = [(buffer, slot) for buffer, slot in self._outputs if buffer not in arguments]

    def _place(self, buffer: Buffer, pool: Pool, steps: list[Step]) -> Slot:
        if buffer.data is not None:
            return Slot(flat_bits(buffer.data, buffer.dtype), raw=True)
        if buffer.space in HBM:
            self._late.append(Slot(None, buffer.punned, pool.wide))
            steps.append((_allocate, (buffer, self._late[-1], buffer in self._exposed)))
            return self._late[-1]
        slot = pool.take(buffer, buffer.punned)
        if buffer in self._exposed:
            assert slot.array is not None
            steps.append((slot.array.fill, (unwritten(buffer, slot.raw),)))
        return slot

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        with self._lock, np.errstate(all="ignore"):
            try:
                for (buffer, slot, is_output), array in zip(self._arguments, inputs, strict=True):
                    slot.array = _flat(array.copy() if is_output else array, buffer, slot)
                for buffer, slot in self._new_outputs:
                    _allocate(buffer, slot, buffer in self._exposed)
                replay(self._steps)
                return [
                    np.ndarray(buffer.shape, slot.type_of(buffer.dtype), slot.array) for buffer, slot in self._outputs
                ]
            finally:
                for slot in self._late:
                    slot.array = None


def _flat(array: Array, buffer: Buffer, slot: Slot) -> Array:
    return flat_bits(array, buffer.dtype) if slot.raw else np.ascontiguousarray(array, slot.wide).reshape(-1)


def _allocate(buffer: Buffer, slot: Slot, fill: bool) -> None:
    if buffer.data is not None:
        slot.array = _flat(buffer.data.copy(), buffer, slot)
        return
    slot.array = np.empty(buffer.size, held_as(buffer.dtype, slot.raw, slot.wide))
    if fill:
        slot.array.fill(unwritten(buffer, slot.raw))
