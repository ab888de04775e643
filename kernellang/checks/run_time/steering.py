"""The checks that need a run's own indices, conditions and loop lengths: what steers it.

They watch only the operations about which the checks of the trace had to give the benefit of the doubt. Each has a
quick test, and only if that fails are the checks of the trace repeated, on the operations as they ran:

    race                  do the cores' addresses meet?
    never-written data    do the results change when never-written memory holds something else?

A print cannot stand in a function, so the calls that hold such operations are inlined. All other calls stay.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from kernellang.checks.constant_indices import Filler, probe, steering_of
from kernellang.checks.definedness.propagation import follow
from kernellang.checks.definedness.unwritten import find_unwritten
from kernellang.checks.races.detection import find_races, indexed_in
from kernellang.checks.races.happens_before import Conflict, HappensBefore, is_shared
from kernellang.checks.rewriting import (
    TooLargeToInline,
    calls_to,
    differing,
    inlined_where,
    interpreted,
    rewritten,
    skipping,
    with_schedule,
    without_prints,
)
from kernellang.checks.run_time import values
from kernellang.checks.run_time.last_rows import LastRows
from kernellang.checks.run_time.overlaps import cores_overlap
from kernellang.errors import Finding
from kernellang.ir.analysis.accesses import bound_parameters, buffers_used
from kernellang.ir.analysis.data_flow import direct_inputs, reachable, transposed
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.analysis.liveness import lifetimes, maybe_unwritten, reads_unwritten
from kernellang.ir.dtypes import float32, uint32
from kernellang.ir.functions import Invocation, stored_ops
from kernellang.ir.memory import Buffer, is_message
from kernellang.ir.ops import Barrier, Copy, Loop, Map, Op, Print, walk
from kernellang.ir.program import Program
from kernellang.targets.machine import UNWRITTEN_INTEGER, Exactness, Executable
from kernellang.targets.options import Options

_REMEMBERED = 1024
Executed = tuple[Op, Array | None]
"""An operation as it ran, with its indices or its condition if those are watched."""


class SteeringChecks:
    """False if the program has nothing to watch. `events` are the arrays that the prints of `probed` handed over.

    `program` is the given one with some calls inlined.
    """

    def __init__(self, program: Program, options: Options, exactness: Exactness) -> None:
        self.program, self._options, self._exactness = program, options, exactness
        self._known: dict[bytes, tuple[list[Finding], list[Finding]]] = {}  # what is certain, and races on last rows
        self._watched: set[Op] = set()
        self._raced: set[Buffer] = set()
        self._reported: set[tuple[Buffer, str]] = set()  # by the check of the trace, with the severity
        self._exposed: set[Buffer] = set()
        self._told: set[Hashable] = set()  # the never-written data that the check of the trace has warned of
        self._may_skip_order = self._branches_matter = False
        steered = [op for op in stored_ops(program.schedule) if type(op) is Loop or steering_of(op)]
        try:
            if steered and options.wants(program, "illegal-operand"):
                self.program = inlined_where(program, calls_to(program.schedule, values.is_scatter_add))
                self._watched.update(filter(values.is_scatter_add, walk(self.program.schedule)))
            if steered and len(program.cores) > 1 and options.wants(program, "race"):
                self._watch_races(steered)
            if steered and options.wants(program, "uninitialized-read", "unwritten-output"):
                self._watch_unwritten()
        except TooLargeToInline as error:
            options.report(error.finding("the indices and conditions of this program's runs are not all checked"))
        if self.program is not program:
            program.inlined_operations = max(program.inlined_operations, len(self.program.schedule))

    def __bool__(self) -> bool:
        return bool(self._watched or self._exposed or self._may_skip_order or self._branches_matter)

    def _watch_races(self, steered: list[Op]) -> None:
        unsure = (op for op in steered if type(op) is Loop and op.trips is None)
        self._may_skip_order = any(map(_orders_cores, walk(unsure)))
        if any(type(op) is Loop and op.is_branch for op in steered):
            order = HappensBefore(self.program.schedule, len(self.program.cores), with_branches=True)
            self._branches_matter = any(order.conflicts())
        indexed = self._indexed_in_conflicts()
        if indexed or self._may_skip_order or self._branches_matter:
            races = [(buffer, finding) for buffer, finding in find_races(self.program) if self._options.judge(finding)]
            self._reported = {(buffer, finding.severity) for buffer, finding in races if finding.code == "race"}
            tables = filter(None, map(_shared_table, indexed))
            self._raced = {table for table in tables if (table, "error") not in self._reported}
            self._watched.update(op for op in walk(self.program.schedule) if _shared_table(op) in self._raced)

    def _indexed_in_conflicts(self) -> set[Op]:
        """Inlines the calls that use a table on which the cores may meet."""
        program, cores = self.program, len(self.program.cores)
        if not (tables := {table for op in walk(program.schedule) for table in _shared_tables(op)}):
            return set()
        order = HappensBefore(program.schedule, cores, with_branches=True)
        conflicts = [conflict for conflict in order.conflicts() if conflict.buffer in tables]
        contested = {conflict.buffer for conflict in conflicts if _has_index(conflict)}
        self.program = inlined_where(program, lambda op: not contested.isdisjoint(buffers_used(op)))
        if self.program is not program:
            order = HappensBefore(self.program.schedule, cores, with_branches=True)
            conflicts = [conflict for conflict in order.conflicts() if conflict.buffer in contested]
        return indexed_in(order, conflicts)

    def _watch_unwritten(self) -> None:
        """Watches all that steers a value which may be made from never-written memory."""
        schedule = self.program.schedule
        in_calls = any(reads_unwritten(op.function) for op in schedule if isinstance(op, Invocation))
        if not in_calls and not maybe_unwritten(schedule, self.program.arguments, self.program.outputs):
            return
        flow = follow(self.program, self._options)
        if not flow.doubted:
            return
        told = list(filter(None, map(self._options.judge, find_unwritten(self.program, (), flow))))
        if any(each.severity == "error" or not each.levels for each in told):  # a block's warning hides no other line
            return
        self._told = set(map(_place, told))
        steers = calls_to(schedule, steering_of)
        program = inlined_where(self.program, lambda op: steers(op) or reads_unwritten(op.function))
        exposed = maybe_unwritten(program.schedule, program.arguments, program.outputs)
        tainted, watched = set(exposed), set[Op]()

        def spread(body: list[Op]) -> None:
            for op in body:
                known = -1
                while type(op) is Loop and known < len(tainted):
                    known = len(tainted)
                    spread(op.body)
                if isinstance(op, Invocation):
                    users = transposed(direct_inputs([op]))
                    tainted.update(reachable(users, tainted.intersection(users)))
                elif any(view.storage in tainted for view in (*op.reads(), *op.writes())):
                    tainted.update(view.storage for view in op.writes())
                    watched.update([op] if steering_of(op) else [])

        spread(program.schedule)
        if not tainted.isdisjoint(program.outputs):
            self.program, self._exposed = program, exposed
            self._watched |= watched

    def probed(self, program: Program, sink: Callable[[Sequence[Array]], None]) -> Program:
        """A copy of `self.program`, or of one with more operations, that hands `sink` what steers it."""

        def probed(op: Op) -> list[Op]:
            if type(op) is Loop:
                mark = Print(op.instruction, op.conditions[:1], sink)
                return [mark, dataclasses.replace(op, body=[*op.body, mark])]
            return [*probe(op, sink), op] if op in self._watched else [op]

        return with_schedule(program, rewritten(program.schedule, probed))

    def findings(
        self, events: list[Array], inputs: Callable[[], Sequence[Array]], outputs: Sequence[Array] | None
    ) -> list[Finding]:
        """`outputs` are those of the run, if it was on the interpreter."""
        digest = hashlib.sha256(b"".join([event.tobytes() for event in events])).digest()
        if (known := self._known.get(digest)) is None:
            steps = list(self._as_run(self.program.schedule, iter(events)))
            may_race = self._raced or self._may_skip_order or self._branches_matter
            races, on_last_rows = self._races(steps) if may_race else ([], [])
            unwritten = self._unwritten(steps, inputs(), outputs) if self._exposed else []
            if len(self._known) >= _REMEMBERED:
                self._known = {}
            known = self._known[digest] = [*self._repeats(steps), *races, *unwritten], on_last_rows
        findings, on_last_rows = known
        return [*findings, *on_last_rows] if on_last_rows and self._last_rows.carry_data(inputs()) else findings

    @functools.cached_property
    def _last_rows(self) -> LastRows:
        indexed = {op for op in self._watched if _shared_table(op)}
        return LastRows(self.program, indexed, self._options, self._exactness)

    def _as_run(self, body: list[Op], events: Iterator[Array]) -> Iterator[Executed]:
        """A loop that made no pass stands as itself, and any other as its passes."""
        for op in body:
            if type(op) is not Loop:
                yield op, next(events) if op in self._watched else None
                continue
            if not (going := next(events).item()):
                yield op, None
            while going:
                yield from self._as_run(op.body, events)
                going = next(events).item()

    def _filled_in(self, steps: list[Executed]) -> list[Op]:
        filler, ran = Filler(), (step for step in steps if type(step[0]) is not Loop)
        return [each for op, seen in ran for each in ([op] if seen is None else filler.filled_in(op, seen))]

    def _repeats(self, steps: list[Executed]) -> list[Finding]:
        adds = ((op, seen) for op, seen in steps if seen is not None and values.is_scatter_add(op))
        found = {op.instruction.site: finding for op, seen in adds if (finding := values.repeated_index(op, seen))}
        return list(found.values())

    def _races(self, steps: list[Executed]) -> tuple[list[Finding], list[Finding]]:
        """Kernels send their padding to spare rows, which are known by one scatter naming them several times.

        Such a row holds no one value even on a single core, so a race on it is a warning. Those on a table's last row
        come second, and count only if the row carries data.
        """
        repeated = _repeated_rows(steps)
        last = {table: rows[-1:] for table, (rows, limit) in repeated.items() if rows[-1] == limit - 1}
        findings = self._races_among(_skipping(steps, last))
        if last and not findings:
            return [], _as_warnings(self._races_among(steps))
        if repeated and any(finding.severity == "error" for finding in findings):
            elsewhere = self._races_among(_skipping(steps, {table: rows for table, (rows, _) in repeated.items()}))
            if all(finding.severity != "error" for finding in elsewhere):
                return _as_warnings(findings), []
        return findings, []

    def _races_among(self, steps: list[Executed]) -> list[Finding]:
        program, warned = self.program, {buffer for buffer, _ in self._reported}
        skipped = self._may_skip_order and any(map(_orders_cores, walk(op for op, _ in steps if type(op) is Loop)))
        is_open = skipped or self._branches_matter
        if not is_open and not (self._raced and cores_overlap(steps, self._raced, warned, len(program.cores))):
            return []
        resolved = {op.instruction for op in self._watched if _shared_table(op)}
        races = find_races(program, self._filled_in(steps), resolved)
        races = [(buffer, each) for buffer, each in races if self._options.judge(each)]
        return [each for buffer, each in races if not self._reported & {(buffer, each.severity), (buffer, "error")}]

    def _unwritten(
        self, steps: list[Executed], inputs: Sequence[Array], outputs: Sequence[Array] | None
    ) -> list[Finding]:
        program = self.program
        pairs = zip(program.outputs, outputs or self._plain(inputs), self._refilled(inputs), strict=True)
        changed = [buffer for buffer, first, second in pairs if differing(first, second).any()]
        if not changed:
            return []
        message = f"{changed[0].label} depends on memory that nothing wrote in this run"
        as_run = dataclasses.replace(program, schedule=self._filled_in(steps))
        found = find_unwritten(as_run, (), follow(as_run, self._options))
        if not found:
            advice = "fill what may stay unwritten, with nisa.memset"
            return [changed[0].site.finding("uninitialized-read", message, advice)]
        note = "; the indices, conditions or loop lengths of this run decide that"
        new = (each for each in found if _place(each) not in self._told)
        return [dataclasses.replace(each, message=each.message + note) for each in new]

    @functools.cached_property
    def _plain(self) -> Executable:
        return interpreted(without_prints(self.program), self._options, self._exactness)

    @functools.cached_property
    def _refilled(self) -> Executable:
        """With ones in never-written floats, and the complement of the usual bits in other never-written memory."""
        program = without_prints(self.program)
        first, _ = lifetimes(program.schedule)
        fills = collections.defaultdict(list)
        for buffer in self._exposed & first.keys():
            kind, instruction = buffer.dtype.kind, program.schedule[first[buffer]].instruction
            value, compute = (
                (1.0, float32) if kind == "float" else (0 if kind == "bool" else ~UNWRITTEN_INTEGER, uint32)
            )
            fills[first[buffer]].append(Map(instruction, buffer.whole(), 0, (value,), compute))
        schedule = [each for position, op in enumerate(program.schedule) for each in (*fills.get(position, ()), op)]
        return interpreted(with_schedule(program, schedule), skipping(self._options), self._exactness)


def _place(finding: Finding) -> Hashable:
    return finding.code, finding.file, finding.line, finding.levels


def _as_warnings(findings: list[Finding]) -> list[Finding]:
    return [dataclasses.replace(finding, severity="warning") for finding in findings]


def _shared_table(op: Op) -> Buffer | None:
    """What a gather or scatter indexes, if the cores share it and one of them writes it."""
    if type(op) is not Copy or op.index is None:
        return None
    table = (op.dst if op.src.index is None else op.src).storage
    return table if table.written and is_shared(table) else None


def _shared_tables(op: Op) -> list[Buffer]:
    """As `_shared_table`, for all the gathers and scatters that an invocation runs too."""
    if not isinstance(op, Invocation):
        return [table] if (table := _shared_table(op)) else []
    indexed = (buffer for buffer, bound in bound_parameters(op) if op.function.reach[bound.param].indexed)
    return [table for table in indexed if table.written and is_shared(table)]


def _has_index(conflict: Conflict) -> bool:
    uses = (conflict.first, conflict.second)
    in_calls = (bound.function.reach[bound.param].indexed for use in uses for _, bound in use.calls)
    return any(in_calls) or any(access.view.index for use in uses for access in use.accesses)


def _repeated_rows(steps: list[Executed]) -> dict[Buffer, tuple[Array, int]]:
    """For each table, in order, the rows that a single scatter names more than once; and how many rows it has."""
    found: dict[Buffer, tuple[Array, int]] = {}
    for op, seen in steps:
        if type(op) is Copy and op.dst.index and seen is not None and (rows := values.repeats_in(op, seen)).size:
            earlier, _ = found.get(op.dst.storage, (rows, 0))
            found[op.dst.storage] = np.union1d(earlier, rows), op.dst.index.limit
    return found


def _skipping(steps: list[Executed], rows: dict[Buffer, Array]) -> list[Executed]:
    """The steps with the indices of these rows put out of range."""

    def skipped(op: Op, seen: Array | None) -> Array | None:
        table = _shared_table(op)
        if seen is None or table is None or table not in rows:
            return seen
        return np.where(np.isin(seen, rows[table]), -1, seen.astype(np.int64))

    return [(op, skipped(op, seen)) for op, seen in steps] if rows else steps


def _orders_cores(op: Op) -> bool:
    return type(op) is Barrier or (type(op) is Copy and is_message(op.dst.storage))
