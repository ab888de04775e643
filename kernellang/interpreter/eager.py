"""Runs a schedule piece by piece while it is still being traced, for eager mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kernellang.interpreter import formats
from kernellang.interpreter.formats import Array
from kernellang.interpreter.mx_scales import with_scales_apart
from kernellang.interpreter.steps import StepWriter, replay
from kernellang.interpreter.storage import Pool, Slot, flat_bits, held_as, unwritten
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Op
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options


class EagerInterpreter:
    """No buffer is ever freed, since nothing says yet whether it will be used again."""

    def __init__(self, exactness: Exactness, options: Options) -> None:
        self._slots: dict[Buffer, Slot] = {}
        self._writer = StepWriter(self._slots, Pool(), exactness, options)

    def give(self, inputs: Mapping[Buffer, Array]) -> None:
        self._slots |= {buffer: Slot(flat_bits(array.copy(), buffer.dtype), True) for buffer, array in inputs.items()}

    def __call__(self, ops: Sequence[Op]) -> None:
        with np.errstate(all="ignore"):
            for op in with_scales_apart(ops) if self._writer.is_bit_exact else ops:
                for view in (*op.reads(), *op.writes()):
                    self._place(view.storage)
                self._writer.steps = []
                self._writer.write(op)
                replay(self._writer.steps)

    def _place(self, buffer: Buffer) -> None:
        slot = self._slots.get(buffer)
        if slot is None and buffer.data is not None:
            self._slots[buffer] = Slot(flat_bits(buffer.data, buffer.dtype), True)
        elif slot is None:
            raw = buffer.punned
            self._slots[buffer] = Slot(np.full(buffer.size, unwritten(buffer, raw), held_as(buffer.dtype, raw)), raw)
        elif buffer.punned and not slot.raw:  # the kernel has since viewed it as another type
            bits = slot.array
            assert bits is not None
            if formats.is_narrow(buffer.dtype):
                wide, bits = bits, np.empty(buffer.size, held_as(buffer.dtype, True))
                formats.encoding(buffer.dtype)(bits, wide)
            self._slots[buffer] = Slot(bits, True)
