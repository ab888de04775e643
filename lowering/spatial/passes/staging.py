"""Emits legal tasks for `legalize` and the later passes, by bringing operands into plain tiles.

What it emits is an operation on tiles, a `Copy` between a tile and DRAM of one type, or a move of pieces. No view has
a run-time index or another type than its storage, and a `Map` reads what it overwrites only in the same place.
"""

from __future__ import annotations

import functools

from kernellang.ir import regions
from kernellang.ir.dtypes import DType, float32, uint32
from kernellang.ir.memory import SCRATCH, Buffer, Shape, View, broadcast, is_nested, restrided, without_repeats
from kernellang.ir.ops import Copy, Map, Op, Operand
from kernellang.ir.scalars import Expr, const
from lowering.spatial.layout.layouts import Layout, ViewPattern, pattern_of
from lowering.spatial.layout.tasks import Task, is_in_dram, moved

Tables = dict[Buffer, ViewPattern]
"""The tensors that are reached through the address table, each with its rows."""


def overlaps(first: View, second: View) -> bool:
    if first.storage is not second.storage:
        return False
    return bool(regions.intersect(regions.footprint(first, 1), regions.footprint(second, 1)))


class Stage:
    """Emits the tasks that stand for one task. Words are moved unchanged by computing in uint32."""

    def __init__(
        self, task: Task, tasks: list[Task], layouts: dict[Buffer, Layout], tables: Tables | None = None
    ) -> None:
        self.instruction = task.op.instruction
        self.layouts = layouts
        """The tiles whose layout is not the planner's to choose."""
        self.tables = {} if tables is None else tables
        self._task, self._tasks = task, tasks

    def emit(self, op: Op, in_dram: dict[View, tuple[View, ...]] | None = None) -> None:
        self._tasks.append(Task(op, self._task.cores, in_dram or {}))

    def each_core(self) -> list[Stage]:
        """For work on tiles that the cores cannot share."""
        return [
            Stage(Task(self._task.op, (core,)), self._tasks, self.layouts, self.tables) for core in self._task.cores
        ]

    def tile(self, shape: Shape, dtype: DType = float32) -> View:
        return Buffer(shape, dtype, SCRATCH, self.instruction.site, self.instruction.core).whole()

    def computed(self, shape: Shape, dtype: DType, expr: Expr, *operands: Operand, compute: DType = float32) -> View:
        result = self.tile(shape, dtype)
        self.map(result, expr, *operands, compute=compute)
        return result

    def copied(self, view: View, dtype: DType | None = None) -> View:
        result = self.tile(view.shape, dtype or view.dtype)
        self.copy(result, view)
        return result

    def plain(self, view: View) -> View:
        """The same elements in a tile of their own type."""
        if view.dtype is not view.storage.dtype:
            if view.dtype.itemsize != view.storage.dtype.itemsize:
                return moved(view, self.retyped(view.storage, view.dtype), None)
            return self.computed(view.shape, view.dtype, *_recoded(view.dtype, _as_stored(view)), compute=uint32)
        if not is_in_dram(view.storage):
            return view
        source = without_repeats(view)
        tile = self.tile(source.shape, view.dtype)
        self.emit(
            Copy(self.instruction, tile, source), {source: tuple(map(without_repeats, self._task.of_each_core(view)))}
        )
        return broadcast(tile, view.shape)

    def map(self, dst: View, expr: Expr, *operands: Operand, compute: DType = float32) -> None:
        if is_in_dram(dst.storage) or dst.dtype is not dst.storage.dtype:
            self.copy(dst, self.computed(dst.shape, dst.dtype, expr, *operands, compute=compute))
            return
        safe = tuple(self._apart(self.plain(each), dst) if isinstance(each, View) else each for each in operands)
        self.emit(Map(self.instruction, dst, expr, safe, compute))

    def copy(self, dst: View, src: View) -> None:
        """Neither has a run-time index."""
        near, far = (dst, src) if is_in_dram(src.storage) else (src, dst)
        is_transfer = is_in_dram(far.storage) and not is_in_dram(near.storage) and is_nested(near.shape, near.strides)
        if dst.dtype is not src.dtype and is_transfer and near.dtype is near.storage.dtype:
            # In a tile like the one on the chip, the conversion moves no element to another PE.
            between = View(self.tile(near.storage.shape, far.dtype).storage, far.dtype, *pattern_of(near))
            self.copy(between, src)
            self.copy(dst, between)
        elif dst.dtype is not src.dtype:
            self.map(dst, 0, src)
        elif dst.dtype is not dst.storage.dtype:
            self._copy_as_other_type(dst, src)
        elif is_in_dram(dst.storage):
            tile = self.plain(src)
            tile = tile if is_nested(tile.shape, tile.strides) else self.copied(tile)
            self.emit(Copy(self.instruction, dst, tile), {dst: self._task.of_each_core(dst)})
        elif is_in_dram(src.storage) and src.dtype is src.storage.dtype and without_repeats(src).size == src.size:
            self.emit(Copy(self.instruction, dst, src), {src: self._task.of_each_core(src)})
        else:
            self.map(dst, 0, src, compute=uint32)

    def retyped(self, storage: Buffer, dtype: DType) -> Buffer:
        """A tile that holds all the bytes of a buffer as elements of another type."""
        rows = storage.shape[0] if storage.partition_bytes % dtype.itemsize == 0 else 1
        result = self.tile((rows, storage.nbytes // rows // dtype.itemsize), dtype).storage
        self.reinterpret(result, storage)
        return result

    def reinterpret(self, target: Buffer, source: Buffer) -> None:
        """Copies the bytes of one buffer to another. The first of the narrower elements has the lowest bits."""
        narrow, wide = sorted((source, target), key=lambda buffer: buffer.dtype.itemsize)
        ratio, bits = wide.dtype.itemsize // narrow.dtype.itemsize, 8 * narrow.dtype.itemsize
        shape = (wide.shape[0], wide.size // wide.shape[0])
        joined = restrided(wide.whole(), shape, (shape[1], 1))
        parts = [restrided(narrow.whole(), shape, (shape[1] * ratio, ratio), part) for part in range(ratio)]
        encode, decode = f"encode {source.dtype}", f"decode {target.dtype}"
        if target is wide:
            shifted: list[Expr] = [("left_shift", (encode, part), const(part * bits)) for part in range(ratio)]
            word = functools.reduce(lambda low, high: ("bitwise_or", low, high), shifted)
            self.map(joined, (decode, word), *parts, compute=uint32)
            return
        joined = self.plain(joined)
        for position, part in enumerate(parts):
            word = ("bitwise_and", ("right_shift", (encode, 0), const(position * bits)), const((1 << bits) - 1))
            self.map(part, (decode, word), joined, compute=uint32)

    def _apart(self, operand: View, dst: View) -> View:
        if operand.storage is not dst.storage or pattern_of(operand) == pattern_of(dst) or not overlaps(operand, dst):
            return operand
        return broadcast(self.copied(without_repeats(operand)), operand.shape)

    def _copy_as_other_type(self, dst: View, src: View) -> None:
        if dst.dtype.itemsize == dst.storage.dtype.itemsize:
            self.map(_as_stored(dst), *_recoded(dst.storage.dtype, src), compute=uint32)
            return
        whole = self.retyped(dst.storage, dst.dtype)
        self.copy(moved(dst, whole, None), src)
        self.reinterpret(dst.storage, whole)


def _recoded(dtype: DType, src: View) -> tuple[Expr, View]:
    return (f"decode {dtype}", (f"encode {src.dtype}", 0)), src


def _as_stored(view: View) -> View:
    return View(view.storage, view.storage.dtype, view.shape, view.strides, view.offset)
