"""Gives each tile a layout: a hinted one, or else row or column layout.

    a = load; b = load; c = a.T @ b; d = exp(c); e = d.T      ->      a, b, c, d: column;  e: row

Tiles that meet in a map agree, so that it moves nothing, and a transpose joins a row layout to a column layout for
free. Matrix products fix theirs to column layout. Where these wishes conflict, the larger tiles have their way.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from kernellang.ir.memory import Buffer, View, without_repeats
from kernellang.ir.ops import Map, Matmul, Reduce
from lowering.spatial.layout.layouts import Layout, column_layout, row_layout
from lowering.spatial.layout.tasks import Task, is_in_dram, views_of


class _Families:
    """Disjoint sets in which each tile knows whether its layout is the transpose of its root's. None is column."""

    def __init__(self) -> None:
        self._parents: dict[Buffer | None, tuple[Buffer | None, bool]] = {}

    def find(self, tile: Buffer | None) -> tuple[Buffer | None, bool]:
        root, flipped = tile, False
        while root in self._parents:
            root, step = self._parents[root]
            flipped ^= step
        if root is not tile:
            self._parents[tile] = root, flipped
        return root, flipped

    def join(self, first: Buffer | None, second: Buffer | None, flipped: bool) -> None:
        (child, one), (root, other) = self.find(first), self.find(second)
        if child is not root:
            child, root = (root, child) if child is None else (child, root)
            self._parents[child] = root, one ^ other ^ flipped


def _walks(view: View) -> list[bool | None]:
    """For each axis, whether it walks the tile's partitions (True), its free axis (False) or nothing."""
    length = math.prod(view.storage.shape[1:])
    return [
        abs(stride) >= length if size > 1 and stride else None
        for size, stride in zip(view.shape, view.strides, strict=True)
    ]


def _is_transposed(first: Sequence[bool | None], second: Sequence[bool | None]) -> bool | None:
    shared = [one != other for one, other in zip(first, second, strict=True) if one is not None and other is not None]
    return any(shared) if shared else None


def _wishes(task: Task) -> Iterator[tuple[float, Buffer, Buffer | None, bool]]:
    op = task.op
    if type(op) is Matmul:
        for view in (op.dst, op.moving, op.stationary):
            yield math.inf, view.storage, None, bool(_is_transposed(_walks(view), (True, False)))
    elif type(op) is Map or type(op) is Reduce:
        for view in op.reads():
            if (flipped := _is_transposed(_walks(op.dst), _walks(view))) is not None:
                yield without_repeats(view).size, op.dst.storage, view.storage, flipped


def plan_layouts(tasks: Sequence[Task], fixed: Mapping[Buffer, Layout]) -> dict[Buffer, Layout]:
    families = _Families()
    standard = {tile for tile, layout in fixed.items() if layout in (row_layout(tile.shape), column_layout(tile.shape))}
    for tile in filter(standard.__contains__, fixed):
        families.join(tile, None, fixed[tile] == row_layout(tile.shape))
    for _, first, second, flipped in sorted(
        (wish for task in tasks for wish in _wishes(task)), key=lambda wish: -wish[0]
    ):
        if all(tile not in fixed or tile in standard for tile in (first, second)):
            families.join(first, second, flipped)

    tiles = dict.fromkeys(view.storage for task in tasks for view in views_of(task.op) if not is_in_dram(view.storage))
    rows_saved: Counter[Buffer | None] = Counter()
    for tile in tiles:
        root, flipped = families.find(tile)
        # Row layout counts as half its size, since most reductions run along the free axis.
        saving = row_layout(tile.shape).rows - 2 * column_layout(tile.shape).rows
        rows_saved[root] += -saving if flipped else saving
    layouts = {}
    for tile in tiles:
        root, flipped = families.find(tile)
        in_columns = (root is None or rows_saved[root] > 0) != flipped
        layouts[tile] = fixed.get(tile) or (column_layout if in_columns else row_layout)(tile.shape)
    return layouts
