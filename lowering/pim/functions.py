"""The activations that the device applies, as expressions of one operand."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from backends.pim.activations import make_table
from backends.pim.instructions import Array
from backends.pim.system import System
from kernellang.ir.dtypes import float32
from kernellang.ir.ops import Operand
from kernellang.ir.scalars import Expr, const
from lowering.neuron.expressions import linearize

# A table ends in a straight line on either side, and so do these. exp, square and their like stay on the host.
TABULATED = frozenset(
    {"relu", "sigmoid", "tanh", "erf", "silu", "softplus", "mish", "gelu", "gelu_apprx_tanh", "gelu_apprx_sigmoid"}
)


def split_activation(expr: Expr, operands: Sequence[Operand]) -> tuple[Expr | None, Expr]:
    """The outermost function, if a table can hold it, and what it is applied to."""
    match expr:
        case (name, inner) if name in TABULATED:
            return (name, 0), inner
        case ("prelu", inner, ("const", slope)):
            return ("prelu", 0, const(slope)), inner
        case ("prelu", inner, int(place)) if isinstance(slope := operands[place], float | int):
            return ("prelu", 0, const(slope)), inner
    return None, expr


def name_of(activation: Expr) -> str:
    assert isinstance(activation, tuple)
    return str(activation[0])


@functools.lru_cache(maxsize=64)
def table_of(system: System, activation: Expr) -> Array:
    def evaluate(points: Array) -> Array:
        constants, temporaries, calls = linearize(activation, 1, float32)
        work = np.empty((temporaries + 1, len(points)), np.float32)
        arrays = [points.astype(np.float32), *constants, *work]
        for function, places in calls:
            function(*[arrays[place] for place in places])
        return arrays[-1]

    return make_table(system, evaluate)
