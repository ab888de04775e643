"""Holding what a target gave against what was expected, a row for each result."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from kernellang.ir.dtypes import float32
from kernellang.runtime.arrays import Array, dtype_of
from kernellang.tools import blame, noise, tolerance
from kernellang.tools.comparison import Mismatch, Row
from kernellang.tools.outcomes import Outcome, Run


@dataclass(frozen=True)
class Judge:
    originals: dict[str, Array]
    rtol: float | None
    atol: float | None
    subject: str = "the kernel"

    def rows(self, run: Run, expected: Outcome) -> list[Row]:
        wanted, changed = expected.results, expected.changed
        if len(run.results) == len(wanted) == 1:  # a tuple of one tensor matches a tensor
            wanted = dict(zip(run.results, wanted.values(), strict=True))
        elif not run.results and len(wanted) == len(run.changed):  # it returns what the kernel writes in place
            wanted, changed = {}, changed | dict(zip(run.changed, wanted.values(), strict=True))
        elif not wanted:  # it works in place, on what the kernel also returns
            wanted = {name: changed[source] for name, source in run.returned.items() if source in changed}
        rows = [self._row(run, name, run.results.get(name), wanted.get(name)) for name in run.results | wanted]
        for name in run.changed | changed:
            # A pure reference gives a returned argument's new value, and leaves its own copy alone.
            if name in changed or name not in run.returned.values():
                before = self.originals[name]
                rows.append(self._row(run, name, run.changed.get(name, before), changed.get(name, before)))
        return rows

    def _row(self, run: Run, name: str, got: Array | None, expected: Array | None) -> Row:
        if got is None or expected is None:
            sides = ("the reference", self.subject) if got is None else (self.subject, "the reference")
            return Row(target=run.target.name, name=name, problem="{} gives it and {} does not".format(*sides))
        dtype = dtype_of(got.dtype)
        row = Row(
            target=run.target.name, name=name, description=f"{dtype or got.dtype}{list(got.shape)}", size=got.size
        )
        if got.shape != expected.shape:
            return dataclasses.replace(row, problem=f"its shape is {got.shape}, and {expected.shape} was expected")
        rtol = self.rtol
        if rtol is None:
            of_types = tolerance.relative((dtype, dtype_of(expected.dtype), float32), run.target)
            rtol = max(of_types, run.rtols[name]) if tolerance.is_float(got) else 0.0
        got, expected = _as_numbers(got), _as_numbers(expected)
        strays = self.rtol is None and name in run.of_largest and tolerance.close_as_a_whole(got, expected, rtol)
        allowed = tolerance.choose(expected, rtol, self.atol, run.of_largest[name] if strays else 0.0)
        errors, wrong = tolerance.excess(got, expected, allowed)
        if wrong.any() and self.rtol is None and self.atol is None and run.rtols[name] >= noise.COARSE:
            allowed = tolerance.with_noise(allowed, run.noise().get(name, 0.0), got, expected)
            errors, wrong = tolerance.excess(got, expected, allowed)
        row = dataclasses.replace(row, max_error=float(errors.max(initial=0)), rtol=allowed.rtol, atol=allowed.atol)
        if not wrong.any():
            return row
        index = tolerance.worst(errors, wrong)
        writer, certain = blame.last_writer(*run.origins[name], index) if name in run.origins else (None, False)
        mismatch = Mismatch(
            count=int(wrong.sum()),
            ranges=blame.index_ranges(wrong),
            index=index,
            got=float(got[index]),
            expected=float(expected[index]),
            certain=certain,
        )
        if writer is not None:
            mismatch = dataclasses.replace(mismatch, core=writer.core, file=writer.site.file, line=writer.site.line)
        return dataclasses.replace(row, mismatch=mismatch)

    def parting(self, run: Run, other: Run) -> blame.Parting | None:
        assert run.replay is not None
        rtol = min(row.rtol or 0.0 for row in self.rows(run, other) if row.mismatch)
        return blame.first_parting(*run.replay, (run.target, other.target), rtol)


def _as_numbers(array: Array) -> Array:
    return (array[array.dtype.names[0]] if array.dtype.names else array).astype(np.float64)
