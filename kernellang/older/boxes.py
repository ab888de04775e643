"""What a mask leaves of an instruction's shape, as disjoint boxes. Nearly every mask leaves one box, or none."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernellang.ir.memory import Shape
from kernellang.older.indices import GridIndex, GridMask, Table, together, truth
from kernellang.tracing.builder import fail

Box = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""

NEVER = GridIndex((), -1, ())


def whole_box(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def conditions_of(mask: Any, shape: Shape) -> list[GridIndex]:
    """What a user's `mask=` demands, over the axes of a tile of that shape."""
    if mask is None:
        return []
    if type(mask) is not GridMask:
        return [] if truth(mask) else [NEVER.moved((), shape)]
    conditions = mask.conditions
    if len({len(condition.shape) for condition in conditions}) > 1 and any(len(each.shape) == 1 for each in conditions):
        conditions = tuple(together(conditions))
    return [aligned(condition, shape) for condition in conditions]


def aligned(index: GridIndex, shape: Shape) -> GridIndex:
    """The index over a tile's axes, which are its own from the left, or else from the right."""
    if index.shape == shape:
        return index
    rank, varying = len(index.shape), index.varying()
    from_left = [axis if axis < len(shape) else None for axis in range(rank)]
    from_right = [axis if axis > 0 else None for axis in range(len(shape) - rank, len(shape))]
    if rank > 1:
        from_right[0] = 0
    for allowed in ((), (1,)):  # along an axis of size 1, the first position decides
        for axes in (from_left, from_right):
            sizes = [1 if (axis := axes[own]) is None else shape[axis] for own in varying]
            if all(size == index.shape[own] or size in allowed for own, size in zip(varying, sizes, strict=True)):
                return index.moved([axis if own in varying else None for own, axis in enumerate(axes)], shape)
    advice = "make it from the grids that index the tile, or from aranges of the same sizes on the same axes"
    fail("illegal-operand", f"a mask or a grid of shape {index.shape} does not fit a tile of shape {shape}", advice)


def boxes_of(conditions: Sequence[GridIndex], shape: Shape) -> list[Box] | None:
    """The positions at which no condition is negative, or None if that is all of them."""
    spans, mixed = list(whole_box(shape)), []
    for condition in conditions:
        low, high = condition.extremes()
        if high < 0:
            return []
        if low >= 0:
            continue
        axis, *others = condition.varying()
        if others or condition.table is not None:
            mixed.append(condition)
        elif (step := condition.steps[axis]) > 0:
            spans[axis] = max(spans[axis][0], -(condition.start // step)), spans[axis][1]
        else:
            spans[axis] = spans[axis][0], min(spans[axis][1], condition.start // -step + 1)
    box = tuple(spans)
    if any(low >= high for low, high in box):
        return []
    boxes = [box]
    if mixed:
        tables = np.broadcast_arrays(*(condition.within(box).values() >= 0 for condition in mixed))
        boxes = list(_cut(np.logical_and.reduce(tables), box))
    return None if boxes == [whole_box(shape)] else boxes


def cut_along(boxes: list[Box], axes: Sequence[int]) -> list[Box]:
    """The same positions, in boxes that have one position on each of those axes."""

    def parts(axis: int, span: tuple[int, int]) -> list[tuple[int, int]]:
        return [(at, at + 1) for at in range(*span)] if axis in axes else [span]

    return [part for box in boxes for part in itertools.product(*itertools.starmap(parts, enumerate(box)))]


def _cut(kept: Table, box: Box) -> Iterator[Box]:
    """Along the first axis, each run of equal slices is cut alike."""
    if kept.all():
        yield box
    elif kept.any():
        (low, high), rows = box[0], kept.reshape(len(kept), -1)
        changes = np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), high - low]):
            for rest in _cut(kept[start], box[1:]):
                yield ((low + start, low + stop), *rest)
