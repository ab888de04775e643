"""The scalar functions of which `Map` expressions are made: one table, a row each.

An expression is an operand's position, `("const", number)`, or a function's name followed by its arguments:
`("exp", ("subtract", 0, 1))` is exp(operand 0 - operand 1). A target implements every function that has no
`decomposition`, and may implement the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Expr = int | tuple[Any, ...]


def const(value: float) -> Expr:
    return ("const", value)


@dataclass(frozen=True)
class ScalarFunction:
    """`domain` is the arithmetic in which it exists: float32, 32-bit integers that wrap, or both."""

    arity: int
    domain: Literal["float", "int", "both"]
    decomposition: Expr | None = None


X, Y = 0, 1
_ZERO, _HALF, _ONE = const(0), const(0.5), const(1)


def _times(left: Expr, right: Expr) -> Expr:
    return ("multiply", left, right)


def _truth(value: Expr) -> Expr:
    return ("not_equal", value, _ZERO)


def _sigmoid_product_slope(scaled: Expr) -> Expr:
    """The derivative of x * sigmoid(a x), given a x."""
    return _times(("sigmoid", scaled), ("add", _ONE, _times(scaled, ("sigmoid", ("negative", scaled)))))


_NORMAL_CDF = _times(_HALF, ("add", _ONE, ("erf", _times(X, const(math.sqrt(0.5))))))
_NORMAL_PDF = _times(const(1 / math.sqrt(2 * math.pi)), ("exp", _times(const(-0.5), ("square", X))))
_GELU_CUBIC = _times(_times(const(math.sqrt(2 / math.pi)), X), ("add", _ONE, _times(const(0.044715), ("square", X))))
_GELU_SLOPE = _times(const(1.702), X)

FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction(2, "both"),
    "subtract": ScalarFunction(2, "both"),
    "multiply": ScalarFunction(2, "both"),
    "divide": ScalarFunction(2, "float"),
    "power": ScalarFunction(2, "float"),
    "fmod": ScalarFunction(2, "float"),  # has the sign of the dividend
    "mod": ScalarFunction(2, "float"),  # has the sign of the divisor
    "maximum": ScalarFunction(2, "both"),  # NaN wins, here and in minimum
    "minimum": ScalarFunction(2, "both"),
    "abs_max": ScalarFunction(2, "float", ("where", ("greater", ("abs", X), ("abs", Y)), X, Y)),
    "abs_min": ScalarFunction(2, "float", ("where", ("less", ("abs", X), ("abs", Y)), X, Y)),
    "equal": ScalarFunction(2, "both"),  # comparisons and logical functions give 1 or 0
    "not_equal": ScalarFunction(2, "both"),
    "less": ScalarFunction(2, "both"),
    "less_equal": ScalarFunction(2, "both"),
    "greater": ScalarFunction(2, "both", ("less", Y, X)),
    "greater_equal": ScalarFunction(2, "both", ("less_equal", Y, X)),
    "logical_and": ScalarFunction(2, "both", ("minimum", _truth(X), _truth(Y))),
    "logical_or": ScalarFunction(2, "both", ("maximum", _truth(X), _truth(Y))),
    "logical_xor": ScalarFunction(2, "both", ("not_equal", _truth(X), _truth(Y))),
    "logical_not": ScalarFunction(1, "both", ("equal", X, _ZERO)),
    "bitwise_and": ScalarFunction(2, "int"),
    "bitwise_or": ScalarFunction(2, "int"),
    "bitwise_xor": ScalarFunction(2, "int"),
    "invert": ScalarFunction(1, "int"),
    "left_shift": ScalarFunction(2, "int"),  # shifts are computed in uint32, and give 0 from 32 places on
    "right_shift": ScalarFunction(2, "int"),
    "where": ScalarFunction(3, "both"),  # the second argument where the first is not zero, else the third
    "negative": ScalarFunction(1, "float"),
    "abs": ScalarFunction(1, "float"),
    "sign": ScalarFunction(1, "float"),
    "floor": ScalarFunction(1, "float"),
    "ceil": ScalarFunction(1, "float", ("negative", ("floor", ("negative", X)))),
    "trunc": ScalarFunction(1, "float", _times(("sign", X), ("floor", ("abs", X)))),
    "square": ScalarFunction(1, "float", _times(X, X)),
    "reciprocal": ScalarFunction(1, "float", ("divide", _ONE, X)),
    "sqrt": ScalarFunction(1, "float"),
    "rsqrt": ScalarFunction(1, "float", ("reciprocal", ("sqrt", X))),
    "exp": ScalarFunction(1, "float"),
    "log": ScalarFunction(1, "float"),
    "log1p": ScalarFunction(1, "float"),
    "sin": ScalarFunction(1, "float"),
    "cos": ScalarFunction(1, "float"),
    "tan": ScalarFunction(1, "float", ("divide", ("sin", X), ("cos", X))),
    "arctan": ScalarFunction(1, "float"),
    "tanh": ScalarFunction(1, "float"),
    "erf": ScalarFunction(1, "float"),
    "erf_dx": ScalarFunction(1, "float", _times(const(2 / math.sqrt(math.pi)), ("exp", ("negative", ("square", X))))),
    "relu": ScalarFunction(1, "float", ("maximum", X, _ZERO)),
    "prelu": ScalarFunction(2, "float", ("where", ("less", X, _ZERO), _times(X, Y), X)),
    "sigmoid": ScalarFunction(1, "float", ("reciprocal", ("add", _ONE, ("exp", ("negative", X))))),
    "silu": ScalarFunction(1, "float", _times(X, ("sigmoid", X))),
    "silu_dx": ScalarFunction(1, "float", _sigmoid_product_slope(X)),
    "softplus": ScalarFunction(1, "float", ("add", ("relu", X), ("log1p", ("exp", ("negative", ("abs", X)))))),
    "mish": ScalarFunction(1, "float", _times(X, ("tanh", ("softplus", X)))),
    "gelu": ScalarFunction(1, "float", _times(X, _NORMAL_CDF)),
    "gelu_dx": ScalarFunction(1, "float", ("add", _NORMAL_CDF, _times(X, _NORMAL_PDF))),
    "gelu_apprx_tanh": ScalarFunction(1, "float", _times(X, ("sigmoid", _times(const(2), _GELU_CUBIC)))),
    "gelu_apprx_sigmoid": ScalarFunction(1, "float", _times(X, ("sigmoid", _GELU_SLOPE))),
    "gelu_apprx_sigmoid_dx": ScalarFunction(1, "float", _sigmoid_product_slope(_GELU_SLOPE)),
}


def functions_in(expr: Expr) -> list[str]:
    """The functions that an expression applies, innermost first."""
    if isinstance(expr, int) or expr[0] == "const":
        return []
    return [*(name for argument in expr[1:] for name in functions_in(argument)), expr[0]]


def positions_in(expr: Expr) -> Iterator[int]:
    """The operands that an expression uses."""
    if isinstance(expr, int):
        yield expr
    elif expr[0] != "const":
        for argument in expr[1:]:
            yield from positions_in(argument)


def substitute(expr: Expr, arguments: tuple[Expr, ...]) -> Expr:
    """The expression with each operand position replaced by that argument."""
    if isinstance(expr, int):
        return arguments[expr]
    if expr[0] == "const":
        return expr
    return (expr[0], *(substitute(argument, arguments) for argument in expr[1:]))


def decompose(expr: Expr, native: Container[str]) -> Expr:
    """The expression in a target's `native` functions alone."""
    if isinstance(expr, int) or expr[0] == "const":
        return expr
    arguments = tuple(decompose(argument, native) for argument in expr[1:])
    if expr[0] in native:
        return (expr[0], *arguments)
    decomposition = FUNCTIONS[expr[0]].decomposition
    assert decomposition is not None, f"every target implements {expr[0]}"
    return substitute(decompose(decomposition, native), arguments)


@functools.lru_cache(maxsize=4096)
def intern(expr: Expr) -> Expr:
    """One shared object for equal expressions, so that a long trace does not hold a copy for every instruction."""
    return expr
