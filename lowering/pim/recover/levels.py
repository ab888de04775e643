"""Sorts operations into dependence levels, so that independent terms meet, whatever loop or core they are in.

    term a; take a; store a; term b; take b; store b    ->    level 0: term a; term b
                                                               level 1: take a; store a; take b; store b

The device computes a level's terms after that level's other operations. Nothing moves past a barrier or a loop.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence

from kernellang.ir.memory import HBM, Buffer, View
from kernellang.ir.ops import Barrier, Copy, Loop, Op, Print, scratch
from lowering.pim.recover.copy_propagation import Touched
from lowering.pim.recover.sums import MatmulTerm, Take

_FEW = 4


class _Accesses:
    """The reads, or the writes, of one buffer by level."""

    __slots__ = ("all", "levels", "top")

    def __init__(self) -> None:
        self.levels: dict[int, Touched] = collections.defaultdict(Touched)
        self.all = Touched()
        self.top = 0

    def add(self, view: View, level: int) -> None:
        self.levels[level].add(view)
        self.all.add(view)
        self.top = max(self.top, level)

    def latest(self, view: View, least: int) -> int:
        """The highest level that touches the view, or `least` if that is higher."""
        if self.top <= least or (len(self.levels) > _FEW and not self.all.meets(view)):
            return least
        for level in range(self.top, least, -1) if len(self.levels) > _FEW else sorted(self.levels, reverse=True):
            if level > least and level in self.levels and self.levels[level].meets(view):
                return level
        return least


def keep_operands(body: Sequence[Op], last_epochs: Mapping[Buffer, int]) -> list[Op]:
    """Copies the tiles that are overwritten later, so that reusing a tile does not have to wait for the device."""
    result: list[Op] = []
    kept: dict[Hashable, View] = {}
    for op in body:
        if type(op) is MatmulTerm:
            for side, (view, epoch) in enumerate(zip(op.operands, op.epochs, strict=True)):
                if view.storage.space not in HBM and epoch != last_epochs[view.storage]:
                    key = (view.storage, epoch, view.offset, view.shape, view.strides)
                    if key not in kept:
                        kept[key] = scratch(op.instruction, view.shape, "operand")
                        result.append(Copy(op.instruction, kept[key], view))
                    op.operands[side] = kept[key]
        result.append(op)
    return result


def in_levels(body: Sequence[Op]) -> list[list[Op]]:
    """Sets each term's `level`, which is its place in the result."""
    levels: list[list[Op]] = [[]]
    reads: dict[Buffer, _Accesses] = collections.defaultdict(_Accesses)
    writes: dict[Buffer, _Accesses] = collections.defaultdict(_Accesses)
    floor = printed = 0
    for op in body:
        if type(op) is Barrier or type(op) is Loop:
            levels += [[op], []]
            floor = len(levels) - 1
            reads.clear()
            writes.clear()
            continue
        level, read, written = floor, op.reads(), op.writes()
        if type(op) is Take:
            level = max(level, 1 + max(term.level for term in op.terms))
        for view in (*read, *written):
            if view.storage in writes:
                level = writes[view.storage].latest(view, level)
        for view in written:
            if view.storage in reads:
                level = reads[view.storage].latest(view, level)
        if type(op) is Print:
            level = printed = max(level, printed)
        if type(op) is MatmulTerm:
            op.level = level
        read_at = level + (type(op) is MatmulTerm)
        if read_at > floor:
            for view in read:
                if view.storage.written:
                    reads[view.storage].add(view, read_at)
        if level > floor:
            for view in written:
                writes[view.storage].add(view, level)
        if level == len(levels):
            levels.append([])
        levels[level].append(op)
    return levels
