"""Sampling at run-time positions"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import apply, clip, in_float32, iota, merged, on_axis, take, where, widened
from lowering.graph.operators.indexing import within
from lowering.graph.operators.products import matmul
from lowering.graph.operators.resizing import cubic_far, cubic_near
from lowering.graph.operators.table import Operation, one_of, rule
from lowering.graph.operators.windows import Sizes, windows
from lowering.graph.values import Value

_FAR = 2.0**30  # a position beyond this is outside any image, and its taps still fit in int32


def _taps(places: Value, mode: str) -> tuple[Value, Value | None]:
    """The int32 neighbours of each position and their weights, along a new first axis."""
    places = clip(places, -_FAR, _FAR)
    if mode == "nearest":
        return apply("round", places).astype(np.int32)[None], None
    steps = iota(places.graph, 2 if mode == "linear" else 4, 0, places.ndim + 1) - (mode == "cubic")
    low = apply("floor", places)
    distance = apply("abs", places - low - widened(steps))
    if mode == "linear":
        return low.astype(np.int32) + steps, 1 - distance
    return low.astype(np.int32) + steps, where(distance <= 1, cubic_near(distance, -0.75), cubic_far(distance, -0.75))


def _reflected(index: Value, size: int, about_centres: int) -> Value:
    period = max(2 * (size - about_centres), 1)
    index = apply("mod", index, period)
    return where(index < size, index, period - 1 + about_centres - index)


def _terms(x: Value, images: Value, places: Sequence[Value], mode: str, padding: str, align_corners: int = 0) -> Value:
    """The weighted neighbours of points of `x` [images, channels, *spatial], as [neighbours, *points, channels].

    `images` and each of `places` broadcast to the points, and have all their axes.
    """
    shape = np.broadcast_shapes(images.shape, *(each.shape for each in places))
    rows, factors, inside = images, [], []
    for axis, (size, place) in enumerate(zip(x.shape[2:], places, strict=True)):
        key = (*[None] * axis, slice(None), *[None] * (len(places) - axis - 1))
        index, weights = _taps(place, mode)
        if weights is not None:
            factors.append(weights[key][..., None])
        if padding == "zeros":
            inside.append(((index >= 0) & (index < size))[key][..., None])
        index = _reflected(index, size, align_corners) if padding == "reflection" else clip(index, 0, size - 1)
        rows = rows * size + index[key]
    terms = take(merged(x.moveaxis(1, -1), 0, -1), rows)
    for condition in inside:
        terms = where(condition, terms, 0)
    return math.prod(factors, start=terms).reshape([-1, *shape, x.shape[1]])


@rule("GridSample")
def grid_sample(op: Operation, x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str) -> Value:
    mode, rank = mode.removeprefix("bi"), x.ndim - 2
    one_of("mode", mode, ("nearest", "linear", "cubic"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, x.shape[0], rank):
        raise ValueError("the grid does not give a position on each spatial axis of each image")
    points = merged(widened(grid), 1, -1)[..., ::-1]
    places = [
        (points[..., axis] + 1) / 2 * (size - 1) if align_corners else ((points[..., axis] + 1) * size - 1) / 2
        for axis, size in enumerate(x.shape[2:])
    ]
    source, images = x if mode == "nearest" else widened(x), iota(op.graph, x.shape[0], 0, 2)
    y = op.graph.reduce("sum", _terms(source, images, places, mode, padding_mode, align_corners), [0])
    return y.astype(x.dtype).moveaxis(2, 1).reshape([*x.shape[:2], *grid.shape[1:-1]])


@rule("RoiAlign")
@in_float32
def roi_align(
    op: Operation,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    """`sampling_ratio` must be given."""
    one_of("mode", mode, ("avg", "max"))
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    if sampling_ratio < 1:
        raise Unsupported("with a sampling_ratio of 0, the number of samples depends on the model's data")
    if x.ndim != 4 or boxes.shape != (images.size, 4):
        raise ValueError("it takes images of 2 spatial axes, and 4 numbers for each region")
    shifted = coordinate_transformation_mode == "half_pixel"
    corners, places, inside = boxes * spatial_scale - 0.5 * shifted, [], []
    for axis, (size, bins) in enumerate(zip(x.shape[2:], (output_height, output_width), strict=True)):
        start, stop = (on_axis(corners[:, column - axis], 0, 3) for column in (1, 3))
        extent = stop - start if shifted else apply("maximum", stop - start, 1)
        shares = (np.arange(bins * sampling_ratio) + 0.5) / (bins * sampling_ratio)
        place = start + extent * on_axis(op.graph.constant(shares, np.float32), 1 + axis, 3)
        inside.append((place >= -1) & (place <= size))
        places.append(clip(place, 0, size - 1))
    terms = _terms(x, on_axis(within(images, 0, x.shape[0] - 1), 0, 3), places, "linear", "border")
    samples = where(
        (inside[0] & inside[1])[..., None], op.graph.reduce("sum" if mode == "avg" else "max", terms, [0]), 0
    )
    cells = samples.reshape([images.size, output_height, sampling_ratio, output_width, sampling_ratio, x.shape[1]])
    return op.graph.reduce("mean" if mode == "avg" else "max", cells, [2, 4]).moveaxis(3, 1)


@rule("DeformConv")
@in_float32
def deform_conv(
    op: Operation,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Value:
    at, rank = windows(x.shape[2:], kernel_shape or w.shape[2:], strides, dilations, pads), x.ndim - 2
    taps, outputs = (np.indices(each).reshape(rank, -1) for each in (at.taps, at.outputs))
    points = (x.shape[0] * offset_group, taps.shape[1], outputs.shape[1])
    moves, places = offsets.reshape([*points[:2], rank, points[2]]), []
    for axis in range(rank):
        plain = taps[axis][:, None] * at.dilations[axis] + outputs[axis] * at.strides[axis] - at.padding[axis][0]
        places.append(moves[:, :, axis] + op.graph.constant(plain, np.float32))
    images = x.reshape([points[0], -1, *x.shape[2:]])
    samples = op.graph.reduce("sum", _terms(images, iota(op.graph, points[0], 0, 3), places, "linear", "zeros"), [0])
    samples = samples if mask is None else samples * mask.reshape([*points, 1])
    columns = samples.moveaxis(3, 1).reshape([x.shape[0], group, -1, points[2]])
    y = matmul(w.reshape([group, w.shape[0] // group, -1]), columns).reshape([x.shape[0], w.shape[0], *at.outputs])
    return y if bias is None else y + on_axis(bias, 1, y.ndim)
