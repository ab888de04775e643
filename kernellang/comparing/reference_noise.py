"""Whether a gap comes from rounding on the reference's side: in its steps, or in the arguments that it never saw."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kernellang.comparing.evaluation import MOST_SAMPLES, Evaluations, Values
from kernellang.comparing.gaps import ResultGap, differences, explain, flat_numbers, is_minor, ordinary, slack
from kernellang.comparing.reference import Reference, paired
from kernellang.comparing.rounding import FINE, unit_roundoff
from kernellang.comparing.subject import TargetRun
from kernellang.ir.dtypes import DType, bfloat16
from kernellang.targets.arrays import Array
from kernellang.targets.selection import target

_COARSEST = unit_roundoff(bfloat16)  # whole-array code computes in nothing narrower
_MOST_ALONE = 8  # arguments that are tried one by one
_SHAPELY = 256  # enough elements for the shape of their distribution to count
_WIDEST = 9  # the 90th percentile over the 25th is 5 for a bell curve, and 15 for the product of two, as one term is


@dataclass(frozen=True)
class ReferenceNoise:
    """For the result `name`, whose `expected` values were last rounded to the types `rounded_to`."""

    run: TargetRun
    evaluations: Evaluations
    reference: Reference
    name: str
    expected: Array
    rounded_to: list[DType]

    def account_for(self, left: ResultGap, whole: ResultGap) -> str | None:
        """A note that says which rounding does, if any. `left` is the part of `whole` that float32's does not."""
        name, evaluations, reference = self.name, self.evaluations, self.reference
        # A reference gets no more credit for rounding than the subject or its own last type: it may round on purpose.
        coarsest = max([FINE, evaluations.coarsest_rounding(name), *map(unit_roundoff, self.rounded_to)])
        if is_minor(whole, self.expected, min(coarsest, _COARSEST)) and (
            self._by_model(left)
            or (reference.can_be_probed and self._by_probes(left))
            or self._by_likeness(left, whole)
        ):
            return f"The reference rounds on the way to {name}, so that is held only to its precision."
        if is_minor(whole, self.expected, _COARSEST) and self._by_unseen_inputs(left, whole):
            return f"The reference seems to come from inputs that were not yet rounded, so {name} is held to that."
        return None

    def _explains(self, left: ResultGap, centre: Array, samples: Iterator[Values]) -> bool:
        """A move by a sixteenth of the largest value is no rounding but a jump, as a wrong threshold makes."""
        ceilings = {self.name: float(ordinary(self.expected).max(initial=0)) / 16}
        gaps, centres = {self.name: ResultGap(left.index, left.excess)}, {self.name: centre}
        return not explain(gaps, centres, samples, is_smooth=True, is_lifelike=True, ceilings=ceilings)

    def _by_model(self, left: ResultGap) -> bool:
        """A reference that ends in a narrow type may have rounded every step to it, or only the last one, or some.

        The number of elements that lie beyond its last rounding says how much of that noise it has.
        """
        evaluations, exact = self.evaluations, self.evaluations.exact[self.name]
        error = max(map(unit_roundoff, self.rounded_to), default=0.0)
        if self.reference.rounds_as_subject:
            error = max(error, evaluations.coarsest_rounding(self.name, target("trn3")))
        error = min(error, _COARSEST)
        if error <= FINE or self._has_factor(error) or self._is_steady(left):
            return False
        if (sample := next(evaluations.in_narrow_type(error), None)) is None:
            return False
        share = 2.0 ** math.ceil(math.log2(min(4 * (len(left) + 1) / max(self._beyond(self._moves(sample)), 1), 1)))
        return self._explains(left, exact, evaluations.in_narrow_type(error * share))

    def _has_factor(self, error: float) -> bool:
        """Whether it is off by a common factor larger than a rounded constant, or a few rows' rounded sums, make."""
        exact = flat_numbers(self.evaluations.exact[self.name], self.expected)
        with np.errstate(all="ignore"):
            ratios = (_minus(self.expected, exact) / exact).real
        ratios, rows = ratios[np.isfinite(ratios)], math.prod(self.expected.shape[:-1])
        return len(ratios) > 0 and abs(float(np.median(ratios))) > error * (0.9 + 2 / math.sqrt(rows))

    def _is_steady(self, left: ResultGap) -> bool:
        """Whether a function's errors stay put under moved arguments, where so many rounding errors could not.

        If a share p of the elements lies beyond the last rounding, about p * p of them change by more than two.
        """
        due = len(left) ** 2 / self.expected.size
        if due < 8 or self.reference.rounds_as_subject or not self.reference.can_be_probed:
            return False
        before, sides = _minus(self.expected, self.evaluations.exact[self.name]), self._sides(0)
        changed = sum(int(np.count_nonzero(np.abs(side - before).ravel() > 2 * self._slack())) for side in sides)
        return bool(sides) and changed < due / 16

    def _by_likeness(self, left: ResultGap, whole: ResultGap) -> bool:
        """A reference that makes some of the kernel's own roundings errs in the same direction more often than not."""
        evaluations, exact = self.evaluations, self.evaluations.exact[self.name]
        if self.rounded_to or not self._is_unbiased():
            return False
        likeness = _agreement(_minus(self.expected, exact), _minus(evaluations.rounded[self.name], exact))
        if likeness < 0.03 + 6 / math.sqrt(exact.size):
            return False
        error = min(evaluations.coarsest_rounding(self.name, target("trn3")), _COARSEST)
        return error > FINE and self._is_dense_noise(left, whole, evaluations.in_narrow_type(error), 2 * _WIDEST)

    def _by_unseen_inputs(self, left: ResultGap, whole: ResultGap) -> bool:
        """The 16-bit inputs that the reference does not read may have been rounded since: all of them, or one."""
        evaluations, reference = self.evaluations, self.reference
        if reference.rounds_as_subject or not self._is_unbiased():
            return False
        held = {dtype.itemsize for dtype in evaluations.held_types} == {2}
        alone = (((place,), False) for place in reference.unseen[:_MOST_ALONE])
        groups = [(tuple(reference.unseen), held), ((), held), *alone]
        samplers = (evaluations.before_rounding(*group) for group in dict.fromkeys(groups) if any(group))
        return any(self._is_dense_noise(left, whole, samples, _WIDEST) for samples in samplers)

    def _is_unbiased(self) -> bool:
        """A wrong factor or a term left out moves most elements toward zero, or most away from it."""
        exact = self.evaluations.exact[self.name]
        return abs(_agreement(_minus(self.expected, exact), flat_numbers(exact, exact))) < 0.2 + 3 / math.sqrt(
            exact.size
        )

    def _is_dense_noise(self, left: ResultGap, whole: ResultGap, samples: Iterator[Values], widest: float) -> bool:
        """Rounding everywhere makes errors everywhere, spread as a bell curve is. A fault's are few, or far apart."""
        exact, first = self.evaluations.exact[self.name], list(itertools.islice(samples, 1))
        if not first or len(whole) + 3 < self._beyond(self._moves(first[0])) / 3:
            return False
        first += itertools.islice(samples, 7)
        usual = np.sqrt(sum(np.square(self._moves(each), dtype=np.float64) for each in first) / len(first))
        moving = np.flatnonzero(usual > 0)
        if len(moving) >= _SHAPELY:
            ratios = np.abs(_minus(self.expected, exact)).ravel()[moving] / (usual + self._slack())[moving]
            low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.9])
            if middle > 1 or not high <= widest * low:
                return False
        return self._explains(left, exact, itertools.chain(first, samples))

    def _moves(self, sample: Values) -> Array:
        exact = self.evaluations.exact[self.name]
        return np.nan_to_num(differences(flat_numbers(sample[self.name], exact), flat_numbers(exact, exact)), posinf=0)

    def _beyond(self, moves: Array) -> float:
        """How many elements such moves would carry past what is allowed anyway."""
        allowed = 2 * self._slack()
        return float((np.minimum(moves, allowed) / allowed).sum(dtype=np.float64))

    def _by_probes(self, left: ResultGap) -> bool:
        """A function shows its noise when it is called again on slightly moved arguments."""
        centre, probes = _minus(self.expected, self.evaluations.exact[self.name]), self._probes()
        first = list(itertools.islice(probes, max(1, min(8, 256 // self.expected.size))))
        evidence = sum(self._redrawn(probe[self.name], centre) for probe in first)
        is_noisy = evidence > 0 and evidence >= len(left) * len(first) / 20
        return is_noisy and self._explains(left, centre, itertools.chain(first, probes))

    def _probes(self) -> Iterator[Values]:
        """The reference's distance from the exact evaluation, averaged over arguments moved one way and the other.

        A fault is smooth, so it stays much the same, while rounding errors are drawn anew.
        """
        for seed in range(MOST_SAMPLES):
            if sides := self._sides(seed):
                yield {self.name: _minus(sides[0], -sides[1]) / 2}

    def _sides(self, seed: int) -> list[Array]:
        with contextlib.suppress(Exception):  # a float may have to be exact, as a scale that is compiled in
            return [
                _minus(np.asarray(paired(self.run, outcome)[self.name][1]), self.evaluations.exact_at(given)[self.name])
                for given, outcome in self.reference.probe(seed)
            ]
        return []

    def _redrawn(self, now: Array, before: Array) -> int:
        """How many errors have changed by more than the last rounding and float32's can, and have not vanished."""
        allowed, evaluations = self._slack(), self.evaluations
        with np.errstate(all="ignore"):
            excess = np.minimum(np.abs(now - before).ravel() - 2 * allowed, np.abs(now).ravel() - allowed)
        index = np.flatnonzero(excess > 0)
        gaps = {self.name: ResultGap(index, excess[index])}
        return len(explain(gaps, evaluations.exact, evaluations.in_float32(), is_smooth=True).get(self.name, ()))

    def _slack(self) -> Array:
        return slack(flat_numbers(self.expected, self.expected), self.rounded_to, False)


def _agreement(first: Array, second: Array) -> float:
    """From -1 to 1, how much more often their signs are equal than opposite."""
    signs = np.nan_to_num(np.sign(first.real).ravel() * np.sign(second.real).ravel())
    return float(signs.sum(dtype=np.float64)) / max(int(np.count_nonzero(signs)), 1)


def _minus(first: Array, second: Array) -> Array:
    with np.errstate(all="ignore"):
        difference: Array = flat_numbers(first, second) - flat_numbers(second, first)
    return difference.reshape(second.shape)
