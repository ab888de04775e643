"""`kl.compare`: a kernel on several targets, against a reference or against each other."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang.callsite import refuse, without_our_frames
from kernellang.errors import KernelError
from kernellang.ir.dtypes import DType, float32
from kernellang.ir.memory import View
from kernellang.ir.program import Program
from kernellang.runtime import arrays, launch
from kernellang.runtime.arrays import Array
from kernellang.runtime.targets import Target, TargetLike
from kernellang.runtime.targets import target as find_target
from kernellang.tools import blame, tolerance
from kernellang.tools.comparison import Comparison, Mismatch, Row
from kernellang.tracing.call import Call
from kernellang.tracing.kernel import as_call
from kernellang.tracing.trees import replace_leaves


@dataclass(frozen=True)
class _Outcome:
    """What one side produced, by name: its results, and those of its arguments that it changed."""

    results: dict[str, Array]
    changed: dict[str, Array]


@dataclass(frozen=True)
class _Run(_Outcome):
    target: Target
    program: Program
    views: dict[str, View]
    rounded: set[DType]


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

    `reference` is a function of the same arguments (it may leave out trailing ones and keywords), or the expected
    result itself. Without one, the other side is the JAX lowering, which tests only that the targets agree.
    An element is wrong if it is off by more than `atol + rtol * abs(expected)`; NaN matches only NaN.
    """
    try:
        with find_target(target) as current:
            if targets is None or isinstance(targets, str | os.PathLike | Target):
                targets = [targets or current]
            chosen = list(dict.fromkeys(map(find_target, targets)))
            if not chosen:
                refuse("bad-machine", "targets is empty", "name at least one, or leave it out")
            return _Comparer(as_call(f, args, kwargs), rtol, atol).compare(reference, chosen)
    except KernelError as error:
        without_our_frames(error)
        raise


class _Comparer:
    def __init__(self, call: Call, rtol: float | None, atol: float | None) -> None:
        if {"shape", "tracer"} & set(call.kinds):
            refuse("bad-argument", "kl.compare needs values, not shapes or JAX tracers", "pass real arrays")
        self.call = call
        self.rtol = rtol
        self.atol = atol
        self.names = [f"argument {name}" for name, _, _ in call.signatures()]
        self.originals = {
            name: arrays.to_numpy(array).copy() for name, array in zip(self.names, call.arrays, strict=True)
        }

    def compare(self, reference: Any, chosen: list[Target]) -> Comparison:
        runs = [self._run(each) for each in chosen]
        if reference is not None:
            expected = self._expected(reference)
            against = getattr(reference, "__name__", "the reference")
            rows = [row for run in runs for row in self._rows(run, expected)]
            pairs = list(itertools.combinations(runs, 2))
        else:
            pairs = self._pair_with_jax(runs)
            against = "the JAX lowering. No reference was given, so this tests only that the targets agree"
            rows = [row for run, other in pairs for row in self._rows(run, other)]
        if not rows:
            problem = "the kernel returns no tensor and changes no argument, so there is nothing to compare"
            rows = [Row(target=run.target.name, name="result", problem=problem) for run in runs]
        suspects = pairs if not all(row.ok for row in rows) else ()
        parted = next((pair for pair in suspects if not all(row.ok for row in self._rows(*pair))), None)
        launched = runs[0].program.name + ("" if self.call.grid is None else f"[{self.call.grid}]")
        return Comparison(
            title=f"{launched} against {against}",
            rows=rows,
            _find_parting=lambda: self._parting(*parted) if parted else None,
            _parting_is_cheap=parted is None or len(blame.windows(parted[0].program)) == 1,
        )

    def _pair_with_jax(self, runs: list[_Run]) -> list[tuple[_Run, _Run]]:
        """The jax target cannot vouch for itself: if it is the only one, trn3 with as many cores stands against it."""
        lowered = {run.target.machine.precise: run for run in reversed(runs) if run.target.machine.takes_jax}
        others = [run for run in runs if not run.target.machine.takes_jax]
        for precise in lowered if not others else ():
            changes = {"logical_cores": self.call.grid} if (self.call.grid or 1) > 2 else {}
            others.append(self._run(find_target("trn3", **changes, **({} if precise else {"precise": False}))))
        for run in others:
            precise = run.target.machine.precise
            if precise not in lowered:
                lowered[precise] = self._run(find_target("jax") if precise else find_target("jax", precise=False))
        return [(run, lowered[run.target.machine.precise]) for run in others]

    def _on_copies(self) -> tuple[list[Any], list[Any], dict[str, Any]]:
        copies = list(map(_copy, self.call.arrays))
        return (copies, *self.call.substitute(lambda number, name: copies[number]))

    def _changed(self, copies: list[Any]) -> dict[str, Array]:
        now = dict(zip(self.names, map(arrays.to_numpy, copies), strict=True))
        return {name: array for name, array in now.items() if array.tobytes() != self.originals[name].tobytes()}

    def _run(self, target: Target) -> _Run:
        copies, args, kwargs = self._on_copies()
        with target:
            result, trace = launch.run(Call(self.call.function, self.call.grid, tuple(args), kwargs))
        program, results = trace.program, _by_name(result)
        views = dict(zip(results, program.returned, strict=True))
        changed = {}
        for name, buffer, array in zip(self.names, program.arguments, copies, strict=True):
            views[name] = buffer.whole()
            if buffer.written and arrays.is_mutable_array(array):
                changed[name] = arrays.to_numpy(array)
        rounded = tolerance.rounded_types(program) if target.machine.precise else set()
        return _Run(results, changed, target, program, views, rounded)

    def _expected(self, reference: Any) -> _Outcome:
        if not callable(reference):
            return _Outcome(_by_name(reference), {})
        copies, args, kwargs = self._on_copies()
        args, kwargs = _taken_by(reference, args, kwargs)
        return _Outcome(_by_name(reference(*args, **kwargs)), self._changed(copies))

    def _rows(self, run: _Run, expected: _Outcome) -> list[Row]:
        wanted, returned = expected.results, self._returned_arguments(run)
        if len(run.results) == len(wanted) == 1:  # a tuple of one tensor matches a tensor
            wanted = dict(zip(run.results, wanted.values(), strict=True))
        if not wanted and expected.changed:  # a reference that works in place need not return anything
            wanted = {name: expected.changed[source] for name, source in returned.items() if source in expected.changed}
        rows = [self._row(run, name, run.results.get(name), wanted.get(name)) for name in {**run.results, **wanted}]
        covered = set(returned.values()) - set(expected.changed)
        for name in {**run.changed, **expected.changed}:
            if name not in covered:
                original = self.originals[name]
                rows.append(self._row(run, name, run.changed.get(name, original), expected.changed.get(name, original)))
        return rows

    def _returned_arguments(self, run: _Run) -> dict[str, str]:
        """The results that are whole arguments. A pure reference returns their new values, and changes nothing."""
        names = dict(zip(run.program.arguments, self.names, strict=True))
        views = {name: run.views[name] for name in run.results}
        return {
            name: names[view.storage]
            for name, view in views.items()
            if view.storage in names and view.size == view.storage.size
        }

    def _row(self, run: _Run, name: str, got: Array | None, expected: Array | None) -> Row:
        if got is None or expected is None:
            sides = ("the reference", "the kernel") if got is None else ("the kernel", "the reference")
            return Row(target=run.target.name, name=name, problem="{} gives it and {} does not".format(*sides))
        view = run.views[name]
        row = Row(target=run.target.name, name=name, description=f"{view.dtype}{list(got.shape)}", size=got.size)
        if got.shape != expected.shape:
            return dataclasses.replace(row, problem=f"its shape is {got.shape}, and {expected.shape} was expected")
        types = (
            (view.dtype, arrays.dtype_of(expected.dtype), float32, *run.rounded) if view.dtype.kind == "float" else ()
        )
        got, expected = _as_numbers(got), _as_numbers(expected)
        allowed = tolerance.choose(expected, types, self.rtol, self.atol)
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
        writer, certain = blame.last_writer(run.program, view, index)
        if writer is not None:
            site = writer.site
            mismatch = dataclasses.replace(mismatch, core=writer.core, file=site.file, line=site.line, certain=certain)
        return dataclasses.replace(row, mismatch=mismatch)

    def _parting(self, run: _Run, other: _Run) -> blame.Parting | None:
        given = zip(self.originals.values(), run.program.arguments, strict=True)
        inputs = [arrays.to_carrier(array, buffer.dtype) for array, buffer in given]
        rtol = min((row.rtol for row in self._rows(run, other) if row.mismatch and row.rtol is not None), default=0.0)
        return blame.first_parting(run.program, inputs, (run.target, other.target), rtol)


def _copy(array: Any) -> Any:
    kind = arrays.kind_of(array)
    return np.array(array) if kind == "numpy" else array.detach().clone() if kind == "torch" else array


def _by_name(result: Any) -> dict[str, Array]:
    found: dict[str, Array] = {}

    def note(value: Any, path: str) -> Array | None:
        return None if arrays.kind_of(value) is None else found.setdefault(path, arrays.to_numpy(value))

    replace_leaves(result, "result", note)
    return found


def _as_numbers(array: Array) -> Array:
    return (array[array.dtype.names[0]] if array.dtype.names else array).astype(np.float64)


def _taken_by(
    function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments without the constants, such as tile sizes, that the function has no parameter for."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a ufunc or another function written in C
        return args, {}
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        room = kinds.count(inspect.Parameter.POSITIONAL_ONLY) + kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
        args = args[:room]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {each.name: kwargs[each.name] for each in parameters if each.name in kwargs}
    return args, kwargs
