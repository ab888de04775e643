"""What an array of 64 bits would lose in 32, beyond rounding.

An integer has to fit. A float64 array is judged whole, and by each of its columns, rows and other slices, since a table
may hold timestamps beside ordinary measurements.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kernellang.targets.arrays import Array

NARROWER = {"float64": "float32", "int64": "int32", "uint64": "uint32"}
WHOLE = 2.0**24
"""float32 holds every integer up to this."""
TOLERATED = 0.01
"""The part of a difference between neighbours that rounding may take."""
SHARE = 0.25
"""The share of the differences that may lose more, among values past `WHOLE`."""

_NOISE = 2.0**-43  # values as close as this, relative to their size, are equal but for float64's own rounding
_SMALLEST = float(np.finfo(np.float32).tiny)
_HUGE = 1e37  # a few of these can add up to more than bfloat16 holds
_FEW = 64  # among more slices than this, two values are often close by chance


class Loss(NamedTuple):
    """`part` indexes the elements, and `text` follows the array's name in a sentence."""

    part: Any
    text: str
    advice: str


def is_mask(value: Any) -> bool:
    """Whether a number or an array holds a finite value that bfloat16 may round to an infinity."""
    if not isinstance(value, np.ndarray):
        return isinstance(value, float) and _HUGE <= abs(value) < math.inf
    if value.min(initial=0) > -_HUGE and value.max(initial=0) < _HUGE:
        return False
    return bool((np.isfinite(value) & (np.abs(value) >= _HUGE)).any())


def find_loss(array: Array) -> Loss | None:
    with np.errstate(all="ignore"):
        narrow = array.astype(NARROWER[array.dtype.name])
        is_float = array.dtype.kind == "f"
        lost = np.isinf(narrow) & np.isfinite(array) if is_float else narrow != array
        if lost.any():
            index = tuple(map(int, np.argwhere(lost)[0]))
            text = f"holds {array[index]} at {list(index)}, which does not fit in {narrow.dtype}"
            return Loss(index, text, f"the device carries {array.dtype} as {narrow.dtype}")
        return next(_wiped_out(array), None) if is_float and (narrow != array).any() else None


def find_loss_between(x: Array, y: Array) -> Loss | None:
    """What the differences between two float64 arrays of one shape would lose."""
    with np.errstate(all="ignore"):
        steps, size = np.abs(x - y), np.abs(x)
        slips = np.abs((x.astype(np.float32) - x) - (y.astype(np.float32) - y))
        real = steps > _NOISE * size
        spoilt = real & (size > WHOLE) & (slips > TOLERATED * steps)
    if spoilt.sum() <= SHARE * real.sum():
        return None
    text = f"by {np.median(steps[spoilt]):.3g} near {size[spoilt].max():.6g}, which float32 cannot hold"
    return Loss(spoilt, text, "subtract their offset first, or convert them with astype(np.float32) to accept that")


def _wiped_out(array: Array) -> Iterator[Loss]:
    if not np.isfinite(array).all():
        array = np.where(np.isfinite(array), array, np.nan)
    axes = [axis for axis in range(array.ndim) if 1 < array.shape[axis] < array.size]
    for axis in (None, *axes):
        others = None if axis is None else tuple(each for each in range(array.ndim) if each != axis)
        low, high = (np.atleast_1d(fold.reduce(array, others)) for fold in (np.fmin, np.fmax))
        size = np.maximum(-low, high)
        is_long = len(size) <= _FEW or array.size > 2 * len(size)
        tiny = (size > 0) & (size < _SMALLEST)
        large = (size > WHOLE) & (high > low) & is_long
        flat = _flat_slices(low, high, size, whole=axis is None) & is_long
        if axis is not None and tiny.any() and _has_tails(array):
            tiny[:] = False
        for place in np.flatnonzero(tiny | large | flat):
            part: Any = (...,) if axis is None else (*[slice(None)] * axis, place)
            where = "" if axis is None else f" at [{':, ' * axis}{place}]"
            if tiny[place]:
                text = f"holds no value above {size[place]:.3g}{where}, and float32 ends at {_SMALLEST:.3g}"
                yield Loss(part, text, "scale it first, or convert it with astype(np.float32) if zeros will do")
            elif step := _lost_step(array[part].ravel(), flat[place]):
                text = f"varies by steps of {step:.3g} near {size[place]:.6g}{where}, which float32 cannot hold"
                yield Loss(
                    part, text, "subtract its offset first, or convert it with astype(np.float32) to accept that"
                )


def _flat_slices(low: Array, high: Array, size: Array, whole: bool) -> Array:
    """Those that are mostly an offset. In a smooth field the neighbours are too, and probabilities saturate at 1."""
    spread = np.nan_to_num((high - low) / size)
    flat: Array = (spread > _NOISE) & (spread < 1 / 8)
    if not whole:
        beside = np.pad(spread, 1, constant_values=np.inf)
        flat &= (np.minimum(beside[:-2], beside[2:]) > 1000 * spread) & ~((size > 0.99) & (size <= 1))
    return flat


def _has_tails(array: Array) -> bool:
    """Whether its tiny values are the far end of a distribution: others lie on the way to them, or all sum to 1."""
    size = np.abs(array)
    if ((size >= _SMALLEST) & (size < 1e-15)).any():
        return True
    sums = (array.sum(axes) for axes in (None, *range(array.ndim)))
    return bool(array.min() >= 0) and any(np.allclose(each, 1) for each in sums)


def _lost_step(values: Array, is_flat: bool) -> float | None:
    """The typical difference between neighbours, if rounding spoils those."""
    values = values[~np.isnan(values)]
    steps, slips = np.abs(np.diff(values)), np.abs(np.diff(values.astype(np.float32) - values))
    size = np.abs(values[1:])
    real = steps > _NOISE * size
    steps, slips, size = steps[real], slips[real], size[real]
    spoilt = slips > TOLERATED * steps
    if (is_flat and slips.sum() > TOLERATED * steps.sum()) or (spoilt & (size > WHOLE)).sum() > SHARE * len(steps):
        return float(np.median(steps[spoilt]))
    return None
