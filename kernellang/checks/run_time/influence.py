"""The checks of values, `out-of-domain` and `precision-loss`, in two steps.

A screen of a few operations beside each watched one raises one flag, which is a further output of the run:

    y = log(x)    ->    alarm = max(alarm, max(x is outside)); y = log(x)

Only a run that raises it is repeated on the interpreter, and then once more with other values in place of the faulty
ones. If no result changes, they were masked, padding or never used, and nothing is reported.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from kernellang.callsite import is_library
from kernellang.checks.rewriting import differing, interpreted, is_plain, rewritten, staged, without_prints
from kernellang.checks.run_time import domains, integers
from kernellang.checks.run_time.values import Fault
from kernellang.errors import Finding, KernelError
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.dtypes import DType, bool_, float32
from kernellang.ir.memory import PRIVATE_HBM, SCRATCH, Buffer, View, restrided, row_major
from kernellang.ir.ops import Copy, Instruction, Map, Op, Print, Reduce, scratch, walk
from kernellang.ir.program import Program
from kernellang.ir.source import Site
from kernellang.targets.machine import Executable
from kernellang.targets.options import Options

Examiner = Callable[[Op, Sequence[Array], Array], Fault | None]


@functools.lru_cache(maxsize=1024)
def _is_generated(site: Site) -> bool:
    """Whether the graph compiler made it for an operator. That rounds on purpose where the operator does."""
    return bool(site.node) and all(is_library(each.file) for each in list(site.stack())[:-1])


class ValueChecks:
    """False if the program has nothing to watch."""

    def __init__(self, program: Program, options: Options, precise: bool) -> None:
        self._program, self._options, self._precise = program, options, precise
        fitted = filter(domains.has_domain, walk(program.schedule)) if options.level("out-of-domain") != "off" else ()
        suspects = integers.find_suspects(program.schedule) if options.level("precision-loss") != "off" else {}
        self._fitted = {op for op in fitted if not _is_generated(op.instruction.site)}
        self._suspects = {op: suspect for op, suspect in suspects.items() if not _is_generated(op.instruction.site)}
        self._lock = threading.Lock()
        self._mailboxes: dict[DType, tuple[Buffer, Array]] = {}
        self._inputs: Sequence[Array] = ()
        self._found: dict[Hashable, tuple[Finding, bool]] = {}  # by line, with whether results in floats count
        self._altered: Collection[Hashable] = ()

    def __bool__(self) -> bool:
        return bool(self._fitted or self._suspects)

    def screened(self, program: Program) -> Program:
        """A copy of the program, or of one with more prints, whose last output is the alarm."""
        start = Instruction("screen", "vector", program.site, 0)
        alarm = scratch(start, (1, 1))

        def screened(op: Op) -> list[Op]:
            if op not in self._fitted and op not in self._suspects:
                return [op]
            ops: list[Op] = []
            tests = [domains.screen(op)] if op in self._fitted else []
            if suspect := self._suspects.get(op):
                watched = op
                if type(op) is Copy and not is_plain(op.src):
                    fetch, watched = staged(op)
                    ops.append(fetch)
                tests += integers.screen(watched, suspect)
            for test in tests:
                flags = test[-1].writes()[0]
                any_flag = scratch(op.instruction, (1,) * flags.ndim)
                ops += [*test, Reduce(op.instruction, any_flag, "maximum", flags, float32)]
                ops.append(
                    Map(op.instruction, alarm, ("maximum", 0, 1), (alarm, restrided(any_flag, (1, 1), (1, 1))), float32)
                )
            return [*ops, op]

        output = Buffer((1, 1), bool_, PRIVATE_HBM, program.site, None, "alarm")
        output.written = True
        body = rewritten(program.schedule, screened)
        schedule = [Map(start, alarm, 0, (0.0,), float32), *body, Copy(start, output.whole(), alarm)]
        return dataclasses.replace(program, schedule=schedule, outputs=[*program.outputs, output])

    def findings(self, inputs: Sequence[Array]) -> list[Finding]:
        """One for each line whose fault changes a result."""
        with self._lock:
            results = self._run(inputs, ())
            found = dict(self._found)

            def matters(lines: Collection[Hashable]) -> bool:
                try:
                    others = self._run(inputs, lines)
                except KernelError:  # an index leaves its range, or a loop no longer ends
                    return True
                in_floats = all(found[line][1] for line in lines)
                counted = [in_floats or buffer.dtype.kind != "float" for buffer in self._program.outputs]
                pairs = zip(results, others, counted, strict=True)
                return any(counts and differing(ours, theirs).any() for ours, theirs, counts in pairs)

            culprits = [line for line in found if matters([line])]
            # One line can round away what another would have kept.
            losses = [line for line, (finding, _) in found.items() if finding.code == "precision-loss"]
            if len(losses) > 1 and not culprits and matters(losses):
                culprits = losses[:1]
        return [found[line][0] for line in culprits]

    def _run(self, inputs: Sequence[Array], altered: Collection[Hashable]) -> Sequence[Array]:
        executable, self._found, self._altered = self._examining, {}, altered
        return executable([*inputs, *(array for _, array in self._mailboxes.values())])

    @functools.cached_property
    def _examining(self) -> Executable:
        """A print hands over each watched result, and what takes its place comes back through a further argument."""
        program = without_prints(self._program)
        written = [op.writes()[0] for op in (*self._fitted, *self._suspects)]
        size = max(view.size for view in written)
        for dtype in {_as_printed(view) for view in written}:
            buffer = Buffer((size,), dtype, PRIVATE_HBM, program.site, None, "mailbox")
            self._mailboxes[dtype] = buffer, np.empty(size, dtype.numpy)
        arguments = [*program.arguments, *(buffer for buffer, _ in self._mailboxes.values())]
        examining = dataclasses.replace(
            program, schedule=rewritten(program.schedule, self._examined), arguments=arguments
        )
        return interpreted(examining, self._options, self._precise)

    def _examined(self, op: Op) -> list[Op]:
        examiners: list[Examiner] = [domains.examine] if op in self._fitted else []
        if suspect := self._suspects.get(op):
            examiners.append(functools.partial(integers.examine, suspect=suspect))
        if not examiners:
            return [op]
        instruction, watched = op.instruction, op
        before: list[Op] = []
        after: list[Op] = []
        if type(op) is Copy and not (is_plain(op.src) and is_plain(op.dst)):
            fetch, watched = staged(op)
            before, after = [fetch], [Copy(instruction, op.dst, watched.dst)]
        dst = watched.writes()[0]
        mailbox = self._mailboxes[_as_printed(dst)][0]
        return [
            *before,
            Print(instruction, tuple(watched.reads()), self._keep),
            watched,
            Print(instruction, (dst,), functools.partial(self._examine, op, examiners)),
            Copy(instruction, dst, restrided(mailbox.whole(), dst.shape, row_major(dst.shape))),
            *after,
        ]

    def _keep(self, inputs: Sequence[Array]) -> None:
        self._inputs = inputs

    def _examine(self, op: Op, examiners: list[Examiner], results: Sequence[Array]) -> None:
        result, site, dst = results[0], op.instruction.site, op.writes()[0]
        for examiner in examiners:
            if fault := examiner(op, self._inputs, result):
                line = (fault.finding.code, site.file, site.line)
                # The library converts integers to floats only where it is asked to, and so does a stage of an
                # instruction whose results are floats.
                is_asked = is_library(site.file) or (dst.storage.space is SCRATCH and dst.dtype is float32)
                self._found.setdefault(line, (fault.finding, line[0] == "out-of-domain" or not is_asked))
                if line in self._altered:
                    result = fault.other_result
        self._mailboxes[_as_printed(dst)][1][: dst.size] = _narrowed(result, dst).ravel()


def _as_printed(view: View) -> DType:
    return float32 if view.dtype.kind == "float" else view.dtype


def _narrowed(values: Array, dst: View) -> Array:
    if dst.dtype.kind != "int":
        return values
    limits = np.iinfo(dst.dtype.numpy)
    return np.asarray(np.clip(values, limits.min, limits.max))
