"""Instructions that compute each element from the same element of their operands."""

from __future__ import annotations

import numbers
from typing import Any

from kernellang.ir import dtypes
from kernellang.ir.memory import SBUF, View
from kernellang.ir.scalars import FUNCTIONS, Expr, const, intern
from kernellang.isa import constants
from kernellang.isa.accumulators import command_of, map_and_reduce, settings
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    bit_operand,
    choose_engine,
    judged,
    number,
    scalar_or_column,
)
from kernellang.isa.operators import (
    BITWISE,
    COMPARISONS,
    UNARY,
    WORDS,
    constant_for,
    name_of,
    optional_name,
    stage,
)
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_ANY_ENGINE = constants.engine.unknown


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
    copy_tile(builder, dst, src, choose_engine(builder, engine))
    return ISSUED


def tensor_copy_dynamic_src(
    dst: NkiTensor, src: NkiTensor, engine: constants.engine = _ANY_ENGINE, name: str | None = None
) -> NkiInstruction:
    """Up to NKI 0.3, the name of `tensor_copy` from a view with a run-time index."""
    return tensor_copy(dst, src, engine, name)


def tensor_copy_dynamic_dst(
    dst: NkiTensor, src: NkiTensor, engine: constants.engine = _ANY_ENGINE, name: str | None = None
) -> NkiInstruction:
    """Up to NKI 0.3, the name of `tensor_copy` to a view with a run-time index."""
    return tensor_copy(dst, src, engine, name)


def copy_tile(builder: Builder, dst: View, src: View, named: str | None = None) -> None:
    builder.copy(*judged(builder, "tensor_copy", {"dst": dst, "src": src}, named=named, packed=True))


@memoised
def memset(
    dst: NkiTensor, value: Any, engine: constants.engine = _ANY_ENGINE, name: str | None = None
) -> NkiInstruction:
    """Fills a tile with a number. A tile of integers takes an int or 0.0, and an x4 type only 0."""
    builder = begin("nisa.memset", "vector")
    fill(builder, dst, value, choose_engine(builder, engine, ("vector", "gpsimd")))
    return ISSUED


def fill(builder: Builder, dst: View, value: Any, named: str | None = None) -> None:
    given = number(builder, "the value", value)
    (target,) = judged(builder, "memset", {"dst": dst}, value=value, named=named, packed=True)
    dtype = target.dtype
    if dtype.kind in ("float", "bool"):
        builder.map(target, 0, given)
        return
    if not isinstance(value, numbers.Integral):
        value = constant_for(dtypes.find_dtype(dtype.numpy) or dtype, given)
    builder.map(target, 0, int(value) & 0xFFFFFFFF, compute=dtypes.uint32)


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
    function = name_of(op)
    if function == "power":
        builder.instruction.engine = "gpsimd"
    able = ("gpsimd",) if function == "power" else ("vector", "gpsimd")
    combine(builder, dst, function, data1, data2, choose_engine(builder, engine, able))
    return ISSUED


def combine(builder: Builder, dst: View, function: str, left: View, right: View, named: str | None = None) -> None:
    tensors = {"dst": dst, "data1": left, "data2": right}
    dst, left, right = judged(builder, "tensor_tensor", tensors, op=function, named=named)
    compute = dtypes.float32
    expr: Expr = (function, 0, 1)
    if function in BITWISE:
        compute = dtypes.uint32
    elif dst.dtype.kind == "int" and named != "vector" and _has_integer_form(function, dst, left, right):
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
    first, second = optional_name(op0), optional_name(op1)
    if "power" in (first, second) or (first or second) == "rsqrt":
        builder.instruction.engine = "gpsimd"
    target, source = judged(
        builder,
        "tensor_scalar",
        {"dst": dst, "data": data},
        op0=first,
        op1=second,
        first=first or second or "copy",
        operand0=operand0,
        operand1=operand1,
        named=choose_engine(builder, engine),
    )
    bitwise = (first or second) in BITWISE
    expr: Expr = 0
    operands: list[View | float] = [source]
    for function, role, value, reverse in (
        (first, "operand0", operand0, reverse0),
        (second, "operand1", operand1, reverse1),
    ):
        if function is None:
            continue
        expr = stage(function, expr, len(operands), reverse)
        if function in UNARY or function == "invert":
            continue
        operands.append(
            bit_operand(builder, role, value, source, function)
            if bitwise
            else scalar_or_column(builder, role, value, source)
        )
    builder.map(target, intern(expr), *operands, compute=dtypes.uint32 if bitwise else dtypes.float32)
    return ISSUED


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
    reduce_cmd: constants.reduce_cmd | None = None,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    name: str | None = None,
    *,
    dtype: Any = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`, where `operand0` is a number or a column and `operand1` a tile.

    Given any of `reduce_cmd`, `reduce_op` and `reduce_res`, it sums each row into the vector engine's accumulator, by
    default with `reset_reduce`. Without them it leaves the accumulator as it is.
    """
    builder = begin("nisa.scalar_tensor_tensor", "vector")
    first, second, command, reduction = name_of(op0), name_of(op1), None, {}
    given = None if isinstance(reduce_cmd, str) and reduce_cmd not in constants.reduce_cmd.__members__ else reduce_cmd
    if given is not None or reduce_op is not None or reduce_res is not None:  # up to NKI 0.6 a name came in its place
        command = command_of(builder, given or constants.reduce_cmd.reset_reduce)
        reduction = settings(command, reduce_res) | {"reduce_op": optional_name(reduce_op)}
    tensors = {"dst": dst, "data": data, "operand1": operand1}
    target, source, other = judged(
        builder, "scalar_tensor_tensor", tensors, op0=first, op1=second, operand0=operand0, **reduction
    )
    expr = intern(stage(second, stage(first, 0, 1, reverse0), 2, reverse1))
    operands = source, scalar_or_column(builder, "operand0", operand0, source), other
    if command is None:
        builder.map(target, expr, *operands)
    else:
        map_and_reduce(builder, target, expr, operands, command, "add", reduce_res)
    return ISSUED


@memoised
def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst = 1 / data`."""
    builder = begin("nisa.reciprocal", "vector")
    target, source = judged(builder, "reciprocal", {"dst": dst, "data": data})
    builder.map(target, ("reciprocal", 0), source)
    return ISSUED
