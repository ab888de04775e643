"""Holding what a target gave against what was expected, a row for each result."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from kernellang.comparing import blame
from kernellang.comparing.evaluation import Evaluations, Values
from kernellang.comparing.floats import narrow_type
from kernellang.comparing.gaps import Gap, differences, distance, flat_numbers
from kernellang.comparing.judge import Fault, Judge
from kernellang.comparing.reference import Reference, paired
from kernellang.comparing.subject import Outcome, Run, Subject
from kernellang.comparing.table import ONLY_NAN, Mismatch, Row
from kernellang.runtime.arrays import Array, dtype_of
from kernellang.runtime.compiled_model import CompiledModel


@dataclass(frozen=True)
class Rows:
    """Makes the rows of one subject, and gathers the `notes` that go under them."""

    subject: Subject
    rtol: float | None = None
    atol: float | None = None
    notes: dict[str, None] = field(default_factory=dict)

    def against_reference(self, run: Run, reference: Reference) -> list[Row]:
        evaluations = Evaluations(self.subject, run)
        rows = self._rows(run, evaluations, reference.expected, reference)
        if all(row.ok for row in rows) or (given := reference.as_given) is None:
            return rows
        if any(row.problem for row in rows):  # wider arguments have changed a shape, as in a view of their bits
            return self._rows(run, evaluations, given, reference)
        # A reference may also depend on its arguments' types by more than a last rounding, as with `finfo(x.dtype)`.
        wide, narrow = paired(run, reference.expected), paired(run, given)
        wrong = [name for name, row in zip(wide, rows, strict=True) if not row.ok]
        other = {name for name in wrong if _is_other(wide[name][1], narrow.get(name))}
        again = {row.name: row for row in self._rows(run, evaluations, given, None, other) if row.ok} if other else {}
        return [again.get(row.name, row) for row in rows]

    def against_run(self, run: Run, other: Run) -> list[Row]:
        return self._rows(run, Evaluations(self.subject, run), other, None)

    def _rows(
        self,
        run: Run,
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
        elif isinstance(expected, Run) and reference is None and only is None:
            faults = judge.against_target(wanted)
        else:
            faults = judge.against(wanted, reference)
        for name, fault in faults.items():
            if mismatch := self._mismatch(run, name, wanted[name], fault):
                rows[name] = dataclasses.replace(rows[name], mismatch=mismatch)
        self.notes.update(dict.fromkeys([*evaluations.notes, *judge.notes]))
        return list(rows.values())

    def _first_look(self, run: Run, name: str, got: Array | None, expected: Array | None) -> tuple[Row, bool]:
        """The row without a mismatch, and whether that is the last word."""
        row = Row(target=run.label, name=_label(run, name), rtol=self.rtol, atol=self.atol)
        if got is None or expected is None:
            ours = "the model" if isinstance(run.function, CompiledModel) else "the kernel"
            sides = ("the reference", ours) if got is None else (ours, "the reference")
            return dataclasses.replace(row, problem="{} gives it and {} does not".format(*sides)), True
        description = f"{dtype_of(got.dtype) or got.dtype}{list(got.shape)}"
        row = dataclasses.replace(row, description=description, size=got.size)
        if got.shape != expected.shape:
            problem = f"its shape is {got.shape}, and {expected.shape} was expected"
            return dataclasses.replace(row, problem=problem), True
        last_place = [dtype] if (dtype := narrow_type(expected)) and dtype is not narrow_type(got) else []
        count, largest = distance(got, expected, last_place)
        row = dataclasses.replace(row, max_error=largest)
        if not count and got.size and _is_all_nan(got):
            return dataclasses.replace(row, problem=ONLY_NAN), True
        return row, largest <= (self.atol or 0) or (not count and self.rtol is None)

    def _mismatch(self, run: Run, name: str, expected: Array, fault: Fault) -> Mismatch | None:
        got, gap = run.values[name], Gap(fault.index, np.zeros(len(fault.index)))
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
        if name not in run.origins or isinstance(run.function, CompiledModel):
            return mismatch
        launch, view = run.origins[name]
        if view.shape != got.shape:
            return mismatch
        writer, certain = blame.last_writer(launch.program, view, index)
        if writer is None:
            return dataclasses.replace(mismatch, certain=certain)
        where = writer.site
        return dataclasses.replace(mismatch, certain=certain, core=writer.core, file=where.file, line=where.line)


def _label(run: Run, name: str) -> str:
    """An ONNX model's results have names of their own."""
    if isinstance(run.function, CompiledModel) and run.function.by_name:
        return next((key for key in run.function.trace.result if name == f"result[{key!r}]"), name)
    return name


def _is_other(wide: Array | None, narrow: tuple[Array | None, Array | None] | None) -> bool:
    given = None if narrow is None else narrow[1]
    if wide is None or given is None or wide.shape != given.shape:
        return False
    return distance(wide, given, [dtype] if (dtype := narrow_type(given)) else []).apart > 0


def _is_all_nan(values: Array) -> bool:
    first = flat_numbers(values.reshape(-1)[:1], values)
    return bool(np.isnan(first).all() and np.isnan(flat_numbers(values, values)).all())


def _number(array: Array, place: int) -> float:
    return float(flat_numbers(array.reshape(-1)[place : place + 1], np.zeros(0)).real[0])
