"""Instructions that compute each element from the same element of their operands."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.memory import SBUF, View
from kernellang.ir.scalars import FUNCTIONS, Expr, const, intern
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    choose_engine,
    convertible,
    illegal,
    need_generation,
    not_both_in_psum,
    number,
    reach_of,
    read,
    same_size,
    scalar_or_column,
    write,
)
from kernellang.isa.operators import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    UNARY,
    WORDS,
    bit_operand,
    check_unary,
    constant_for,
    need_integers,
    operator,
    stage,
)
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_ANY_ENGINE = constants.engine.unknown
_BINARY = {name: None for name in ARITHMETIC | BITWISE if FUNCTIONS[name].arity == 2}
_FIRST_STAGE = ARITHMETIC | BITWISE | UNARY
_ROLES = (("op0", "operand0"), ("op1", "operand1"))
_SCALAR_ENGINE_STAGES = (("multiply",), ("add",), ("multiply", "add"))


@memoised
def tensor_copy(
    dst: NkiTensor,
    src: NkiTensor,
    engine: constants.engine = _ANY_ENGINE,
    name: str | None = None,
    *,
    dtype: Any = None,
) -> NkiInstruction:
    """Copies between tiles: bit for bit if the dtypes are equal, else through float32. `dtype` is ignored."""
    builder = begin("nisa.tensor_copy", "vector")
    chosen = choose_engine(builder, engine, ("vector", "scalar", "gpsimd"))
    if chosen == "scalar":
        need_generation(builder, 3, "tensor_copy on the scalar engine")
    reach = reach_of(chosen)
    copy_tile(builder, write(builder, "dst", dst, reach, True), read(builder, "src", src, reach, True))
    return ISSUED


def copy_tile(builder: Builder, dst: View, src: View) -> None:
    same_size(builder, "dst", dst, "src", src)
    convertible(builder, "dst", dst.dtype, "src", src.dtype)
    builder.copy(dst, src)


@memoised
def memset(
    dst: NkiTensor, value: Any, engine: constants.engine = _ANY_ENGINE, name: str | None = None
) -> NkiInstruction:
    """Fills a tile with a number. A tile of integers takes an int or 0.0, and an x4 type only 0."""
    builder = begin("nisa.memset", "vector")
    target = write(builder, "dst", dst, reach_of(choose_engine(builder, engine, ("vector", "gpsimd"))), True)
    if target.dtype.kind == "int" and isinstance(value, float | np.floating) and value != 0:
        illegal(builder, f"the value {value!r} is a float, and dst is {target.dtype}", "write it as an int")
    fill(builder, target, value)
    return ISSUED


def fill(builder: Builder, dst: View, value: Any) -> None:
    dtype, given = dst.dtype, number(builder, "the value", value)
    if dtype.kind in ("float", "bool"):
        builder.map(dst, 0, given)
        return
    if dtype.host.names and given != 0:
        builder.fail("illegal-operand", f"{dtype} can be filled only with 0", "fill a .view() of it as nl.uint8")
    bits = 8 * dtype.itemsize
    if not isinstance(value, numbers.Integral):
        value = constant_for(dtypes.find_dtype(dtype.numpy) or dtype, given)
    if not -(1 << bits - 1) <= int(value) < 1 << bits:
        illegal(builder, f"the value {value} does not fit in {dtype}", "use a wider dtype")
    builder.map(dst, 0, int(value) & 0xFFFFFFFF, compute=dtypes.uint32)


@memoised
def tensor_tensor(
    dst: NkiTensor,
    data1: NkiTensor,
    data2: NkiTensor,
    op: Any,
    engine: constants.engine = _ANY_ENGINE,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = data1 op data2`, in float32. 32-bit integers in SBUF are exact, unless the vector engine is named."""
    builder = begin("nisa.tensor_tensor", "vector")
    function = operator(builder, "op", op, _BINARY)
    if function == "power":
        builder.instruction.engine = "gpsimd"
    reach = reach_of(choose_engine(builder, engine, ("gpsimd",) if function == "power" else ("vector", "gpsimd")))
    target = write(builder, "dst", dst, reach)
    left, right = read(builder, "data1", data1, reach), read(builder, "data2", data2, reach)
    combine(builder, target, function, left, right, may_be_exact=engine is not constants.engine.vector)
    return ISSUED


def combine(builder: Builder, dst: View, function: str, left: View, right: View, may_be_exact: bool = True) -> None:
    same_size(builder, "data1", left, "data2", right)
    same_size(builder, "dst", dst, "data1", left)
    not_both_in_psum(builder, "data1", left, "data2", right)
    compute = dtypes.float32
    expr: Expr = (function, 0, 1)
    if function in BITWISE:
        need_integers(builder, function, dst=dst, data1=left, data2=right)
        compute = dtypes.uint32
    elif dst.dtype.kind == "int" and may_be_exact and _has_integer_form(function, dst, left, right):
        builder.instruction.engine = "gpsimd"
        compute = left.dtype
        if left.dtype is not right.dtype:
            compute, expr = dtypes.int32, _across_signs(function, int(right.dtype is dtypes.uint32))
    builder.map(dst, intern(expr), left, right, compute=compute)


def _across_signs(function: str, unsigned: int) -> Expr:
    """In int32, a uint32 from 2**31 on looks negative, yet it is above every int32. `unsigned` is its position."""
    plain = (function, 0, 1)
    if function in ("maximum", "minimum"):
        when_large: Expr = unsigned if function == "maximum" else 1 - unsigned
    elif function in COMPARISONS:
        when_large = (function, const(1 - unsigned), const(unsigned))
    else:
        return plain
    return ("where", ("less", unsigned, const(0)), when_large, plain)


def _has_integer_form(function: str, *views: View) -> bool:
    words_in_sbuf = all(view.dtype in WORDS and view.storage.space is SBUF for view in views)
    return words_in_sbuf and FUNCTIONS[function].domain == "both"


@memoised
def tensor_scalar(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any = None,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: constants.engine = _ANY_ENGINE,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`. An operand is a number or a column; `reverseN` swaps its sides.

    A stage whose op and operand are both None is left out.
    """
    builder = begin("nisa.tensor_scalar", "vector")
    functions, stages = [], []
    for roles, token, value, reverse in ((_ROLES[0], op0, operand0, reverse0), (_ROLES[1], op1, operand1, reverse1)):
        if token is not None:
            functions.append(operator(builder, roles[0], token, _FIRST_STAGE))
            stages.append((roles[1], value, reverse))
        elif value is not None:
            builder.fail("illegal-operand", f"{roles[1]} is given without {roles[0]}", "give both, or neither")
    functions = functions or ["copy"]
    reach = reach_of(_tensor_scalar_engine(builder, engine, functions))
    target, source = write(builder, "dst", dst, reach), read(builder, "data", data, reach)
    same_size(builder, "dst", target, "data", source)
    bitwise = functions[0] in BITWISE
    if bitwise != (functions[-1] in BITWISE):
        builder.fail("illegal-operand", "one op is bitwise and the other arithmetic", "use two instructions")
    if bitwise:
        need_integers(builder, functions[0], dst=target, data=source)
    expr: Expr = 0
    operands: list[View | float] = [source]
    for function, (role, value, reverse) in zip(functions, stages, strict=False):
        expr = stage(function, expr, len(operands), reverse)
        if function in UNARY or function == "invert":
            check_unary(builder, function, role, value)
        elif bitwise:
            operands.append(bit_operand(builder, role, value, source, function))
        else:
            operands.append(scalar_or_column(builder, role, value, source))
    builder.map(target, intern(expr), *operands, compute=dtypes.uint32 if bitwise else dtypes.float32)
    return ISSUED


def _tensor_scalar_engine(builder: Builder, engine: Any, functions: list[str]) -> str:
    if engine is _ANY_ENGINE:
        if functions[0] == "rsqrt":
            builder.instruction.engine = "gpsimd"
        return builder.instruction.engine
    allowed = ["gpsimd"] if functions[0] in ("rsqrt", "power") else ["vector"]
    if functions[0] not in BITWISE and (builder.rules.generation != 3 or tuple(functions) in _SCALAR_ENGINE_STAGES):
        allowed.append("scalar")
    return choose_engine(builder, engine, allowed)


@memoised
def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
    *,
    dtype: Any = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`, where `operand0` is a number or a column and `operand1` a tile."""
    builder = begin("nisa.scalar_tensor_tensor", "vector")
    first, second = operator(builder, "op0", op0, ARITHMETIC), operator(builder, "op1", op1, ARITHMETIC)
    target, source, other = write(builder, "dst", dst), read(builder, "data", data), read(builder, "operand1", operand1)
    same_size(builder, "dst", target, "data", source)
    same_size(builder, "data", source, "operand1", other)
    not_both_in_psum(builder, "data", source, "operand1", other)
    expr = stage(second, stage(first, 0, 1, reverse0), 2, reverse1)
    builder.map(target, intern(expr), source, scalar_or_column(builder, "operand0", operand0, source, None), other)
    return ISSUED


@memoised
def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst = 1 / data`."""
    builder = begin("nisa.reciprocal", "vector")
    target, source = write(builder, "dst", dst), read(builder, "data", data)
    same_size(builder, "dst", target, "data", source)
    builder.map(target, ("reciprocal", 0), source)
    return ISSUED
