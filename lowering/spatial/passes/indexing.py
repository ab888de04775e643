"""Gathers and scatters, as selections among all the places that the index can name.

    y = x[i], i < 3      ->      y = x[0];  y = where(i == 1, x[1], y);  y = where(i == 2, x[2], y)

The chip cannot branch, and an element may be wanted in any PE, so the work grows with the index's range. A gather of
single elements within each partition is cheaper (`Lookup`). Tables in DRAM need no such passes (`table_rows` and
`table_runs`), and a tile goes through one where that costs less.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from kernellang.ir.dtypes import int32, uint32
from kernellang.ir.memory import (
    SHARED_HBM,
    Buffer,
    Index,
    Shape,
    View,
    broadcast,
    is_nested,
    restrided,
    without_repeats,
)
from kernellang.ir.ops import Iota
from lowering.spatial.layout.lanes import L2B_MABS
from lowering.spatial.layout.layouts import ViewPattern, pattern_of
from lowering.spatial.layout.tasks import CheckIndex, is_in_dram, moved
from lowering.spatial.passes.staging import Stage
from lowering.spatial.passes.table_rows import find_rows, gather_rows, scatter_rows
from lowering.spatial.passes.table_runs import find_runs, gather_runs, look_up, scatter_runs

# A cost counts the elements that are selected among, or the like in other work.
MAX_COST = 1 << 30
PLAIN_COST = 8
"""Of an element that moves between a tile and a flat table."""
_LEAST_PASS, _ROUND = 1 << 14, 1 << 17
_LOOKUPS_A_PASS = 16
_MATCHED = ("where", ("equal", 0, 1), 2, 3)


class TooCostlyError(Exception):
    """Its text is the reason."""


def flat_table(tensor: Buffer) -> ViewPattern:
    return ViewPattern((1, tensor.size), (0, 1), 0)


def cost_of_runs(view: View, index: Index, writes: bool) -> int:
    return find_runs(view, index, writes).rounds * _ROUND


def cost_of_passes(view: View, index: Index, writes: bool) -> int:
    region = _region(view, index)[0]
    if not writes:
        passes, size = -(-index.limit // _LOOKUPS_A_PASS) if _is_lookup(view) else index.limit, view.size
    elif is_nested(region.shape, region.strides):
        passes, size = view.size * index.limit // max(region.size, 1), region.size
    else:
        size = math.prod(_one_turn(view, index.values)[0])
        passes = view.size // size * index.limit
    return passes * max(size, _LEAST_PASS)


def _is_lookup(src: View) -> bool:
    return src.shape[0] <= L2B_MABS and not any(pattern_of(src).strides[1:])


def _goes_by_runs(stage: Stage, view: View, index: Index, writes: bool) -> bool:
    passes, runs = cost_of_passes(view, index, writes), cost_of_runs(view, index, writes)
    if is_in_dram(view.storage):
        by_runs = stage.tables.get(view.storage) == flat_table(view.storage)
    else:
        by_runs = (runs + 2 * PLAIN_COST * view.storage.size) * len(stage.each_core()) < passes
    if (runs if by_runs else passes) > MAX_COST:
        rounds = f"{runs // _ROUND:,} rounds of the address table, and the limit is {MAX_COST // _ROUND:,}"
        raise TooCostlyError(f"a run-time index of {view.size:,} elements would take {rounds}")
    return by_runs


def _in_tables(stage: Stage, view: View) -> Iterator[tuple[Stage, View]]:
    """The view itself if it is in DRAM. Else, for each core, the same view of a copy there."""
    storage = view.storage
    if is_in_dram(storage):
        yield stage, view
        return
    for alone in stage.each_core():
        table = Buffer(storage.shape, storage.dtype, SHARED_HBM, storage.site, None, storage.label)
        stage.tables[table] = flat_table(table)
        alone.copy(table.whole(), storage.whole())
        yield alone, moved(view, table, None)


def _checked_values(stage: Stage, view: View, index: Index) -> View:
    values = without_repeats(plain := stage.plain(index.values))
    if values.dtype.itemsize < 4:
        values = stage.copied(values, int32)
    if not index.skip:
        stage.emit(CheckIndex(stage.instruction, values, index.limit, view.storage.label))
    return broadcast(values, plain.shape)


def gather(stage: Stage, dst: View, src: View, index: Index) -> None:
    values = _checked_values(stage, src, index)
    if src.dtype is not src.storage.dtype:
        src = moved(src, stage.retyped(src.storage, src.dtype), None)
    found = stage.tile(src.shape, src.dtype)
    if (rows := find_rows(src, index)) and stage.tables.get(src.storage) == rows.table:
        gather_rows(stage, found, src, values, index, rows)
    elif _goes_by_runs(stage, src, index, writes=False):
        for alone, view in _in_tables(stage, src):
            gather_runs(alone, found, view, values, index)
    elif _is_lookup(src):
        table = stage.plain(restrided(src, (src.shape[0], index.limit), (src.strides[0], index.scale)))
        found = look_up(stage, table, values)
    else:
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
    values, region = broadcast(values, dst.shape), _region(dst, index)[0]
    if (rows := find_rows(dst, index)) and stage.tables.get(dst.storage) == rows.table:
        scatter_rows(stage, dst, src, values, index, rows)
    elif _goes_by_runs(stage, dst, index, writes=True):
        for alone, view in _in_tables(stage, dst):
            scatter_runs(alone, view, src, values, index)
            if view.storage is not dst.storage:
                alone.copy(dst.storage.whole(), view.storage.whole())
    elif is_nested(region.shape, region.strides):
        _scatter_by_turn(stage, dst, src, values, index)
    else:
        _scatter_by_position(stage, dst, src, values, index)


def _region(dst: View, index: Index) -> tuple[View, list[int]]:
    """All that a scatter can reach, and which axis of `dst` each axis of that is. The index's is -1."""
    strides = pattern_of(dst).strides
    axes = [(size, strides[axis], axis) for axis, size in enumerate(dst.shape) if strides[axis]]
    sizes, steps, numbers = zip(
        *sorted([*axes, (index.limit, index.scale, -1)], key=lambda axis: -abs(axis[1])), strict=True
    )
    return restrided(dst, sizes, steps), list(numbers)


def _scatter_by_turn(stage: Stage, dst: View, src: View, values: View, index: Index) -> None:
    """Elements that differ only along an axis with no stride may collide, and so take their turns in order."""
    region, axes = _region(dst, index)
    colliding = [axis for axis in range(dst.ndim) if axis not in axes]
    held, positions = stage.copied(region), Iota(tuple(int(axis < 0) for axis in axes), 0)
    for turn in itertools.product(*(range(dst.shape[axis]) for axis in colliding)):
        wanted, given = (
            restrided(
                view,
                region.shape,
                tuple(0 if axis < 0 else view.strides[axis] for axis in axes),
                sum(step * view.strides[axis] for step, axis in zip(turn, colliding, strict=True)),
            )
            for view in (values, src)
        )
        stage.map(held, _MATCHED, wanted, positions, given, held, compute=uint32)
    stage.copy(region, held)


def _one_turn(dst: View, values: View) -> tuple[Shape, Sequence[int]]:
    """The shape of the elements that share an index and cannot collide, and the axes that are left to loop over."""
    steps = pattern_of(values).strides
    varying = [axis for axis in range(dst.ndim) if steps[axis] or not dst.strides[axis]]
    looped = range(max(varying, default=-1) + 1) if any(steps) else varying
    return tuple(1 if axis in looped else size for axis, size in enumerate(dst.shape)), looped


def _scatter_by_position(stage: Stage, dst: View, src: View, values: View, index: Index) -> None:
    """The places for different indices overlap, so each is read and put back in turn."""
    shape, looped = _one_turn(dst, values)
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
