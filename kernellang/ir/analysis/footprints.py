"""The bytes that views touch: of many views at once as a region, and of one view element by element."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from kernellang.ir import regions
from kernellang.ir.memory import Shape, View, extent, restrided, unrepeated_shape, without_repeats
from kernellang.ir.regions import Region

Array = np.ndarray[Any, Any]
ViewKey = tuple[Shape, Shape, int, int]


def geometry(view: View) -> ViewKey:
    """Equal for views that reach the same bytes of a buffer in the same order."""
    return view.shape, view.strides, view.offset, view.dtype.itemsize


def windows(view: View) -> View:
    """A view with a run-time index as a plain one, with a first axis for the index. Axes that repeat get size 1."""
    assert view.index is not None
    strides = (view.index.scale, *view.strides)
    return restrided(view, unrepeated_shape((view.index.limit, *view.shape), strides), strides)


def cover(views: list[View], top: int = 0) -> Region:
    """The bytes that any of these views of one buffer may touch, with rows counted from `top`.

    Tiles that stand below each other differ only in their rows, so a column of them costs one footprint.
    """
    if not views:
        return regions.EMPTY
    width = regions.row_bytes(views[0].storage)
    if len(views) == 1:
        return _raised_footprint(views[0], top * width)
    stacks: dict[ViewKey, dict[int, View]] = {}
    for view in views:
        if view.index is not None:
            view = windows(view)
        size = view.dtype.itemsize
        row, column = divmod(view.offset * size, width)
        stacks.setdefault((view.shape, view.strides, column, size), {})[row] = view
    bands: dict[int, int] = {}
    for stack in stacks.values():
        first = min(stack)
        for columns, rows in _raised_footprint(stack[first], top * width).items():
            stacked = 0
            for row in stack:
                stacked |= rows << row - first
            bands[stacked] = bands.get(stacked, 0) | columns
    return _joined(bands.items())


def _raised_footprint(view: View, distance: int) -> Region:
    offset = view.offset - distance // view.dtype.itemsize
    return regions.footprint(View(view.storage, view.dtype, view.shape, view.strides, offset, view.index), 1)


def _joined(bands: Iterable[tuple[int, int]]) -> Region:
    region: Region = {}
    taken = 0
    for rows, columns in bands:
        if rows & taken:
            region = regions.union(region, {columns: rows})
        else:
            region[columns] = region.get(columns, 0) | rows
        taken |= rows
    return region


def strided(flat: Array, shape: Shape, strides: Shape, start: int, span: int) -> Array:
    """A pattern over a flat array in which an element takes `span` cells. The cells are the last axis."""
    cell = flat.itemsize
    steps = (*(stride * span * cell for stride in strides), cell)
    return np.ndarray((*shape, span), flat.dtype, flat, start * cell, steps)


def affine(shape: Shape, strides: Shape, offset: int) -> Array:
    """`offset + dot(strides, i)` for each element `i`."""
    terms = (axis * stride for axis, stride in zip(np.indices(shape, np.int64, sparse=True), strides, strict=True))
    return np.asarray(functools.reduce(np.add, terms, np.array(offset, np.int64)))


def flags_of(bits: int, length: int) -> Array:
    octets = np.frombuffer(bits.to_bytes(-(-length // 8), "little"), np.uint8)
    return np.unpackbits(octets, count=length, bitorder="little").view(np.bool_)


class ViewFrame:
    """The rows of a buffer that a view lies on, moved to the corner, so that equal tiles anywhere have equal `key`s."""

    def __init__(self, view: View, touched: Region) -> None:
        view = without_repeats(view)
        size = view.dtype.itemsize
        self.width = regions.row_bytes(view.storage)
        lowest, highest = extent(view.shape, view.strides)
        self.top = (view.offset + lowest) * size // self.width
        self.height = ((view.offset + highest + 1) * size - 1) // self.width + 1 - self.top
        self.left = min((columns & -columns).bit_length() - 1 for columns in touched)
        self.pattern = (view.shape, view.strides, view.offset * size - self.top * self.width - self.left, size)
        self.key = (self.pattern, self.width)
        # Mostly the first axis steps from row to row, and then one row can stand for all that are like it.
        self._stacked = view.strides[0] * size == self.width and view.shape[0] == self.height

    def inward(self, region: Region) -> Region:
        return regions.shifted(region, -self.top, -self.left)

    def outward(self, region: Region) -> Region:
        return regions.shifted(region, self.top, self.left)

    def flags(self, region: Region) -> Array:
        """Which bytes of each element lie in a region of this frame, in a shape that broadcasts to the view's."""
        kinds = np.zeros(self.height, np.intp)
        canvas = np.zeros((len(region) + 1, self.width), np.bool_)
        for kind, (columns, rows) in enumerate(region.items(), 1):
            kinds[regions.members(rows)] = kind
            canvas[kind, : columns.bit_length()] = flags_of(columns, columns.bit_length())
        if not self._stacked:
            return collapsed(self._window(canvas[kinds]))
        return np.asarray(collapsed(self._window(canvas))[collapsed(kinds)])

    def region(self, flags: Array) -> Region:
        """The inverse of `flags`."""
        groups = [1 << row for row in range(self.height)]
        if self._stacked:
            alike: dict[bytes, list[int]] = {}
            for row, line in enumerate(flags):
                alike.setdefault(line.tobytes(), []).append(row)
            groups = [sum(groups[row] for row in rows) for rows in alike.values()] if len(flags) > 1 else [sum(groups)]
            flags = flags[[rows[0] for rows in alike.values()]]
        canvas = np.zeros((len(groups), self.width), np.bool_)
        self._window(canvas)[...] = flags
        region: Region = {}
        for rows, line in zip(groups, np.packbits(canvas, axis=1, bitorder="little"), strict=True):
            if columns := int.from_bytes(line, "little"):
                region[columns] = region.get(columns, 0) | rows
        return region

    def _window(self, canvas: Array) -> Array:
        shape, strides, start, size = self.pattern
        shape = (len(canvas), *shape[1:]) if self._stacked else shape
        return strided(canvas.reshape(-1), shape, strides, start, size)


def collapsed(array: Array) -> Array:
    """The array with size 1 on every axis along which it does not vary."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            first, last = array.take([0], axis), array.take([-1], axis)
            if (first == last).all() and (array == first).all():
                array = first
    return array


def elements_in(view: View, region: Region) -> Array:
    """Which elements of a plain view have a byte in the region, in a shape that broadcasts to the view's."""
    touched = regions.footprint(view, 1)
    frame = ViewFrame(view, touched)
    inside: Array = np.asarray(frame.flags(frame.inward(regions.intersect(region, touched))).any(axis=-1))
    return inside
