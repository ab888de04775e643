"""The bytes that views touch: of many views at once as a region, and of one view element by element."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from kernellang.ir import regions
from kernellang.ir.memory import Shape, View, extent
from kernellang.ir.regions import Region

Array = np.ndarray[Any, Any]
Geometry = tuple[Shape, Shape, int, int]


def geometry(view: View) -> Geometry:
    """Equal for views that reach the same bytes of a buffer in the same order."""
    return view.shape, view.strides, view.offset, view.dtype.itemsize


def windows(view: View) -> View:
    """A view with a run-time index as a plain one, with a first axis for the index. Axes that repeat get size 1."""
    assert view.index is not None
    strides = (view.index.scale, *view.strides)
    return View(view.storage, view.dtype, _unrepeated((view.index.limit, *view.shape), strides), strides, view.offset)


def without_repeats(view: View) -> View:
    return View(view.storage, view.dtype, _unrepeated(view.shape, view.strides), view.strides, view.offset)


@functools.lru_cache(maxsize=1024)
def _unrepeated(shape: Shape, strides: Shape) -> Shape:
    return tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))


def cover(views: list[View]) -> Region:
    """The bytes that any of these views of one buffer may touch.

    Tiles that stand below each other differ only in their rows, so a column of them costs one footprint.
    """
    if len(views) < 2:
        return regions.footprint(views[0], 1) if views else regions.EMPTY
    width = regions.row_bytes(views[0].storage)
    stacks: dict[Geometry, dict[int, View]] = {}
    for view in views:
        if view.index is not None:
            view = windows(view)
        size = view.dtype.itemsize
        row, column = divmod(view.offset * size, width)
        stacks.setdefault((view.shape, view.strides, column, size), {})[row] = view
    bands: dict[int, int] = {}
    for stack in stacks.values():
        top = min(stack)
        for columns, rows in regions.footprint(stack[top], 1).items():
            stacked = 0
            for row in stack:
                stacked |= rows << row - top
            bands[stacked] = bands.get(stacked, 0) | columns
    return _joined(bands.items())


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


class Frame:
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

    def inward(self, region: Region) -> Region:
        return regions.shifted(region, -self.top, -self.left)

    def outward(self, region: Region) -> Region:
        return regions.shifted(region, self.top, self.left)

    def flags(self, region: Region) -> Array:
        """Which bytes of each element lie in a region of this frame."""
        canvas = np.zeros((self.height, self.width), np.bool_)
        for columns, rows in region.items():
            length = columns.bit_length()
            canvas[regions.members(rows), :length] = flags_of(columns, length)
        return strided(canvas.reshape(-1), *self.pattern)

    def region(self, flags: Array) -> Region:
        """The inverse of `flags`."""
        canvas = np.zeros((self.height, self.width), np.bool_)
        strided(canvas.reshape(-1), *self.pattern)[...] = flags
        packed = np.packbits(canvas, axis=1, bitorder="little")
        rows: dict[bytes, int] = {}
        for row in np.flatnonzero(packed.any(axis=1)).tolist():
            columns = packed[row].tobytes()
            rows[columns] = rows.get(columns, 0) | 1 << row
        return {int.from_bytes(columns, "little"): held for columns, held in rows.items()}


def elements_in(view: View, region: Region) -> Array:
    """Which elements of a plain view have a byte in the region, in a shape that broadcasts to the view's."""
    touched = regions.footprint(view, 1)
    frame = Frame(view, touched)
    inside: Array = np.asarray(frame.flags(frame.inward(regions.intersect(region, touched))).any(axis=-1))
    return inside
