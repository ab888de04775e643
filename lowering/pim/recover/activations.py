"""The activations that the device applies, as expressions of one operand."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from backends.pim.activations import make_table
from backends.pim.instructions import Array
from backends.pim.system import System
from kernellang.interpreter.expressions import linearize
from kernellang.interpreter.scalar_functions import FUNCTIONS
from kernellang.ir.dtypes import float32
from kernellang.ir.ops import Operand
from kernellang.ir.scalars import Expr, const

# A table ends in a straight line on either side, and so do these. exp, square and their like stay on the host.
TABULATED = frozenset(
    {"relu", "sigmoid", "tanh", "erf", "silu", "softplus", "mish", "gelu", "gelu_apprx_tanh", "gelu_apprx_sigmoid"}
)


def split_activation(expr: Expr, operands: Sequence[Operand]) -> tuple[Expr | None, Expr]:
    """The outermost function, if a table can hold it, and what it is applied to."""
    match expr:
        case (name, inner) if name in TABULATED:
            return (name, 0), inner
        case ("prelu", inner, second) if (slope := number_of(second, operands)) is not None:
            return ("prelu", 0, const(slope)), inner
        case ("maximum", inner, floor) if number_of(floor, operands) == 0:
            return ("relu", 0), inner
        case ("maximum", floor, inner) if number_of(floor, operands) == 0:
            return ("relu", 0), inner
    return None, expr


def number_of(expr: Expr, operands: Sequence[Operand]) -> float | None:
    """The value of a constant, or of an operand that is a plain number."""
    value = operands[expr] if isinstance(expr, int) else expr[1] if expr[0] == "const" else None
    return value if isinstance(value, float | int) else None


def without_neutrals(expr: Expr, operands: Sequence[Operand]) -> Expr:
    """Drops a scale of 1 and a bias of 0, which kernels write where an instruction has a place for them."""
    match expr:
        case ("add" | "multiply" as name, left, right):
            left, right = without_neutrals(left, operands), without_neutrals(right, operands)
            for one, other in ((left, right), (right, left)):
                if number_of(one, operands) == (name == "multiply"):
                    return other
            return name, left, right
    return expr


def name_of(activation: Expr) -> str:
    assert isinstance(activation, tuple)
    return str(activation[0])


@functools.lru_cache(maxsize=64)
def table_of(system: System, activation: Expr) -> Array:
    def evaluate(points: Array) -> Array:
        constants, temporaries, calls = linearize(activation, 1, float32)
        work = np.empty((temporaries + 1, len(points)), np.float32)
        arrays = [points.astype(np.float32), *constants, *work]
        for name, places in calls:
            FUNCTIONS[name](*[arrays[place] for place in places])
        return arrays[-1]

    return make_table(system, evaluate)
