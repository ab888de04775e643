"""`kl.autotune`: the constants with which a kernel is fastest in modelled time, and still right."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.errors import KernelError, KernelWarning
from kernellang.runtime import arrays, targets
from kernellang.tools.compare import compare
from kernellang.tools.compilation import profile
from kernellang.tracing.kernel import Kernel, as_call
from kernellang.tracing.trees import named_arrays, replace_leaves
from kernellang.tuning.grid import failure_text, points_of, progress_bar, table_text

_WITNESSES = 5


@dataclasses.dataclass
class Trial:
    """One candidate. `seconds` is modelled, and `problem` says why it was dropped."""

    values: dict[str, Any]
    seconds: float | None = None
    problem: str | None = None


class TunedKernel(Kernel):
    """The kernel with `best` as its defaults. `trials` has every candidate, the fastest first; `str()` lists them."""

    def __init__(self, kernel: Kernel, given: Mapping[str, Any], best: Trial, trials: list[Trial], check: str) -> None:
        filled: Any = functools.partial(kernel.func, **{**given, **best.values})
        filled.__signature__ = inspect.signature(filled)
        super().__init__(functools.update_wrapper(filled, kernel.func, updated=()), kernel.grid)
        self.best, self.seconds, self.trials, self._check = best.values, best.seconds, trials, check

    def __str__(self) -> str:
        rows = [[*self.best, "modelled time", ""]]
        for trial in self.trials:
            time = "" if trial.seconds is None else f"{trial.seconds * 1e6:,.2f} us"
            remark = "chosen" if trial.values is self.best else trial.problem or ""
            rows.append([*map(repr, trial.values.values()), time, remark])
        return f"{table_text(rows)}\nThe chosen one agrees with {self._check}."


@user_facing
def autotune(
    kernel: Callable[..., Any],
    space: Mapping[str, Sequence[Any]],
    *args: Any,
    reference: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    target: targets.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> TunedKernel:
    """Tries each combination in `space`, which maps the kernel's keywords to candidates, and gives the fastest kernel.

    A candidate is dropped if it raises or fails a check, or if its values differ from `reference` (as for
    `kl.compare`). Without a reference, the values on which most of a few candidates agree are taken as right.
    Shapes in place of arrays are filled with seeded random numbers for this.
    """
    call = as_call(kernel, args, kwargs)
    trials = [Trial(values) for values in points_of(space, "space")]
    plain = Kernel(call.function, call.grid)
    try:
        inspect.signature(call.function).bind(*call.args, **{**call.kwargs, **trials[0].values})
    except TypeError as problem:
        mismatch = str(problem)
    else:
        with targets.target(target):
            return _search(plain, call.args, call.kwargs, trials, reference, {"rtol": rtol, "atol": atol})
    refuse("bad-option", f"the space and the arguments do not fit the kernel: {mismatch}", "name its keywords in space")


def _search(
    kernel: Kernel,
    args: tuple[Any, ...],
    given: dict[str, Any],
    trials: list[Trial],
    reference: Any,
    limits: Mapping[str, Any],
) -> TunedKernel:
    with warnings.catch_warnings(), progress_bar("tuning", len(trials)) as advance:
        warnings.simplefilter("ignore", KernelWarning)  # a spill costs modelled time, and the winner's shows at launch
        errors = []
        for trial in trials:
            errors.append(_time(trial, kernel, args, given))
            advance()
        if all(errors):
            _refuse_all(trials, errors[0])
        trials.sort(key=lambda trial: np.inf if trial.seconds is None else trial.seconds)
        rng = np.random.default_rng(0)
        filled, keywords = replace_leaves((args, given), "", lambda leaf, _: _filled(leaf, rng))
        judge = _Judge(kernel, filled, keywords, limits)
        check = "the reference"
        if reference is None:
            reference, check = judge.majority([trial for trial in trials if trial.problem is None])
        for trial in trials:
            trial.problem = trial.problem or judge.difference(trial, reference)
            if trial.problem is None:
                break
        else:
            _refuse_all(trials, None)
    constants = {name: value for name, value in given.items() if not named_arrays(value, name)}
    return TunedKernel(kernel, constants, trial, trials, check)


def _time(trial: Trial, kernel: Kernel, args: tuple[Any, ...], given: Mapping[str, Any]) -> Exception | None:
    try:
        cost = profile(kernel, *args, kwargs={**given, **trial.values})
    except Exception as problem:  # a kernel's own assertion rules a candidate out too
        trial.problem = failure_text(problem)
        return problem
    if cost.seconds is None:
        refuse("unsupported", f"{cost.target} has no timing model to tune by", 'give a target such as "trn3"')
    trial.seconds = cost.seconds
    return None


def _refuse_all(trials: Sequence[Trial], first: Exception | None) -> None:
    message = f"none of the {len(trials)} candidates works; {trials[0].values} gives {trials[0].problem}"
    if isinstance(first, KernelError):
        raise KernelError(dataclasses.replace(first.finding, message=message))
    refuse("bad-option", message, "launch the kernel with those values to see the whole error")


def _filled(leaf: Any, rng: np.random.Generator) -> Any:
    """Integers may be indices, so they are 0 or 1."""
    if arrays.kind_of(leaf) != "shape":
        return leaf if arrays.kind_of(leaf) else None
    dtype = arrays.dtype_of(leaf.dtype)
    assert dtype is not None
    drawn = rng.standard_normal(leaf.shape, np.float32) if dtype.kind == "float" else rng.integers(2, size=leaf.shape)
    return drawn.astype(dtype.numpy).view(dtype.host)


class _Judge:
    def __init__(self, kernel: Kernel, args: tuple[Any, ...], given: dict[str, Any], limits: Mapping[str, Any]) -> None:
        self._kernel, self._args, self._given, self._limits = kernel, args, given, limits
        self._known: dict[tuple[int, int], str | None] = {}

    def difference(self, trial: Trial, reference: Any) -> str | None:
        """Why the candidate's values are not those of the reference, which may be another trial."""
        key = (id(trial), id(reference))
        if key not in self._known:
            self._known[key] = self._compare(trial, self._as_function(reference))
        return self._known[key]

    def _as_function(self, reference: Any) -> Any:
        if not isinstance(reference, Trial):
            return reference
        return lambda *args, **keywords: self._kernel(*args, **keywords | reference.values)

    def _compare(self, trial: Trial, reference: Any) -> str | None:
        keywords = self._given | trial.values
        try:
            found = compare(self._kernel, *self._args, reference=reference, kwargs=keywords, **self._limits)
        except KernelError as error:
            return failure_text(error)
        return next((f"wrong values: {row.diagnosis()[0]}" for row in found.rows if not row.ok), None)

    def majority(self, trials: Sequence[Trial]) -> tuple[Trial, str]:
        """Of a few candidates from the slowest to the fastest, one that agrees with more than half of them."""
        places = np.unique(np.linspace(0, len(trials) - 1, _WITNESSES).round().astype(int))
        witnesses = [trials[place] for place in places[::-1]]
        if len(witnesses) == 1:
            return witnesses[0], "no other: it alone passed the checks, and there is no reference"
        for chosen in witnesses:
            agreeing = 1
            for other in witnesses:
                agreeing += other is not chosen and self.difference(other, chosen) is None
                if 2 * agreeing > len(witnesses):
                    return chosen, "most of the other candidates that were run; there is no reference"
        listed = " and ".join(str(each.values) for each in witnesses)
        refuse("bad-result", f"the candidates {listed} give different values", "say which are right with reference=")
