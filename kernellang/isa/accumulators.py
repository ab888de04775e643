"""The scalar and vector engines each keep a float32 accumulator per partition. In the IR it is a scratch buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import View, sliced
from kernellang.ir.scalars import Expr, intern
from kernellang.isa.constants import reduce_cmd
from kernellang.isa.operands import first_partition, has_size, member, scalar_or_column, write
from kernellang.tensor.tensor import NkiTensor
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


def destination(builder: Builder, tensor: Any, command: Any) -> View:
    """`dst`, for `map_and_reduce`. A kernel that wants only the reduction may give it free strides of 0."""
    if command in _REDUCING and type(tensor) is NkiTensor and _discards(tensor) and tensor.size:
        kept = (slice(None) if stride else slice(1) for stride in tensor.strides[1:])
        write(builder, "dst", tensor[(slice(None), *kept)])
        return tensor
    return write(builder, "dst", tensor)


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
    command: Any,
    function: str,
    result: Any,
    initial: Any = None,
    negate: bool = False,
) -> None:
    """`dst = expr(operands)`, with each row folded into its accumulator before narrowing, and that read out."""
    command = member(builder, "reduce_cmd", command, reduce_cmd)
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
        has_size(builder, "reduce_res", column, held.shape[0], 1, "it takes one value from each partition")
        builder.map(column, ("negative", 0) if negate else 0, held)


def _fold(builder: Builder, dst: View, function: str, src: View) -> View:
    axes = tuple(range(1, src.ndim))
    if function in ("abs_max", "abs_min"):  # as reducers they give the magnitude
        function, src = f"{function[4:]}imum", builder.computed(src.shape, ("abs", 0), src)
    return builder.reduce(dst, function, src, axes)
