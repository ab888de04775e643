"""Drops the operations whose results nothing reads, such as the loads that fed only a product in the banks."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Hashable, Iterable, Sequence

from kernellang.ir.memory import Buffer, View, is_whole
from kernellang.ir.ops import Copy, Loop, Op, walk
from lowering.pim.sums import Sum, Take, Term


def _pattern(view: View) -> Hashable:
    """Equal for views of the same elements, in whatever order their axes come."""
    if view.index is not None:
        return None
    axes = sorted([(stride, size) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1])
    return view.dtype, view.offset, *axes


class Pruner:
    """What writes `outputs` stays, and so do the `pinned` operations.

    `shared` gathers the last steps of the sums that are needed twice, which the device must not compute twice.
    """

    def __init__(self, outputs: Iterable[Buffer], pinned: Container[Op] = ()) -> None:
        self.shared: set[Op] = set()
        self._kept, self._pinned = set(outputs), pinned
        self._read: dict[Buffer, set[Hashable]] = {}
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
            self._read.setdefault(view.storage, set()).add(_pattern(view))

    def _loop(self, loop: Loop) -> Loop:
        """A pass may read what the pass before it wrote, and a loop that never runs overwrites nothing."""
        before, self._read = self._read, {}
        inside = {view.storage for op in walk(loop.body) for view in (*op.reads(), *op.writes())}
        carried = {buffer for buffer in inside if before.get(buffer)} | {view.storage for view in loop.conditions}
        taken, terms = self._taken, self._terms
        while True:
            self._read = {buffer: {None} for buffer in carried}
            self._taken, self._terms = set(), set()
            body = self.prune(loop.body)
            needed = {buffer for buffer, patterns in self._read.items() if patterns}
            if needed <= carried:
                break
            carried |= needed
        self._read, self._taken, self._terms = before, taken, terms
        self._read.update({buffer: {None} for buffer in carried})
        return dataclasses.replace(loop, body=body)

    def _is_needed(self, op: Op) -> bool:
        if type(op) is Term:
            return op in self._terms
        if not op.writes() or op in self._pinned or (type(op) is Copy and (op.src.index or op.dst.index)):
            return True  # an index may be out of range, and then leaves the destination as it was
        dst = op.writes()[0]
        patterns = self._read.get(dst.storage)
        if not patterns:
            return dst.storage in self._kept
        if is_whole(dst):
            patterns.clear()
        else:
            patterns.discard(_pattern(dst))
        return True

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
