"""Dead code elimination, by a backward liveness analysis that is exact to the byte. It takes inlined operations.

t = copy x; u = copy t; out[0:4] = copy t[0:4]      ->      t = copy x; out[0:4] = copy t[0:4]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence

from kernellang.ir import regions
from kernellang.ir.analysis.accesses import is_certain_write
from kernellang.ir.memory import Buffer, View, is_whole
from kernellang.ir.ops import Loop, Op, walk
from kernellang.ir.regions import EMPTY, Region

Live = dict[Buffer, Region | None]
"""What is read before it is next written, in units of each buffer's grain. None is all of it."""


class DeadCodeEliminator:
    """What writes `outputs` stays. `live` is what is live after the body at first, and before it afterwards."""

    def __init__(self, outputs: Container[Buffer], live: Live) -> None:
        self.outputs, self.live = outputs, live

    def needed(self, body: Sequence[Op]) -> list[Op]:
        kept = [new for op in reversed(body) if (new := self.step(op)) is not None]
        return kept[::-1]

    def step(self, op: Op) -> Op | None:
        """Moves `live` back over one operation, and gives what stays of it."""
        if type(op) is Loop:
            op = self._loop(op)
        elif self._is_dead(op):
            return None
        self.note_reads(op.reads())
        return op

    def note_reads(self, views: Iterable[View]) -> None:
        for view in views:
            if view.storage.written and (read := self.live.get(view.storage, EMPTY)) is not None:
                self.live[view.storage] = None if is_whole(view) else regions.union(read, _footprint(view))

    def _loop(self, loop: Loop) -> Loop:
        """A pass may read what the pass before it wrote, and a loop that never runs overwrites nothing."""
        inside = {view.storage for op in walk(loop.body) for view in (*op.reads(), *op.writes())}
        carried = (inside & self.live.keys()) | {view.storage for view in loop.conditions}
        outer = self.live
        while True:
            self.live = dict.fromkeys(carried)
            body = self.one_pass(loop.body)
            if self.live.keys() <= carried:
                break
            carried |= self.live.keys()
        self.live = outer
        self.live.update(dict.fromkeys(carried))
        return dataclasses.replace(loop, body=body)

    def one_pass(self, body: Sequence[Op]) -> list[Op]:
        """Of a device loop's body, which is visited until its liveness stops changing."""
        return self.needed(body)

    def _is_dead(self, op: Op) -> bool:
        if not op.writes() or not is_certain_write(op):
            return False
        (dst,) = op.writes()
        storage = dst.storage
        if storage in self.outputs or storage not in self.live:
            return storage not in self.outputs
        read = self.live.pop(storage)
        if is_whole(dst):
            return False
        read = regions.everything(storage, storage.grain) if read is None else read
        written = _footprint(dst)
        if left := regions.subtract(read, written):
            self.live[storage] = left
        return not regions.intersect(read, written)


def _footprint(view: View) -> Region:
    return regions.footprint(view, view.storage.grain)


def frozen(live: Live) -> frozenset[object]:
    """As a key of a cache."""
    return frozenset((buffer, each if each is None else frozenset(each.items())) for buffer, each in live.items())
