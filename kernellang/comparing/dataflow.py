"""What a program's dataflow says about rounding, buffer by buffer."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from kernellang.comparing.rounding import unit_roundoff
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Copy, Loop, Matmul, Op, walk
from kernellang.ir.program import Program
from kernellang.targets.selection import Target


def _propagate(program: Program, own: Callable[[Op, View], float]) -> dict[Buffer, float]:
    """For each buffer, the largest `own(op, dst)` of the operations on the way to it."""
    largest: dict[Buffer, float] = collections.defaultdict(float)

    def follow(body: Sequence[Op]) -> bool:
        grew = False
        for op in body:
            while type(op) is Loop and follow(op.body):
                grew = True
            for view in op.writes():
                value = max([own(op, view), *(largest[read.storage] for read in op.reads())])
                if value > largest[view.storage]:
                    largest[view.storage], grew = value, True
        return grew

    follow(program.schedule)
    return largest


def coarsest_roundings(program: Program, target: Target) -> dict[Buffer, float]:
    """For each buffer, the largest relative error of one rounding on the way to it. A mere move rounds nothing."""
    products = target.traits.products

    def own(op: Op, dst: View) -> float:
        moves = type(op) is Copy and op.src.dtype is dst.dtype
        error = unit_roundoff(dst.dtype) if dst.dtype.kind == "float" and not moves else 0.0
        return max(error, products.results, products.of_operands(op)) if type(op) is Matmul else error

    return _propagate(program, own)


def after_products(program: Program) -> set[Buffer]:
    """The buffers that depend on a matrix product."""
    return {buffer for buffer, value in _propagate(program, lambda op, dst: type(op) is Matmul).items() if value}


def intermediates(program: Program) -> set[Buffer]:
    """The buffers whose values go into further arithmetic, directly or through copies."""
    sources: dict[Buffer, list[Buffer]] = collections.defaultdict(list)
    pending = []
    for op in walk(program.schedule):
        if type(op) is Copy:
            sources[op.dst.storage].append(op.src.storage)
        else:
            pending += [view.storage for view in ((op.stationary, op.moving) if type(op) is Matmul else op.reads())]
    found = set(pending)
    while pending:
        new = set(sources.pop(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
