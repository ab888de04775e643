"""Rewrites a gather or scatter whose index chooses rows in DRAM, so that the chip's address table can move them.

    t = x[i, 40:50]      ->      n = 4 * i + 1;  pieces = GatherRows(x, n);  t = pieces[:, 8:18]

Here a row of `x` has 4 pieces of 32 words, and the second holds the wanted columns. Rows are padded to whole pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from backends.spatial.chip import PIECE
from backends.spatial.links import STAGED_LONG_WORDS
from kernellang.ir.dtypes import DType, uint32
from kernellang.ir.memory import Index, Shape, View, extent, restrided, sliced
from kernellang.ir.ops import Iota, Operand
from kernellang.ir.scalars import Expr, const
from lowering.spatial.layout.lanes import LANES
from lowering.spatial.layout.layouts import MAX_ROWS, ViewPattern, linear_layout, pattern_of, row_pitch
from lowering.spatial.layout.paging import is_packed
from lowering.spatial.layout.tasks import NO_PIECE, GatherRows, ScatterRows
from lowering.spatial.passes.staging import Stage

ENTRIES = 2 * STAGED_LONG_WORDS
"""Pieces for which one `l2bmdars` has entries."""
_MOST_PADDING = 8
"""Times its own size that a table of short rows may take."""
_PIECE_NUMBER = (
    "where",
    ("minimum", ("less", 0, 1), ("less", 4, 5)),
    ("add", ("add", ("multiply", 0, 2), 3), 4),
    const(NO_PIECE),
)


class TableRows(NamedTuple):
    """Each position of the view's first axis lies in `width` elements of a row of `table`, from `column` on.

    `row` is that of the first position under the index 0. `column` starts a piece.
    """

    table: ViewPattern
    row: int
    column: int
    width: int


def per_piece(dtype: DType) -> int:
    return PIECE * (4 if is_packed(dtype) else 2)


def pieces_in(width: int, dtype: DType) -> int:
    """Of a row in linear layout, with its padding."""
    return row_pitch(width, is_packed(dtype)) // per_piece(dtype)


def find_rows(view: View, index: Index) -> TableRows | None:
    """None if this gather or scatter is of another kind."""
    tensor, strides, packed = view.storage, pattern_of(view).strides, is_packed(view.dtype)
    if any(pattern_of(index.values).strides[1:]) or index.scale <= 0 or strides[0] < 0:
        return None
    length, (low, high) = math.gcd(index.scale, strides[0]), extent(view.shape[1:], strides[1:])
    row, first = divmod(view.offset + low, length)
    column, end = first - first % per_piece(view.dtype), first + high - low + 1
    table = ViewPattern((tensor.size // length, length), (length, 1), 0)
    usable = (
        end <= length
        and tensor.size % length == 0
        and pieces_in(end - column, view.dtype) <= ENTRIES
        and row_pitch(length, packed) <= _MOST_PADDING * length
        and linear_layout(table.shape, packed).rows <= MAX_ROWS
        # A page leaves out a long word that holds nothing, as the partner of a lone packed element would.
        and not (packed and length % (4 * LANES) == 1)
    )
    return TableRows(table, row, column, end - column) if usable else None


def piece_numbers(stage: Stage, shape: Shape, expr: Expr, *operands: Operand) -> View:
    """The entries for a tile of `shape[0]` rows, each of `shape[1]` pieces."""
    numbers = stage.tile((1, math.prod(shape)), uint32)
    stage.layouts[numbers.storage] = linear_layout(numbers.shape, packed=False)
    stage.map(restrided(numbers, shape, (shape[1], 1)), expr, *operands, compute=uint32)
    return numbers


def linear_tile(stage: Stage, shape: Shape, dtype: DType) -> View:
    tile = stage.tile(shape, dtype)
    stage.layouts[tile.storage] = linear_layout(shape, is_packed(dtype))
    return tile


def _rounds(
    stage: Stage, view: View, values: View, index: Index, rows: TableRows
) -> Iterator[tuple[int, View, View, View]]:
    """For each filling of the address table: its first position, the entries, the pieces, and the view in those."""
    length, strides, size = rows.table.shape[1], pattern_of(view).strides, per_piece(view.dtype)
    pitch, pieces = pieces_in(length, view.dtype), pieces_in(rows.width, view.dtype)
    step, skipped = strides[0] // length * pitch, view.offset - rows.row * length - rows.column
    for top in range(0, view.shape[0], ENTRIES // pieces):
        count = min(ENTRIES // pieces, view.shape[0] - top)
        numbers = piece_numbers(
            stage,
            (count, pieces),
            _PIECE_NUMBER,
            restrided(values, (count, pieces), (values.strides[0], 0), top * values.strides[0]),
            index.limit,
            index.scale // length * pitch,
            Iota((step, 0), rows.row * pitch + rows.column // size + top * step),
            Iota((0, 1), 0),
            -(-rows.width // size),
        )
        width = min(-(-rows.width // size) * size, length - rows.column)
        held = linear_tile(stage, (count, width), view.dtype)
        yield top, numbers, held, restrided(held, (count, *view.shape[1:]), (width, *strides[1:]), skipped)


def gather_rows(stage: Stage, found: View, src: View, values: View, index: Index, rows: TableRows) -> None:
    for top, numbers, held, wanted in _rounds(stage, src, values, index, rows):
        stage.emit(GatherRows(stage.instruction, held, src.storage.whole(), numbers))
        stage.copy(sliced(found, 0, top, held.shape[0]), wanted)


def scatter_rows(stage: Stage, dst: View, src: View, values: View, index: Index, rows: TableRows) -> None:
    """Pieces are written in order, so of equal indices the last wins."""
    for top, numbers, held, given in _rounds(stage, dst, values, index, rows):
        if given.size < held.size:
            stage.emit(GatherRows(stage.instruction, held, dst.storage.whole(), numbers))
        stage.copy(given, sliced(src, 0, top, held.shape[0]))
        stage.emit(ScatterRows(stage.instruction, dst.storage.whole(), held, numbers))
