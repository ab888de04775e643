"""The matrices that every call has to lay out in the banks again, because their argument is new in each.

    product(x, w)    ->    load x; product(x, w)

A call shows which arguments are host arrays. The dataflow shows others, since something must change from call to call.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Copy, Loop, Map, Matmul, Op, walk
from kernellang.ir.program import Program
from lowering.pim.mapping.tiling import Tiling
from lowering.pim.recover.products import Product, ResidentMatrix


@dataclass(slots=True, eq=False)
class Load(Op):
    """Writes all of a matrix to the banks."""

    matrix: ResidentMatrix
    tiling: Tiling


def with_loads(body: Sequence[Op], fresh: Collection[Buffer]) -> list[Op]:
    """A load for each matrix that lies in a `fresh` argument, ahead of all else, and at the line of its first use."""
    loads: dict[ResidentMatrix, Op] = {}
    for op in walk(body):
        if type(op) is Product and isinstance(op.matrix, ResidentMatrix) and op.matrix.buffer in fresh:
            loads.setdefault(op.matrix, Load(op.instruction, op.matrix, op.tiling))
    return [*loads.values(), *(op for op in body if type(op) is not Load)]


def data_arguments(program: Program) -> frozenset[Buffer]:
    """The arguments that are multiplied by a weight or a constant, or by nothing that depends on another argument.

    One that the program writes is state, such as a cache, and is not among them.
    """
    inputs = [buffer for buffer in program.arguments if not buffer.is_weight]
    bits = {buffer: 2 << number for number, buffer in enumerate(inputs)}
    fixed = 1  # the bit for any weight or constant
    # By buffer, the inputs that its values depend on, and those of which it holds a copy.
    depends, copies = collections.defaultdict(int, bits), collections.defaultdict(int, bits)

    def copied_into(buffer: Buffer) -> int:
        return fixed if buffer.is_weight or buffer.data is not None else copies[buffer]

    ops = list(walk(program.schedule))
    for op in ops * (1 + any(type(op) is Loop for op in ops)):  # a later pass reads what an earlier one wrote
        sources, origins = op.reads(), 0
        for view in sources:
            origins |= depends[view.storage]
        for view in op.writes():
            depends[view.storage] |= origins
            if sources and (type(op) is Copy or (type(op) is Map and op.expr == 0)):
                copies[view.storage] |= copied_into(sources[0].storage)

    pairs = {(op.stationary.storage, op.moving.storage) for op in ops if type(op) is Matmul}
    by_weights = by_others = 0
    for one, other in (*pairs, *(pair[::-1] for pair in pairs)):
        if copied_into(other) == fixed and not depends[other]:
            by_weights |= copies[one]
        elif others := depends[other]:  # if that is a single input, it is no other to itself
            by_others |= copies[one] & ~(others if others.bit_count() == 1 else 0)
    return frozenset(each for each in inputs if not each.written and bits[each] & (by_weights | ~by_others))
