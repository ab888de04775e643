"""The `nan` check. It puts `Print` operations around what it watches,

    y = exp(x)    ->    print x; y = exp(x); print y

so it sees each target's own values, and reports when the run is over.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from kernellang.checks.definedness.propagation import Definedness
from kernellang.checks.rewriting import is_plain, rewritten, staged
from kernellang.checks.run_time import values
from kernellang.errors import Finding
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.inline import inline
from kernellang.ir.ops import Copy, Op, Print
from kernellang.ir.program import Program
from kernellang.ir.verify import after_pass
from kernellang.targets.options import Options


class NanWatch:
    """`program` is the one to run, without calls, inside `watching()`."""

    def __init__(self, program: Program, options: Options) -> None:
        self._options, program = options, inline(program)
        self._garbage = Definedness(program, program.schedule).results
        self._lock = threading.Lock()
        self._inputs: Sequence[Array] = ()
        self._found: dict[str | None, Finding] = {}  # the first at each level
        self.program = dataclasses.replace(program, schedule=after_pass(rewritten(program.schedule, self._surrounded)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._lock:
            self._found = {}
            try:
                yield
            finally:  # a NaN can be the cause of the fault that ended the run
                for finding in self._found.values():
                    self._options.report(finding)

    def _surrounded(self, op: Op) -> list[Op]:
        if not values.may_make_nan(op) or self._options.level("nan", op.instruction.site) == "off":
            return [op]
        instruction, test = op.instruction, functools.partial(self._test, op)
        if type(op) is not Copy or (is_plain(op.src) and is_plain(op.dst)):
            return [Print(instruction, tuple(op.reads()), self._keep), op, Print(instruction, tuple(op.writes()), test)]
        fetch, convert = staged(op)
        return [
            fetch,
            convert,
            Print(instruction, (fetch.dst,), self._keep),
            Print(instruction, (convert.dst,), test),
            op,
        ]

    def _keep(self, inputs: Sequence[Array]) -> None:
        self._inputs = inputs

    def _test(self, op: Op, result: Sequence[Array]) -> None:
        if (level := self._options.level("nan", op.instruction.site)) not in self._found:
            mask = self._garbage.get(op)
            padding = np.array(False) if mask is None else np.asarray(mask.labels.any(axis=-1))
            with np.errstate(all="ignore"):
                if finding := values.made_nan(op, self._inputs, result[0], padding):
                    self._found[level] = finding
