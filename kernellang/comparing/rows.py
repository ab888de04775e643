"""Builds the rows of a comparison: each compares one result of a target with the expected one."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from kernellang.comparing import blame
from kernellang.comparing.evaluation import Evaluations, Values
from kernellang.comparing.floats import is_float, last_places, narrow_type
from kernellang.comparing.gaps import ResultGap, differences, distance, flat_numbers, is_finite, ordinary
from kernellang.comparing.judge import Judge, WrongElements
from kernellang.comparing.reference import Reference, paired
from kernellang.comparing.rounding import FINE, Single
from kernellang.comparing.subject import Outcome, Subject, TargetRun
from kernellang.comparing.table import ONLY_NAN, Mismatch, Row
from kernellang.targets.arrays import Array, dtype_of


@dataclass(frozen=True)
class RowBuilder:
    """Makes the rows of one subject, and gathers the `notes` that go under them."""

    subject: Subject
    rtol: float | None = None
    atol: float | None = None
    notes: dict[str, None] = field(default_factory=dict)

    def against_reference(self, run: TargetRun, reference: Reference) -> list[Row]:
        evaluations = Evaluations(self.subject, run)
        rows = self._rows(run, evaluations, reference.expected, reference)
        if any(row.problem for row in rows) and reference.as_given is not None:
            return self._rows(run, evaluations, reference.as_given, reference)  # as where it views its arguments' bits
        for is_as_given in (True, False):
            pairs = paired(run, reference.expected)
            wrong = {name: row for name, row in zip(pairs, rows, strict=True) if row.mismatch}
            wrong = {name: row for name, row in wrong.items() if is_as_given or _is_slight(row, pairs[name][1])}
            other = (reference.as_given if is_as_given else reference.in_float64) if wrong else None
            if other is not None:
                # A reference may depend on its arguments' types by more than a last rounding, as with `finfo(x.dtype)`,
                # or be less accurate in float32 than the kernel. A given `rtol` is for its result as it is, too.
                theirs = paired(run, other)
                names = {name for name in wrong if self.rtol is not None or _is_other(pairs[name][1], theirs.get(name))}
                again = {row.name: row for row in self._rows(run, evaluations, other, None, names) if row.ok}
                rows = [again.get(row.name, row) for row in rows]
        has_8_bits = any(each.itemsize == 1 for each in last_places(*self.subject.arrays))
        if reference.is_array and has_8_bits and any(row.mismatch for row in rows):
            self.notes["Expected values must come from 8-bit arguments as they are, not from before their cast."] = None
        return rows

    def against_run(self, run: TargetRun, other: TargetRun) -> list[Row]:
        return self._rows(run, Evaluations(self.subject, run), other, None)

    def _rows(
        self,
        run: TargetRun,
        evaluations: Evaluations,
        expected: Outcome,
        reference: Reference | None,
        only: set[str] | None = None,
    ) -> list[Row]:
        rows: dict[str, Row] = {}
        wanted: Values = {}
        for name, (got, value) in paired(run, expected).items():
            if only is None or name in only:
                rows[name], agrees = self._first_look(run, name, got, value)
                if value is not None and not agrees:
                    wanted[name] = value
        judge = Judge(run, evaluations)
        if self.rtol is not None:
            faults = judge.within(wanted, self.rtol, self.atol)
        elif isinstance(expected, TargetRun) and reference is None and only is None:
            faults = judge.against_target(wanted)
        else:
            faults = judge.against(wanted, reference)
            faults = self._again_in_float32(run, faults, wanted, reference)
        for name, fault in faults.items():
            if mismatch := self._mismatch(run, name, wanted[name], fault):
                rows[name] = dataclasses.replace(rows[name], mismatch=mismatch)
        self.notes.update(dict.fromkeys([*evaluations.notes, *judge.notes]))
        return list(rows.values())

    def _again_in_float32(
        self, run: TargetRun, faults: dict[str, WrongElements], wanted: Values, reference: Reference | None
    ) -> dict[str, WrongElements]:
        """Both sides may rest on float32's own rounding, as where a mask of -1e9 absorbs the scores of a whole row."""
        single, names = Evaluations(self.subject, run, Single), []
        for name, fault in faults.items():
            if _is_nearer(run.values[name], fault, wanted[name]) and _is_nearer(
                single.exact[name], fault, wanted[name]
            ):
                names.append(name)
        judge = Judge(run, single)
        again = judge.against({name: wanted[name] for name in names}, reference)
        self.notes.update(dict.fromkeys(judge.notes))
        return {name: fault for name, fault in faults.items() if name not in names} | again

    def _first_look(self, run: TargetRun, name: str, got: Array | None, expected: Array | None) -> tuple[Row, bool]:
        """The row without a mismatch, and whether that is the last word."""
        row = Row(target=run.label, name=_label(run, name), rtol=self.rtol, atol=self.atol)
        if got is None or expected is None:
            ours = "the model" if run.model is not None else "the kernel"
            sides = ("the reference", ours) if got is None else (ours, "the reference")
            return dataclasses.replace(row, problem="{} gives it and {} does not".format(*sides)), True
        description = f"{dtype_of(got.dtype) or got.dtype}{list(got.shape)}"
        row = dataclasses.replace(row, description=description, size=got.size)
        if got.shape != expected.shape:
            problem = f"its shape is {got.shape}, and {expected.shape} was expected"
            return dataclasses.replace(row, problem=problem), True
        last_place = [dtype for dtype in last_places(expected) if dtype is not narrow_type(got)]
        count, largest = distance(got, expected, last_place)
        row = dataclasses.replace(row, max_error=largest)
        if got.size and is_float(got) and not math.isinf(largest) and not is_finite(got):
            if not np.isfinite(got).any():
                return dataclasses.replace(row, problem=ONLY_NAN), True
            if 2 * np.count_nonzero(np.isnan(got)) > got.size:
                self.notes[f"Most of {row.name} is NaN on both sides, so few of its values were compared."] = None
        return row, largest <= (self.atol or 0) or (not count and self.rtol is None)

    def _mismatch(self, run: TargetRun, name: str, expected: Array, fault: WrongElements) -> Mismatch | None:
        got, gap = run.values[name], ResultGap(fault.index, np.zeros(len(fault.index)))
        if self.atol is not None:
            gap = gap.where(differences(gap.at(got), gap.at(expected)) > self.atol)
        if not len(gap):
            return None
        ours = fault.exact if fault.exact is not None and fault.cause == "algorithm" else got
        worst = int(gap.index[np.argmax(differences(gap.at(ours), gap.at(expected)))])
        index = tuple(map(int, np.unravel_index(worst, got.shape)))
        wrong = np.zeros(got.size, bool)
        wrong[gap.index] = True
        mismatch = Mismatch(
            cause=fault.cause,
            count=len(gap),
            ranges=blame.index_ranges(wrong.reshape(got.shape)),
            index=index,
            got=_number(got, worst),
            expected=_number(expected, worst),
            exact=None if fault.exact is None else _number(fault.exact, worst),
            certain=False,
        )
        if name not in run.origins or run.model is not None:
            return mismatch
        launch, view = run.origins[name]
        if view.shape != got.shape:
            return mismatch
        writer, certain = blame.last_writer(launch.program, view, index)
        if writer is None:
            return dataclasses.replace(mismatch, certain=certain)
        where = writer.site
        return dataclasses.replace(mismatch, certain=certain, core=writer.core, file=where.file, line=where.line)


def _label(run: TargetRun, name: str) -> str:
    """An ONNX model's results have names of their own."""
    if run.model is not None and run.model.convention.by_name:
        return next((key for key in run.model.trace.result if name == f"result[{key!r}]"), name)
    return name


def _is_other(wide: Array | None, narrow: tuple[Array | None, Array | None] | None) -> bool:
    given = None if narrow is None else narrow[1]
    if wide is None or given is None or wide.shape != given.shape:
        return False
    return distance(wide, given, last_places(given)).apart > 0


def _is_slight(row: Row, expected: Array | None) -> bool:
    """Whether the worst element is off by so little that a float32 reference may be the inexact side."""
    wrong = row.mismatch
    if wrong is None or wrong.exact is None or expected is None or wrong.cause != "algorithm":
        return False
    return abs(wrong.exact - wrong.expected) <= math.sqrt(FINE) * float(ordinary(expected).max(initial=0))


def _is_nearer(values: Array, fault: WrongElements, expected: Array) -> bool:
    """Whether these are far nearer to what was expected than the exact evaluation is, at most of the wrong elements."""
    if fault.cause != "algorithm" or fault.exact is None:
        return False
    gap = ResultGap(fault.index, np.zeros(len(fault.index)))
    gap = gap.thinned() if len(gap) > 4096 else gap
    ours, exact = (differences(gap.at(each), gap.at(expected)) for each in (values, fault.exact))
    return bool(np.mean(4 * ours < exact) > 0.5)


def _number(array: Array, place: int) -> float:
    return float(flat_numbers(array.reshape(-1)[place : place + 1], np.zeros(0)).real[0])
