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
class Function:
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

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, "both"),
    "subtract": Function(2, "both"),
    "multiply": Function(2, "both"),
    "divide": Function(2, "float"),
    "power": Function(2, "float"),
    "fmod": Function(2, "float"),  # has the sign of the dividend
    "mod": Function(2, "float"),  # has the sign of the divisor
    "maximum": Function(2, "both"),  # NaN wins, here and in minimum
    "minimum": Function(2, "both"),
    "abs_max": Function(2, "float", ("where", ("greater", ("abs", X), ("abs", Y)), X, Y)),
    "abs_min": Function(2, "float", ("where", ("less", ("abs", X), ("abs", Y)), X, Y)),
    "equal": Function(2, "both"),  # comparisons and logical functions give 1 or 0
    "not_equal": Function(2, "both"),
    "less": Function(2, "both"),
    "less_equal": Function(2, "both"),
    "greater": Function(2, "both", ("less", Y, X)),
    "greater_equal": Function(2, "both", ("less_equal", Y, X)),
    "logical_and": Function(2, "both", ("minimum", _truth(X), _truth(Y))),
    "logical_or": Function(2, "both", ("maximum", _truth(X), _truth(Y))),
    "logical_xor": Function(2, "both", ("not_equal", _truth(X), _truth(Y))),
    "logical_not": Function(1, "both", ("equal", X, _ZERO)),
    "bitwise_and": Function(2, "int"),
    "bitwise_or": Function(2, "int"),
    "bitwise_xor": Function(2, "int"),
    "invert": Function(1, "int"),
    "left_shift": Function(2, "int"),  # shifts are computed in uint32, and give 0 from 32 places on
    "right_shift": Function(2, "int"),
    "where": Function(3, "both"),  # the second argument where the first is not zero, else the third
    "negative": Function(1, "float"),
    "abs": Function(1, "float"),
    "sign": Function(1, "float"),
    "floor": Function(1, "float"),
    "ceil": Function(1, "float", ("negative", ("floor", ("negative", X)))),
    "trunc": Function(1, "float", _times(("sign", X), ("floor", ("abs", X)))),
    "square": Function(1, "float", _times(X, X)),
    "reciprocal": Function(1, "float", ("divide", _ONE, X)),
    "sqrt": Function(1, "float"),
    "rsqrt": Function(1, "float", ("reciprocal", ("sqrt", X))),
    "exp": Function(1, "float"),
    "log": Function(1, "float"),
    "log1p": Function(1, "float"),
    "sin": Function(1, "float"),
    "cos": Function(1, "float"),
    "tan": Function(1, "float", ("divide", ("sin", X), ("cos", X))),
    "arctan": Function(1, "float"),
    "tanh": Function(1, "float"),
    "erf": Function(1, "float"),
    "erf_dx": Function(1, "float", _times(const(2 / math.sqrt(math.pi)), ("exp", ("negative", ("square", X))))),
    "relu": Function(1, "float", ("maximum", X, _ZERO)),
    "prelu": Function(2, "float", ("where", ("less", X, _ZERO), _times(X, Y), X)),
    "sigmoid": Function(1, "float", ("reciprocal", ("add", _ONE, ("exp", ("negative", X))))),
    "silu": Function(1, "float", _times(X, ("sigmoid", X))),
    "silu_dx": Function(1, "float", _sigmoid_product_slope(X)),
    "softplus": Function(1, "float", ("add", ("relu", X), ("log1p", ("exp", ("negative", ("abs", X)))))),
    "mish": Function(1, "float", _times(X, ("tanh", ("softplus", X)))),
    "gelu": Function(1, "float", _times(X, _NORMAL_CDF)),
    "gelu_dx": Function(1, "float", ("add", _NORMAL_CDF, _times(X, _NORMAL_PDF))),
    "gelu_apprx_tanh": Function(1, "float", _times(X, ("sigmoid", _times(const(2), _GELU_CUBIC)))),
    "gelu_apprx_sigmoid": Function(1, "float", _times(X, ("sigmoid", _GELU_SLOPE))),
    "gelu_apprx_sigmoid_dx": Function(1, "float", _sigmoid_product_slope(_GELU_SLOPE)),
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
