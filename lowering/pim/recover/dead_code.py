"""Dead code elimination: drops what nothing reads, such as the loads that fed only a product in the banks."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence

from kernellang.ir import regions
from kernellang.ir.memory import Buffer, View, is_whole
from kernellang.ir.ops import Copy, Loop, Op, walk
from kernellang.ir.regions import EMPTY, Region
from lowering.pim.recover.copy_propagation import footprint
from lowering.pim.recover.sums import MatmulTerm, Sum, Take


class Pruner:
    """What writes `outputs` stays, and so do the `pinned` operations.

    `shared` gathers the last steps of the sums that are needed twice, which the device must not compute twice.
    """

    def __init__(self, outputs: Iterable[Buffer], pinned: Container[Op] = ()) -> None:
        self.shared: set[Op] = set()
        self._kept, self._pinned = set(outputs), pinned
        self._read: dict[Buffer, Region | None] = {}  # what is read before it is next written; None is all
        self._taken: set[Sum] = set()
        self._terms: set[Op] = set()

    def prune(self, body: Sequence[Op]) -> list[Op]:
        kept = []
        for op in reversed(body):
            if type(op) is Loop:
                op = self._loop(op)
            elif not self._is_needed(op):
                continue
            if type(op) is Take:
                self._gather_terms(op)
            self._note_reads(op.reads())
            kept.append(op)
        return kept[::-1]

    def _note_reads(self, views: Iterable[View]) -> None:
        for view in views:
            if view.storage.written and (read := self._read.get(view.storage, EMPTY)) is not None:
                self._read[view.storage] = None if is_whole(view) else regions.union(read, footprint(view))

    def _loop(self, loop: Loop) -> Loop:
        """A pass may read what the pass before it wrote, and a loop that never runs overwrites nothing."""
        inside = {view.storage for op in walk(loop.body) for view in (*op.reads(), *op.writes())}
        carried = (inside & self._read.keys()) | {view.storage for view in loop.conditions}
        outer = self._read, self._taken, self._terms
        while True:
            self._read, self._taken, self._terms = dict.fromkeys(carried), set(), set()
            body = self.prune(loop.body)
            if self._read.keys() <= carried:
                break
            carried |= self._read.keys()
        self._read, self._taken, self._terms = outer
        self._read.update(dict.fromkeys(carried))
        return dataclasses.replace(loop, body=body)

    def _is_needed(self, op: Op) -> bool:
        if type(op) is MatmulTerm:
            return op in self._terms
        if not op.writes() or op in self._pinned or (type(op) is Copy and op.index):
            return True  # an index may be out of range, and then leaves the destination as it was
        dst = op.writes()[0]
        storage = dst.storage
        if storage in self._kept or storage not in self._read:
            return storage in self._kept
        read = self._read.pop(storage)
        if is_whole(dst):
            return True
        read = regions.everything(storage, storage.grain) if read is None else read
        written = footprint(dst)
        if left := regions.subtract(read, written):
            self._read[storage] = left
        return bool(regions.intersect(read, written))

    def _gather_terms(self, take: Take) -> None:
        waiting, take.terms, take.steps = [take.sum], [], []
        while waiting:
            total = waiting.pop()
            if total in self._taken:
                self.shared.add(total.op)
                continue
            self._taken.add(total)
            take.steps.append(total.op)
            waiting += total.parts
            if total.term is not None:
                take.terms.append(total.term)
        take.terms.reverse()
        self._terms.update(take.terms)
