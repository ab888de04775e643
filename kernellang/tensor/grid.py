"""Grids: views of a tensor that are indexed by tile or by block. No method allocates or copies."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

from kernellang.errors import KernelAttributeError, KernelIndexError, KernelTypeError, KernelValueError
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import ON_CHIP, SBUF, Shape, Space
from kernellang.releases import Spelling
from kernellang.tensor.grid_axis import GridAxis
from kernellang.tensor.grid_data import as_grid_data
from kernellang.tensor.run_time import RunTimeValue
from kernellang.tensor.tensor import Dynamic, NkiTensor
from kernellang.tracing.builder import current, fail

_RUN_TIME_KEY = Spelling(
    what="a run-time key of a grid",
    instead="index the tensor itself, with nl.ds or .vector_select",
    source="nki.language.NkiGrid of NKI 0.8",
    since="0.8",
)


def wrong_type(message: str, help: str) -> NoReturn:
    fail("illegal-operand", message, help, error=KernelTypeError)


def wrong_value(message: str, help: str) -> NoReturn:
    fail("illegal-operand", message, help, error=KernelValueError)


@dataclasses.dataclass(frozen=True, eq=False)
class GridElementOffset:
    """A grid's key that counts elements of the source. `nl.grid_element_offset` makes one."""

    offset: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NkiGrid:
    """A tensor in tiles or blocks. An index gives a grid again, and `.data` is the tensor that instructions take.

    `origin` views the first selected element, and carries a run-time index. The first `untiled` axes are plain
    coordinates. It is a frozen dataclass so that a `kl.function` can take and return one.
    """

    origin: NkiTensor
    axes: tuple[GridAxis, ...]
    untiled: int

    @property
    def tiled_axes(self) -> tuple[GridAxis, ...]:
        return self.axes[self.untiled :]

    @property
    def shape(self) -> Shape:
        """The number of cells along each coordinate that is left to index."""
        return tuple(axis.cells for axis in self.axes if axis.is_open)

    @property
    def tile_shape(self) -> Shape:
        """The elements of a whole tile."""
        return tuple(axis.tile for axis in self.tiled_axes)

    @property
    def element_shape(self) -> Shape:
        """The number of selected elements along each dimension."""
        return tuple(axis.extent for axis in self.axes)

    @property
    def index_step_elements(self) -> Shape:
        """For each coordinate of `shape`, the elements of the source from one cell to the next."""
        return tuple(axis.step for axis in self.axes if axis.is_open)

    @property
    def dtype(self) -> DType:
        return self.origin.dtype

    @property
    def buffer(self) -> Space:
        return self.origin.buffer

    @property
    def is_remainder(self) -> bool:
        """Whether a selected tile is cut short."""
        return any(axis.extent % axis.tile for axis in self.axes)

    @property
    def is_data_representable(self) -> bool:
        """Whether one access pattern covers the selection, so that it has `data`."""
        return self._pattern() is not None

    @property
    def data(self) -> NkiTensor:
        """The selection as one tensor."""
        pattern = self._pattern()
        if pattern is None:
            advice = "take whole and short tiles apart, as in grid[:-1] and grid[-1], or test is_data_representable"
            wrong_value(f"no single access pattern covers {self!r}", advice)
        shape, strides = zip(*pattern, strict=True)
        tensor = self.origin._derive(shape, strides, self.origin.offset)
        first = self.tiled_axes[0]
        rows = shape[0] if self.buffer in ON_CHIP else min(first.tile, first.extent)
        stacked = math.prod(self.element_shape[: self.untiled + 1]) // rows
        if stacked == 1 or first.extent % rows:
            return tensor
        return as_grid_data(tensor, self.element_shape, stacked, rows)

    def _pattern(self) -> list[tuple[int, int]] | None:
        pairs: list[tuple[int, int]] = []
        for number, axis in enumerate(self.axes):
            own = axis.pattern()
            if own is None:
                return None
            if number == self.untiled and self.buffer in ON_CHIP:
                across = [pair for pair in own if self._crosses_partitions(pair[1])]
                if len(across) > 1:
                    return None
                pairs.insert(0, across[0] if across else (1, axis.stride))
                own = [pair for pair in own if pair not in across]
            pairs += own
        return pairs

    def _crosses_partitions(self, stride: int) -> bool:
        storage = self.origin.storage
        return storage.space in ON_CHIP and abs(stride) * self.dtype.itemsize >= storage.partition_bytes

    def __getitem__(self, key: Any) -> Self:
        """An int or a run-time scalar uses up a coordinate, and a slice keeps it. A column of indices gathers rows."""
        items = self._spelled_out(key if type(key) is tuple else (key,))
        offset, dynamic = self.origin.offset, self.origin.dynamic
        axes: list[GridAxis] = []
        untiled = 0
        for number, axis in enumerate(self.axes):
            item = next(items) if axis.is_open else slice(None)
            value: Any = item.offset if type(item) is GridElementOffset else item
            if isinstance(value, RunTimeValue):
                if dynamic is not None:
                    wrong_value("this grid already has a run-time key", "a view has one run-time index")
                current("a grid").uses(_RUN_TIME_KEY)
                if isinstance(value, NkiTensor) and value.size > 1 and type(item) is not GridElementOffset:
                    axis, dynamic = self._gathered(axis, value, is_first=number == self.untiled and not axes)
                else:
                    axis, dynamic = self._at_run_time(axis, value, in_elements=value is not item)
            else:
                first, count, step = self._cells(axis, item)
                offset += first * axis.cell_stride
                axis = axis.selected(first, count, step)
            if type(item) is not slice:
                if number < self.untiled:
                    continue
                axis = axis._replace(is_open=False)
            untiled += number < self.untiled
            axes.append(axis)
        origin = self.origin._derive(self.origin.shape, self.origin.strides, offset)._indexed_by(dynamic)
        return type(self)(origin, tuple(axes), untiled)

    def _spelled_out(self, key: tuple[Any, ...]) -> Iterator[Any]:
        dots = [place for place, item in enumerate(key) if item is Ellipsis]
        missing = len(self.shape) - len(key) + len(dots)
        if missing < 0 or len(dots) > 1:
            advice = "an int uses up its coordinate; index .data for elements, or nl.tiles(block) for a block's tiles"
            fail("out-of-bounds", f"{len(key)} keys are too many for {self!r}", advice, error=KernelIndexError)
        place = dots[0] if dots else len(key)
        return iter((*key[:place], *[slice(None)] * missing, *key[place + 1 :]))

    def _cells(self, axis: GridAxis, item: Any) -> tuple[int, int, int]:
        """The first, the count and the step. As for a tensor, a slice that reaches past either end is an error."""
        size = axis.cells
        if type(item) is slice:
            parts = zip((item.start, item.stop, item.step), (0, size, 1), strict=True)
            start, stop, step = (default if part is None else _static(part) for part, default in parts)
            if step < 1:
                wrong_value(f"a slice of a grid has the step {step}", "give a positive step")
            cells = range(start + size * (start < 0), stop + size * (stop < 0), step)
            if not cells:
                wrong_value(
                    f"the slice {start}:{stop} selects nothing of {self!r}", "skip a loop or a core with no work"
                )
            if cells[0] >= 0 and cells[-1] < size:
                return cells[0], len(cells), step
            what = f"the slice {start}:{stop}"
        else:
            if type(item) is GridElementOffset:
                position, rest = divmod(item.offset, axis.step)
                if rest:
                    wrong_value(f"no cell starts at element {item.offset}", f"give a multiple of {axis.step}")
            else:
                position = _static(item)
            if -size <= position < size:
                return position % size, 1, 1
            what = f"coordinate {position}"
        advice = f"a key counts cells, not elements, and this coordinate has {size}"
        fail("out-of-bounds", f"{what} is outside {self!r}", advice, error=KernelIndexError)

    def _at_run_time(self, axis: GridAxis, value: Any, in_elements: bool) -> tuple[GridAxis, Dynamic]:
        """The view has the size of a whole cell, so a short one at the end is out of range."""
        if isinstance(value, NkiTensor):
            _check_index_tile(value)
        scale, length = axis.cell_stride, max(axis.extent // axis.cell, 1)
        if in_elements:
            if axis.cells > 1 and axis.cell_stride != axis.step * axis.stride:
                wrong_value(f"the elements of {self!r} are not evenly spaced", "give a coordinate instead")
            span = axis.extent + (axis.cells - 1) * (axis.step - axis.cell)
            scale, length = axis.stride, max(span - axis.cell, 0) + 1
        if self._crosses_partitions(scale) and length > 1:
            advice = "allocate the grid with nl.alloc_tiles, which keeps all rows of tiles on the same partitions"
            wrong_value("a run-time key cannot choose partitions", advice)
        return axis.selected(0, 1, 1), Dynamic("scalar", value, scale, length)

    def _gathered(self, axis: GridAxis, indices: NkiTensor, is_first: bool) -> tuple[GridAxis, Dynamic]:
        _check_index_tile(indices)
        pattern = axis.pattern()
        if not is_first or self.buffer in ON_CHIP or pattern is None or len(pattern) > 1:
            advice = "give it for the first tiled dimension of a grid in HBM with no gaps, and ints for those before"
            wrong_value(f"a column of indices cannot stand here for {self!r}", advice)
        rows = indices.shape[0]
        tile = axis.tile if rows <= axis.tile else rows
        return GridAxis.dense(rows, tile, 0).grouped(axis.group), Dynamic("vector", indices, pattern[0][1], axis.extent)

    def __iter__(self) -> Iterator[Self]:
        """The cells along the first coordinate."""
        if not self.shape:
            wrong_type(f"{self!r} has no coordinate left to loop over", "loop over nl.tiles(block), or over .data")
        return (self[position] for position in range(self.shape[0]))

    def _refuse_operator(self, *others: Any) -> NoReturn:
        wrong_type(f"{self!r} has no operators", "pass its .data to an instruction, or to a function such as nl.add")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = _refuse_operator
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse_operator

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        wrong_type("a grid cannot be assigned to", "write to grid[key].data with an instruction, such as nisa.dma_copy")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_") or not hasattr(NkiTensor, name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            message = f"{self!r} has no {name}"
            fail("illegal-operand", message, f"that is a tensor's: write .data.{name}", error=KernelAttributeError)

    def __repr__(self) -> str:
        kind = "block" if isinstance(self, NkiBlockGrid) else "tile"
        elements = f"{self.element_shape} elements of {self.origin.storage.label}"
        return f"the {kind} grid of shape {self.shape} over {elements}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NkiTileGrid(NkiGrid):
    """A grid whose cells are tiles."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NkiBlockGrid(NkiGrid):
    """A grid whose cells are blocks of tiles. `nl.tiles(block)` reaches the tiles."""

    @property
    def block_shape(self) -> Shape:
        """The tiles of a whole block."""
        return tuple(axis.group for axis in self.tiled_axes)


def _static(item: Any) -> int:
    if isinstance(item, bool) or not isinstance(item, numbers.Integral):
        given = item.describe() if isinstance(item, RunTimeValue) else repr(item)
        advice = "a key is an int, a slice of ints, or a run-time scalar or column of indices by itself"
        wrong_type(f"{given} cannot index a grid here", advice)
    return int(item)


def _check_index_tile(tile: NkiTensor) -> None:
    if tile.buffer is not SBUF or tile.dtype not in ("int32", "uint32"):
        wrong_type(f"a grid's key is {tile.dtype} in {tile.buffer}", "load it into an int32 or uint32 tile in SBUF")
    if tile.size != tile.shape[0]:
        wrong_value(f"a grid's key has shape {tile.shape}", "give one element, or a column with a row's index in each")
