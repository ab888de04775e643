"""The functions of `nl` as `op=` tokens, and which of them each kind of instruction takes."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.memory import View
from kernellang.ir.scalars import FUNCTIONS, Expr
from kernellang.isa.operands import illegal, need_generation, scalar_or_column, word
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder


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
INTEGERS = tuple(dtype for dtype in dtypes.DTYPES.values() if dtype.kind == "int")
FLOATS = tuple(dtype for dtype in dtypes.DTYPES.values() if dtype.kind == "float")
WORDS = (dtypes.int32, dtypes.uint32)

# NKI's older releases took NumPy's functions as tokens.
_NUMPY_NAMES = {"absolute": "abs", "max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply"}


def operator(builder: Builder, role: str, token: Any, allowed: Collection[str]) -> str:
    """The scalar function that a token names."""
    name: str | None = getattr(token, "operator", None)
    if name is None and (isinstance(token, np.ufunc) or getattr(token, "__module__", None) == "numpy"):
        name = _NUMPY_NAMES.get(token.__name__, token.__name__)
    if name is None or name not in allowed:
        advice = f"{role} takes {', '.join(f'nl.{each}' for each in allowed)}"
        if name == "divide":
            advice = "the hardware cannot divide: multiply by the result of nisa.reciprocal"
        if name in ("divide", "mod", "fmod") and "power" in allowed:
            if not builder.launch.older_api:  # whose compiler writes the reciprocal itself
                builder.report("unsupported", f"{role} cannot be nl.{name}", advice)
        else:
            builder.fail("illegal-operand", f"{role} cannot be {f'nl.{name}' if name else repr(token)}", advice)
    assert name is not None
    if name in ("abs_max", "abs_min"):
        need_generation(builder, 4, f"nl.{name}")
    return name


def stage(function: str, value: Expr, operand: Expr, reverse: bool) -> Expr:
    """One stage of an instruction's pipeline."""
    if FUNCTIONS[function].arity == 1:
        return (function, value)
    return (function, operand, value) if reverse else (function, value, operand)


def check_unary(builder: Builder, function: str, role: str, value: Any) -> None:
    if function in ("square", "relu"):
        need_generation(builder, 4, f"nl.{function} in tensor_scalar")
    if isinstance(value, NkiTensor) or value not in (None, 0):
        illegal(builder, f"nl.{function} takes no operand, and {role} is given", "pass None or 0")


def need_integers(builder: Builder, function: str, **views: View) -> None:
    for role, view in views.items():
        if view.dtype.kind != "int":
            advice = "bit operators convert nothing: reinterpret a float tile with .view(nl.uint32) or the like"
            builder.fail("illegal-operand", f"nl.{function} works on integers, and {role} is {view.dtype}", advice)


def bit_operand(builder: Builder, role: str, value: Any, data: View, function: str) -> View | int:
    """The integer or the column of integers that a bit operator takes."""
    if isinstance(value, NkiTensor):
        need_integers(builder, function, **{role: value})
        column = scalar_or_column(builder, role, value, data, None)
        assert isinstance(column, View)
        return column
    if not isinstance(value, numbers.Integral):
        builder.fail(
            "illegal-operand", f"nl.{function} takes an integer, and {role} is {value!r}", "write it as an int"
        )
    return word(builder, role, value) & 0xFFFFFFFF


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
