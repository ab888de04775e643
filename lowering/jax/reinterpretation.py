"""Finds a derivative that would be lost, because on its way to a result a value is read as another type's bits.

It follows two sets of bytes through the schedule: those that vary smoothly with one argument, and those that were
made from the bits of such bytes. Bits that only decide a comparison, an order or an index lose nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kernellang.errors import Finding
from kernellang.ir import ops, regions
from kernellang.ir.inline import inline
from kernellang.ir.memory import Buffer, View
from kernellang.ir.program import Program
from kernellang.ir.regions import EMPTY, Region
from kernellang.ir.scalars import Expr

_STEPWISE = (
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "sign", "floor", "ceil", "trunc", "const"),
)


def reinterprets(view: View) -> bool:
    return view.dtype is not view.storage.dtype


def lost_derivative(program: Program, argument: Buffer) -> Finding | None:
    flow = _DerivativeFlow(argument)
    flow.follow(inline(program).schedule, in_loop=False)
    for output in program.outputs:
        if output.dtype.kind == "float" and flow.broken.get(output):
            op = flow.culprits[output]
            view = op.src if reinterprets(op.src) else op.dst
            return op.instruction.site.finding(
                "unsupported",
                f"{op.instruction.name}: cannot differentiate with respect to {argument.name} through "
                f"{view.storage.label}, which is {view.storage.dtype} and is viewed here as {view.dtype}",
                "convert with nisa.tensor_copy instead, pass the argument through jax.lax.stop_gradient, "
                "or give the kernel a jax.custom_vjp",
            )
    return None


class _DerivativeFlow:
    def __init__(self, argument: Buffer) -> None:
        self.smooth: dict[Buffer, Region] = {argument: regions.everything(argument, argument.grain)}
        self.broken: dict[Buffer, Region] = {}
        self.culprits: dict[Buffer, ops.Copy] = {}
        self._growth = 0

    def follow(self, body: Sequence[ops.Op], in_loop: bool) -> None:
        for op in body:
            if type(op) is ops.Loop:
                before = None
                while before != self._growth:
                    before = self._growth
                    self.follow(op.body, in_loop=True)
            for dst in op.writes():
                self._write(op, dst, in_loop)

    def _write(self, op: ops.Op, dst: View, in_loop: bool) -> None:
        sources = _influences(op)
        smooth = any(_touches(self.smooth, view) for view in sources)
        culprit = next((self.culprits[view.storage] for view in sources if _touches(self.broken, view)), None)
        if smooth and type(op) is ops.Copy and (reinterprets(op.src) or reinterprets(dst)):
            smooth, culprit = False, culprit or op
        if culprit:
            self.culprits[dst.storage] = culprit
        replaces = not in_loop and not (type(op) is ops.Copy and (dst.index or (op.src.index and op.src.index.skip)))
        self._mark(self.smooth, dst, smooth and dst.dtype.kind == "float", replaces)
        self._mark(self.broken, dst, culprit is not None, replaces)

    def _mark(self, marks: dict[Buffer, Region], view: View, marked: bool, replaces: bool) -> None:
        storage = view.storage
        before = marks.get(storage, EMPTY)
        if marked:
            if added := regions.subtract(regions.footprint(view, storage.grain), before):
                marks[storage] = regions.union(before, added)
                self._growth += 1
        elif replaces and before:
            marks[storage] = regions.subtract(before, regions.footprint(view, storage.grain))


def _touches(marks: dict[Buffer, Region], view: View) -> bool:
    marked = marks.get(view.storage)
    return bool(marked and regions.intersect(marked, regions.footprint(view, view.storage.grain)))


def _influences(op: ops.Op) -> Sequence[View]:
    if type(op) is ops.Copy:
        return (op.src,)
    if type(op) is ops.Map:
        return [each for place in _smooth_operands(op.expr) if isinstance(each := op.operands[place], View)]
    return () if type(op) is ops.Sort else op.reads()


@functools.lru_cache(maxsize=1024)
def _smooth_operands(expr: Expr) -> frozenset[int]:
    if isinstance(expr, int):
        return frozenset([expr])
    if expr[0] in _STEPWISE:
        return frozenset()
    return frozenset().union(*map(_smooth_operands, expr[2 if expr[0] == "where" else 1 :]))
