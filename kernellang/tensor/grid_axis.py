"""One dimension of a grid: which elements it selects, and where they lie."""

from __future__ import annotations

from typing import NamedTuple


class GridAxis(NamedTuple):
    """`extent` elements, in tiles of `tile` and in cells of `group` tiles. Only the last cell can be cut short.

    Element e of tile t of cell c lies at `c * cell_stride + t * tile_stride + e * stride`. Neighbouring tiles are
    `tile_step` elements of the source apart, and cells `step`. An axis is open until an index uses up its coordinate.
    """

    extent: int
    tile: int
    group: int
    stride: int
    tile_stride: int
    cell_stride: int
    tile_step: int
    step: int
    is_open: bool = True

    @classmethod
    def dense(cls, extent: int, tile: int, stride: int, tile_stride: int | None = None) -> GridAxis:
        """Tiles with no grouping, by default one after the other."""
        tile_stride = tile * stride if tile_stride is None else tile_stride
        return cls(extent, tile, 1, stride, tile_stride, tile_stride, tile, tile)

    @property
    def cell(self) -> int:
        """The elements of a whole cell."""
        return self.tile * self.group

    @property
    def cells(self) -> int:
        return -(-self.extent // self.cell)

    def selected(self, first: int, count: int, step: int) -> GridAxis:
        """Those cells, counted from the first of them."""
        last = min(self.cell, self.extent - (first + (count - 1) * step) * self.cell)
        return self._replace(
            extent=(count - 1) * self.cell + last, cell_stride=self.cell_stride * step, step=self.step * step
        )

    def ungrouped(self) -> GridAxis | None:
        """Each tile as a cell, if the tiles are evenly spaced."""
        if self.group == 1:
            return self._replace(tile_stride=self.cell_stride, tile_step=self.step, is_open=True)
        if self.cells > 1 and self.cell_stride != self.group * self.tile_stride:
            return None
        return self._replace(group=1, cell_stride=self.tile_stride, step=self.tile_step, is_open=True)

    def grouped(self, group: int) -> GridAxis:
        """Of an axis that `dense` or `ungrouped` gave."""
        return self._replace(group=group, cell_stride=self.cell_stride * group, step=self.step * group)

    def pattern(self) -> list[tuple[int, int]] | None:
        """The elements as (count, stride) pairs, outermost first, if no short tile or cell prevents that."""
        pairs, inner = [(self.tile, self.stride)], 1
        for count, stride in ((self.group, self.tile_stride), (self.cells, self.cell_stride)):
            size, step = pairs[0]
            if count == 1 or self.extent <= inner * size:
                continue
            if size == 1:
                pairs[0] = count, stride
            elif stride == size * step:
                pairs[0] = size * count, step
            else:
                inner *= size
                pairs.insert(0, (count, stride))
        return None if self.extent % inner else [(self.extent // inner, pairs[0][1]), *pairs[1:]]
