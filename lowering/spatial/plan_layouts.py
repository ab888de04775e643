"""Gives each tile a layout: a hinted one, or else row or column layout.

    a = load; b = load; c = a.T @ b; d = exp(c); e = d.T      ->      a, b, c, d: column;  e: row

Tiles that meet in a map agree, so that it moves nothing, and a transpose joins a row layout to a column layout for
free. Matrix products fix theirs to column layout. Where these wishes conflict, the larger tiles have their way.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from kernellang.errors import KernelError
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Map, Matmul, Reduce
from kernellang.ir.program import Program
from kernellang.runtime.device import Hint
from lowering.spatial.layouts import Layout, column_layout, parse_layout, row_layout
from lowering.spatial.staging import without_repeats
from lowering.spatial.tasks import Task, is_in_dram, views_of

_NAMED = {"row": row_layout, "column": column_layout}
LOCATIONS = ("lm", "dram")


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


def apply_hints(
    hints: Sequence[Hint], program: Program, shared_as: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, Layout], set[Buffer]]:
    """The hinted layouts, and the tiles that are to stay in DRAM between their uses."""
    layouts: dict[Buffer, Layout] = {}
    in_dram = set()
    for hint in hints:
        tiles = [tile for tile in shared_as if tile.name == hint.trigger]
        if not tiles:
            names = ", ".join(sorted({tile.name for tile in shared_as if tile.name.isidentifier()})) or "none"
            message = f"the hint for {hint.trigger!r} matches no tile of {program.name}"
            advice = f"a hint selects an on-chip tile by its name= (here: {names}); a tensor in HBM follows its tiles"
            raise KernelError(program.site.finding("bad-hint", message, advice))
        for tile in tiles:
            if hint.location not in (None, *LOCATIONS):
                message = f"{hint.location!r} is no location for {tile.name}"
                raise KernelError(tile.site.finding("bad-hint", message, f"choose {' or '.join(LOCATIONS)}"))
            if hint.location == "dram":
                in_dram.add(shared_as[tile])
            if hint.layout is not None:
                layout = _hinted(tile, hint.layout)
                if layouts.setdefault(shared_as[tile], layout) != layout:
                    message = f"two hints give {tile.name} different layouts"
                    raise KernelError(tile.site.finding("bad-hint", message, "all cores share one layout for a tile"))
    return layouts, in_dram


def _hinted(tile: Buffer, text: str) -> Layout:
    try:
        return _NAMED[text](tile.shape) if text in _NAMED else parse_layout(text, tile.shape)
    except ValueError as problem:
        message = f"{tile.name}, of shape {tile.shape}, cannot have the layout {text}: {problem}"
        advice = f'give "row", "column" or factors; its row layout is {row_layout(tile.shape)}'
        raise KernelError(tile.site.finding("bad-hint", message, advice)) from None
