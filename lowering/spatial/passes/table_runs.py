"""Rewrites any gather or scatter in a flat table, as runs of neighbouring elements at run-time addresses.

    y = x[a : a + 10]      ->      pieces = GatherRows(x, a // 32 + [0, 1]);  y = pieces[a % 32 + [0, 1, ... 9]]

A scatter fetches the same pieces, changes them and puts them back.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from kernellang.ir.dtypes import float16, uint32
from kernellang.ir.memory import Index, View, broadcast, is_nested, permuted, restrided
from kernellang.ir.ops import Iota, Matmul, Reduce
from kernellang.ir.scalars import Expr, const
from lowering.spatial.layout.lanes import L2B_MABS, round_up
from lowering.spatial.layout.layouts import pattern_of, row_layout
from lowering.spatial.layout.tasks import NO_PIECE, GatherRows, Lookup, ScatterRows
from lowering.spatial.limits import LOOKUP_ENTRIES
from lowering.spatial.passes.staging import Stage
from lowering.spatial.passes.table_rows import ENTRIES, linear_tile, per_piece, piece_numbers, pieces_in

_NOWHERE = 0xFFFF0000
"""The address of a run whose index is out of range. It lies past any table, with all of the run."""


class TableRuns(NamedTuple):
    """A view as `number` runs of `length` elements. A round moves `width` elements of each of `height` runs.

    `collide` says whether the runs of one round of a scatter, which are then single elements, may share a piece.
    """

    number: int
    length: int
    height: int
    width: int
    collide: bool

    @property
    def rounds(self) -> int:
        return -(-self.number // self.height) * -(-self.length // self.width)


def find_runs(view: View, index: Index, writes: bool) -> TableRuns:
    size, strides, steps = per_piece(view.dtype), pattern_of(view).strides, pattern_of(index.values).strides
    length = view.shape[-1] if strides[-1] == 1 and not steps[-1] else 1
    count, width = view.size // length, min(length, LOOKUP_ENTRIES - size)
    runs = TableRuns(count, length, min(L2B_MABS, ENTRIES // pieces_in(width + size - 1, view.dtype)), width, False)
    outer = view.ndim - (length > 1)
    with_margins = (*view.shape[:outer], length + 3 * size), (*strides[:outer], 1)
    if not writes or (not any(steps) and is_nested(*with_margins)):
        return runs
    return min(runs._replace(height=1), TableRuns(view.size, 1, L2B_MABS, 1, True), key=lambda option: option.rounds)


class _Round(NamedTuple):
    """`starts` is a column of addresses. `part` is this round's share of the tile that is gathered or scattered."""

    starts: View
    numbers: View
    held: View
    part: View


def _rounds(stage: Stage, tile: View, view: View, values: View, index: Index, runs: TableRuns) -> Iterator[_Round]:
    """Fetches the pieces of each round. `tile` is a whole one."""
    size, outer = per_piece(view.dtype), view.ndim - (runs.length > 1)
    shape, strides, steps = (each[:outer] or (1,) for each in (view.shape, view.strides, values.strides))
    address = ("where", ("less", 0, 1), ("add", ("multiply", 0, 2), 3), const(_NOWHERE))
    operands = restrided(values, shape, steps), index.limit, index.scale, Iota(strides, view.offset)
    addresses = stage.computed(shape, uint32, address, *operands, compute=uint32)
    piece: Expr = ("add", ("right_shift", 0, const(size.bit_length() - 1)), 1)
    inside: Expr = ("minimum", ("less", piece, 2), ("less", 1, 3))
    for top in range(0, runs.number, runs.height):
        for left in range(0, runs.length, runs.width):
            height, width = min(runs.height, runs.number - top), min(runs.width, runs.length - left)
            moved = ("where", ("equal", 0, const(_NOWHERE)), 0, ("add", 0, 1))
            first = restrided(addresses, (height, 1), (1, 0), top)
            starts = stage.computed((height, 1), uint32, moved, first, left, compute=uint32)
            held = linear_tile(stage, (height, round_up(width + size - 1, size)), view.dtype)
            entries = height, pieces_in(held.shape[1], view.dtype)
            numbers = piece_numbers(
                stage,
                entries,
                ("where", inside, piece, const(NO_PIECE)),
                broadcast(starts, entries),
                Iota((0, 1), 0),
                math.ceil(view.storage.size / size),
                held.shape[1] // size,
            )
            stage.emit(GatherRows(stage.instruction, held, view.storage.whole(), numbers))
            part = restrided(tile, (height, width), (runs.length, 1), top * runs.length + left)
            yield _Round(starts, numbers, held, part)


def look_up(stage: Stage, table: View, indices: View) -> View:
    found = stage.tile(indices.shape, table.dtype)
    stage.layouts[found.storage] = row_layout(found.shape)
    stage.emit(Lookup(stage.instruction, found, table, indices))
    return found


def _shifted(stage: Stage, each: _Round, function: str, width: int) -> View:
    """Positions, plus or less each run's place in its first piece."""
    shape, within = (each.starts.shape[0], width), ("bitwise_and", 1, const(per_piece(each.held.dtype) - 1))
    return stage.computed(
        shape, uint32, (function, 0, within), Iota((0, 1), 0), broadcast(each.starts, shape), compute=uint32
    )


def gather_runs(stage: Stage, found: View, src: View, values: View, index: Index) -> None:
    for each in _rounds(stage, found, src, values, index, find_runs(src, index, writes=False)):
        stage.copy(each.part, look_up(stage, each.held, _shifted(stage, each, "add", each.part.shape[1])))


def scatter_runs(stage: Stage, dst: View, src: View, values: View, index: Index) -> None:
    runs = find_runs(dst, index, writes=True)
    for each in _rounds(stage, src, dst, values, index, runs):
        held, height = each.held, each.held.shape[0]
        given = broadcast(permuted(each.part, (1, 0)), (height, height)) if runs.collide else each.part
        sources = _winners(stage, each) if runs.collide else _shifted(stage, each, "subtract", held.shape[1])
        chosen = ("where", ("less", 0, 1), 2, 3)
        stage.map(held, chosen, sources, given.shape[1], look_up(stage, given, sources), held, compute=uint32)
        stage.emit(ScatterRows(stage.instruction, dst.storage.whole(), held, each.numbers))


def _winners(stage: Stage, each: _Round) -> View:
    """For each place of each piece, the last element that goes there, or -1. All copies of a piece then agree.

    A product tells them of each other, and is exact for whole numbers this small.
    """
    (height, size), position = each.held.shape, Iota((1, 0), 0)
    square = height, height
    own, others = broadcast(each.starts, square), broadcast(permuted(each.starts, (1, 0)), square)
    follows = ("minimum", ("equal", 0, 1), ("less", 2, 3))
    later = stage.computed(square, uint32, follows, own, others, position, Iota((0, 1), 0), compute=uint32)
    beaten = stage.tile((height, 1), uint32)
    stage.emit(Reduce(stage.instruction, beaten, "maximum", later, uint32))
    lands = ("less", 1, ("equal", ("bitwise_and", 0, const(size - 1)), 2))
    columns = (broadcast(column, each.held.shape) for column in (each.starts, beaten))
    claim = ("where", lands, ("add", 3, const(1)), const(0))
    claims = stage.computed(each.held.shape, uint32, claim, *columns, Iota((0, 1), 0), position, compute=uint32)
    together = stage.computed(square, uint32, ("less", ("bitwise_xor", 0, 1), const(size)), own, others, compute=uint32)
    factors, sums = [stage.copied(tile, float16) for tile in (together, claims)], stage.tile(each.held.shape)
    stage.emit(Matmul(stage.instruction, sums, factors[0], factors[1], False))
    return stage.computed(sums.shape, uint32, ("subtract", 0, const(1)), stage.copied(sums, uint32), compute=uint32)
