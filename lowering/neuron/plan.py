"""The NumPy plan: a program's buffers placed in arrays, and its schedule as a list of calls on them."""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence

import numpy as np

from backends.neuron.formats import Array
from kernellang.ir.lifetimes import lifetimes, maybe_unwritten
from kernellang.ir.memory import HBM, Buffer
from kernellang.ir.program import Program
from kernellang.runtime.options import Options
from lowering.neuron.forwarding import forward_copies
from lowering.neuron.steps import StepWriter, replay
from lowering.neuron.storage import Pool, Slot, flat_bits, held_as, unwritten


class Plan:
    """Tiles live in arrays that the plan keeps and reuses, so one run at a time holds it. HBM is new in each run."""

    def __init__(self, program: Program, precise: bool, options: Options) -> None:
        self._lock = threading.Lock()
        schedule = forward_copies(program.schedule)
        self._exposed = maybe_unwritten(schedule, program.arguments, program.outputs)
        slots = {buffer: Slot(None, raw=True) for buffer in (*program.arguments, *program.outputs)}
        pool = Pool()
        writer = StepWriter(slots, pool, precise, options)
        first, last = lifetimes(schedule)
        births, deaths = collections.deque(first.items()), collections.defaultdict(list)
        for position, op in enumerate(schedule):
            while births and births[0][1] == position:
                buffer = births.popleft()[0]
                if buffer.data is not None and buffer not in slots:
                    slots[buffer] = Slot(flat_bits(buffer.data, buffer.dtype), raw=True)
                elif buffer.space in HBM:
                    slots.setdefault(buffer, Slot(None, raw=buffer.punned))
                else:
                    slot = slots[buffer] = pool.take(buffer, buffer.punned)
                    deaths[last[buffer]].append(buffer)
                    if buffer in self._exposed:
                        assert slot.array is not None
                        writer.steps.append((slot.array.fill, (unwritten(buffer, slot.raw),)))
            writer.write(op)
            for buffer in deaths.pop(position, ()):
                pool.give_back(slots.pop(buffer))
        self._steps = writer.steps
        self._outputs = [(buffer, slots[buffer]) for buffer in program.outputs]
        self._arguments = [(buffer, slots[buffer], buffer in program.outputs) for buffer in program.arguments]
        self._late = [slot for slot in slots.values() if slot.late]
        self._allocated = [
            (buffer, slot) for buffer, slot in slots.items() if slot.late and buffer not in program.arguments
        ]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        with self._lock, np.errstate(all="ignore"):
            try:
                for (buffer, slot, is_output), array in zip(self._arguments, inputs, strict=True):
                    slot.array = flat_bits(array.copy() if is_output else array, buffer.dtype)
                for buffer, slot in self._allocated:
                    slot.array = self._allocate(buffer, slot.raw)
                replay(self._steps)
                return [np.ndarray(buffer.shape, buffer.dtype.numpy, slot.array) for buffer, slot in self._outputs]
            finally:
                for slot in self._late:
                    slot.array = None

    def _allocate(self, buffer: Buffer, raw: bool) -> Array:
        if buffer.data is not None:
            return flat_bits(buffer.data.copy(), buffer.dtype)
        array = np.empty(buffer.size, held_as(buffer.dtype, raw))
        if buffer in self._exposed:
            array.fill(unwritten(buffer, raw))
        return array
