"""Sorts operations into dependence levels, so that independent terms meet, whatever loop or core they are in.

    term a; take a; store a; term b; take b; store b    ->    level 0: term a; term b
                                                               level 1: take a; store a; take b; store b

The device computes a level's terms after that level's other operations. Nothing moves past a barrier or a loop.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from kernellang.ir.analysis.dependences import Accesses, Geometry
from kernellang.ir.memory import HBM, Buffer, View
from kernellang.ir.ops import Barrier, Copy, Loop, Op, Print, scratch
from lowering.pim.recover.sums import MatmulTerm, Take


def keep_operands(body: Sequence[Op], last_epochs: Mapping[Buffer, int]) -> list[Op]:
    """Copies the tiles that are overwritten later, so that reusing a tile does not have to wait for the device."""
    result: list[Op] = []
    kept: dict[Hashable, View] = {}
    for op in body:
        if type(op) is Loop:
            op = dataclasses.replace(op, body=keep_operands(op.body, last_epochs))
        elif type(op) is MatmulTerm:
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
    geometries: dict[Hashable, Geometry] = collections.defaultdict(Geometry)
    used: dict[Buffer, Accesses] = {}  # by level, and only above the floor

    def note(view: View, level: int, writing: bool) -> None:
        storage = view.storage
        if storage not in used:
            used[storage] = Accesses(geometries[storage.shape, storage.dtype.itemsize, storage.space])
        accesses = used[storage]
        (accesses.note_write if writing else accesses.note_read)(accesses.geometry.pattern(view, writing), level)

    floor = printed = 0
    for op in body:
        if type(op) is Barrier or type(op) is Loop:
            levels += [[op], []]
            floor = len(levels) - 1
            used.clear()
            continue
        earlier, read, written = [floor], [view for view in op.reads() if view.storage.written], op.writes()
        if type(op) is Take:
            earlier += [1 + term.level for term in op.terms]
        for view in read:
            if accesses := used.get(view.storage):
                earlier += accesses.before_read(accesses.geometry.pattern(view, False), max)
        for view in written:
            if accesses := used.get(view.storage):
                earlier += accesses.before_write(accesses.geometry.pattern(view, True), max)
        level = max(earlier)
        if type(op) is Print:
            level = printed = max(level, printed)
        if type(op) is MatmulTerm:
            op.level = level
        read_at = level + (type(op) is MatmulTerm)
        for view in read if read_at > floor else ():
            note(view, read_at, False)
        for view in written if level > floor else ():
            note(view, level, True)
        if level == len(levels):
            levels.append([])
        levels[level].append(op)
    return levels
