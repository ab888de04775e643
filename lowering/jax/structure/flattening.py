"""Lists a segment's operations in order, with calls expanded and with the body of each loop once.

    repeat 50 times f(x + 512 * i)        ->        start of 50 passes; t = copy x[0:128], moving by 512; ...; end

Cores and block shapes have functions of their own that differ only in numbers, and re-rolling finds that in this list.
A repeat whose passes bind other buffers is expanded too. Its tables are as long as its passes are many.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernellang.ir import ops
from kernellang.ir.analysis.liveness import unwritten_locals
from kernellang.ir.functions import Call, Invocation
from kernellang.ir.inline import Inliner, Substitution
from kernellang.ir.memory import Buffer, View
from kernellang.ir.source import Site


@dataclass(slots=True, eq=False)
class LoopStart(ops.Op):
    """`uses` are a device loop's conditions, or the buffers that are bound to a repeat's function."""

    loop: ops.Loop | Invocation
    uses: Sequence[View]

    def reads(self) -> Sequence[View]:
        return self.uses


@dataclass(slots=True, eq=False)
class LoopEnd(ops.Op):
    start: LoopStart

    def reads(self) -> Sequence[View]:
        return self.start.uses


@dataclass(slots=True, eq=False)
class Forget(ops.Op):
    """Makes `dst` read as unwritten, where it might otherwise show what an earlier buffer left in its slot."""

    dst: View

    def writes(self) -> Sequence[View]:
        return (self.dst,)


Motion = dict[LoopStart | None, int]
"""How far an offset moves with each pass of the repeats around it. None stands for the occurrences of the segment."""


class FlatBody:
    """`exposed` are the callees' locals that may be read unwritten. `steps` are as those of a `Segment`."""

    def __init__(self, body: Iterable[ops.Op], steps: Mapping[ops.Op, Mapping[int, int]]) -> None:
        self.ops: list[ops.Op] = []
        self.exposed: set[Buffer] = set()
        self._motions: dict[int, Motion] = {}
        self._inliner = Inliner()
        self._add(body, steps)

    def motion(self, operand: View | ops.Iota) -> Motion:
        """In bytes, for a view."""
        return self._motions.get(id(operand), {})

    def _add(self, body: Iterable[ops.Op], steps: Mapping[ops.Op, Mapping[int, int]]) -> None:
        for op in body:
            if isinstance(op, Invocation):
                own = steps.get(op, {})
                self._invoke(op, [[{None: own[at]} if at in own else {}] for at in range(len(op.function.params))])
            elif type(op) is ops.Loop:
                self.ops.append(start := LoopStart(op.instruction, op, op.conditions))
                self._add(op.body, steps)
                self.ops.append(LoopEnd(op.instruction, start))
            elif type(op) is not ops.Barrier:
                self.ops.append(op)

    def _invoke(self, op: Invocation, motions: Sequence[Sequence[Motion]]) -> None:
        """`motions` has, for each parameter, one for all its bindings or one for each."""
        function, series = op.function, op.series
        if op.count == 1 or not function.instructions or any(len(table) > 1 for table, _ in series):
            for number, call in enumerate(op.calls()):
                self._expand(call, [each[number if len(each) > 1 else 0] for each in motions])
            return
        bound = dict(zip(function.params, op.call(0).bindings, strict=True))
        start = LoopStart(op.instruction, op, [bound[param].buffer.whole() for param in function.reach])
        self.ops.append(start)
        moving = [outer | {start: step} if step else outer for (outer,), (_, step) in zip(motions, series, strict=True)]
        self._expand(op.call(0), moving)
        self.ops.append(LoopEnd(op.instruction, start))

    def _expand(self, call: Call, motions: Sequence[Motion]) -> None:
        function = call.function
        moving = {param: motion for param, motion in zip(function.params, motions, strict=True) if motion}
        bound = dict(zip(function.params, call.bindings, strict=True))
        substitution = Substitution(bound, call.instruction.core, self._inliner.callers(function.root, call.caller))
        for old in function.body:
            new = substitution.op(old)
            if isinstance(old, Invocation) and isinstance(new, Invocation):
                self._invoke(new, [[moving.get(buffer, {}) for buffer, _ in table] for table, _ in old.series])
                continue
            self.ops.append(new)
            for before, after in zip(_offset_holders(old), _offset_holders(new), strict=True) if moving else ():
                if (param := before.storage if isinstance(before, View) else before.origin) in moving:
                    self._motions[id(after)] = moving[param]
        self.exposed.update(substitution.buffer(local)[0] for local in unwritten_locals(function))


def _offset_holders(op: ops.Op) -> list[View | ops.Iota]:
    iotas = [each for each in op.operands if type(each) is ops.Iota] if type(op) is ops.Map else []
    return [*op.writes(), *op.reads(), *iotas]


class StackNumbers:
    """Numbers call stacks. Each core has `Site` objects of its own, and the same stack gets the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._by_site: dict[Site, int] = {}

    def number(self, site: Site) -> int:
        if site not in self._by_site:
            caller = None if site.caller is None else self.number(site.caller)
            key = (id(site.code), site.offset, caller, site.levels)
            self._by_site[site] = self._numbers.setdefault(key, len(self._numbers))
        return self._by_site[site]

    def allocation(self, buffer: Buffer) -> Hashable:
        """Equal for buffers that can share a variable."""
        form = (buffer.shape, buffer.dtype, buffer.space, buffer.punned, buffer.grain, buffer.data is None)
        return self.number(buffer.site), *form


def operation_parts(op: Any) -> tuple[Hashable, View | None, Sequence[View]]:
    """What must be equal, apart from views, for operations to fold; the destination; and the other views."""
    match type(op):
        case ops.Copy | ops.Sort:
            return None, op.dst, (op.src,)
        case ops.Map:
            kinds = [each.strides if type(each) is ops.Iota else isinstance(each, View) for each in op.operands]
            return (op.expr, op.compute, *kinds), op.dst, op.reads()
        case ops.Matmul:
            return None, op.dst, (op.stationary, op.moving)
        case ops.Reduce:
            return (op.function, op.compute), op.dst, (op.src,)
        case ops.Scan:
            return (op.inner, op.outer, op.reverse_inner, op.reverse_outer), op.dst, op.reads()
        case ops.Print:
            return None, None, op.values
    if type(op) is LoopStart and type(op.loop) is ops.Loop:
        return (op.loop.trips, op.loop.is_branch), None, op.uses
    assert type(op) is Forget, f"a schedule has no {type(op).__name__}"
    return None, op.dst, ()
