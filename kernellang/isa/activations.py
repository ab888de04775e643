"""Activation functions, each with an optional reduction of its result along the rows."""

from __future__ import annotations

from typing import Any

from kernellang.ir.memory import View
from kernellang.ir.scalars import Expr, intern
from kernellang.isa import constants
from kernellang.isa.accumulators import command_of, map_and_reduce, settings
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    choose_engine,
    judged,
    scalar_or_column,
)
from kernellang.isa.operators import (
    name_of,
    optional_name,
    stage,
)
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_IDLE = constants.reduce_cmd.idle
_ON_SCALAR = constants.engine.scalar


@memoised
def activation(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: constants.reduce_cmd = _IDLE,
    engine: constants.engine = _ON_SCALAR,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op(data * scale + bias)`. `reduce_cmd` sums its rows into the accumulators; `reduce_res` reads them.

    On trn3, `engine=nisa.engine.gpsimd` computes some functions over the whole of float32, in SBUF, with no reduction.
    """
    builder = begin("nisa.activation", "scalar")
    _activate(builder, dst, op, data, bias, scale, reduce_op, reduce_res, reduce_cmd, _named(builder, engine))
    return ISSUED


@memoised
def activation_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    reduce_op: Any,
    reduce_res: NkiTensor,
    bias: Any = None,
    scale: Any = 1.0,
    name: str | None = None,
) -> NkiInstruction:
    """`activation`, with the sum of each row of the result in `reduce_res`."""
    builder = begin("nisa.activation_reduce", "scalar")
    _activate(builder, dst, op, data, bias, scale, reduce_op, reduce_res, constants.reduce_cmd.reset_reduce, None)
    return ISSUED


def _named(builder: Builder, engine: Any) -> str | None:
    """Up to NKI 0.6 this place held `name`."""
    is_name = isinstance(engine, str) and engine not in constants.engine.__members__
    if engine is _ON_SCALAR or engine is None or is_name:
        return None
    return choose_engine(builder, engine, ("gpsimd",)) or "unknown"


def _activate(
    builder: Builder,
    dst: Any,
    op: Any,
    data: Any,
    bias: Any,
    scale: Any,
    reduce_op: Any,
    result: Any,
    command: Any,
    named: str | None,
) -> None:
    function, command = name_of(op), command_of(builder, command)
    target, source = judged(
        builder,
        "activation",
        {"dst": dst, "data": data},
        op=function,
        bias=bias,
        scale=scale,
        named=named,
        reduce_op=optional_name(reduce_op),
        **settings(command, result),
    )
    expr: Expr = 0
    operands: list[View | float] = [source]
    if scale is not None and not (isinstance(scale, int | float) and scale == 1):
        expr = ("multiply", expr, len(operands))
        operands.append(scalar_or_column(builder, "scale", scale, source))
    if bias is not None:
        expr = ("add", expr, len(operands))
        operands.append(scalar_or_column(builder, "bias", bias, source))
    map_and_reduce(builder, target, _applied(function, expr, ("const", 0)), operands, command, "add", result)


def _applied(function: str, expr: Expr, slope: Expr) -> Expr:
    return intern(expr if function == "copy" else stage(function, expr, slope, False))


def activate2(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: constants.reduce_cmd = _IDLE,
    engine: constants.engine = _ON_SCALAR,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op((data op0 imm0) op1 imm1)` (trn3). `nl.bypass` skips a stage; `relu_param` is the slope of prelu."""
    builder = begin("nisa.activate2", "scalar")
    function, first, second, reducer = name_of(op), name_of(op0), name_of(op1), optional_name(reduce_op)
    command, named = command_of(builder, reduce_cmd), _named(builder, engine)
    target, source = judged(
        builder,
        "activate2",
        {"dst": dst, "data": data},
        op=function,
        op0=first,
        op1=second,
        imm0=imm0,
        imm1=imm1,
        relu_param=relu_param,
        reverse0=bool(reverse0),
        reverse1=bool(reverse1),
        named=named,
        reduce_op=reducer,
        **settings(command, reduce_res),
    )
    expr: Expr = 0
    operands: list[View | float] = [source]
    for role, name_of_stage, value, reverse in (("imm0", first, imm0, reverse0), ("imm1", second, imm1, reverse1)):
        if name_of_stage != "bypass":
            expr = stage(name_of_stage, expr, len(operands), reverse)
            operands.append(scalar_or_column(builder, role, value, source))
    expr = _applied(function, expr, len(operands))
    if function == "prelu":
        operands.append(scalar_or_column(builder, "relu_param", relu_param, source))
    map_and_reduce(builder, target, expr, operands, command, reducer or "add", reduce_res)
    return ISSUED


def exponential(
    dst: NkiTensor,
    src: NkiTensor,
    max_value: Any = 0.0,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: constants.reduce_cmd = _IDLE,
    reduce_init: Any = 0.0,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = exp(src - max_value)` on the vector engine (trn3), with an optional sum of its rows."""
    builder = begin("nisa.exponential", "vector")
    command, initial = (
        command_of(builder, reduce_cmd),
        reduce_init if isinstance(reduce_init, NkiTensor) else reduce_init or None,
    )
    target, source = judged(
        builder,
        "exponential",
        {"dst": dst, "src": src},
        max_value=max_value,
        reduce_init=initial,
        **settings(command, reduce_res),
    )
    operands = (source, scalar_or_column(builder, "max_value", max_value, source))
    map_and_reduce(builder, target, ("exp", ("subtract", 0, 1)), operands, command, "add", reduce_res, reduce_init)
    return ISSUED
