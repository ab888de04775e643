"""Gathers and scatters, as selections among all the places that the index can name.

    y = x[i], i < 3      ->      y = x[0];  y = where(i == 1, x[1], y);  y = where(i == 2, x[2], y)

The chip cannot branch, and an element may be wanted in any PE, so the work grows with the index's range. Two gathers
are cheaper: of single elements within each partition (`Lookup`), and of rows of a table in DRAM (`GatherRows`).
"""

from __future__ import annotations

import itertools
import math

from kernellang.ir.dtypes import int32, uint32
from kernellang.ir.memory import Index, View, restrided
from kernellang.ir.ops import Iota
from lowering.spatial.lanes import L1BS, MABS
from lowering.spatial.layouts import pattern_of, row_layout
from lowering.spatial.staging import Stage, repeated, without_repeats
from lowering.spatial.table_rows import find_rows, gather_rows
from lowering.spatial.tasks import CheckIndex, Lookup, is_injective, moved

MAX_SELECTIONS = 1 << 28
"""Elements that one gather or scatter may select among, counting each pass as at least `_LEAST_PASS`."""
_LEAST_PASS = 1 << 14
_LOOKUPS_A_PASS = 16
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
    if rows := find_rows(stage, src, values, index):
        gather_rows(stage, found, src, values, index, rows)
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
