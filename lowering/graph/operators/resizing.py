"""Resizing"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernellang.targets.arrays import Array
from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import is_float, merged, on_axis, take, where, widened
from lowering.graph.operators.table import Ints, Operation, axes_of, known, one_of, rule
from lowering.graph.values import Value

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def cubic_near(distance: Any, a: float) -> Any:
    """Keys's kernel up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _places(mode: str, size: int, width: float, count: int, region: Sequence[float]) -> Array:
    """Where in the input each of `count` outputs lies. `width` is their number before it is rounded."""
    steps = np.arange(count, dtype=float)
    # A scale such as 1.3 is given in float32. Rounding the quotients to that keeps a tie a tie.
    corners, centres = ((each * size / width).astype(np.float32).astype(float) for each in (steps, steps + 0.5))
    start, stop = region
    across = steps * (size - 1) / max(count - 1, 1)
    modes: dict[str, Array] = {
        "half_pixel": centres - 0.5,
        "half_pixel_symmetric": centres - 0.5 + size / 2 * (1 - count / width),
        "pytorch_half_pixel": (centres - 0.5) * (count > 1),
        "tf_half_pixel_for_nn": centres,
        "align_corners": across,
        "asymmetric": corners,
        "tf_crop_and_resize": start * (size - 1) + (stop - start) * (across if count > 1 else steps + (size - 1) / 2),
    }
    one_of("coordinate_transformation_mode", mode, modes)
    return modes[mode]


def _taps(places: Array, size: int, cubic: float | None, stretch: float, exclude_outside: int) -> tuple[Array, Array]:
    """The inputs and their weights, as [taps, outputs]."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    indices = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = np.abs(indices - places) / stretch
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.where(distance <= 1, cubic_near(distance, cubic), cubic_far(np.minimum(distance, 2), cubic))
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < size))
    totals = weights.sum(axis=0)
    return indices, weights / np.where(totals, totals, 1)


def _taken(x: Value, indices: Array, axis: int) -> Value:
    rows = np.clip(indices, 0, x.shape[axis] - 1).astype(np.int32)
    if rows.ndim == 1 and not rows.size % x.shape[axis]:  # whole repeats of each element are a view
        return merged(take(x, x.graph.constant(rows.reshape(x.shape[axis], -1)), axis), axis, axis + 2)
    return take(x, x.graph.constant(rows), axis)


def _widths(sizes: Sequence[int], scales: Any, wanted: Any, policy: str) -> tuple[Array, Array]:
    """The new length of each axis, before and after rounding."""
    one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    given = [each for each in (scales, wanted) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(sizes),) or not (given[0] > 0).all():
        raise ValueError("it needs either a positive scale or a positive size for each axis")
    if given[0] is scales:
        counts = np.floor(scales.astype(np.float32) * np.array(sizes, np.float32))  # the scales are float32 too
        return scales.astype(float) * sizes, counts.astype(int)
    if policy == "stretch":
        return wanted.astype(float), wanted
    widths = np.array(sizes) * (min if policy == "not_larger" else max)(wanted / np.array(sizes))
    return widths, np.floor(widths + 0.5).astype(int)


@rule("Resize", "Upsample")
def resize(
    op: Operation,
    x: Value,
    *operands: Value | None,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    """Integers only by `nearest`."""
    one_of("mode", mode, ("nearest", "linear", "cubic"))
    if mode != "nearest" and not is_float(x):
        raise Unsupported("ONNX does not say how interpolated integers are rounded: cast them to float first")
    one_of("nearest_mode", nearest_mode or "floor", _NEAREST)
    roi, *extents = [*([None] if op.version < 11 else []), *operands, None, None, None][:3]
    scales, sizes = (None if each is None else known(each, "scales or sizes") for each in extents)
    chosen = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    widths, counts = _widths([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions: Any = known(roi, "roi").astype(float).reshape(2, -1).T if crops else [(0, 1)] * len(chosen)
    y, outside = x if mode == "nearest" else widened(x), []
    for axis, width, count, region in zip(chosen, widths, counts, regions, strict=True):
        size = x.shape[axis]
        places = _places(coordinate_transformation_mode, size, width, count, region) if count else np.empty(0)
        if np.array_equal(places, np.arange(size)) or (width == size and tuple(region) == (0, 1)):
            continue
        if crops:
            outside.append(on_axis(op.graph.constant((places < 0) | (places > size - 1)), axis, x.ndim))
        if mode == "nearest":  # before opset 11 there was no choice
            y = _taken(y, _NEAREST[nearest_mode or ("ceil" if width < size else "floor")](places), axis)
        else:
            stretch = max(size / width, 1) if antialias else 1
            indices, weights = _taps(places, size, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside)
            factors = op.graph.constant(weights, np.float32).reshape([*weights.shape, *[1] * (x.ndim - axis - 1)])
            y = op.graph.reduce("sum", _taken(y, indices, axis) * factors, [axis])
    y = y.astype(x.dtype)
    for beyond in outside:
        y = where(beyond, op.graph.constant(extrapolation_value).astype(x.dtype), y)
    return y
