"""The memory behind a tensor. On chip, each block is a tile of its own, which is made and filled when first touched."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, Literal

import numpy as np

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import ON_CHIP, PSUM, Shape, Space
from kernellang.ir.source import Site
from kernellang.older.indices import GridIndex, Table
from kernellang.older.instance import GridInstance, LoopPass
from kernellang.older.placement import AUTOMATIC_TILE
from kernellang.tensor.tensor import NkiTensor

Write = Literal["product", "zeros", "some elements", "restored", "other"]
Placer = Callable[[int], tuple[int, int]]
_LONGEST_FILL = 8192


class par_dim(int):
    """Marks the partition dimension in a shape. The dimensions before it count blocks. In HBM it has no effect."""


class BlockTile:
    """A tile and the views that have been written in it, the latest last. `fill` is a value that it is yet to get."""

    __slots__ = ("_written", "fill", "has_only_products", "is_filled", "tile", "writes")

    def __init__(self, tile: NkiTensor, fill: Any) -> None:
        self.tile = tile
        self.fill = fill
        self.is_filled = fill is not None
        self.has_only_products = True
        self.writes: dict[Hashable, tuple[NkiTensor, Write]] = {}
        self._written: Table | None = None  # a flag for each element, from the first question about them on

    def is_covered_by(self, written: NkiTensor) -> bool:
        return written.size == self.tile.size and written.dtype is self.tile.dtype and written.dynamic is None

    def note(self, view: NkiTensor, kind: Write) -> None:
        if kind == "restored":  # it gets back what it held, which may be nothing
            self._flags(view)
        elif self._written is not None:
            self._flags(view)[...] = True
        if self.is_covered_by(view):
            self.writes.clear()
            self.has_only_products = True
        self.has_only_products &= kind == "product"
        key = view.offset, view.shape, view.strides
        self.writes.pop(key, None)
        self.writes[key] = view, kind

    def _flags(self, view: NkiTensor) -> Table:
        """Those of the view's elements. A view of another type, or at a run-time index, stands for the whole tile."""
        if self._written is None:
            self._written = np.zeros(self.tile.size, bool)
            for other, _ in self.writes.values():
                self._flags(other)[...] = True
        if view.dtype.itemsize != self.tile.dtype.itemsize or view.dynamic is not None:
            return self._written
        return np.ndarray(view.shape, bool, self._written.data, view.offset, view.strides)

    def written_in(self, view: NkiTensor) -> bool | Table:
        """Whether the view's elements have been written: one answer for all, or else one for each."""
        if self.is_filled or (flags := self._flags(view)).all():
            return True
        return flags.copy() if flags.any() and flags.shape == view.shape else bool(flags.any())

    def sum_in(self, view: NkiTensor) -> Literal["goes on", "starts", "cannot"]:
        """Whether a matmul can add to the view in PSUM, which works only on what matmuls have written."""
        if self.has_only_products:
            return "goes on"
        key, is_latest = (view.offset, view.shape, view.strides), True
        for other_key, (other, kind) in reversed(self.writes.items()):
            covers = other_key == key or self.is_covered_by(other)
            if not covers and not view.overlaps(other):
                continue
            if kind != "product":
                return "starts" if kind == "zeros" and covers and is_latest else "cannot"
            if covers:
                break
            is_latest = False
        return "goes on"


class Declaration:
    """`shape` starts with `block_rank` dimensions that count blocks. `placer` gives each block's address.

    For the result of an instruction, `producer` is that instruction until it has been emitted, and `kept` is its mask.
    """

    def __init__(
        self, instance: GridInstance, site: Site, shape: Shape, dtype: DType, space: Space, block_rank: int = 0
    ) -> None:
        self.instance = instance
        self.site = site
        self.shape = shape
        self.dtype = dtype
        self.space = space
        self.on_chip = space in ON_CHIP
        self.block_rank = block_rank
        self.block_bytes = math.prod(shape[block_rank:]) * dtype.itemsize
        self.made_in = instance.passes[-1] if instance.passes else None
        self.name = ""
        self.is_argument = self.is_declared = self.is_product = False
        self.fill: Any = None
        self.placer: Placer | None = None
        self.blocks: dict[int, BlockTile] = {}
        self.version = 0  # counts the writes
        self.overwrites: dict[Hashable, tuple[Shape, tuple[LoopPass, ...], Site]] = {}  # by whom, of each view
        self.producer: Any = None
        self.kept: list[GridIndex] = []
        self.copied_axes: Shape = ()  # along which a result is known to repeat, until it is written again
        self.spread: dict[Hashable, NkiTensor] = {}  # rows that were broadcast over the partitions since the last write

    @property
    def label(self) -> str:
        return self.name or self.site.variable() or "the tensor"

    def block(self, number: int, held_as: DType | None = None) -> BlockTile:
        """`held_as` is the type of the tile, if this is its first use and that is not the declared one."""
        block = self.blocks.get(number)
        if block is None:
            if self.is_declared and self.placer is None:
                self.instance.unplaced.setdefault(AUTOMATIC_TILE, self.site)
            address = None if self.placer is None else self.placer(number)
            shape, dtype = self.shape[self.block_rank :], held_as or self.dtype
            tile = self.instance.at(self.site, NkiTensor, shape, dtype, self.space, self.name, address)
            block = self.blocks[number] = BlockTile(tile, self.fill)
        return block

    def settle(self, block: BlockTile, is_overwritten: bool) -> None:
        """Gives a block its initial value. Zeros in PSUM that a matmul replaces only start the sum."""
        value, block.fill = block.fill, None
        if value != 0 or self.space is not PSUM or not is_overwritten:
            self.instance.at(self.site, fill, block.tile, value)
        if value != 0:
            block.note(block.tile, "other")

    def restart(self, number: int) -> None:
        """Zeroes a block in PSUM, so that the next matmul starts a new sum."""
        self.blocks.pop(number, None)
        block = self.block(number)
        block.fill, block.is_filled = 0, True

    def changed(self) -> None:
        self.version += 1
        self.is_product = False
        self.kept, self.copied_axes = [], ()
        self.spread.clear()


def fill(dst: NkiTensor, value: Any, engine: nisa.engine = nisa.engine.unknown) -> None:
    if dst.dtype.kind == "int" and math.isfinite(value):
        value = int(value)
    if dst.buffer in ON_CHIP:
        nisa.memset(dst, value, engine)
        return
    # Only a DMA reaches HBM. It reads one row of the value again and again.
    rows = min(dst.shape[0], nl.tile_size.pmax)
    is_dense = dst.ndim > 1 and dst.shape[-1] <= _LONGEST_FILL
    nisa.memset(tile := NkiTensor((rows, dst.shape[-1] if is_dense else 1), dst.dtype), value)
    free = [(int(is_dense and axis == dst.ndim - 1), dst.shape[axis]) for axis in range(1, dst.ndim)] or [(1, 1)]
    for start in range(0, dst.shape[0], rows):
        count = min(rows, dst.shape[0] - start)
        part = dst if count == dst.shape[0] else dst[start : start + count]
        nisa.dma_copy(part, tile.ap([(tile.strides[0], count), *free]))
