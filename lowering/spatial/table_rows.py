"""Rewrites a gather from DRAM whose index chooses rows, so that the chip's address table can fetch them.

    t = x[i, 40:50]      ->      n = 4 * i + 1;  pieces = GatherRows(x, n);  t = pieces[:, 8:18]

Here a row of `x` has 4 pieces of 32 words, and the second holds the wanted columns.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.spatial.chip import PIECE
from backends.spatial.links import STAGED_LONG_WORDS
from kernellang.ir.dtypes import uint32
from kernellang.ir.memory import Index, View, extent, restrided, sliced
from kernellang.ir.ops import Iota
from lowering.spatial.lanes import LANES
from lowering.spatial.layouts import MAX_ROWS, Pattern, linear_layout, pattern_of, row_pitch
from lowering.spatial.paging import is_packed
from lowering.spatial.staging import Stage
from lowering.spatial.tasks import GatherRows, is_in_dram

_ENTRIES = 2 * STAGED_LONG_WORDS
"""Pieces for which one `l2bmdars` has entries."""
_PIECE_NUMBER = ("add", ("add", ("multiply", ("minimum", 0, 1), 2), 3), ("minimum", 4, 5))


class Rows(NamedTuple):
    """Each position of the view's first axis lies in `width` elements of a row of `table`, from `column` on.

    `row` is that of the first position under the index 0. `column` starts a piece.
    """

    table: Pattern
    row: int
    column: int
    width: int


def _per_piece(packed: bool) -> int:
    return PIECE * (4 if packed else 2)


def find_rows(stage: Stage, src: View, values: View, index: Index) -> Rows | None:
    """None if this gather is of another kind, or if its tensor is already laid out in rows of another length."""
    tensor, strides, packed = src.storage, pattern_of(src).strides, is_packed(src.dtype)
    if not is_in_dram(tensor) or any(values.strides[1:]) or index.scale <= 0 or strides[0] < 0:
        return None
    length, (low, high) = math.gcd(index.scale, strides[0]), extent(src.shape[1:], strides[1:])
    row, first = divmod(src.offset + low, length)
    column, end = first - first % _per_piece(packed), first + high - low + 1
    table = Pattern((tensor.size // length, length), (length, 1), 0)
    usable = (
        end <= length
        and tensor.size % length == 0
        and row_pitch(end - column, packed) <= _ENTRIES * _per_piece(packed)
        and linear_layout(table.shape, packed).rows <= MAX_ROWS
        # A page leaves out a long word that holds nothing, as the partner of a lone packed element would.
        and not (packed and length % (4 * LANES) == 1)
    )
    return (
        Rows(table, row, column, end - column) if usable and stage.tables.setdefault(tensor, table) == table else None
    )


def gather_rows(stage: Stage, found: View, src: View, values: View, index: Index, rows: Rows) -> None:
    length, packed, strides = rows.table.shape[1], is_packed(src.dtype), pattern_of(src).strides
    size = _per_piece(packed)
    pitch, pieces = row_pitch(length, packed) // size, row_pitch(rows.width, packed) // size
    step, skipped = strides[0] // length * pitch, src.offset - rows.row * length - rows.column
    for top in range(0, src.shape[0], _ENTRIES // pieces):
        count = min(_ENTRIES // pieces, src.shape[0] - top)
        numbers, arrived = stage.tile((1, count * pieces), uint32), stage.tile((count, rows.width), src.dtype)
        stage.layouts[numbers.storage] = linear_layout(numbers.shape, packed=False)
        stage.layouts[arrived.storage] = linear_layout(arrived.shape, packed)
        # An index out of range, and the padding of a row, must still name pieces of the table.
        stage.map(
            restrided(numbers, (count, pieces), (pieces, 1)),
            _PIECE_NUMBER,
            restrided(values, (count, pieces), (values.strides[0], 0), top * values.strides[0]),
            index.limit - 1,
            index.scale // length * pitch,
            Iota((step, 0), rows.row * pitch + rows.column // size + top * step),
            Iota((0, 1), 0),
            (rows.width - 1) // size,
            compute=uint32,
        )
        stage.emit(GatherRows(stage.instruction, arrived, View(src.storage, src.dtype, *rows.table), numbers))
        wanted = restrided(arrived, (count, *src.shape[1:]), (rows.width, *strides[1:]), skipped)
        stage.copy(sliced(found, 0, top, count), wanted)
