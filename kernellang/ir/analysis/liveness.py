"""When each buffer is in use, and which buffers can be read where nothing has written them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kernellang.ir import regions
from kernellang.ir.memory import Buffer, View, is_whole
from kernellang.ir.ops import Copy, Loop, Op, walk
from kernellang.ir.regions import EMPTY, Region


def lifetimes(body: Sequence[Op]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The positions in `body` of each buffer's first and last use. A loop uses all that its body does."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, outer in enumerate(body):
        for op in walk((outer,)) if type(outer) is Loop else (outer,):
            for view in (*op.reads(), *op.writes()):
                storage = view.storage
                last[storage] = position
                if storage not in first:
                    first[storage] = position
    return first, last


def maybe_unwritten(body: Sequence[Op], given: Iterable[Buffer], outputs: Iterable[Buffer]) -> set[Buffer]:
    """The buffers of which some read, or the caller, may see bytes that nothing wrote. `given` start out written.

    It errs toward including a buffer: a scatter, a gather that skips and a loop that may not run cover nothing.
    """
    coverage = _Coverage(given)
    coverage.follow(body)
    for buffer in outputs:
        coverage.read(buffer.whole())
    return coverage.exposed


class _Coverage:
    def __init__(self, given: Iterable[Buffer]) -> None:
        self.written: dict[Buffer, Region | None] = dict.fromkeys(given)  # None is all of it
        self.exposed: set[Buffer] = set()
        self._undo: list[tuple[Buffer, Region]] | None = None

    def follow(self, body: Sequence[Op]) -> None:
        written = self.written
        for op in body:
            for view in op.reads():
                if written.get(view.storage, EMPTY) is not None:
                    self.read(view)
            for view in op.writes():
                before = written.get(view.storage, EMPTY)
                # Any indexed copy may leave gaps: an index out of range is skipped where that fault is a warning.
                if before is not None and not (type(op) is Copy and op.index):
                    self._write(view, before)
            if type(op) is Loop:
                self._follow_loop(op)

    def read(self, view: View) -> None:
        storage = view.storage
        written = self.written.get(storage, EMPTY)
        if written is None or storage.data is not None or storage in self.exposed:
            return
        if regions.subtract(regions.footprint(view, storage.grain), written):
            self.exposed.add(storage)

    def _write(self, view: View, before: Region) -> None:
        storage = view.storage
        if self._undo is not None:
            self._undo.append((storage, before))
        if is_whole(view):
            self.written[storage] = None
        else:
            now = regions.union(before, regions.footprint(view, storage.grain))
            self.written[storage] = (
                None if len(now) == 1 and regions.count(now) * storage.grain == storage.nbytes else now
            )

    def _follow_loop(self, loop: Loop) -> None:
        if loop.trips:
            self.follow(loop.body)
            return
        outer, self._undo = self._undo, []
        self.follow(loop.body)
        self.written.update(reversed(self._undo))
        self._undo = outer
