"""The scalar and vector engines each keep a float32 accumulator per partition. In the IR it is a scratch buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import View, sliced
from kernellang.ir.scalars import Expr, intern
from kernellang.isa.constants import reduce_cmd
from kernellang.isa.operands import (
    judged,
    member,
    scalar_or_column,
    write,
)
from kernellang.isa.partitions import first_partition
from kernellang.tracing.builder import Builder

IDENTITY = {
    "add": 0.0,
    "subtract": 0.0,
    "multiply": 1.0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "abs_max": 0.0,
    "abs_min": math.inf,
}
_NO_REDUCTION = {"reduce_cmd": "idle"}
_REDUCING = (reduce_cmd.reduce, reduce_cmd.reset_reduce, reduce_cmd.load_reduce)


def lanes(builder: Builder, data: View) -> View:
    """The accumulators of the partitions that `data` lies on."""
    engine, count = builder.instruction.engine, builder.rules.partitions
    name = f"the {engine} engine's accumulator"
    if name not in builder.engine_state:
        builder.engine_state[name] = builder.scratch((count, 1), name=name)
    rows = data.shape[0]
    start = min(first_partition(data), count - rows) if data.offset or data.storage.address else 0
    return sliced(builder.engine_state[name], 0, start, rows)


def prepare(builder: Builder, held: View, command: reduce_cmd, function: str, initial: Any) -> None:
    """Carries out the part of a command that comes before the data."""
    if command is reduce_cmd.load_reduce:
        builder.map(held, 0, scalar_or_column(builder, "the initial value", initial, held))
    elif command in (reduce_cmd.reset, reduce_cmd.reset_reduce):
        builder.map(held, 0, IDENTITY[function])


def command_of(builder: Builder, value: Any) -> reduce_cmd:
    return value if type(value) is reduce_cmd else member(builder, "reduce_cmd", value, reduce_cmd)


def settings(command: reduce_cmd, result: Any) -> dict[str, Any]:
    """What the table needs to know of a reduction. A kernel that wants only that may give `dst` free strides of 0."""
    if command is reduce_cmd.idle and result is None:
        return _NO_REDUCTION
    return {"reduce_cmd": command.name, "reduce_res": result, "discards": command in _REDUCING}


def follow(builder: Builder, command: reduce_cmd, is_read: bool) -> None:
    """An idle instruction may change the vector engine's accumulator. The scalar engine's stays."""
    if builder.instruction.engine != "vector":
        return
    if command is not reduce_cmd.reduce:
        builder.accumulator_lost = command is reduce_cmd.idle
    if builder.accumulator_lost and (is_read or command is reduce_cmd.reduce):
        judged(builder, "@accumulator", {}, is_lost=True)


def _discards(dst: View) -> bool:
    return 0 in dst.strides[1:] and dst.index is None and getattr(dst, "dynamic", None) is None


def _store_last(builder: Builder, dst: View, values: View) -> None:
    """An engine writes in order, so of the values that go to one element the last stays."""
    for axis in range(1, dst.ndim):
        if dst.strides[axis] == 0:
            dst, values = sliced(dst, axis, 0, 1), sliced(values, axis, dst.shape[axis] - 1, 1)
    builder.copy(dst, values)


def map_and_reduce(
    builder: Builder,
    dst: View,
    expr: Expr,
    operands: Sequence[ops.Operand],
    command: reduce_cmd,
    function: str,
    result: Any,
    initial: Any = None,
    negate: bool = False,
) -> None:
    """`dst = expr(operands)`, with each row folded into its accumulator before narrowing, and that read out."""
    follow(builder, command, result is not None)
    if command is reduce_cmd.idle and result is None:
        builder.map(dst, expr, *operands)
        return
    data = operands[0]
    assert isinstance(data, View)
    held = lanes(builder, data)
    if command is not reduce_cmd.reset_reduce:
        prepare(builder, held, command, function, initial)
    if command in (reduce_cmd.idle, reduce_cmd.reset):
        builder.map(dst, expr, *operands)
    else:
        discards = _discards(dst)
        in_place = dst.dtype is dtypes.float32 and dst.index is None and not discards
        wide = builder.map(dst if in_place else builder.scratch(dst.shape), expr, *operands)
        if command is reduce_cmd.reset_reduce:
            _fold(builder, held, function, wide)
        else:
            builder.map(
                held, intern((function, 0, 1)), held, _fold(builder, builder.scratch(held.shape), function, wide)
            )
        if discards:
            _store_last(builder, dst, wide)
        elif not in_place:
            builder.copy(dst, wide)
    if result is not None:
        column = write(builder, "reduce_res", result)
        judged(builder, "@accumulator", {"reduce_res": column}, partitions=held.shape[0])
        builder.map(column, ("negative", 0) if negate else 0, held)


def _fold(builder: Builder, dst: View, function: str, src: View) -> View:
    axes = tuple(range(1, src.ndim))
    if function in ("abs_max", "abs_min"):  # as reducers they give the magnitude
        function, src = f"{function[4:]}imum", builder.computed(src.shape, ("abs", 0), src)
    return builder.reduce(dst, function, src, axes)
