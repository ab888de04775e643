"""Gives an MX matmul its operands as they were before scaling, since the chip's scaled values cannot overflow.

a = map multiply(lanes, scales)    ->    a = map multiply(lanes, scales)
c = matmul a, b                          c = matmul lanes * scales, b    # multiplied in float64
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from kernellang.ir.memory import Buffer, View, is_whole
from kernellang.ir.ops import Loop, Map, Matmul, Op


@dataclass(slots=True, eq=False)
class UnscaledMatmul(Matmul):
    """`factors` are the lanes and the scales of `stationary`, and then those of `moving`."""

    factors: Sequence[View] = ()

    def reads(self) -> Sequence[View]:
        return (*self.factors, self.dst) if self.accumulate else self.factors


def with_scales_apart(body: Sequence[Op]) -> list[Op]:
    factors: dict[Buffer, list[View]] = {}
    rewritten: list[Op] = []
    for op in body:
        if type(op) is Loop:
            op = dataclasses.replace(op, body=with_scales_apart(op.body))
        elif type(op) is Map and op.expr == ("multiply", 0, 1) and is_whole(op.dst):
            factors[op.dst.storage] = [each for each in op.operands if isinstance(each, View)]
        elif type(op) is Matmul and op.lanes == 4:
            found = [each for view in (op.stationary, op.moving) for each in factors.pop(view.storage, ())]
            if len(found) == 4:
                op = UnscaledMatmul(op.instruction, op.dst, op.stationary, op.moving, op.accumulate, op.lanes, found)
        rewritten.append(op)
    return rewritten
