"""An expression as straight-line NumPy calls.

exp(x0 - x1) * x0    ->    subtract(x0, x1, t0); exp(t0, t0); multiply(t0, x0, out)
"""

from __future__ import annotations

import collections
import functools
from typing import Any, NamedTuple

import numpy as np

from kernellang.interpreter.formats import Array
from kernellang.interpreter.scalar_functions import FUNCTIONS
from kernellang.ir.dtypes import DType, float32
from kernellang.ir.scalars import Expr, decompose


class StraightLineCode(NamedTuple):
    """Calls name their arrays by place in: the operands, `constants`, `temporaries` new arrays, and the result."""

    constants: list[Array]
    temporaries: int
    calls: list[tuple[str, tuple[int, ...]]]


def immediate(value: float, compute: DType) -> Array:
    """A number as an array with no dimensions, which a ufunc takes fastest."""
    return _immediate(value, str(value) if value == 0 else "", compute)  # 0.0 and -0.0 are equal as keys


@functools.lru_cache(maxsize=4096)
def _immediate(value: float, sign: str, compute: DType) -> Array:
    if compute is float32:
        with np.errstate(over="ignore"):
            return np.array(value, np.float32)
    return np.array(int(value) & 0xFFFFFFFF, np.uint32).view(compute.numpy)


@functools.lru_cache(maxsize=4096)
def linearize(expr: Expr, operands: int, compute: DType, kept: tuple[str, ...] = ()) -> StraightLineCode:
    """`expr` is a function call. Equal subexpressions are computed once. The functions `kept` are not decomposed."""
    nodes: dict[Any, None] = {}
    uses: collections.Counter[Expr] = collections.Counter()

    def visit(node: Expr) -> None:
        uses[node] += 1
        if isinstance(node, tuple) and node not in nodes:
            for argument in node[1:] if node[0] != "const" else ():
                visit(argument)
            nodes[node] = None

    root = decompose(expr, {*FUNCTIONS, *kept})
    visit(root)
    constants = [node for node in nodes if node[0] == "const"]
    places: dict[Expr, int] = {node: place for place, node in enumerate([*range(operands), *constants])}
    first_temporary = end = len(places)
    free: list[int] = []
    calls = []
    for node in (node for node in nodes if node[0] != "const"):
        for argument in node[1:]:
            uses[argument] -= 1
            if not uses[argument] and places[argument] >= first_temporary:
                free.append(places[argument])
        if node != root and not free:
            free.append(end)
            end += 1
        places[node] = -1 if node == root else free.pop()
        calls.append((node[0], (*(places[argument] for argument in node[1:]), places[node])))
    return StraightLineCode([immediate(node[1], compute) for node in constants], end - first_temporary, calls)
