"""Whether rounding has ruined a result whose algorithm is right. `base` is the evaluation that showed it to be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from kernellang.comparing.evaluation import Evaluations, Values
from kernellang.comparing.floats import last_places
from kernellang.comparing.gaps import ResultGap, below_fills, differences, flat_numbers, is_finite, norm, slack
from kernellang.comparing.rounding import FINE
from kernellang.targets.arrays import Array

ALL_NOISE = 2.0**-6
"""A result below this share of its moves in float32's samples is nothing but what a sum that cancels leaves."""

_NEAR_TIE = 8  # roundings of the inputs within which an integer result may tip
_BACKWARD_ERROR = 8  # roundings of the inputs that a large error must be worth, to be the problem's and not the code's
_FEW = 32  # so few elements can all be small by chance
_NONE = np.zeros(0, np.intp)


def ruined_floats(evaluations: Evaluations, name: str, got: Array, base: Array, expected: Array) -> Array:
    """Rounding may not overflow, nor cost half of the digits unless the problem itself is that ill-conditioned."""
    ours, theirs = flat_numbers(got, base), flat_numbers(base, got)
    if not (is_finite(ours) and is_finite(theirs)) and (beyond := np.isinf(differences(ours, theirs))).any():
        return np.flatnonzero(beyond)
    small = below_fills(theirs)
    for part in (slice(None), *(() if small is None else (small,))):
        size = norm(theirs[part])
        if (error := norm(ours[part], theirs[part])) <= 2.0**-12 * size:
            continue
        rounding = evaluations.coarsest_rounding(name)
        if error <= math.sqrt(rounding) * size:
            continue
        errors = np.maximum(differences(ours[part], theirs[part]) - slack(theirs[part], last_places(got), False), 0)
        if (error := norm(errors)) <= math.sqrt(rounding) * size:
            continue
        has_digits = norm(expected.reshape(-1)[part], theirs[part]) < size / 8  # on which the reference agrees
        if not _is_inherent(evaluations, name, part, error, size, has_digits):
            is_wrong = errors >= min(math.sqrt(rounding / len(errors)) * size, errors.max())
            found: Array = np.arange(len(ours))[part][is_wrong]
            return found
    return _NONE


def _is_inherent(
    evaluations: Evaluations, name: str, part: slice | Array, error: float, size: float, has_digits: bool
) -> bool:
    """Whether rounding the inputs would do about as much, or the result is nothing but cancellation.

    An error that leaves something of the result may be held against the coarsest rounding that the code makes. A worse
    one is held against the arguments' own types.
    """
    exact = evaluations.exact[name].reshape(-1)[part]

    def moves(samples: Iterator[Values]) -> Iterator[float]:
        drawn = itertools.islice(samples, max(2, 8 // exact.size))
        return (norm(sample[name].reshape(-1)[part], exact) for sample in drawn)

    if error <= size / 4 or exact.size < _FEW:
        samples = evaluations.with_moved_inputs(max(evaluations.coarsest_rounding(name), 2.0**-22))
    else:
        samples = evaluations.before_rounding(evaluations.float_arguments, held=True)
    if any(error <= _BACKWARD_ERROR * move for move in moves(samples)):
        return True
    return not has_digits and any(size <= ALL_NOISE * move for move in moves(evaluations.in_float32()))


def ruined_integers(evaluations: Evaluations, name: str, got: Array, base: Array, expected: Array) -> tuple[Array, int]:
    """The wrong elements, and the number of near ties.

    At a near tie, moving the inputs by a few roundings changes the element too, and the target's value is the next
    integer or one that exact evaluations give, as another index of the same ranking is.
    """
    gap = ResultGap.between(got, base)
    gap = gap.where(gap.at(got) != gap.at(expected))
    if not len(gap):
        return _NONE, 0
    exact, values = evaluations.exact[name], gap.at(got)
    has_moved, is_known = np.zeros(len(gap), bool), (gap.excess <= 1) | np.isin(values, exact)
    for sample in evaluations.with_moved_inputs(min(_NEAR_TIE * max(evaluations.coarsest_rounding(name), FINE), 0.25)):
        has_moved |= gap.at(sample[name]) != gap.at(exact)
        is_known |= np.isin(values, sample[name])
        if (has_moved & is_known).all():
            return _NONE, len(gap)
    return gap.index[~(has_moved & is_known)], 0
