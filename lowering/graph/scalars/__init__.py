"""The element-wise functions of a graph, each as instructions on tiles that are legal on a NeuronCore."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import kernellang.language as nl
from lowering.graph.scalars import floats, integers


@dataclass(frozen=True)
class Scalar:
    """`on_tiles(*operands, dtype=)` gives a new tile, or one of its operands. It changes none of them.

    Each operand is a Python number or a 2-D SBUF tile, at least one is a tile, and all tiles have one shape. A tile
    may repeat a column with stride 0. Floats arrive as float32, and everything else in its carrier type. `dtype` is
    the carrier of the result: an integer or bool result has exactly that type, and a float result any float type.

    `on_constants` is the same function of NumPy arrays, for folding.
    """

    on_tiles: Callable[..., Any]
    on_constants: Callable[..., Any]
    predicate: bool = False


def _row(on_constants: Any, on_floats: Any = None, on_words: Any = None, on_bools: Any = None) -> Scalar:
    """Integers are widened to 32-bit tiles for `on_words`, and wrapped afterwards. By default they go as floats."""

    def on_tiles(*operands: Any, dtype: Any) -> Any:
        if dtype.kind == "float":
            result = on_floats(*map(floats.widened, operands))
            return result if dtype == nl.float32 else nl.copy(result, dtype=dtype)  # as if nothing were fused
        if dtype.kind == "bool":
            return on_bools(*operands, dtype=dtype)
        if on_words is None:
            return integers.cast(on_floats(*map(floats.widened, operands)), dtype)
        return integers.wrapped(on_words(*integers.words(operands, dtype)), dtype)

    return Scalar(on_tiles, on_constants)


def _comparison(name: str) -> Scalar:
    return Scalar(lambda x, y, dtype: integers.compare(getattr(nl, name), x, y), getattr(np, name), predicate=True)


def _where(condition: Any, x: Any, y: Any, dtype: Any) -> Any:
    if not integers.is_tile(condition):
        chosen = x if condition else y
        return chosen if integers.is_tile(chosen) else nl.full(integers.shape_of(x, y), chosen, dtype)
    return nl.where(condition, x, y, dtype=nl.float32 if dtype.kind == "float" else dtype)


def _cast(x: Any, dtype: Any) -> Any:
    if dtype.kind == "bool":
        return nl.not_equal(x, 0, dtype=dtype)
    return integers.cast(x, dtype) if dtype.kind == "int" else nl.copy(x, dtype=dtype)


def _divide_constants(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y if np.result_type(x, y).kind in "iu" else x / y


def _power_of_constants(x: Any, y: Any) -> Any:
    if np.result_type(x, y).kind not in "iu":
        return np.power(x, y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.abs(y)))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_by_tanh(x: Any) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _same(x: Any) -> Any:
    return x


_NATIVE = ("exp", "sin", "cos", "tan", "tanh")
_FITTED = ("sqrt", "reciprocal", "log", "arctan")
_BUILT = ("log1p", "expm1", "sinh", "cosh", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh")

SCALARS: dict[str, Scalar] = {
    "copy": Scalar(lambda x, dtype: x, _same),
    "cast": Scalar(_cast, _same),
    # The same bits under another type. Of the floats, only float32 can be the operand.
    "bitcast": Scalar(lambda x, dtype: nl.copy(nl.copy(x).view(dtype)), _same),
    "where": Scalar(_where, np.where),
    **{name: _comparison(name) for name in ("equal", "not_equal", "less", "less_equal")},
    "add": _row(np.add, nl.add, nl.add, nl.logical_or),
    "subtract": _row(np.subtract, nl.subtract, nl.subtract),
    "multiply": _row(np.multiply, nl.multiply, nl.multiply, nl.logical_and),
    "divide": _row(_divide_constants, floats.divide, integers.divide),  # integers round toward zero
    "divide_rounded": _row(_divide_constants, floats.divide_rounded, integers.divide),
    "fmod": _row(np.fmod, floats.fmod, integers.fmod),  # has the sign of the dividend
    "mod": _row(np.mod, floats.mod, integers.mod),  # has the sign of the divisor
    "power": _row(_power_of_constants, floats.power, integers.power),
    "maximum": _row(np.maximum, nl.maximum, nl.maximum, nl.logical_or),
    "minimum": _row(np.minimum, nl.minimum, nl.minimum, nl.logical_and),
    "negative": _row(np.negative, nl.negative, integers.negative),
    "abs": _row(np.abs, nl.abs, integers.magnitude),
    "sign": _row(np.sign, nl.sign),
    "bitwise_and": _row(np.bitwise_and, None, nl.bitwise_and, nl.logical_and),
    "bitwise_or": _row(np.bitwise_or, None, nl.bitwise_or, nl.logical_or),
    "bitwise_xor": _row(np.bitwise_xor, None, nl.bitwise_xor, nl.logical_xor),
    "invert": _row(np.invert, None, nl.invert, nl.logical_not),
    "left_shift": _row(np.left_shift, None, nl.left_shift),
    "right_shift": _row(np.right_shift, None, integers.right_shift),  # keeps the sign
    **{name: _row(getattr(np, name), getattr(nl, name), _same) for name in ("floor", "ceil", "trunc")},
    "round": _row(np.rint, floats.nearest, _same),
    **{name: _row(getattr(np, name), getattr(nl, name)) for name in _NATIVE},
    **{name: _row(getattr(np, name), getattr(floats, name)) for name in (*_FITTED, *_BUILT)},
    "rsqrt": _row(lambda x: 1 / np.sqrt(x), nl.rsqrt),
    "erf": _row(_erf, nl.erf),
    "relu": _row(lambda x: np.maximum(x, 0), nl.relu, integers.relu),
    "leaky_relu": _row(lambda x, slope: np.where(x < 0, x * slope, x), floats.leaky_relu),
    "sigmoid": _row(_sigmoid, nl.sigmoid),
    "silu": _row(lambda x: x * _sigmoid(x), nl.silu),
    "mish": _row(lambda x: x * np.tanh(np.logaddexp(x, 0)), nl.mish),
    "softplus": _row(lambda x: np.logaddexp(x, 0), nl.softplus),
    "gelu": _row(lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))), nl.gelu),
    "gelu_apprx_tanh": _row(_gelu_by_tanh, nl.gelu_apprx_tanh),
}
