"""`kl.compare`: a kernel on several targets, against a reference or against each other."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.ir.dtypes import float32
from kernellang.runtime.arrays import Array, dtype_of
from kernellang.runtime.compiled import Compiled
from kernellang.runtime.targets import Target, TargetLike
from kernellang.runtime.targets import target as find_target
from kernellang.tools import blame, tolerance
from kernellang.tools.comparison import Comparison, Mismatch, Row
from kernellang.tools.outcomes import Outcome, Run, Subject


@user_facing
def compare(
    f: Callable[..., Any],
    *args: Any,
    reference: Any = None,
    targets: Iterable[TargetLike] | TargetLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    target: TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Comparison:
    """Runs `f(*args, **kwargs)` on each target, on copies, and compares its results and the arguments it changes.

    `f` is a kernel, a compiled kernel, or a function that launches kernels. `reference` is a function of the same
    arguments (it may leave out trailing ones and keywords), or the expected result itself. Without one, the other
    side is the JAX lowering, which tests only that the targets agree.
    An element is wrong if it is off by more than `atol + rtol * abs(expected)`; NaN matches only NaN.
    """
    if targets is None or isinstance(targets, str | os.PathLike | Target):
        targets = [targets or find_target(target or (f.target if isinstance(f, Compiled) else None))]
    chosen = list(dict.fromkeys(map(find_target, targets)))
    if not chosen:
        refuse("bad-machine", "targets is empty", "name at least one, or leave it out")
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not (isinstance(limit, numbers.Real) and limit >= 0):
            refuse("bad-option", f"{name} is {limit!r}", "give a number that is not negative, or leave it out")
    subject = Subject(f, args, dict(kwargs or {}))
    judge, runs = _Judge(subject.originals, rtol, atol), [subject.run(each) for each in chosen]
    if reference is None:
        pairs = _pair_with_jax(subject, runs)
        against = "the JAX lowering. No reference was given, so this tests only that the targets agree"
        rows = [row for pair in pairs for row in judge.rows(*pair)]
    else:
        pairs, expected = list(itertools.combinations(runs, 2)), subject.expected(reference)
        against = getattr(reference, "__name__", "the reference").replace("<lambda>", "the reference")
        rows = [row for run in runs for row in judge.rows(run, expected)]
    if not rows:
        problem = "the kernel returns no tensor and changes no argument, so there is nothing to compare"
        rows = [Row(target=run.target.name, name="result", problem=problem) for run in runs]
    suspects = [] if all(row.ok for row in rows) else [pair for pair in pairs if pair[0].replay]
    parted = next((pair for pair in suspects if any(row.mismatch for row in judge.rows(*pair))), None)
    return Comparison(
        title=f"{subject.name} against {against}",
        rows=rows,
        _find_parting=lambda: judge.parting(*parted) if parted else None,
        _parting_is_cheap=not (parted and parted[0].replay and len(blame.windows(parted[0].replay[0])) > 1),
    )


def _pair_with_jax(subject: Subject, runs: list[Run]) -> list[tuple[Run, Run]]:
    """The jax target cannot vouch for itself: if it is the only one, trn3 with enough cores stands against it."""
    lowered = {run.target.machine.precise: run for run in reversed(runs) if run.target.machine.takes_jax}
    others = [run for run in runs if not run.target.machine.takes_jax]
    if not others:
        for precise, run in lowered.items():
            cores = {"logical_cores": run.cores} if run.cores > find_target("trn3").machine.max_cores else {}
            others.append(subject.run(find_target("trn3", **cores, **_rounding(precise))))
    for precise in {run.target.machine.precise for run in others} - lowered.keys():
        lowered[precise] = subject.run(find_target("jax", **_rounding(precise)))
    return [(run, lowered[run.target.machine.precise]) for run in others]


def _rounding(precise: bool) -> dict[str, Any]:
    return {} if precise else {"precise": False}


@dataclass(frozen=True)
class _Judge:
    originals: dict[str, Array]
    rtol: float | None
    atol: float | None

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
            sides = ("the reference", "the kernel") if got is None else ("the kernel", "the reference")
            return Row(target=run.target.name, name=name, problem="{} gives it and {} does not".format(*sides))
        dtype = dtype_of(got.dtype)
        row = Row(
            target=run.target.name, name=name, description=f"{dtype or got.dtype}{list(got.shape)}", size=got.size
        )
        if got.shape != expected.shape:
            return dataclasses.replace(row, problem=f"its shape is {got.shape}, and {expected.shape} was expected")
        is_float = got.dtype.kind == "f" or (dtype is not None and dtype.kind == "float")
        rtol = self.rtol
        if rtol is None:
            of_types = tolerance.relative((dtype, dtype_of(expected.dtype), float32), run.target)
            rtol = max(of_types, run.rtols[name]) if is_float else 0.0
        got, expected = _as_numbers(got), _as_numbers(expected)
        allowed = tolerance.choose(expected, rtol, self.atol)
        errors, wrong = tolerance.excess(got, expected, allowed)
        row = dataclasses.replace(row, max_error=float(errors.max(initial=0)), rtol=allowed.rtol, atol=allowed.atol)
        if not wrong.any():
            return row
        index = tolerance.worst(errors, wrong)
        mismatch = Mismatch(
            count=int(wrong.sum()),
            ranges=blame.index_ranges(wrong),
            index=index,
            got=float(got[index]),
            expected=float(expected[index]),
        )
        writer, certain = blame.last_writer(*run.origins[name], index) if name in run.origins else (None, False)
        place = {} if writer is None else {"core": writer.core, "file": writer.site.file, "line": writer.site.line}
        return dataclasses.replace(row, mismatch=dataclasses.replace(mismatch, certain=certain, **place))  # type: ignore[arg-type]

    def parting(self, run: Run, other: Run) -> blame.Parting | None:
        assert run.replay is not None
        rtol = min(row.rtol or 0.0 for row in self.rows(run, other) if row.mismatch)
        return blame.first_parting(*run.replay, (run.target, other.target), rtol)


def _as_numbers(array: Array) -> Array:
    return (array[array.dtype.names[0]] if array.dtype.names else array).astype(np.float64)
