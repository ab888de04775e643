"""The ways in which an evaluation in float64 can round: not at all, as the IR says, or at random.

Random rounding is Monte Carlo arithmetic: how far an element moves between such runs shows its own rounding error,
through any chain of sums, cancellations and functions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from kernellang.ir.dtypes import DType, tfloat32
from kernellang.ir.memory import Buffer, Shape
from kernellang.ir.ops import Matmul
from kernellang.targets.arrays import Array
from kernellang.targets.machine import ProductRounding

FINE = 2.0**-18
"""The noise that stands for float32 arithmetic in any order. It is 64 roundings, so one or two runs bound them all."""

_EXACT_FUNCTIONS = frozenset(
    "where maximum minimum abs negative sign floor ceil trunc equal not_equal less less_equal greater greater_equal "  # noqa: SIM905
    "logical_and logical_or logical_xor logical_not".split()
)
# Libraries compute these by a formula or a fit whose error is absolute, as 1 + tanh(x) has in its lower tail.
_ABSOLUTE = frozenset({"sigmoid", "log1p"})
_PERIODIC = frozenset({"sin", "cos"})
_WHOLE_IN_FLOAT32 = 2**24  # a sum of whole numbers that stays below this is exact in any order
_TABLE_SIZE = 1 << 17
_PITCHES = (1, 131, 1031, 2053, 4099, 6151, 8209)


def rounds(function: str) -> bool:
    """Whether a scalar function's result can need more bits than its arguments have."""
    return function not in _EXACT_FUNCTIONS


@functools.cache
def unit_roundoff(dtype: DType) -> float:
    """The largest relative error of one rounding to a float type."""
    return 2.0**-11 if dtype is tfloat32 else float(ml_dtypes.finfo(dtype.numpy).eps) / 2


class Rounding:
    """Rounds nothing. Each hook gets float64 values, and `dst` is the buffer that the operation writes.

    `coarsest_kept` is the largest relative error of the roundings that buffers of bits have made all the same.
    """

    coarsest_kept = FINE

    def computed(self, values: Array, function: str, dst: Buffer, alone: bool) -> None:
        """May change a function's results. `alone` says that the operation applies no other function."""

    def stored(self, values: Array, dtype: DType, kept: bool) -> None:
        """May change values that go into a narrow float. With `kept`, the buffer holds bits and will round them."""
        if kept and not _is_exact(values, error := unit_roundoff(dtype)):
            self.coarsest_kept = max(self.coarsest_kept, error)

    def terms(self, values: Array, dst: Buffer) -> Array:
        """What a sum takes in place of `values`."""
        return values

    def factors(self, op: Matmul, stationary: Array, moving: Array) -> tuple[Array, Array]:
        return stationary, moving


class Single(Rounding):
    """Rounds to float32, and to nothing narrower."""

    def computed(self, values: Array, function: str, dst: Buffer, alone: bool) -> None:
        values[...] = values.astype(np.float32)


class Nearest(Single):
    """Rounds as the IR says."""

    def stored(self, values: Array, dtype: DType, kept: bool) -> None:
        _round_to(values, dtype)


class Dice:
    """Seeded noise. A draw is a strided window of one table, since drawing numbers costs more than most operations."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._at, self._step = (2 * int(each) + 1 for each in self._random.integers(1 << 20, size=2))

    def factors(self, shape: Shape, amplitude: float) -> Array:
        """Uniform within `amplitude` of 1."""
        strides, room = _window(shape)
        if room <= 0:
            return self._random.uniform(1 - amplitude, 1 + amplitude, shape)
        self._at = (self._at * 5 + self._step) & 0xFFFFFFF
        return np.ndarray(shape, np.float64, _table(amplitude), 8 * (self._at % room), strides)

    def offsets(self, shape: Shape, amplitude: float) -> Array:
        """Uniform within `amplitude` of 0."""
        return self.factors(shape, amplitude) - 1

    def moved(self, array: Array, amplitude: float) -> Array:
        """Each float moves by up to that share of itself. Whole numbers stay, as they may be indices or a mask."""
        wide = array.astype(np.float64)
        if not wide.size or _are_whole(wide):
            return array
        wide *= self.factors(wide.shape, amplitude)
        with np.errstate(over="ignore"):
            moved = wide.astype(array.dtype)
        return np.where(np.isfinite(moved), moved, array)


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Where a `Random` rounding adds more than `FINE` noise.

    With `narrow`, stores round to their types, to the nearest or, with `dithered` too, up or down at random. The
    operations that write one of `coarse` have a relative error of `error`; an operation of several functions also has
    that in `all_steps`. `tabulated` says that functions have such an error in absolute terms.
    """

    narrow: bool = False
    dithered: bool = False
    products: ProductRounding = ProductRounding()  # noqa: RUF009
    coarse: Container[Buffer] = ()
    error: float = FINE
    all_steps: bool = False
    tabulated: bool = False


class Random(Rounding):
    def __init__(self, dice: Dice, noise: Noise) -> None:
        self._dice, self._noise = dice, noise

    def computed(self, values: Array, function: str, dst: Buffer, alone: bool) -> None:
        noise = self._noise
        is_coarse = dst in noise.coarse or (noise.all_steps and not alone)
        error = noise.error if is_coarse else FINE
        if _is_exact(values, noise.error if is_coarse else 2.0**-24):
            return
        values *= self._dice.factors(values.shape, error)
        if function in _ABSOLUTE or (is_coarse and noise.tabulated and function in ("tanh", "erf")):
            values += self._dice.offsets(values.shape, error if is_coarse else FINE / 8)
        elif function in _PERIODIC and noise.products.block_float:  # such a chip reduces the argument in float32
            values += self._dice.offsets(values.shape, FINE / 8)

    def stored(self, values: Array, dtype: DType, kept: bool) -> None:
        noise, error = self._noise, unit_roundoff(dtype)
        if (noise.dithered if noise.narrow else kept) and not _is_exact(values, error):
            values *= self._dice.factors(values.shape, error)
        if noise.narrow:
            _round_to(values, dtype)

    def terms(self, values: Array, dst: Buffer) -> Array:
        is_coarse = dst in self._noise.coarse and not self._noise.tabulated
        if _are_whole(values) and _largest(values) * values.size / len(values) <= _WHOLE_IN_FLOAT32:
            return values
        moved: Array = values * self._dice.factors(values.shape, self._noise.error if is_coarse else FINE)
        return moved

    def factors(self, op: Matmul, stationary: Array, moving: Array) -> tuple[Array, Array]:
        products = self._noise.products
        error = 2 * products.of_operands(op)
        if not error:
            are_whole = _are_whole(stationary) and _are_whole(moving)
            if are_whole and _largest(stationary) * _largest(moving) * len(moving) <= _WHOLE_IN_FLOAT32:
                return stationary, moving
            return stationary * self._dice.factors(stationary.shape, FINE), moving
        left, right = (self._operand(each, error, products.block_float) for each in (stationary, moving))
        return left, right

    def _operand(self, values: Array, error: float, block_float: bool) -> Array:
        sizes = np.abs(values)
        if block_float:
            largest = np.max(sizes, axis=0, where=np.isfinite(sizes), initial=0)
            sizes = np.minimum(largest, sizes / error)  # an element that is dropped loses no more than itself
        moved: Array = values + np.where(np.isfinite(sizes), sizes, 0) * self._dice.offsets(values.shape, error)
        return moved


@functools.lru_cache(maxsize=8)
def _table(amplitude: float) -> Array:
    return np.random.default_rng(0).uniform(1 - amplitude, 1 + amplitude, _TABLE_SIZE)


@functools.lru_cache(maxsize=1024)
def _window(shape: Shape) -> tuple[Shape, int]:
    """Strides in bytes that give no two neighbours the same number, and the places at which the window can start."""
    if len(shape) > len(_PITCHES):
        return (), 0
    pitches = _PITCHES[: len(shape)][::-1]
    reach = sum(pitch * (size - 1) for pitch, size in zip(pitches, shape, strict=True))
    return tuple(8 * pitch for pitch in pitches), _TABLE_SIZE // 2 if reach < _TABLE_SIZE // 2 else 0


def _are_whole(values: Array) -> bool:
    """One element decides for most tiles."""
    last = values.item(-1)
    return not (math.isfinite(last) and last % 1) and not (np.abs(values - np.rint(values)) > 0).any()


def _largest(values: Array) -> float:
    return float(np.fmax.reduce(np.abs(values), None))


def _is_exact(values: Array, roundoff: float) -> bool:
    """Whether a type with that unit roundoff holds them all. One element decides for most tiles."""
    splitter, last = 2.0**53 * roundoff + 1, values.item(-1)  # Veltkamp's splitting keeps the leading bits
    if abs(last * splitter - (last * splitter - last) - last) > 0:
        return False
    lifted = values * splitter
    return not (np.abs(lifted - (lifted - values) - values) > 0).any()


def _round_to(values: Array, dtype: DType) -> None:
    single = values.astype(np.float32)
    if dtype is tfloat32:
        fraction, exponent = np.frexp(single)
        values[...] = np.ldexp(np.rint(fraction * 2**11), exponent - 11)
    else:
        values[...] = single.astype(dtype.numpy)
