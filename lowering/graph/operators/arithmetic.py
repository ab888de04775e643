"""Arithmetic, comparisons and logic"""

from __future__ import annotations

import functools
import math

import numpy as np

from lowering.graph.builder import Unsupported, is_wide
from lowering.graph.operators.arrays import apply, checked, forbid_overflow, is_float, where, widened
from lowering.graph.operators.conversions import converted
from lowering.graph.operators.table import Operation, one_of, rule
from lowering.graph.values import Value

# Operators that are one scalar function.
_PLAIN = {
    **{name: name.lower() for name in ("Ceil", "Floor", "Round", "Sign", "Sqrt", "Reciprocal", "Exp", "Expm1", "Erf")},
    **{name: name.lower() for name in ("Log", "Log1p", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Equal", "Less")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"{kind}{name}": f"bitwise_{name.lower()}" for kind in ("", "Bitwise") for name in ("And", "Or", "Xor")},
    "Not": "invert",
    "LessOrEqual": "less_equal",
}
_MAY_OVERFLOW = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Neg": "negative", "Abs": "abs"}


def _enter(name: str, function: str) -> None:
    mapped = functools.partial(apply, function)
    rule(name)(lambda op, *operands: checked(mapped, *operands) if name in _MAY_OVERFLOW else mapped(*operands))


for _row in (_PLAIN | _MAY_OVERFLOW).items():
    _enter(*_row)


@rule("Greater")
def greater(op: Operation, x: Value, y: Value) -> Value:
    return x > y


@rule("GreaterOrEqual")
def greater_or_equal(op: Operation, x: Value, y: Value) -> Value:
    return x >= y


def _forbid_zero(op: Operation, x: Value, y: Value) -> None:
    if not is_float(y) and x.size:
        op.graph.forbid(apply("equal", y, 0), "an integer is divided by zero")


@rule("Div")
def div(op: Operation, x: Value, y: Value) -> Value:
    """Dividing an integer by zero is an error."""
    _forbid_zero(op, x, y)
    if x.dtype == np.int64 and (y.data is None or (x.data is None and (y.data == -1).any())):
        forbid_overflow(apply("equal", x, -(2**31)) & apply("equal", y, -1), x.dtype)
    return x / y


@rule("Mod")
def mod(op: Operation, x: Value, y: Value, *, fmod: int) -> Value:
    """Dividing an integer by zero is an error."""
    _forbid_zero(op, x, y)
    return apply("fmod" if fmod else "mod", x, y)


@rule("Pow")
def power(op: Operation, x: Value, y: Value) -> Value:
    if is_float(x):
        return apply("power", x, widened(y), dtype=x.dtype)
    if not is_float(y):
        return checked(lambda x, y: apply("power", x, y.astype(x.dtype)), x, y)
    exact = apply("power", x, y.astype(x.dtype))  # float32 would round a large power
    whole = apply("equal", apply("trunc", y), y)
    return where(whole, exact, converted(power(op, widened(x), y), x.dtype))


@rule("BitwiseNot")
def bitwise_not(op: Operation, x: Value) -> Value:
    if x.dtype == np.uint64 and x.data is None:
        raise Unsupported("uint64 is carried in 32 bits, and no result would fit")
    return ~x


@rule("BitShift")
def bit_shift(op: Operation, x: Value, places: Value, *, direction: str) -> Value:
    one_of("direction", direction, ("LEFT", "RIGHT"))
    result = apply(f"{direction.lower()}_shift", x, places)
    if direction == "LEFT" and is_wide(x.dtype) and result.data is None:
        lost = apply("not_equal", apply("right_shift", result, places), x) & (places >= 0) & (places < 64)
        forbid_overflow(lost, x.dtype)
    return result


@rule("Max")
def maximum(op: Operation, *operands: Value) -> Value:
    return functools.reduce(functools.partial(apply, "maximum"), operands)


@rule("Min")
def minimum(op: Operation, *operands: Value) -> Value:
    return functools.reduce(functools.partial(apply, "minimum"), operands)


@rule("Sum")
def total(op: Operation, *operands: Value) -> Value:
    return functools.reduce(Value.__add__, operands)


@rule("Mean")
def mean(op: Operation, *operands: Value) -> Value:
    return (total(op, *map(widened, operands)) / len(operands)).astype(operands[0].dtype)


@rule("Clip")
def clip(op: Operation, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    for function, bound in (("maximum", min), ("minimum", max)):
        if isinstance(bound, Value):
            bound = bound.reshape(())
            if bound.dtype == np.int64 and x.data is None and bound.data is not None:
                # Exporters write "no bound" as the end of int64's range.
                bound = apply(function, bound, -(2**31) if function == "maximum" else 2**31 - 1)
        x = x if bound is None else apply(function, x, bound)
    return x


@rule("Where")
def choose(op: Operation, condition: Value, x: Value, y: Value) -> Value:
    data = condition.data
    if data is not None and (data.all() or not data.any()):
        return (x if data.all() else y).broadcast_to(np.broadcast_shapes(condition.shape, x.shape, y.shape))
    return where(condition, x, y)


@rule("IsNaN")
def is_nan(op: Operation, x: Value) -> Value:
    return apply("not_equal", x, x)


@rule("IsInf")
def is_inf(op: Operation, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    if detect_negative and detect_positive:
        return apply("equal", apply("abs", x), math.inf)
    return apply("equal", x, -math.inf if detect_negative else math.inf) & bool(detect_negative or detect_positive)
