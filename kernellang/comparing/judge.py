"""Two questions about each result: is the algorithm right, and is the target's result that algorithm plus rounding?

docs/debugging.md gives the rules in words.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from kernellang.comparing.evaluation import Evaluations, Values, is_interpreted
from kernellang.comparing.floats import is_float, narrow_type
from kernellang.comparing.gaps import (
    MARGIN,
    Gap,
    differences,
    distance,
    explain,
    flat_numbers,
    is_finite,
    is_minor,
    norm,
    slack,
)
from kernellang.comparing.reference import Reference
from kernellang.comparing.reference_noise import ReferenceNoise
from kernellang.comparing.rounding import FINE
from kernellang.comparing.subject import Run
from kernellang.comparing.table import Cause
from kernellang.ir.dtypes import DType
from kernellang.runtime.arrays import Array

_LARGE = 1 << 16  # elements
_NEAR_TIE = 8  # roundings of the inputs within which an integer result may tip
_BACKWARD_ERROR = 8  # roundings of the inputs that a large error must be worth, to be the problem's and not the code's


@dataclass(frozen=True)
class Fault:
    """The wrong elements of one result. `exact` is the evaluation that was held against the reference."""

    cause: Cause
    index: Array
    exact: Array | None = None


class Judge:
    """Judges one run. `notes` says where a result was held to less than float32's precision, and why."""

    def __init__(self, run: Run, evaluations: Evaluations) -> None:
        self._run, self._evaluations, self._got = run, evaluations, run.values
        self.notes: list[str] = []

    def within(self, wanted: Values, rtol: float, atol: float | None) -> dict[str, Fault]:
        """Holds each result to `atol + rtol * abs(expected)`. Without `atol`, an element's own scale stands in."""
        gaps = {}
        for name, expected in wanted.items():
            got, expected = flat_numbers(self._got[name], expected), flat_numbers(expected, self._got[name])
            sizes = np.nan_to_num(np.abs(expected), nan=0, posinf=0).astype(np.float64)
            errors = differences(got, expected)
            index = np.flatnonzero(np.isinf(errors) | (errors > (atol or 0) + rtol * sizes))
            gaps[name] = Gap(index, errors[index] - rtol * sizes[index])
        if atol is None and rtol:  # a sample's move is FINE times the size of the terms behind an element
            scaled = {name: Gap(gap.index, gap.excess * FINE / rtol) for name, gap in gaps.items()}
            ceilings = {name: FINE * _typical(each) / MARGIN for name, each in wanted.items()}
            exact = self._evaluations.exact if any(map(len, gaps.values())) else {}
            gaps = explain(scaled, exact, self._evaluations.in_float32(), is_smooth=True, ceilings=ceilings)
        return {name: Fault("tolerance", gap.index) for name, gap in gaps.items() if len(gap)}

    def against_target(self, wanted: Values) -> dict[str, Fault]:
        """With no reference: whether rounding accounts for the distance to what another target gave."""
        gaps = {name: Gap.between(self._got[name], other) for name, other in wanted.items()}
        halves = {name: Gap(gap.index, gap.excess / 2) for name, gap in gaps.items() if len(gap)}
        left = explain(halves, self._evaluations.exact, self._evaluations.on_the_target()) if halves else {}
        return {name: Fault("target", gap.index) for name, gap in left.items()}

    def against(self, wanted: Values, reference: Reference | None) -> dict[str, Fault]:
        """Without `reference`, the expected values are taken as good to float32's precision or their last place."""
        if not wanted:
            return {}
        bases, wrong = self._judge_algorithm(wanted, reference)
        faults = {name: Fault("algorithm", gap.index, bases[name]) for name, gap in wrong.items()}
        return faults | self._judge_rounding({name: bases[name] for name in wanted if name not in wrong}, wanted)

    # Is the algorithm right?

    def _judge_algorithm(self, wanted: Values, reference: Reference | None) -> tuple[Values, dict[str, Gap]]:
        """For each result, the evaluation that agrees best; and the gaps that are left."""
        evaluations = self._evaluations
        bases = {name: self._exact(name, expected) for name, expected in wanted.items()}
        rounded_to = {name: self._last_places(name, bases[name], expected) for name, expected in wanted.items()}
        gaps = {name: Gap.between(bases[name], wanted[name], rounded_to[name]) for name in wanted}
        left = self._explain_finely(gaps, bases, wanted)
        closer = {}
        for name, gap in left.items():
            rounded = evaluations.rounded[name]
            types = [each for each in _last_place(wanted[name]) if each is not narrow_type(rounded)]
            if 2 * distance(rounded, wanted[name], types).apart < len(gap):
                closer[name] = Gap.between(rounded, wanted[name], types)
        closer = {name: gap for name, gap in closer.items() if is_minor(gap, wanted[name], FINE)}
        still = explain(closer, evaluations.rounded, evaluations.rounded_in_float32()) if closer else {}
        for name in closer.keys() - still.keys():
            bases[name] = evaluations.rounded[name]
            del left[name]
        if reference is None:
            return bases, left
        for name in list(left):
            noise = ReferenceNoise(self._run, evaluations, reference, name, wanted[name], rounded_to[name])
            if is_float(self._got[name]) and (note := noise.account_for(left[name], gaps[name])):
                del left[name]
                self.notes.append(note)
        return bases, left

    def _exact(self, name: str, expected: Array) -> Array:
        """Where the target and the reference overflow alike, or only the evaluation does, the target's value counts."""
        exact, got = self._evaluations.exact[name], self._got[name]
        if not is_float(exact) or all(map(is_finite, (exact, expected))):
            return exact
        got, theirs = flat_numbers(got, expected), flat_numbers(expected, got)
        agrees = differences(got, theirs) <= slack(theirs, _last_place(self._got[name]), False)
        is_beyond = ~np.isfinite(exact).reshape(-1) | ~np.isfinite(theirs)
        return np.where(agrees & is_beyond, theirs, exact.reshape(-1)).reshape(exact.shape)

    def _last_places(self, name: str, exact: Array, expected: Array) -> list[DType]:
        """The narrow types that the two sides were rounded to. A reference may have widened its result again."""
        own = narrow_type(self._got[name])
        is_widened = own is not None and narrow_type(expected) is None and _holds(own, expected)
        return [*_last_place(exact), *_last_place(expected), *([own] if own and is_widened else [])]

    def _explain_finely(self, gaps: dict[str, Gap], bases: Values, wanted: Values) -> dict[str, Gap]:
        evaluations = self._evaluations
        is_kept = evaluations.has_kept_roundings
        # Where most of a large result is off, a few of its elements show whether that is noise.
        thin = {name: gap.thinned() for name, gap in gaps.items() if len(gap) > max(_LARGE, wanted[name].size / 2)}
        tried = explain(thin, bases, evaluations.in_float32(), is_smooth=True) if not is_kept else {}
        left = {name: gaps[name] for name, gap in tried.items() if len(gap) > 0.9 * len(thin[name])}
        others = {name: gap for name, gap in gaps.items() if name not in left}
        left |= explain(others, bases, evaluations.in_float32(), is_smooth=True, is_lifelike=is_kept)
        for name in gaps.keys() - left.keys():
            gap = gaps[name]
            if not len(gap) or not is_float(bases[name]):
                continue
            is_zero = norm(gap.at(bases[name])) <= 2.0**-10 * norm(gap.spread)
            if not is_zero and not is_minor(gap, wanted[name], evaluations.coarsest_kept):
                left[name] = gap.where(gap.excess > math.sqrt(FINE) * np.abs(gap.at(wanted[name])))
            elif is_kept:
                self.notes.append(f"Some rounding on the way to {name} cannot be taken out, and is allowed for.")
        return {name: gap for name, gap in left.items() if len(gap)}

    # Is the target's result that algorithm plus rounding?

    def _judge_rounding(self, bases: Values, wanted: Values) -> dict[str, Fault]:
        evaluations, got = self._evaluations, self._got
        faults: dict[str, Fault] = {}
        if not all(is_interpreted(each) for each in self._run.targets):
            gaps = {name: Gap.between(got[name], base) for name, base in bases.items()}
            gaps = {name: gap.where(np.isfinite(gap.excess)) for name, gap in gaps.items()}
            left = explain(gaps, bases, evaluations.on_the_target())
            faults = {name: Fault("target", gap.index, bases[name]) for name, gap in left.items()}
        for name, base in bases.items():
            lost = self._lost_floats(name, base) if is_float(got[name]) else self._lost_integers(name, base, wanted)
            if len(lost):
                faults.setdefault(name, Fault("rounding", lost, base))
        return faults

    def _lost_floats(self, name: str, base: Array) -> Array:
        """Rounding may not overflow, nor cost half of the digits unless the problem itself is that ill-conditioned."""
        got, evaluations = self._got[name], self._evaluations
        if not all(map(is_finite, (got, base))):
            errors = differences(flat_numbers(got, base), flat_numbers(base, got))
            if np.isinf(errors).any():
                return np.flatnonzero(np.isinf(errors))
        error, size = norm(got, base), norm(base)
        if error <= math.sqrt(2.0**-24) * size:
            return np.zeros(0, np.intp)
        rounding = evaluations.coarsest_rounding(name)
        if error <= math.sqrt(rounding) * size:
            return np.zeros(0, np.intp)
        exact = evaluations.exact[name]
        moved = itertools.islice(evaluations.with_moved_inputs(max(rounding, 2.0**-22)), max(2, 8 // got.size))
        is_zero = (size <= 2.0**-10 * norm(each[name], exact) for each in itertools.islice(evaluations.in_float32(), 2))
        if any(error <= _BACKWARD_ERROR * norm(each[name], exact) for each in moved) or any(is_zero):
            return np.zeros(0, np.intp)
        errors = differences(flat_numbers(got, base), flat_numbers(base, got))
        return np.flatnonzero(errors >= min(math.sqrt(rounding) * _typical(base), errors.max()))

    def _lost_integers(self, name: str, base: Array, wanted: Values) -> Array:
        """An integer must be as expected, unless moving the inputs by a few roundings changes it too."""
        gap, evaluations = Gap.between(self._got[name], base), self._evaluations
        gap = gap.where(gap.at(self._got[name]) != gap.at(wanted[name]))
        if not len(gap):
            return gap.index
        amplitude = min(_NEAR_TIE * max(evaluations.coarsest_rounding(name), FINE), 0.25)
        ties = Gap(gap.index, np.minimum(gap.excess, 1))
        left = explain({name: ties}, evaluations.exact, evaluations.with_moved_inputs(amplitude))
        if name in left:
            return left[name].index
        self.notes.append(f"Rounding has tipped near ties in {name}, at {len(gap)} of {base.size} elements.")
        return np.zeros(0, np.intp)


def _last_place(array: Array) -> list[DType]:
    return [dtype] if (dtype := narrow_type(array)) else []


def _holds(dtype: DType, values: Array) -> bool:
    """Whether the values look rounded to that type. Whole numbers fit it by chance."""
    if not is_float(values) or values.dtype.kind == "c":
        return False
    with np.errstate(all="ignore"):
        for part in (values.reshape(-1)[:64], values):
            if not np.array_equal(part.astype(dtype.numpy).astype(part.dtype), part, equal_nan=True):
                return False
        return bool((np.abs(values - np.rint(values)) > 0).any())


def _typical(values: Array) -> float:
    return norm(values) / math.sqrt(max(values.size, 1))
