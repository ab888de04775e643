"""Copy propagation within one body: drops the copies of large tiles that NumPy does not need. No value changes.

    a = copy x[0:128]                    a = copy x[0:128]
    b = copy x[0:128]        ->          c = matmul a.T, a
    t = copy a.T
    c = matmul t, b

A matmul reads a repeated load from the tile that already holds it, and a copy between tiles from its source, since
BLAS takes strides and transposes as they are. Element-wise calls are faster on the copy, which is in the cache.

BLAS sums in another order for a matrix times its own transpose, and for a matrix times a vector in another layout. So
neither is made or unmade here, and a product has the same bits whether or not a call hides a copy from this pass.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable, Sequence

from kernellang.ir.analysis.accesses import buffers_used, buffers_written
from kernellang.ir.functions import Function, Invocation, stored_ops
from kernellang.ir.memory import HBM, Buffer, View, is_whole, reshaped
from kernellang.ir.ops import Copy, Matmul, Op
from kernellang.ir.verify import after_pass

SMALLEST_TILE = 4096  # elements; below this a copy costs less than deciding to skip it
KEPT_ELEMENTS = 1 << 24  # the most that is held longer than the kernel asks, to serve repeated loads


def propagate_copies(function: Function) -> Function:
    if Matmul not in map(type, function.body):
        return function
    copies = _AvailableCopies(set(function.params))
    rewritten = [copies.rewrite(op) for op in function.body]
    if not copies.fills:
        return function
    kept = []
    read: set[Buffer] = set()
    for op in reversed(rewritten):
        if type(op) is not Copy or op not in copies.fills or op.dst.storage in read:
            kept.append(op)
            read.update(buffers_used(op))
    return after_pass(dataclasses.replace(function, body=kept[::-1]))


def loads_to_keep(body: Sequence[Op], function: Function) -> list[Copy]:
    """The loads from a parameter that alone write a large local tile, which a matmul or a call with one reads."""
    params, multiplied = set(function.params), set[Buffer]()
    loads = [op for op in body if type(op) is Copy and _fills_a_tile(op) and op.src.storage.space in HBM]
    if not loads:
        return []
    for op in body:
        if type(op) is Matmul or (isinstance(op, Invocation) and Matmul in map(type, stored_ops([op]))):
            multiplied.update(buffers_used(op))
    writers = collections.Counter(buffer for op in body for buffer in buffers_written(op))
    tiles = {tile for tile in multiplied - params if writers[tile] == 1}
    return [op for op in loads if op.dst.storage in tiles and op.src.storage in params]


class _AvailableCopies:
    """`fills` are the copies that fill a whole large local tile. Facts hold while their buffers keep their versions."""

    def __init__(self, params: Collection[Buffer]) -> None:
        self.fills: set[Op] = set()
        self._params = params
        self._versions: dict[Buffer, int] = collections.defaultdict(int)
        self._equals: dict[Buffer, tuple[View, int]] = {}
        self._loaded: dict[Hashable, tuple[View, int]] = {}
        self._kept_elements = 0

    def rewrite(self, op: Op) -> Op:
        if type(op) is Matmul:
            op = self._product(op)
        fills = type(op) is Copy and _fills_a_tile(op) and op.dst.storage not in self._params
        source = self._origin(op.src) if fills and type(op) is Copy else None
        for buffer in buffers_written(op):
            self._versions[buffer] += 1
            self._equals.pop(buffer, None)
        if type(op) is Copy and source is not None:
            self.fills.add(op)
            if source.storage.space in HBM:
                self._note_load(op.dst, source)
            elif source.dtype is op.dst.dtype and not source.storage.punned and source.storage is not op.dst.storage:
                self._equals[op.dst.storage] = source, self._versions[source.storage]
        return op

    def _product(self, op: Matmul) -> Matmul:
        if op.stationary.storage is op.moving.storage:
            return op
        stationary, moving = self._origin(op.stationary), self._origin(op.moving)
        if 1 in op.dst.shape and (stationary.strides, moving.strides) != (op.stationary.strides, op.moving.strides):
            return op
        if stationary.storage is moving.storage:
            moving = op.moving
            stationary = op.stationary if stationary.storage is moving.storage else stationary
        return Matmul(op.instruction, op.dst, stationary, moving, op.accumulate, op.lanes)

    def _note_load(self, tile: View, source: View) -> None:
        storage = source.storage
        key = (storage, self._versions[storage], source.dtype, source.offset, source.shape, source.strides, tile.dtype)
        earlier = self._loaded.get(key)
        if earlier is not None and self._holds(*earlier):
            self._equals[tile.storage] = earlier
        elif self._kept_elements < KEPT_ELEMENTS:
            self._loaded[key] = tile, self._versions[tile.storage]
            self._kept_elements += tile.storage.size

    def _holds(self, view: View, version: int) -> bool:
        return self._versions[view.storage] == version

    def _origin(self, view: View) -> View:
        fact = self._equals.get(view.storage)
        if fact is None or not self._holds(*fact):
            return view
        origin = fact[0]
        if is_whole(origin):
            return View(origin.storage, view.dtype, view.shape, view.strides, view.offset)
        same = reshaped(origin, view.shape) if is_whole(view) else None
        return view if same is None else same


def _fills_a_tile(copy: Copy) -> bool:
    dst = copy.dst.storage
    plain = copy.src.index is None and not dst.punned and dst is not copy.src.storage
    return dst.size >= SMALLEST_TILE and plain and dst.space not in HBM and is_whole(copy.dst)
