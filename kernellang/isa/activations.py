"""Activation functions, each with an optional reduction of its result along the rows."""

from __future__ import annotations

from typing import Any

from kernellang.ir import dtypes
from kernellang.ir.memory import View
from kernellang.ir.scalars import Expr, intern
from kernellang.isa import constants
from kernellang.isa.accumulators import destination, map_and_reduce
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import illegal, need_generation, read, same_size, scalar_or_column
from kernellang.isa.operators import ACTIVATIONS, operator, stage
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_IDLE = constants.reduce_cmd.idle
_BIAS_TYPES = tuple(dtype for dtype in dtypes.DTYPES.values() if dtype.kind != "packed" and dtype != "tfloat32")
_STAGE_PAIRS = {
    "multiply": ("add", "subtract", "bypass"),
    "add": ("bypass",),
    "subtract": ("bypass",),
    "bypass": ("bypass",),
}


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
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op(data * scale + bias)`. `reduce_cmd` sums its rows into the accumulators; `reduce_res` reads them."""
    _activate(begin("nisa.activation", "scalar"), dst, op, data, bias, scale, reduce_op, reduce_res, reduce_cmd)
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
    _activate(builder, dst, op, data, bias, scale, reduce_op, reduce_res, constants.reduce_cmd.reset_reduce)
    return ISSUED


def _activate(
    builder: Builder, dst: Any, op: Any, data: Any, bias: Any, scale: Any, reduce_op: Any, result: Any, command: Any
) -> None:
    function = operator(builder, "op", op, ACTIVATIONS)
    target, source = destination(builder, dst, command), read(builder, "data", data)
    same_size(builder, "dst", target, "data", source)
    expr: Expr = 0
    operands: list[View | float] = [source]
    if scale is not None and not (isinstance(scale, int | float) and scale == 1):
        expr = ("multiply", expr, len(operands))
        operands.append(scalar_or_column(builder, "scale", scale, source))
    if bias is not None:
        if not isinstance(bias, NkiTensor):
            need_generation(builder, 3, "a bias that is a number, not a column,")
        elif function == "reciprocal":
            need_generation(builder, 3, "nl.reciprocal with a bias")
        expr = ("add", expr, len(operands))
        operands.append(scalar_or_column(builder, "bias", bias, source, _BIAS_TYPES))
    if reduce_op is not None:
        operator(builder, "reduce_op", reduce_op, ("add",))
    if command is constants.reduce_cmd.load_reduce:
        builder.fail("illegal-operand", "the scalar engine has no load_reduce", "use reset_reduce, and add afterwards")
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
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op((data op0 imm0) op1 imm1)` (trn3). `nl.bypass` skips a stage; `relu_param` is the slope of prelu."""
    builder = begin("nisa.activate2", "scalar")
    need_generation(builder, 4)
    function = operator(builder, "op", op, ACTIVATIONS)
    first = operator(builder, "op0", op0, _STAGE_PAIRS)
    second = operator(builder, "op1", op1, _STAGE_PAIRS[first])
    target, source = destination(builder, dst, reduce_cmd), read(builder, "data", data)
    same_size(builder, "dst", target, "data", source)
    if isinstance(imm0, NkiTensor) and isinstance(imm1, NkiTensor) and imm0.dtype is not imm1.dtype:
        illegal(builder, f"imm0 is {imm0.dtype} and imm1 is {imm1.dtype}", "give both columns one dtype")
    expr: Expr = 0
    operands: list[View | float] = [source]
    for role, name_of_stage, value, reverse in (("imm0", first, imm0, reverse0), ("imm1", second, imm1, reverse1)):
        if name_of_stage != "bypass":
            expr = stage(name_of_stage, expr, len(operands), reverse)
            operands.append(scalar_or_column(builder, role, value, source, None))
    expr = _applied(function, expr, len(operands))
    if function == "prelu":
        operands.append(scalar_or_column(builder, "relu_param", relu_param, source, None))
    reducers = ("add", "maximum", "minimum", "abs_max", "abs_min")
    reducer = "add" if reduce_op is None else operator(builder, "reduce_op", reduce_op, reducers)
    map_and_reduce(builder, target, expr, operands, reduce_cmd, reducer, reduce_res)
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
    need_generation(builder, 4)
    target, source = destination(builder, dst, reduce_cmd), read(builder, "src", src)
    same_size(builder, "dst", target, "src", source)
    if reduce_cmd is not constants.reduce_cmd.load_reduce and (isinstance(reduce_init, NkiTensor) or reduce_init):
        illegal(builder, "reduce_init is given without load_reduce", "pass reduce_cmd=nisa.reduce_cmd.load_reduce")
    operands = (source, scalar_or_column(builder, "max_value", max_value, source, None))
    map_and_reduce(builder, target, ("exp", ("subtract", 0, 1)), operands, reduce_cmd, "add", reduce_res, reduce_init)
    return ISSUED
