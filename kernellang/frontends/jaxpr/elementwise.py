"""Arithmetic, comparisons and conversions, with JAX's results at the edges."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from kernellang.frontends.terms import NoRule, Rule, Term

_SAME = {
    "acos": "Acos", "acosh": "Acosh", "asin": "Asin", "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh",
    "ceil": "Ceil", "cos": "Cos", "cosh": "Cosh", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "logistic": "Sigmoid", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "tan": "Tan", "tanh": "Tanh", "abs": "Abs",
    "sub": "Sub", "eq": "Equal",
}  # fmt: skip
_ORDERINGS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
# erfc(x) = t exp(P(t) - x^2) for t = 1 / (1 + x / 2) and x >= 0, to a relative 1.2e-7 (Numerical Recipes' fit).
_ERFC = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def _node(op: str) -> Rule:
    return lambda x, *others, **_: x.map(op, *others)


def _ordering(op: str) -> Rule:
    return lambda x, y: x.cast(np.int32).map(op, y.cast(np.int32)) if x.dtype == bool else x.map(op, y)


def _bitwise(op: str) -> Rule:
    return lambda x, y: x.map(op if x.dtype == bool else f"Bitwise{op}", y)


def _in_float32(function: Callable[..., Term]) -> Rule:
    """A function of several steps rounds once."""
    return lambda *operands, **_: function(*(each.cast(np.float32) for each in operands)).cast(operands[0].dtype)


def _multiply(x: Term, y: Term, out_dtype: Any = None, **_: Any) -> Term:
    return x * y if out_dtype is None else x.cast(out_dtype) * y.cast(out_dtype)


def _dividing(divide: Callable[[Term, Term], Term], by_zero: Callable[[Term], Term]) -> Rule:
    def rule(x: Term, y: Term) -> Term:
        if x.is_float or ((known := y.known()) is not None and known.all()):
            return divide(x, y)
        zero = y.map("Equal", 0)
        return zero.where(by_zero(x), divide(x, zero.where(1, y)))

    return rule


def _integer_power(x: Term, *, y: int) -> Term:
    if y < 0:
        return x.like(1) / _integer_power(x, y=-y)
    if y < 2:
        return x if y else x.like(1).broadcast(x.shape)
    half = _integer_power(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def _log1p(x: Term) -> Term:
    """The quotient cancels the error of rounding 1 + x."""
    rounded = x + 1
    log, kept = rounded.map("Log"), rounded - 1
    return kept.map("Equal", 0).where(x, kept.map("Equal", x).where(log, log * (x / kept)))


def _log2(x: Term) -> Term:
    """Exact for a power of two, whose logarithm often goes on to `ceil` or `floor`."""
    estimate = x.map("Log") * (1 / math.log(2))
    whole = estimate.map("Round")
    return x.like(2).map("Pow", whole).map("Equal", x).where(whole, estimate)


def _in_half_turns(x: Term, is_cosine: bool) -> Term:
    """sin(pi x) or cos(pi x). Taking off the nearest integer is exact, and at most changes the sign."""
    whole = x.map("Round")
    sign, rest = (whole - (whole * 0.5).map("Floor") * 2) * -2 + 1, x - whole
    return sign * ((x.like(0.5) - rest.map("Abs") if is_cosine else rest) * math.pi).map("Sin")


def _polynomial(x: Term, *coefficients: Term, **_: Any) -> Term:
    """The constant term comes first."""
    total = functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))
    return total.broadcast(np.broadcast_shapes(total.shape, x.shape))


def _erfc(x: Term) -> Term:
    t = (x.map("Abs") * 0.5 + 1).map("Reciprocal")
    polynomial = t.like(_ERFC[0])
    for coefficient in _ERFC[1:]:
        polynomial = t * polynomial + coefficient
    tail = t * (polynomial - x * x).map("Exp")
    return x.map("Less", 0).where(x.like(2) - tail, tail)


def _is_negative(x: Term) -> Term:
    """True of -0.0 as well."""
    return x.map("Less", 0) + x.map("Reciprocal").map("Less", 0)


def _atan2(y: Term, x: Term) -> Term:
    rise, run = y.map("Abs"), x.map("Abs")
    slope = rise.map("Equal", run).where(rise.minimum(1).map("Ceil"), rise / run)  # 0 / 0 is 0, and inf / inf is 1
    acute = slope.map("Atan")
    angle = _is_negative(x).where(x.like(math.pi) - acute, acute)
    return _is_negative(y).where(-angle, angle)


def _round(x: Term, *, rounding_method: Any) -> Term:
    nearest = x.map("Round")
    if rounding_method.name == "TO_NEAREST_EVEN":
        return nearest
    return (x - nearest).map("Abs").map("Equal", 0.5).where(x + x.map("Sign") * 0.5, nearest)


def _convert(x: Term, *, new_dtype: Any, **_: Any) -> Term:
    """A float saturates on its way to an integer, and NaN becomes 0. ONNX leaves both open."""
    if not x.is_float or np.dtype(new_dtype).kind not in "iu":
        return x.cast(new_dtype)
    x, limits = x.cast(np.float32), np.iinfo(new_dtype)
    too_large = x.map("GreaterOrEqual", float(limits.max))
    safe = (too_large + x.map("IsNaN")).where(0, x.maximum(float(limits.min)))
    return too_large.where(limits.max, safe.cast(new_dtype))


def _bitcast(x: Term, *, new_dtype: Any) -> Term:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        raise NoRule("the two types differ in size")
    to = int(ir.DataType.from_numpy(np.dtype(new_dtype)))
    return x if x.dtype == new_dtype else x.op("BitCast", shape=x.shape, dtype=new_dtype, to=to)


def total_order(x: Term) -> Term:
    """Integers in the order of these floats, with -0.0 before 0.0 and NaN last."""
    bits, largest = _bitcast(x.cast(np.float32), new_dtype=np.int32), np.iinfo(np.int32).max
    return x.map("IsNaN").where(largest, bits.map("Less", 0).where(bits.map("BitwiseXor", largest), bits))


def _total_ordering(op: str) -> Rule:
    return lambda x, y: total_order(x).map(op, total_order(y)) if x.is_float else _ordering(op)(x, y)


def _reduce_precision(x: Term, *, exponent_bits: int, mantissa_bits: int) -> Term:
    """`jax.checkpoint` asks for a value's own precision, to keep it from being recomputed."""
    own = ml_dtypes.finfo(x.dtype)
    if exponent_bits >= own.nexp and mantissa_bits >= own.nmant:
        return x
    if (exponent_bits, mantissa_bits) != (8, 7):
        raise NoRule("it rounds only as bfloat16 does")
    return x.cast(ml_dtypes.bfloat16).cast(x.dtype)


def _shift(x: Term, places: Term, direction: str) -> Term:
    """ONNX shifts only unsigned integers, and by less than their width."""
    unsigned, width = np.dtype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    bits, known, places = x.cast(unsigned), places.known(), places.cast(unsigned)
    if known is not None and (known.astype(unsigned) < width).all():
        return bits.map("BitShift", places, direction=direction).cast(x.dtype)
    shifted = bits.map("BitShift", places.minimum(width - 1), direction=direction)
    return (shifted * places.map("Less", width).cast(unsigned)).cast(x.dtype)


def _shift_right_arithmetic(x: Term, places: Term) -> Term:
    sign = -_shift(x, x.like(8 * x.dtype.itemsize - 1), "RIGHT")
    return _shift(x.map("BitwiseXor", sign), places, "RIGHT").map("BitwiseXor", sign)


def select(which: Term, *cases: Term) -> Term:
    if which.dtype == bool and len(cases) == 2:
        return which.where(cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = which.map("GreaterOrEqual", number).where(case, result)
    return result


RULES: dict[str, Rule] = {
    **{name: _node(op) for name, op in _SAME.items()},
    **{name: _ordering(op) for name, op in _ORDERINGS.items()},
    **{f"{name}_to": _total_ordering(op) for name, op in {**_ORDERINGS, "eq": "Equal"}.items()},
    **{op.lower(): _bitwise(op) for op in ("And", "Or", "Xor")},
    "add": Term.__add__,
    "add_any": Term.__add__,
    "mul": _multiply,
    "neg": Term.__neg__,
    "not": Term.__invert__,
    "max": Term.maximum,
    "min": Term.minimum,
    "ne": lambda x, y: ~x.map("Equal", y),
    "div": _dividing(Term.__truediv__, lambda x: ~x.like(0)),
    "rem": _dividing(lambda x, y: x.map("Mod", y, fmod=1), lambda x: x),
    "pow": lambda x, y: x.map("Pow", y.cast(x.dtype)),
    "integer_pow": _integer_power,
    "square": lambda x: x * x,
    "sign": lambda x: x.map("IsNaN").where(x, x.map("Sign")) if x.is_float else x.map("Sign"),
    "clamp": lambda low, x, high: x.maximum(low).minimum(high),
    "is_finite": lambda x: x.map("Abs").map("Less", math.inf),
    "round": _round,
    "reduce_precision": _reduce_precision,
    "rsqrt": _in_float32(lambda x: x.map("Sqrt").map("Reciprocal")),
    "cbrt": _in_float32(lambda x: x.map("Abs").map("Pow", 1 / 3) * x.map("Sign")),
    "exp2": lambda x, **_: x.like(2).map("Pow", x),
    "expm1": _in_float32(lambda x: (x * 0.5).map("Tanh") * (x.map("Exp") + 1)),
    "log1p": _in_float32(_log1p),
    "log2": _in_float32(_log2),
    "one_minus_square": _in_float32(lambda x: (x.like(1) - x) * (x + 1)),
    "fmuladd": _in_float32(lambda x, y, z: x * y + z),
    "sinpi": _in_float32(functools.partial(_in_half_turns, is_cosine=False)),
    "cospi": _in_float32(functools.partial(_in_half_turns, is_cosine=True)),
    "polynomial": _polynomial,
    "erfc": _in_float32(_erfc),
    "atan2": _in_float32(_atan2),
    "select_n": select,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "shift_left": lambda x, places: _shift(x, places, "LEFT"),
    "shift_right_logical": lambda x, places: _shift(x, places, "RIGHT"),
    "shift_right_arithmetic": _shift_right_arithmetic,
}
