"""Whether the last row of a table is mere padding in a run. Cores that move only zeros there lose no update."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Collection, Sequence

from kernellang.checks.constant_indices import indices_of
from kernellang.checks.rewriting import backward_slice, interpreted, rewritten, staged, without_prints
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.ops import Copy, Op, Print
from kernellang.ir.program import Program
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options


class LastRows:
    """Runs a copy of the program that looks at what the `indexed` gathers and scatters move."""

    def __init__(self, program: Program, indexed: Collection[Op], options: Options, exactness: Exactness) -> None:
        self._lock, self._has_data = threading.Lock(), False

        def probed(op: Op) -> list[Op]:
            if op not in indexed:
                return [op]
            assert type(op) is Copy and op.index is not None
            fetch, _ = staged(op)
            look = functools.partial(self._look, op.index.limit - 1)
            return [fetch, Print(op.instruction, (indices_of(op), fetch.dst), look), op]

        schedule = rewritten(without_prints(program).schedule, probed)
        sliced = backward_slice(dataclasses.replace(program, schedule=schedule), [])
        self._run = interpreted(dataclasses.replace(sliced, arguments=program.arguments), options, exactness)

    def _look(self, last: int, seen: Sequence[Array]) -> None:
        indices, moved = seen
        self._has_data |= bool(((indices == last) & (moved != 0)).any())

    def carry_data(self, inputs: Sequence[Array]) -> bool:
        with self._lock:
            self._has_data = False
            self._run(inputs)
            return self._has_data
