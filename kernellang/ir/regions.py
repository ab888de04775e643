"""Exact sets of a buffer's bytes, at a cost that hardly depends on the size of a tile.

A buffer is laid out as rows (on chip, its partitions). A region maps a set of columns to the set of rows that have
exactly those columns, and both sets are the bits of a Python int. A strided view is usually one such pair, and an
output half written tile by tile is two. Regions are never changed in place. A column is `unit` bytes wide.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernellang.ir.dtypes import DType
from kernellang.ir.memory import ON_CHIP, Buffer, Shape, View, is_contiguous, retyped, row_major

Region = dict[int, int]
EMPTY: Region = {}
_FEW = 4
_INDICES_IN_A_ROW = 128


def row_bytes(buffer: Buffer) -> int:
    """The length of the rows in which the buffer's regions are laid out."""
    if buffer.space in ON_CHIP:
        return buffer.partition_bytes
    return _balanced_row(buffer.shape, buffer.dtype.itemsize)


@functools.lru_cache(maxsize=4096)
def _balanced_row(shape: Shape, itemsize: int) -> int:
    """A row that keeps both bit sets short, and follows the axes where it can so that tiles stay rectangles."""
    size = max(math.prod(shape), 1)
    rows = [row for row in (*row_major(shape), size) if row and row * itemsize % 4 == 0]
    best = min(rows, key=lambda row: max(row, size // row), default=0)
    if not best or max(best, size // best) > 1 << 16:
        balanced = max(4, 1 << (size.bit_length() + 1) // 2)
        if not best or max(best, size // best) > 16 * balanced:
            # An axis whose stride is not whole words has two or four indices in a row.
            doubled = (row * 4 // math.gcd(row * itemsize, 4) for row in row_major(shape) if size > 1 << 16)
            best = min(doubled, key=lambda row: max(row, size // row), default=0)
        if not best or max(best, size // best) > 16 * balanced:
            best = _row_within_axis(shape, itemsize, balanced)
    return best * itemsize


def _row_within_axis(shape: Shape, itemsize: int, balanced: int) -> int:
    """For a tensor with a very long axis: a row that divides its stride, so that slices of that axis stay rectangles.

    With any other row each index of the outer axes starts in a column of its own, which only a few of them can afford.
    """
    size, strides = math.prod(shape), (math.prod(shape), *row_major(shape))
    outer = min((stride for stride in strides if stride >= balanced), default=0)
    inner = max(stride for stride in strides if stride < balanced)
    if outer == size and inner > _FEW:  # the long axis is the first: a row holds a number of its indices
        return inner * min(_INDICES_IN_A_ROW, max(4, 1 << (balanced // inner).bit_length() - 1))
    if not outer or size // outer <= _FEW or outer % balanced == 0:
        return balanced
    outer *= 4 // math.gcd(outer * itemsize, 4)  # a row is whole words
    rows = (row for low in range(1, math.isqrt(outer) + 1) if outer % low == 0 for row in (low, outer // low))
    return min((row for row in rows if row * itemsize % 4 == 0), key=lambda row: max(row, size // row))


def everything(buffer: Buffer, unit: int) -> Region:
    return _run(0, buffer.nbytes // unit, row_bytes(buffer) // unit)


def footprint(view: View, unit: int) -> Region:
    """The bytes that a view touches; with a run-time index, all that it may touch. `unit` divides its item size."""
    shape, strides = view.shape, view.strides
    if view.index is not None:
        shape, strides = (*shape, view.index.limit), (*strides, view.index.scale)
    span, width = view.dtype.itemsize // unit, row_bytes(view.storage) // unit
    if view.storage.size > 1 << 24 and is_contiguous(shape, strides):
        return _run(view.offset * span, math.prod(shape) * span, width)
    return _pattern(shape, strides, view.offset * span, width, span)


def _run(start: int, length: int, width: int) -> Region:
    """Consecutive columns: whole rows, less the start of the first and the end of the last."""
    if not length:
        return EMPTY
    (first, before), (last, end) = divmod(start, width), divmod(start + length - 1, width)
    whole = {(1 << width) - 1: (1 << last + 1) - (1 << first)}
    return subtract(subtract(whole, {(1 << before) - 1: 1 << first}), {(1 << width) - (2 << end): 1 << last})


def _pattern(shape: Shape, strides: Shape, start: int, width: int, span: int) -> Region:
    if parts := _interleaved(shape, strides, width, span):
        return functools.reduce(union, (_pattern(*part, start + shift, width, span) for part, shift in parts))
    lowest, rows, columns = _factor(shape, strides, width, span)
    if not columns:
        return EMPTY
    row, column = divmod(start + lowest, width)
    if column + columns.bit_length() <= width:
        return {columns << column: rows << row}
    return {part: held << row for part, held in _wrapped(shape, strides, width, span, column).items()}


@functools.lru_cache(maxsize=1024)
def _interleaved(shape: Shape, strides: Shape, width: int, span: int) -> list[tuple[tuple[Shape, Shape], int]]:
    """A long stride that reaches only a few columns, as a pattern for each. That spares all the bits in between."""
    for axis, (count, elements) in enumerate(zip(shape, strides, strict=True)):
        stride = elements * span
        period = width // math.gcd(width, stride)
        if 1 < min(count, period) <= _FEW and count * abs(stride) > 1 << 18:
            apart = (*strides[:axis], elements * period, *strides[axis + 1 :])
            return [
                (((*shape[:axis], len(range(first, count, period)), *shape[axis + 1 :]), apart), first * stride)
                for first in range(min(count, period))
            ]
    return []


def _repeat(bits: int, stride: int, count: int) -> int:
    """`count` copies of a bit set, `stride` apart, made by doubling."""
    done = 1
    while done < count:
        more = min(done, count - done)
        bits |= bits << more * stride
        done += more
    return bits


@functools.lru_cache(maxsize=1024)
def _factor(shape: Shape, strides: Shape, width: int, span: int) -> tuple[int, int, int]:
    """A pattern as its lowest address, the rows it steps over, and what it touches from the start of each."""
    if 0 in shape:
        return 0, 0, 0
    lowest, rows, columns = 0, 1, (1 << span) - 1
    for count, elements in zip(shape, strides, strict=True):
        lowest += min(0, elements * span * (count - 1))
        stride = abs(elements) * span
        if stride % width == 0:
            rows = _repeat(rows, stride // width, count)
        elif width % stride == 0 and count * stride % width == 0:
            rows = _repeat(rows, 1, count * stride // width)
            columns = _repeat(columns, stride, width // stride)
        else:
            columns = _repeat(columns, stride, count)
    return lowest, rows, columns


@functools.lru_cache(maxsize=1024)
def _wrapped(shape: Shape, strides: Shape, width: int, span: int, column: int) -> Region:
    """The region of a pattern that runs over the ends of rows."""
    _, rows, columns = _factor(shape, strides, width, span)
    bands: Region = {}
    for row, part in _cut(columns << column, width, 0):
        bands[part] = bands.get(part, 0) | rows << row
    region = EMPTY
    for part, held in bands.items():
        region = union(region, {part: held})
    return region


def _cut(bits: int, width: int, first: int) -> Iterator[tuple[int, int]]:
    half = -(-bits.bit_length() // width) // 2
    if half:
        yield from _cut(bits & (1 << half * width) - 1, width, first)
        yield from _cut(bits >> half * width, width, first + half)
    elif bits:
        yield first, bits


def _put(region: Region, columns: int, rows: int) -> None:
    if columns and rows:
        region[columns] = region.get(columns, 0) | rows


def union(left: Region, right: Region) -> Region:
    if not left:
        return right
    for new_columns, new_rows in right.items():
        result: Region = {}
        for columns, rows in left.items():
            common = rows & new_rows
            if common:
                _put(result, columns | new_columns, common)
                new_rows ^= common
            _put(result, columns, rows ^ common)
        _put(result, new_columns, new_rows)
        left = result
    return left


def subtract(left: Region, right: Region) -> Region:
    result: Region = {}
    for columns, rows in left.items():
        for other_columns, other_rows in right.items():
            common = rows & other_rows
            if common:
                _put(result, columns & ~other_columns, common)
                rows ^= common
        _put(result, columns, rows)
    return result


def intersect(left: Region, right: Region) -> Region:
    result: Region = {}
    for columns, rows in left.items():
        for other_columns, other_rows in right.items():
            if common := rows & other_rows:
                _put(result, columns & other_columns, common)
    return result


def shifted(region: Region, down: int, right: int) -> Region:
    """The region moved by rows and columns. What moves below zero is dropped."""
    result: Region = {}
    for columns, rows in region.items():
        _put(result, columns << right if right > 0 else columns >> -right, rows << down if down > 0 else rows >> -down)
    return result


def moved(region: Region, distance: int, width: int) -> Region:
    """The region `distance` columns further on in rows of `width`: what passes the end of a row goes into the next."""
    down, right = divmod(distance, width)
    same: Region = {}
    following: Region = {}
    for columns, rows in region.items():
        columns <<= right
        if beyond := columns >> width:
            _put(following, beyond, rows << down + 1 if down >= 0 else rows >> -down - 1)
            columns ^= beyond << width
        _put(same, columns, rows << down if down >= 0 else rows >> -down)
    return union(same, following)


def count(region: Region) -> int:
    return sum(columns.bit_count() * rows.bit_count() for columns, rows in region.items())


def members(bits: int) -> np.ndarray[Any, Any]:
    """The positions of the set bits, ascending."""
    octets = np.frombuffer(bits.to_bytes(-(-bits.bit_length() // 8), "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little"))


Progression = tuple[int, int, int, int]


def progressions(bits: int) -> list[Progression]:
    """A bit set as (start, length, repeats, distance): runs of equal length at equal distances."""
    edges = members(bits ^ bits << 1).tolist()
    result: list[Progression] = []
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if result:
            first, length, repeats, distance = result[-1]
            if length == stop - start and (repeats == 1 or start == first + repeats * distance):
                result[-1] = (first, length, repeats + 1, (start - first) // repeats)
                continue
        result.append((start, stop - start, 1, 0))
    return result


Block = tuple[Progression, Progression]


def blocks(region: Region) -> list[Block]:
    """The region as disjoint products of rows and columns, each of which one view can reach."""
    return [
        (down, across)
        for columns, rows in region.items()
        for across in progressions(columns)
        for down in progressions(rows)
    ]


def block_view(buffer: Buffer, dtype: DType, block: Block, down: int = 0, right: int = 0) -> View:
    """A view of one block of a region in bytes, moved by `down` rows and `right` bytes. `dtype` must tile it."""
    (row, height, row_repeats, row_distance), (column, length, repeats, distance) = block
    size, width = dtype.itemsize, row_bytes(buffer)
    shape = (row_repeats, height, repeats, length // size)
    strides = (row_distance * width // size, width // size, distance // size, 1)
    kept = [axis for axis in range(4) if axis % 2 or shape[axis] > 1]
    offset = ((row + down) * width + column + right) // size
    return retyped(buffer, dtype, tuple(shape[axis] for axis in kept), tuple(strides[axis] for axis in kept), offset)
