"""The checks that look at values while a kernel runs. They put `Print` operations around what they watch,

    y = exp(x)    ->    print x; y = exp(x); print y

so they work on every target, and report when the run is over. Unless one is asked for, only scatter-adds are watched.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kernellang.checks import values
from kernellang.checks.flow import Flow
from kernellang.checks.footprints import Array
from kernellang.checks.races import find_races, indexed_in
from kernellang.checks.settle import indices_of, resolved
from kernellang.checks.timeline import Timeline
from kernellang.checks.unwritten import find_unwritten
from kernellang.codes import WATCHED
from kernellang.errors import Finding
from kernellang.ir.dtypes import float32
from kernellang.ir.memory import Index, View
from kernellang.ir.ops import Copy, Loop, Map, Op, Print, scratch, walk
from kernellang.ir.program import Program
from kernellang.runtime.arrays import kind_of
from kernellang.runtime.machine import Executable, Machine
from kernellang.runtime.options import Options


def compile_watched(machine: Machine, program: Program, options: Options) -> Executable:
    codes = [code for code in WATCHED if options.level(code) != "off"]
    indexed: set[Op] = set()
    if len(program.cores) > 1 and options.level("race") in ("error", "warn"):
        timeline = Timeline(program.schedule, len(program.cores))
        indexed = indexed_in(timeline, list(timeline.conflicts()))
        codes += ["race"] * bool(indexed)
    if "nan" in codes:  # a NaN can also come from a row that no scatter happened to write
        indexed |= {op for op in walk(program.schedule) if type(op) is Copy and op.index}
    if not codes and not any(map(values.is_scatter_add, walk(program.schedule))):
        return machine.compile(program, options)
    return _Watched(machine, program, options, codes, indexed)


class _Watched:
    """`indexed` are the gathers and scatters whose real indices the checks of the whole trace are given afterwards."""

    def __init__(
        self, machine: Machine, program: Program, options: Options, codes: list[str], indexed: set[Op]
    ) -> None:
        self._program = program
        self._options = options
        self._codes = codes
        self._indexed = indexed
        self._garbage = Flow(program, program.schedule).results if set(codes) & set(WATCHED) else {}
        self._lock = threading.Lock()
        self._inputs: Sequence[Array] = ()
        self._found: dict[Hashable, Finding] = {}
        self._events: list[Sequence[Array]] = []
        self._known = set(map(_lines, self._faults(None))) if indexed else set()
        watched = dataclasses.replace(program, schedule=self._instrumented(program.schedule))
        self._watched = functools.cache(lambda: machine.compile(watched, options))
        self._unwatched = functools.cache(lambda: machine.compile(program, options))

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if any(kind_of(array) == "tracer" for array in inputs):
            if self._codes:
                listed = ", ".join(self._codes)
                message = f"under JAX tracers the kernel runs later, so its values are not watched for: {listed}"
                advice = "call it once on arrays, outside jax.jit, grad and vmap"
                self._options.report(self._program.site.finding("unsupported", message, advice, severity="warning"))
            return self._unwatched()(inputs)
        with self._lock:
            self._found, self._events = {}, []
            try:
                outputs = self._watched()(inputs)
                for output in outputs:
                    np.asarray(output)  # waits for a target that runs in the background
            finally:  # a NaN can be the cause of the fault that ended the run
                for finding in self._found.values():
                    self._options.report(finding)
            if self._indexed:
                for finding in self._faults(self._executed(self._program.schedule, self._events[::-1])):
                    if _lines(finding) not in self._known:
                        self._options.report(finding)
        return outputs

    def _faults(self, executed: list[Op] | None) -> list[Finding]:
        program = self._program
        findings = [finding for _, finding in find_races(program, executed)] if "race" in self._codes else []
        if "nan" in self._codes:
            findings += find_unwritten(
                program if executed is None else dataclasses.replace(program, schedule=executed), ()
            )
        return findings

    def _instrumented(self, body: list[Op]) -> list[Op]:
        result: list[Op] = []
        for op in body:
            if type(op) is Loop:
                marks = [Print(op.instruction, op.conditions, self._note)] * bool(self._indexed)
                result += [*marks, dataclasses.replace(op, body=self._instrumented(op.body) + marks)]
                continue
            if type(op) is Copy and op in self._indexed:
                result.append(Print(op.instruction, (indices_of(op),), self._note))
            if type(op) is Copy and values.is_scatter_add(op):
                result.append(Print(op.instruction, (indices_of(op),), functools.partial(self._test_repeats, op)))
            if "out-of-domain" in self._codes and type(op) is Map and values.has_domain(op):
                assert isinstance(op.expr, tuple)
                argument = scratch(op.instruction, op.dst.shape)
                result.append(Map(op.instruction, argument, op.expr[1], op.operands, float32))
                result.append(Print(op.instruction, (argument,), functools.partial(self._test_domain, op)))
            nan = "nan" in self._codes and values.may_make_nan(op)
            bits = "precision-loss" in self._codes and values.may_lose_bits(op)
            result += self._surrounded(op, nan, bits) if nan or bits else [op]
        return result

    def _surrounded(self, op: Op, nan: bool, bits: bool) -> list[Op]:
        instruction, test = op.instruction, functools.partial(self._test_result, op, nan, bits)
        if type(op) is not Copy or (_is_plain(op.src) and _is_plain(op.dst)):
            keep = [Print(instruction, tuple(op.reads()), self._keep)] if op.reads() else []
            return [*keep, op, Print(instruction, tuple(op.writes()), test)]
        # Only a copy can take these views, so the conversion is done once more between plain buffers.
        src, index = op.src, op.src.index
        if index is not None:
            skipping = Index(index.values, index.scale, index.limit, skip=True)
            src = View(src.storage, src.dtype, src.shape, src.strides, src.offset, skipping)
        before, after = (scratch(op.instruction, src.shape, dtype=view.dtype) for view in (src, op.dst))
        return [
            Copy(instruction, before, src),
            Copy(instruction, after, before),
            Print(instruction, (before,), self._keep),
            Print(instruction, (after,), test),
            op,
        ]

    def _keep(self, inputs: Sequence[Array]) -> None:
        self._inputs = inputs

    def _padding(self, op: Op) -> Array:
        mask = self._garbage.get(op)
        return np.array(False) if mask is None else np.asarray(mask.labels.any(axis=-1))

    def _test_result(self, op: Op, nan: bool, bits: bool, result: Sequence[Array]) -> None:
        site = op.instruction.site
        line = ("precision-loss", id(site.code), site.offset)
        with np.errstate(all="ignore"):
            if nan and "nan" not in self._found:
                self._record("nan", values.made_nan(op, self._inputs, result[0], self._padding(op)))
            if bits and line not in self._found:
                self._record(line, values.lost_bits(op, self._inputs, result[0], self._padding(op)))

    def _test_domain(self, op: Op, argument: Sequence[Array]) -> None:
        line = ("out-of-domain", id(op.instruction.site.code), op.instruction.site.offset)
        if line not in self._found:
            self._record(line, values.left_domain(op, argument[0], self._padding(op)))

    def _test_repeats(self, op: Copy, indices: Sequence[Array]) -> None:
        self._record(("repeat", op.instruction.site), values.repeated_index(op, indices[0]))

    def _record(self, key: Hashable, finding: Finding | None) -> None:
        if finding is not None:
            self._found[key] = finding

    def _note(self, arrays: Sequence[Array]) -> None:
        self._events.append(arrays)

    def _executed(self, body: list[Op], events: list[Sequence[Array]]) -> list[Op]:
        """The operations as the run took them, with its indices filled in. `events` is used up from its end."""
        result: list[Op] = []
        for op in body:
            if type(op) is Loop:
                while events.pop()[0].item():
                    result += self._executed(op.body, events)
            elif type(op) is Copy and op in self._indexed:
                result += resolved(op, events.pop()[0])
            else:
                result.append(op)
        return result


def _is_plain(view: View) -> bool:
    return view.index is None and view.dtype is view.storage.dtype


def _lines(finding: Finding) -> Hashable:
    return frozenset([(finding.file, finding.line), *((note.file, note.line) for note in finding.notes)])
