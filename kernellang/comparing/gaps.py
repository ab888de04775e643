"""The elements at which two arrays differ, and whether samples of rounding noise account for them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernellang.comparing.floats import is_float
from kernellang.comparing.rounding import unit_roundoff
from kernellang.ir.dtypes import DType
from kernellang.targets.arrays import Array

CLOSE = 1e-4
"""Floats that differ by less than this share agree, with no sample drawn."""
MARGIN = 4
"""An element may be off by this many times the furthest that it has moved in a sample."""

_FLUSHED = 2.0**-120  # some libraries and chips flush what is nearly subnormal to zero
_BLOCK = 1 << 15  # elements that stay in the cache through several passes
_SMALLEST_FILL = 1024
_CROWD = 32  # enough elements for their median to count
_HOPELESS, _SUSPECT, _BIASED = 32, 1.5, 3  # ratios of a typical gap to its noise


class Distance(NamedTuple):
    """`apart` elements do not agree, and the largest difference of all is `largest`."""

    apart: int
    largest: float


def flat_numbers(array: Array, like: Array) -> Array:
    """The elements in a row, in a type in which they can be subtracted from those of `like`."""
    plain = (array[array.dtype.names[0]] if array.dtype.names else array).reshape(-1)
    if plain.dtype.kind == "c" or like.dtype.kind == "c":
        return plain.astype(np.complex128)
    if all(is_float(each) and each.itemsize <= 4 for each in (array, like)):
        return plain.astype(np.float32, copy=False)
    is_long = any(each.dtype.kind in "iu" and each.itemsize == 8 for each in (array, like))
    return plain.astype(np.longdouble if is_long else np.float64, copy=False)


def differences(got: Array, expected: Array) -> Array:
    """The magnitudes. A NaN or an infinity matches only its like, and is infinitely far from all else."""
    with np.errstate(all="ignore"):
        errors: Array = np.abs(got - expected)
        if not math.isfinite(errors.max(initial=0)):
            alike = (got == expected) | (np.isnan(got) & np.isnan(expected))
            errors = np.where(alike, 0, np.where(np.isnan(errors), np.inf, errors))
    return errors


def slack(expected: Array, rounded_to: Sequence[DType], is_exact: bool) -> Array:
    """What two values may differ by anyway: `CLOSE`, and half a unit in the last place of each of those types."""
    sizes = np.abs(expected)
    if is_exact:
        return np.zeros_like(sizes)
    if not math.isfinite(sizes.max(initial=0)):
        sizes[~np.isfinite(sizes)] = 0
    allowed: Array = sizes * CLOSE + _FLUSHED
    for dtype in rounded_to:
        normal = np.maximum(sizes, float(ml_dtypes.finfo(dtype.numpy).smallest_normal)).astype(np.float32, copy=False)
        allowed += (normal.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32) * unit_roundoff(dtype)
    return allowed


def _blocks(got: Array, expected: Array) -> Iterator[tuple[int, Array, Array]]:
    left, right = got.reshape(-1), expected.reshape(-1)
    for start in range(0, left.size, _BLOCK):
        ours, theirs = left[start : start + _BLOCK], right[start : start + _BLOCK]
        yield start, flat_numbers(ours, theirs), flat_numbers(theirs, ours)


def distance(got: Array, expected: Array, rounded_to: Sequence[DType] = ()) -> Distance:
    count, largest, is_exact = 0, 0.0, not is_float(got)
    for _, ours, theirs in _blocks(got, expected):
        errors = differences(ours, theirs)
        if peak := float(errors.max()):
            count += int(np.count_nonzero(errors > slack(theirs, rounded_to, is_exact)))
            largest = max(largest, peak)
    return Distance(count, largest)


def norm(values: Array, minus: Array | None = None) -> float:
    """The Euclidean norm of the finite elements, or of the finite differences."""
    total = 0.0
    for _, ours, theirs in _blocks(values, values if minus is None else minus):
        with np.errstate(all="ignore"):
            part = ours if minus is None else ours - theirs
            squares = float(np.vdot(part, part).real)
            if not 1e-30 < squares < math.inf:
                part = np.abs(part[np.isfinite(part)]).astype(np.float64)
                squares = float(np.vdot(part, part))
        total += squares
    return math.sqrt(total)


class ResultGap:
    """The elements of `got` that do not agree with `expected`, at the flat positions `index`.

    `excess` is by how much each is further off than it may be anyway, and `spread` how far it has moved in samples.
    """

    def __init__(self, index: Array, excess: Array) -> None:
        self.index, self.excess = index, excess.astype(np.float64, copy=False)
        self.spread, self._squares, self._samples = np.zeros(len(index)), np.zeros(len(index)), 0

    @classmethod
    def between(cls, got: Array, expected: Array, rounded_to: Sequence[DType] = ()) -> ResultGap:
        places, amounts, is_exact = [np.zeros(0, np.intp)], [np.zeros(0)], not is_float(got)
        for start, ours, theirs in _blocks(got, expected):
            excess = differences(ours, theirs) - slack(theirs, rounded_to, is_exact)
            found = np.flatnonzero(excess > 0)
            places.append(found + start)
            amounts.append(excess[found])
        return cls(np.concatenate(places), np.concatenate(amounts))

    def __len__(self) -> int:
        return len(self.index)

    def where(self, keep: Array) -> ResultGap:
        return ResultGap(self.index[keep], self.excess[keep])

    def thinned(self) -> ResultGap:
        """A few thousand of its elements, from all over."""
        return self.where(np.random.default_rng(0).integers(len(self), size=4096))

    def rest(self) -> ResultGap:
        """The elements that the samples so far do not account for."""
        return self.where(self.excess > MARGIN * self.spread)

    def at(self, array: Array) -> Array:
        """Those elements of an array of the same shape."""
        return flat_numbers(array.reshape(-1)[self.index], np.zeros(0))

    def add_sample(self, moves: Array) -> None:
        """A sample that overflows says nothing about an element's noise."""
        moves = np.where(np.isfinite(moves), moves, 0).astype(np.float64)
        np.maximum(self.spread, moves, out=self.spread)
        self._squares += np.minimum(moves, 1e150) ** 2
        self._samples += 1

    def borrow_from_neighbours(self, sample: Array, centre: Array) -> None:
        """After one sample, a few elements in a million have hardly moved by chance, and would each cost another run.

        Such an element takes the second least move of four neighbours, along the axis on which that is least.
        The limits keep a small element beside large ones, as in a mask, on its own scale.
        """
        few = np.flatnonzero(self.excess > MARGIN * self.spread)
        if not 0 < len(few) <= len(self) / 50:
            return
        place, least = np.unravel_index(self.index[few], centre.shape), 2048 * self.spread[few]
        for axis, size in ((axis, size) for axis, size in enumerate(centre.shape) if size > 1):
            steps = (place[axis][:, None] + np.array([-2, -1, 1, 2])) % size
            near = tuple(steps if other == axis else each[:, None] for other, each in enumerate(place))
            least = np.minimum(least, np.sort(np.abs(sample[near] - centre[near]), axis=1)[:, 1])
        self.spread[few] = np.fmax(self.spread[few], least)

    def is_hopeless(self) -> bool:
        """Whether what is left lies so far beyond smooth noise that more samples would be wasted."""
        left = self.excess > MARGIN * self.spread
        count = np.count_nonzero(left)
        if self._samples < (8 if count < _CROWD else 1 if count > max(_CROWD**2, len(self) / 2) else 2):
            return not np.isfinite(self.excess[left]).any()
        return bool(np.mean(self.excess[left] > _HOPELESS * self.spread[left]) > 0.5)

    def is_biased(self, ratio: float = _BIASED) -> bool:
        """Whether most elements are well beyond their usual noise, though each alone could be a rare draw."""
        usual = np.sqrt(self._squares / max(self._samples, 1))
        return len(self) >= _CROWD and bool(np.mean(self.excess > ratio * usual) > 0.5)

    def needs_samples(self, is_smooth: bool, is_lifelike: bool) -> bool:
        if (self.excess > MARGIN * self.spread).any():
            return not (is_smooth and self.is_hopeless())
        return is_lifelike and self.is_biased(_SUSPECT)


def is_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def is_minor(gap: ResultGap, expected: Array, rounding: float) -> bool:
    """Noise of that relative size can account only for a gap that leaves half of its digits, over the whole result."""
    if not (is_finite(gap.excess) and norm(gap.excess) <= math.sqrt(rounding) * norm(expected)):
        return False
    small = below_fills(expected)
    size = 0.0 if small is None else norm(expected.reshape(-1)[small])
    return small is None or not size or norm(gap.excess[small[gap.index]]) <= math.sqrt(rounding) * size


def below_fills(values: Array) -> Array | None:
    """Which elements are ordinary, if others stand far above them as a mask's fills do, and would swamp any norm."""
    if not norm(values) >= _SMALLEST_FILL:
        return None
    sizes = np.abs(flat_numbers(values, values))
    exponents = np.frexp(sizes[np.isfinite(sizes) & (sizes > 0)])[1]
    used = np.flatnonzero(np.bincount(exponents - exponents.min())) + exponents.min()
    above = used[1:][(np.diff(used) > 8) & (used[1:] >= math.log2(_SMALLEST_FILL))]
    return sizes < 2.0 ** float(above[0] - 1) if len(above) else None


def ordinary(values: Array) -> Array:
    """The magnitudes of the finite elements, in a row and without a mask's fills."""
    sizes, small = np.abs(flat_numbers(values, values)), below_fills(values)
    kept: Array = sizes[np.isfinite(sizes) if small is None else small]
    return kept


def root_mean_square(values: Array) -> float:
    return norm(values) / math.sqrt(max(values.size, 1))


def explain(
    gaps: Mapping[str, ResultGap],
    centres: Mapping[str, Array],
    samples: Iterable[Mapping[str, Array]],
    *,
    is_smooth: bool = False,
    is_lifelike: bool = False,
    ceilings: Mapping[str, float] | None = None,
) -> dict[str, ResultGap]:
    """What is left of each gap once the samples' moves from `centres` are allowed for. It draws only as many as needed.

    Noise `is_smooth` unless an element may jump in only some of the samples, as at a near tie. It `is_lifelike` if it
    is as large as the true errors, and not a bound on them. `ceilings` limit the moves that count.
    """
    pending = [name for name, gap in gaps.items() if len(gap)]
    for sample in samples if pending else ():
        for name in pending:
            gap = gaps[name]
            moves = differences(gap.at(sample[name]), gap.at(centres[name]))
            gap.add_sample(np.minimum(moves, ceilings[name]) if ceilings else moves)
            if is_smooth and not is_lifelike and not ceilings and is_float(centres[name]):
                gap.borrow_from_neighbours(sample[name], centres[name])
        if not (pending := [name for name in pending if gaps[name].needs_samples(is_smooth, is_lifelike)]):
            break
    left = {
        name: ResultGap(gap.index, gap.excess) if is_lifelike and gap.is_biased() else gap.rest()
        for name, gap in gaps.items()
    }
    return {name: gap for name, gap in left.items() if len(gap)}
