"""Program slicing for the race check: a flat schedule of the accesses to some bytes, and of what feeds them.

Calls and passes that are not in the slice are never inlined. Unless it is deep, a slice ends at barriers of all
cores, as far as shared buffers go: what those hold there counts as an input. It keeps every barrier, message and device
loop, and so the happens-before order.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernellang.checks.races.happens_before import Conflict, HappensBefore, is_shared
from kernellang.ir import regions
from kernellang.ir.analysis.accesses import bound_parameters, is_certain_write, passes_of
from kernellang.ir.functions import Invocation
from kernellang.ir.inline import Inliner
from kernellang.ir.memory import Buffer, View, is_message, is_whole
from kernellang.ir.ops import Barrier, Instruction, Loop, Op, walk
from kernellang.ir.program import Program
from kernellang.ir.regions import EMPTY, Region


class SliceTooLarge(Exception):
    """The slice needs more inlining than its budget."""


class Criterion(NamedTuple):
    """The accesses that `ops` make to these `bytes`, with at most the last `most` of each core and buffer.

    With `whole`, the slice does not tell a buffer's bytes apart, so that equal value numbers stay equal. Without
    `values`, the slice has the accesses alone, and not what feeds them. A `deep` one follows values through barriers.
    """

    ops: Mapping[Buffer, set[Op]]
    bytes: Mapping[Buffer, Region]
    whole: bool
    most: float = math.inf
    values: bool = True
    deep: bool = False


class Slice:
    """`schedule` is the slice, made by inlining at most `budget` operations. It `is_cut` if it ends at a barrier."""

    def __init__(self, program: Program, criterion: Criterion, budget: float) -> None:
        self.schedule: list[Op] = []
        self.is_cut = False
        self._asked: set[tuple[Buffer, Instruction]] = set()
        self._criterion, self._budget = criterion, budget
        self._inliner = Inliner()
        self._needed: dict[Buffer, Region] = {}
        self._taken: collections.Counter[tuple[Buffer, int]] = collections.Counter()
        wanted: dict[Op, set[Buffer]] = {}
        for buffer, ops in criterion.ops.items():
            for op in ops:
                wanted.setdefault(op, set()).add(buffer)
        for op in reversed(program.schedule):
            if type(op) is Barrier:
                if len(op.cores) == len(program.cores) and not criterion.deep and any(map(is_shared, self._needed)):
                    self.is_cut = True
                    self._needed = {buffer: each for buffer, each in self._needed.items() if not is_shared(buffer)}
                self.schedule.append(op)
            elif type(op) is Loop:
                self._visit_loop(op, wanted)
            else:
                self._visit(op, wanted.get(op, set()))
        self.schedule.reverse()

    def complete_conflicts(self, order: HappensBefore) -> Iterator[Conflict]:
        """Those that meet the criterion. Of any other conflict in the slice, some accesses may be missing."""
        for conflict in order.conflicts():
            buffer = conflict.buffer
            if all(
                any((buffer, order.ops[access.position].instruction) in self._asked for access in use.accesses)
                for use in (conflict.first, conflict.second)
            ) and (region := regions.intersect(conflict.region, self._criterion.bytes[buffer])):
                yield conflict._replace(region=region)

    def _visit_loop(self, loop: Loop, wanted: dict[Op, set[Buffer]]) -> None:
        self.schedule.append(loop)
        inside = list(walk([loop]))
        asked = {(buffer, op.instruction) for op in inside for buffer in wanted.get(op, ())}
        self._asked |= asked
        if asked or any(view.storage in self._needed for op in inside for view in op.writes()):
            for view in (view for op in inside for view in (*op.reads(), *op.writes())):
                self._need(view)

    def _visit(self, op: Op, wanted: set[Buffer]) -> None:
        if (most := self._criterion.most) < math.inf:
            wanted = {buffer for buffer in wanted if self._taken[buffer, op.instruction.core] < most}
        if not isinstance(op, Invocation):
            self._visit_plain(op, wanted)
        elif not self._matters(op, wanted):
            return
        elif op.count > 1:  # bisection finds the few passes that matter
            self._visit(passes_of(op, op.count // 2, op.count), wanted)
            self._visit(passes_of(op, 0, op.count // 2), wanted)
        else:
            self._budget -= len(op.function.body)
            if self._budget < 0:
                raise SliceTooLarge
            for inner in reversed(self._inliner.body(op.call(0))):
                self._visit(inner, wanted)

    def _matters(self, op: Invocation, wanted: set[Buffer]) -> bool:
        for buffer, bound in bound_parameters(op):
            if buffer in wanted or (buffer in self._needed and bound.is_written):
                if self._criterion.whole:
                    return True
                effects, asked = bound.effects(), self._criterion.bytes[buffer] if buffer in wanted else EMPTY
                written = regions.union(asked, self._needed.get(buffer, EMPTY))
                if regions.intersect(effects.written, written) or regions.intersect(effects.read, asked):
                    return True
        return False

    def _visit_plain(self, op: Op, wanted: set[Buffer]) -> None:
        reads, writes, bytes_of, needed = op.reads(), op.writes(), self._criterion.bytes, self._needed
        views = (*reads, *writes)
        asked = [view for view in views if view.storage in wanted and self._meets(view, bytes_of[view.storage])]
        for buffer in {view.storage for view in asked}:
            self._asked.add((buffer, op.instruction))
            self._taken[buffer, op.instruction.core] += 1
        results = [
            dst for dst in writes if dst in asked or (dst.storage in needed and self._meets(dst, needed[dst.storage]))
        ]
        if results or asked or any(is_message(view.storage) for view in views):
            self.schedule.append(op)
        for dst in results:
            if not is_certain_write(op):
                self._need(dst)
            elif not is_shared(dst.storage):
                self._kill(dst)
        for view in reads if results else asked:
            self._need(view)
            if view.index is not None:
                self._need(view.index.values)

    def _meets(self, view: View, region: Region) -> bool:
        return self._criterion.whole or bool(regions.intersect(regions.footprint(view, 1), region))

    def _need(self, view: View) -> None:
        buffer = view.storage
        if buffer.written and self._criterion.values:
            region = EMPTY if self._criterion.whole else regions.footprint(view, 1)
            self._needed[buffer] = regions.union(self._needed.get(buffer, EMPTY), region)

    def _kill(self, dst: View) -> None:
        if is_whole(dst):
            self._needed.pop(dst.storage, None)
        elif dst.storage in self._needed and not self._criterion.whole:
            self._needed[dst.storage] = regions.subtract(self._needed[dst.storage], regions.footprint(dst, 1))
