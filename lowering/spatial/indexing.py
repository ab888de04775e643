"""Gathers and scatters, as selections among all the places that the index can name.

    y = x[i], i < 3      ->      y = x[0];  y = where(i == 1, x[1], y);  y = where(i == 2, x[2], y)

The chip cannot branch, and an element may be wanted in any PE, so the work grows with the index's range. Two gathers
are cheaper: of single elements within each partition (`Lookup`), and of rows of a table in DRAM (`GatherRows`).
"""

from __future__ import annotations

import itertools
import math

from backends.spatial.chip import PIECE
from backends.spatial.links import STAGED_LONG_WORDS
from kernellang.ir.dtypes import int32, uint32
from kernellang.ir.memory import Buffer, Index, View, reshaped, restrided
from kernellang.ir.ops import Iota
from lowering.spatial.lanes import L1BS, LANES, MABS
from lowering.spatial.layouts import Pattern, linear_layout, pattern_of, row_layout, row_pitch
from lowering.spatial.paging import is_packed
from lowering.spatial.staging import Stage, repeated, without_repeats
from lowering.spatial.tasks import CheckIndex, GatherRows, Lookup, is_in_dram, is_injective, moved

MAX_SELECTIONS = 1 << 28
"""Elements that one gather or scatter may select among, counting each pass as at least `_LEAST_PASS`."""
_LEAST_PASS = 1 << 14
_LOOKUPS_A_PASS = 16
_AT_ONCE = 2 * STAGED_LONG_WORDS * 2 * PIECE
"""Words in as many pieces as one `l2bmdars` has entries for."""
_MATCHED = ("where", ("equal", 0, 1), 2, 3)


class TooCostlyError(Exception):
    """Its text is the reason."""


def _afford(passes: int, size: int) -> None:
    if passes * max(size, _LEAST_PASS) > MAX_SELECTIONS:
        raise TooCostlyError(f"this run-time index would take {passes:,} passes over {size:,} elements")


def _checked_values(stage: Stage, view: View, index: Index) -> View:
    values = without_repeats(plain := stage.plain(index.values))
    if values.dtype.itemsize < 4:
        values = stage.copied(values, int32)
    if not index.skip:
        stage.emit(CheckIndex(stage.instruction, values, index.limit, view.storage.label))
    return repeated(values, plain.shape)


def gather(stage: Stage, dst: View, src: View, index: Index) -> None:
    values = _checked_values(stage, src, index)
    if src.dtype is not src.storage.dtype:
        src = moved(src, stage.retyped(src.storage, src.dtype), None)
    found = stage.tile(src.shape, src.dtype)
    if rows := _whole_rows(stage, src, values, index):
        _gather_rows(stage, found, src.storage, rows, values)
    elif src.shape[0] <= L1BS * MABS and not any(pattern_of(src).strides[1:]):
        _afford(-(-index.limit // _LOOKUPS_A_PASS), src.size)
        stage.layouts[found.storage] = row_layout(found.shape)
        table = stage.plain(restrided(src, (src.shape[0], index.limit), (src.strides[0], index.scale)))
        stage.emit(Lookup(stage.instruction, found, table, values))
    else:
        _afford(index.limit, src.size)
        stage.copy(found, restrided(src, src.shape, src.strides))
        for position in range(1, index.limit):
            candidate = restrided(src, src.shape, src.strides, position * index.scale)
            stage.map(found, _MATCHED, values, position, candidate, found, compute=uint32)
    if dst.dtype is not src.dtype:
        found = stage.copied(found, dst.dtype)
    stage.map(dst, ("where", ("less", 0, 1), 2, 3), values, index.limit, found, dst, compute=uint32)


def _whole_rows(stage: Stage, src: View, values: View, index: Index) -> Pattern | None:
    """The table, if this gather takes one of its rows for each index. A tensor can be laid out for one table only."""
    row = reshaped(restrided(src, src.shape[1:], src.strides[1:]), (src.size // src.shape[0],))
    if not is_in_dram(src.storage) or row is None or pattern_of(src).strides[0] or any(values.strides[1:]):
        return None
    rows = restrided(src, (index.limit, row.size), (index.scale, row.strides[0]))
    fits = is_injective(rows) and row_pitch(row.size, False) <= _AT_ONCE and index.limit > 1
    # A page leaves out a long word that holds nothing, as the partner of a lone packed element would.
    fits &= not is_packed(src.dtype) or row.size % (4 * LANES) != 1
    return (
        pattern_of(rows)
        if fits and stage.tables.setdefault(src.storage, pattern_of(rows)) == pattern_of(rows)
        else None
    )


def _gather_rows(stage: Stage, found: View, tensor: Buffer, rows: Pattern, values: View) -> None:
    (limit, width), packed = rows.shape, is_packed(found.dtype)
    pitch = row_pitch(width, packed)
    pieces, batch = pitch // (PIECE * (4 if packed else 2)), _AT_ONCE // pitch
    for top in range(0, found.shape[0], batch):
        count = min(batch, found.shape[0] - top)
        numbers, arrived = stage.tile((1, count * pieces), uint32), stage.tile((count, width), found.dtype)
        stage.layouts[numbers.storage] = linear_layout(numbers.shape, packed=False)
        stage.layouts[arrived.storage] = linear_layout(arrived.shape, packed)
        chosen = restrided(values, (count, pieces), (values.strides[0], 0), top * values.strides[0])
        number = ("add", ("multiply", ("minimum", 0, 1), 2), 3)
        by_row = restrided(numbers, chosen.shape, (pieces, 1))
        stage.map(by_row, number, chosen, limit - 1, pieces, Iota((0, 1), 0), compute=uint32)
        stage.emit(GatherRows(stage.instruction, arrived, View(tensor, found.dtype, *rows), numbers))
        stage.copy(restrided(found, arrived.shape, (width, 1), top * width), arrived)


def scatter(stage: Stage, dst: View, src: View, index: Index) -> None:
    if dst.dtype is not dst.storage.dtype:
        whole = stage.retyped(dst.storage, dst.dtype)
        scatter(stage, moved(dst, whole, None), src, index)
        stage.reinterpret(dst.storage, whole)
        return
    values, src = stage.copied(without_repeats(_checked_values(stage, dst, index))), stage.copied(src, dst.dtype)
    values, strides = repeated(values, dst.shape), pattern_of(dst).strides
    # Elements that differ only along an axis with no stride may collide, and so take their turns in order.
    colliding = [axis for axis in range(dst.ndim) if not strides[axis]]
    axes = [(size, strides[axis], axis) for axis, size in enumerate(dst.shape) if axis not in colliding]
    axes = sorted([*axes, (index.limit, index.scale, -1)], key=lambda axis: -abs(axis[1]))
    region = restrided(dst, tuple(axis[0] for axis in axes), tuple(axis[1] for axis in axes))
    if not is_injective(region):
        _scatter_by_position(stage, dst, src, values, index)
        return
    _afford(math.prod(dst.shape[axis] for axis in colliding), region.size)
    held, positions = stage.copied(region), Iota(tuple(int(axis[2] < 0) for axis in axes), 0)
    for turn in itertools.product(*(range(dst.shape[axis]) for axis in colliding)):
        wanted, given = (
            restrided(
                view,
                region.shape,
                tuple(0 if axis < 0 else view.strides[axis] for _, _, axis in axes),
                sum(step * view.strides[axis] for step, axis in zip(turn, colliding, strict=True)),
            )
            for view in (values, src)
        )
        stage.map(held, _MATCHED, wanted, positions, given, held, compute=uint32)
    stage.copy(region, held)


def _scatter_by_position(stage: Stage, dst: View, src: View, values: View, index: Index) -> None:
    """The places for different indices overlap, so each is read and put back in turn."""
    varying = [axis for axis in range(dst.ndim) if values.strides[axis] or not dst.strides[axis]]
    looped = range(max(varying, default=-1) + 1) if any(values.strides) else varying
    shape = tuple(1 if axis in looped else size for axis, size in enumerate(dst.shape))
    _afford(dst.size // math.prod(shape) * index.limit, math.prod(shape))
    for turn in itertools.product(*(range(dst.shape[axis]) for axis in looped)):
        first, wanted, given = (
            restrided(
                view,
                shape,
                view.strides,
                sum(step * view.strides[axis] for step, axis in zip(turn, looped, strict=True)),
            )
            for view in (dst, values, src)
        )
        for position in range(index.limit):
            place = restrided(first, shape, first.strides, position * index.scale)
            stage.map(place, _MATCHED, wanted, position, given, place, compute=uint32)
