"""The checks of values, `out-of-domain` and `precision-loss`, in two steps.

A screen of a few operations beside each watched one raises one flag, which is a further output of the run:

    y = log(x)    ->    alarm = max(alarm, max(x is outside)); y = log(x)

A function is screened once, and takes the alarm as a further parameter. Only a run that raises it is repeated on the
interpreter, with the watched calls inlined, and then once more with other values in place of the faulty ones. If no
result changes, they were masked, padding or never used, and nothing is reported.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import numpy as np

from kernellang.callsite import is_library
from kernellang.checks.rewriting import (
    TooLargeToInline,
    calls_to,
    differing,
    inlined_where,
    interpreted,
    is_plain,
    rewritten,
    staged,
    with_schedule,
    without_prints,
)
from kernellang.checks.run_time import domains, integers
from kernellang.checks.run_time.value_ranges import computes_on_integers, find_suspects
from kernellang.checks.run_time.values import Fault
from kernellang.errors import Finding, KernelError
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.dtypes import DType, bool_, float32
from kernellang.ir.functions import Binding, Call, Function, Invocation, Repeat, Series
from kernellang.ir.memory import PRIVATE_HBM, SCRATCH, Buffer, View, restrided, row_major
from kernellang.ir.ops import Copy, Instruction, Map, Op, Print, Reduce, scratch, walk
from kernellang.ir.program import Program
from kernellang.ir.source import Site
from kernellang.targets.machine import Exactness, Executable
from kernellang.targets.options import Options

Examiner = Callable[[Op, Sequence[Array], Array], Fault | None]


class _Watched:
    """The operations that are screened, those in functions too."""

    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        schedule = program.schedule
        fits, integral = (options.wants(program, code) for code in ("out-of-domain", "precision-loss"))

        def where_on(code: str, watched: Iterable[Op]) -> list[Op]:
            return [op for op in watched if options.level(code, op.instruction.site) != "off"]

        self.fitted = set(where_on("out-of-domain", _users(schedule, domains.has_domain) if fits else ()))
        suspects = find_suspects(schedule) if integral and _users(schedule, computes_on_integers) else {}
        users = _users(schedule, suspects.__contains__) if suspects else ()
        self.suspects = {op: suspects[op] for op in where_on("precision-loss", users)}

    def __contains__(self, op: Op) -> bool:
        return op in self.fitted or op in self.suspects


def _users(schedule: list[Op], is_wanted: Callable[[Op], bool]) -> set[Op]:
    """The wanted operations, less those that the graph compiler makes for an operator in every call.

    Those round on purpose where the operator does.
    """
    found: set[Op] = set()
    seen: set[tuple[Function, bool | None]] = set()

    def visit(body: list[Op], root: Site | None, outer: bool | None) -> None:
        for op in walk(body):
            if not isinstance(op, Invocation):
                if is_wanted(op) and not _is_generated(op.instruction.site, root, outer):
                    found.add(op)
            elif (context := (op.function, _is_generated(op.caller, root, outer))) not in seen:
                seen.add(context)
                visit(op.function.body, op.function.root, context[1])

    visit(schedule, None, None)
    return found


@functools.lru_cache(maxsize=1024)
def _is_generated(site: Site | None, root: Site | None, outer: bool | None) -> bool | None:
    """Whether the call stack is a model's node and library code alone, or None if it is empty.

    `outer` is the answer for the callers that take the place of `root`.
    """
    if site is root or site is None:
        return outer if site is root else None
    callers = _is_generated(site.caller, root, outer)
    return bool(site.node) if callers is None else callers and is_library(site.file)


class ValueChecks:
    """False if the program has nothing to watch."""

    def __init__(self, program: Program, options: Options, exactness: Exactness) -> None:
        self._options, self._exactness = options, exactness
        self._watched = _Watched(program, options)

    def __bool__(self) -> bool:
        return bool(self._watched.fitted or self._watched.suspects)

    def screened(self, program: Program) -> Program:
        """A copy whose last output is the alarm. `program` may have more prints, or fewer calls."""
        watched = self._watched if program is self._watched.program else _Watched(program, self._options)
        start = Instruction("screen", "vector", program.site, 0)
        is_watched = calls_to(program.schedule, watched.__contains__)

        @functools.cache
        def screened_function(function: Function) -> Function:
            alarm = scratch(start, (1, 1))
            body = rewritten(function.body, functools.partial(screened, alarm))
            return dataclasses.replace(function, params=(*function.params, alarm.storage), body=body)

        def screened(alarm: View, op: Op) -> list[Op]:
            if not isinstance(op, Invocation) or not is_watched(op):
                return [*_screen(op, watched, alarm), op] if op in watched else [op]
            function, binding = screened_function(op.function), Binding(alarm.storage)
            if type(op) is Call:
                return [Call(op.instruction, function, op.caller, (*op.bindings, binding))]
            return [Repeat(op.instruction, function, op.caller, op.count, (*op.series, Series((binding,))))]

        alarm, output = scratch(start, (1, 1)), Buffer((1, 1), bool_, PRIVATE_HBM, program.site, None, "alarm")
        output.written = True
        body = rewritten(program.schedule, functools.partial(screened, alarm))
        schedule = [Map(start, alarm, 0, (0.0,), float32), *body, Copy(start, output.whole(), alarm)]
        return dataclasses.replace(with_schedule(program, schedule), outputs=[*program.outputs, output])

    def findings(self, inputs: Sequence[Array]) -> list[Finding]:
        """After an alarm."""
        try:
            return self._examination.findings(inputs)
        except TooLargeToInline as error:
            return [error.finding("a value may be out of a function's domain or lose bits, and cannot be examined")]

    @functools.cached_property
    def _examination(self) -> _Examination:
        program = self._watched.program
        opened = inlined_where(program, calls_to(program.schedule, self._watched.__contains__))
        if opened is program:
            return _Examination(self._watched, self._options, self._exactness)
        program.inlined_operations = max(program.inlined_operations, len(opened.schedule))
        return _Examination(_Watched(opened, self._options), self._options, self._exactness)


def _screen(op: Op, watched: _Watched, alarm: View) -> list[Op]:
    ops: list[Op] = []
    tests = [domains.screen(op)] if op in watched.fitted else []
    if suspect := watched.suspects.get(op):
        if type(op) is Copy and not is_plain(op.src):
            fetch, op = staged(op)
            ops.append(fetch)
        tests += integers.screen(op, suspect)
    for test in tests:
        flags = test[-1].writes()[0]
        any_flag = scratch(op.instruction, (1,) * flags.ndim)
        ops += [*test, Reduce(op.instruction, any_flag, "maximum", flags, float32)]
        ops.append(Map(op.instruction, alarm, ("maximum", 0, 1), (alarm, restrided(any_flag, (1, 1), (1, 1))), float32))
    return ops


class _Examination:
    """Repeats a run on the interpreter, and looks at the values of the watched operations outside the functions."""

    def __init__(self, watched: _Watched, options: Options, exactness: Exactness) -> None:
        self._program, self._fitted, self._suspects = watched.program, watched.fitted, watched.suspects
        self._options, self._exactness = options, exactness
        self._lock = threading.Lock()
        self._mailboxes: dict[DType, tuple[Buffer, Array]] = {}
        self._inputs: Sequence[Array] = ()
        self._found: dict[Hashable, tuple[Finding, bool]] = {}  # by line, with whether results in floats count
        self._altered: Collection[Hashable] = ()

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
        size = max((view.size for view in written), default=0)
        for dtype in {_as_printed(view) for view in written}:
            buffer = Buffer((size,), dtype, PRIVATE_HBM, program.site, None, "mailbox")
            self._mailboxes[dtype] = buffer, np.empty(size, dtype.numpy)
        arguments = [*program.arguments, *(buffer for buffer, _ in self._mailboxes.values())]
        examining = with_schedule(program, rewritten(program.schedule, self._examined))
        return interpreted(dataclasses.replace(examining, arguments=arguments), self._options, self._exactness)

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
            *[Print(instruction, tuple(watched.reads()), self._keep)] * bool(watched.reads()),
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
                line = (fault.finding.code, site.file, site.line, site.levels)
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
