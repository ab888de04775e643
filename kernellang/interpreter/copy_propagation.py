"""Drops the copies of large tiles that NumPy does not need. No value changes.

    a = copy x[0:128]                    a = copy x[0:128]
    b = copy x[0:128]        ->          c = matmul a.T, a
    t = copy a.T
    c = matmul t, b

A matmul reads a repeated load from the tile that already holds it, and a copy between tiles from its source, since
BLAS takes strides and transposes as they are. Element-wise calls are faster on the copy, which is in the cache.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from kernellang.ir.memory import HBM, Buffer, View, is_whole, reshaped
from kernellang.ir.ops import Copy, Loop, Matmul, Op, walk

SMALLEST_TILE = 4096  # elements; below this a copy costs less than deciding to skip it
KEPT_ELEMENTS = 1 << 24  # the most that is held longer than the kernel asks, to serve repeated loads


def forward_copies(schedule: Sequence[Op]) -> Sequence[Op]:
    if not any(type(op) is Matmul for op in schedule):
        return schedule
    forwarder = _Forwarder()
    rewritten = [forwarder.rewrite(op) for op in schedule]
    kept = []
    read: set[Buffer] = set()
    for op in reversed(rewritten):
        if type(op) is Copy and op in forwarder.fills and op.dst.storage not in read:
            continue
        kept.append(op)
        for inner in walk([op]) if type(op) is Loop else (op,):
            for view in inner.reads():
                read.add(view.storage)
    return kept[::-1]


class _Forwarder:
    """`fills` are the copies that fill a whole large tile. Facts hold while their buffers keep their versions."""

    def __init__(self) -> None:
        self.fills: set[Op] = set()
        self._versions: dict[Buffer, int] = collections.defaultdict(int)
        self._equals: dict[Buffer, tuple[View, int]] = {}
        self._loaded: dict[Hashable, tuple[View, int]] = {}
        self._kept_elements = 0

    def rewrite(self, op: Op) -> Op:
        if type(op) is Matmul:
            op = Matmul(op.instruction, op.dst, self._origin(op.stationary), self._origin(op.moving), op.accumulate)
        source = self._origin(op.src) if type(op) is Copy and _fills_a_tile(op) else None
        for inner in walk([op]) if type(op) is Loop else (op,):
            for view in inner.writes():
                self._versions[view.storage] += 1
                self._equals.pop(view.storage, None)
        if type(op) is Copy and source is not None:
            self.fills.add(op)
            if source.storage.space in HBM:
                self._note_load(op.dst, source)
            elif source.dtype is op.dst.dtype and not source.storage.punned and source.storage is not op.dst.storage:
                self._equals[op.dst.storage] = source, self._versions[source.storage]
        return op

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
