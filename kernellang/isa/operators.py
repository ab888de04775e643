"""The functions of `nl` as `op=` tokens, and the families that they come in."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.memory import View
from kernellang.ir.scalars import FUNCTIONS, Expr


def _words(text: str) -> dict[str, None]:
    return dict.fromkeys(text.split())


COMPARISONS = _words("equal not_equal less less_equal greater greater_equal")
ARITHMETIC = (
    _words("add subtract multiply maximum minimum logical_and logical_or logical_xor power abs_max abs_min")
    | COMPARISONS
)
BITWISE = _words("bitwise_and bitwise_or bitwise_xor left_shift right_shift invert")
UNARY = _words("abs rsqrt reciprocal square relu")
ACTIVATIONS = _words(
    "copy square sigmoid relu prelu gelu gelu_dx gelu_apprx_tanh gelu_apprx_sigmoid gelu_apprx_sigmoid_dx silu silu_dx "
    "tanh softplus mish erf erf_dx exp sign abs log sin arctan sqrt rsqrt reciprocal"
)
GPSIMD_ACTIVATIONS = _words("exp log log1p sigmoid silu softplus sqrt rsqrt")
DIVISIONS = _words("divide mod fmod")
FOLDS = _words("add multiply maximum minimum")
LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
INTEGERS = tuple(dtype for dtype in dtypes.DTYPES.values() if dtype.kind == "int")
FLOATS = tuple(dtype for dtype in dtypes.DTYPES.values() if dtype.kind == "float")
WORDS = (dtypes.int32, dtypes.uint32)

# NKI's older releases took NumPy's functions as tokens.
_NUMPY_NAMES = {"absolute": "abs", "max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply"}


def name_of(token: Any) -> str:
    """The scalar function that a token names. What is no token gets a `?` ahead of its text, which no rule allows."""
    name = getattr(token, "operator", None)
    if isinstance(name, str):
        return name
    if isinstance(token, np.ufunc) or (getattr(token, "__module__", None) == "numpy" and hasattr(token, "__name__")):
        return _NUMPY_NAMES.get(token.__name__, str(token.__name__))
    return f"?{token!r}"


def optional_name(token: Any) -> str | None:
    return None if token is None else name_of(token)


def stage(function: str, value: Expr, operand: Expr, reverse: bool) -> Expr:
    """One stage of an instruction's pipeline."""
    if FUNCTIONS[function].arity == 1:
        return (function, value)
    return (function, operand, value) if reverse else (function, value, operand)


def exact_for(*views: View) -> dtypes.DType:
    """The arithmetic in which a choice among these views keeps every bit: 32-bit integers do not fit in float32."""
    first = views[0].dtype
    return first if first in WORDS and all(view.dtype is first for view in views) else dtypes.float32


def constant_for(compute: dtypes.DType, value: float) -> float | int:
    """A number as a value of that arithmetic, rounded and saturated as a conversion would."""
    if compute is dtypes.float32:
        return value
    limits = np.iinfo(compute.numpy)
    return 0 if value != value else round(min(max(value, limits.min), limits.max))
