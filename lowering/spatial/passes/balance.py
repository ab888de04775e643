"""Balances each product of a kernel's constant along the contracted axis. A model's weights are balanced in its graph.

    c = w.T @ x      ->      s = load scales;  v = w / s;  y = x * s;  c = v.T @ y

If one product of a line needs it, all of that line get it, so that the cores still share their instructions.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from kernellang.ir.dtypes import bfloat16, float16, float32
from kernellang.ir.memory import SHARED_HBM, Buffer, View, broadcast
from kernellang.ir.ops import Copy, Instruction, Map, Matmul, Op, Print, scratch
from kernellang.ir.program import Program
from kernellang.ir.verify import after_pass
from lowering.balance import is_uneven, row_scales
from lowering.spatial.layout.lanes import Array
from lowering.spatial.layout.layouts import pattern_of
from lowering.spatial.layout.tasks import line_of
from lowering.spatial.passes.unroll import interpret


def balance(program: Program, ops: Sequence[Op]) -> list[Op]:
    """`ops` are unrolled."""
    found = _scales(program, ops)
    lines = {line_of(op) for op, (_, scales) in found.items() if is_uneven(scales)}
    result: list[Op] = []
    scaled: dict[Buffer, dict[Hashable, View]] = defaultdict(dict)
    constants: dict[bytes, Buffer] = {}

    def times(at: Instruction, view: View, factors: Array) -> View:
        key, known = (pattern_of(view), factors.tobytes(), at.core), scaled[view.storage]
        if key not in known:
            if key[1] not in constants:
                constants[key[1]] = Buffer((len(factors), 1), float32, SHARED_HBM, at.site, None, "scales")
                constants[key[1]].data = factors[:, None]
            # The type has the range of float32 and the bits of the operand.
            dtype = float32 if view.dtype is float16 or view.dtype.itemsize == 4 else bfloat16
            column, known[key] = scratch(at, (len(factors), 1)), scratch(at, view.shape, dtype=dtype)
            result.append(Copy(at, column, constants[key[1]].whole()))
            result.append(Map(at, known[key], ("multiply", 0, 1), (view, broadcast(column, view.shape)), float32))
        return known[key]

    for op in ops:
        if type(op) is Matmul and op in found and line_of(op) in lines:
            is_stationary, scales = found[op]
            first, second = (1 / scales, scales) if is_stationary else (scales, 1 / scales)
            at = op.instruction
            op = Matmul(at, op.dst, times(at, op.stationary, first), times(at, op.moving, second), op.accumulate)
        result.append(op)
        for view in op.writes():
            scaled.pop(view.storage, None)
    return after_pass(result)


def _scales(program: Program, ops: Sequence[Op]) -> dict[Op, tuple[bool, Array]]:
    """For each product with one factor made of constant arrays: whether that is the stationary, and its scales."""
    found: dict[Op, tuple[bool, Array]] = {}
    varying, from_data, fixed = set(program.arguments), set[Buffer](), list[Op]()

    def keep(op: Op, is_stationary: bool, values: Sequence[Array]) -> None:
        found[op] = is_stationary, row_scales(values[0])

    for op in ops:
        reads, writes = ([view.storage for view in views] for views in (op.reads(), op.writes()))
        if type(op) is Matmul and op.stationary.size:
            known = [view for view in (op.stationary, op.moving) if view.storage not in varying]
            if len(known) == 1 and known[0].storage in from_data:
                fixed.append(Print(op.instruction, (known[0],), functools.partial(keep, op, known[0] is op.stationary)))
        if not varying.isdisjoint((*reads, *writes)):
            varying.update(writes)
        elif writes:
            fixed.append(op)
            from_data.update(writes if any(each.data is not None or each in from_data for each in reads) else ())
    if any(type(op) is Print for op in fixed):
        interpret(dataclasses.replace(program, arguments=[], outputs=[]), fixed)([])
    return found
