"""Constants, shapes and moves"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernellang.frontends.model import LONGEST_IOTA
from lowering.graph.operators import arrays
from lowering.graph.operators.arrays import apply, full, iota, merged, where
from lowering.graph.operators.conversions import dtype_of
from lowering.graph.operators.table import Ints, Operation, axes_of, axis_of, ints, known, one_of, rule
from lowering.graph.values import Value


@rule("Identity")
def identity(op: Operation, x: Any) -> Any:
    return x


@rule("Constant")
def constant(
    op: Operation,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    """Not strings, and not sparse."""
    forms = ((value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8"))
    given = [form for form in forms if form[0] is not None]
    if len(given) != 1:
        raise ValueError("a constant needs exactly one value")
    return op.graph.constant(*given[0])


@rule("ConstantOfShape")
def constant_of_shape(op: Operation, shape: Value, *, value: Any = None) -> Value:
    return full(op.graph, ints(shape, "shape"), np.float32(0) if value is None else value.reshape(()), None)


@rule("Range")
def arange(op: Operation, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (known(each, "bounds").item() for each in (start, limit, delta))
    if not step:
        raise ValueError("delta is 0")
    count = -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step)
    if count > LONGEST_IOTA and isinstance(step, int) and max(abs(first), abs(last), abs(last - first)) < 1 << 31:
        counted: Value = iota(op.graph, count) * step + first
        return counted.astype(start.dtype)
    return op.graph.constant((first + np.arange(max(count, 0)) * step).astype(start.dtype))


@rule("EyeLike")
def eye_like(op: Operation, x: Value, *, k: int, dtype: int | None = None) -> Value:
    return apply("equal", _diagonals(op, *x.shape), k).astype(x.dtype if dtype is None else dtype_of(dtype))


def _diagonals(op: Operation, *shape: int) -> Value:
    """The column less the row."""
    rows, columns = shape
    return iota(op.graph, columns) - iota(op.graph, rows)[:, None]


@rule("Trilu")
def trilu(op: Operation, x: Value, k: Value | None = None, *, upper: int) -> Value:
    diagonals = _diagonals(op, *x.shape[-2:])
    if k is not None and k.data is not None:
        k = arrays.clip(k, -x.shape[-2], x.shape[-1])
    edge = 0 if k is None else k.reshape(()).astype(np.int32)
    return where(diagonals >= edge if upper else diagonals <= edge, x, 0)


@rule("Shape")
def shape_of(op: Operation, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return op.graph.constant(x.shape[start:end], np.int64)


@rule("Size")
def size_of(op: Operation, x: Value) -> Value:
    return op.graph.constant(x.size, np.int64)


@rule("Reshape")
def reshape(op: Operation, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = ints(shape, "shape")
    if min(sizes, default=0) < -1:
        raise ValueError(f"the shape {sizes} has a negative size")
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@rule("Flatten")
def flatten(op: Operation, x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Squeeze")
def squeeze(op: Operation, x: Value, axes: Ints | None = None) -> Value:
    dropped = None if axes is None else axes_of(axes, x.ndim)
    return x.reshape(np.broadcast_to(0, x.shape).squeeze(dropped).shape)


@rule("Unsqueeze")
def unsqueeze(op: Operation, x: Value, axes: Ints) -> Value:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), ints(axes, "axes")).shape)


@rule("Transpose")
def transpose(op: Operation, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return x.transpose(perm)


@rule("Expand")
def expand(op: Operation, x: Value, shape: Value) -> Value:
    return x.broadcast_to(np.broadcast_shapes(x.shape, tuple(ints(shape, "shape"))))


@rule("Tile")
def tile(op: Operation, x: Value, repeats: Value) -> Value:
    counts = ints(repeats, "repeats")
    if len(counts) != x.ndim:
        raise ValueError(f"there are {len(counts)} repeats for {x.ndim} axes")
    pairs = list(zip(counts, x.shape, strict=True))
    repeated = x[(None, slice(None)) * x.ndim].broadcast_to([*itertools.chain(*pairs)])
    return repeated.reshape([count * size for count, size in pairs])


@rule("Slice")
def slice_of(
    op: Operation, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    firsts, lasts = ints(starts, "starts"), ints(ends, "ends")
    chosen = axes_of(range(len(firsts)) if axes is None else axes, x.ndim)
    strides = [1] * len(firsts) if steps is None else ints(steps, "steps")
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise ValueError("starts, ends, axes and steps differ in length")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backwards from before the first element, ONNX takes that element, and Python none.
        x = x.along(axis, slice(max(first, -x.shape[axis]), last, step))
    return x


@rule("Split")
def split_of(
    op: Operation, x: Value, split: Ints | None = None, *, axis: int, num_outputs: int | None = None
) -> tuple[Value, ...]:
    size, count = x.shape[axis_of(axis, x.ndim)], num_outputs or len(op.wanted)
    if split is not None:
        return tuple(pieces(x, ints(split, "split"), axis))
    each = -(-size // count)
    if num_outputs is None and size % count:
        raise ValueError(f"an axis of {size} cannot be split into {count} equal parts")
    return tuple(x.along(axis, slice(part * each, (part + 1) * each)) for part in range(count))


def pieces(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"the parts {list(sizes)} do not make up an axis of {x.shape[axis]}")
    return [x.along(axis, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("Concat")
def concat(op: Operation, *parts: Value, axis: int) -> Value:
    return arrays.concatenate(parts, axis)


@rule("Pad")
def pad(
    op: Operation, x: Value, pads: Ints, value: Value | float | None = None, axes: Ints | None = None, *, mode: str
) -> Value:
    one_of("mode", mode, ("constant", "edge", "reflect", "wrap"))
    chosen, amounts = axes_of(range(x.ndim) if axes is None else axes, x.ndim), ints(pads, "pads")
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"there are {len(amounts)} pads for {len(chosen)} axes")
    by_axis = {axis: (amounts[place], amounts[place + len(chosen)]) for place, axis in enumerate(chosen)}
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode != "constant" or not isinstance(value, Value):
        return arrays.pad(x, widths, value if isinstance(value, float) else 0, mode)
    if value.data is not None and (x.dtype.itemsize < 8 or abs(value.data.astype(float)).max(initial=0) < 2**31):
        return arrays.pad(x, widths, value.data.item() if value.size else 0)
    padded = arrays.pad(x, widths)
    for axis, (before, _) in enumerate(widths):
        place = iota(op.graph, padded.shape[axis], axis, x.ndim)
        padded = where((place >= before) & (place < before + x.shape[axis]), padded, value.reshape(()))
    return padded


@rule("DepthToSpace")
def depth_to_space(op: Operation, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    one_of("mode", mode, ("DCR", "CRD"))
    images, _, height, width = x.shape
    channels = [blocksize, blocksize, -1] if mode == "DCR" else [-1, blocksize, blocksize]
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = x.reshape([images, *channels, height, width]).transpose(order)
    return blocks.reshape([images, -1, height * blocksize, width * blocksize])


@rule("SpaceToDepth")
def space_to_depth(op: Operation, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    one_of("mode", mode, ("DCR", "CRD"))
    images, channels, height, width = x.shape
    blocks = x.reshape([images, channels, height // blocksize, blocksize, width // blocksize, blocksize])
    return merged(blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)), 1, 4)
