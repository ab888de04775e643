"""A map's expression as a formula of the chip's operations, with its conversions and its masks."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kernellang.ir.dtypes import DTYPES, DType, float32, int32
from kernellang.ir.scalars import Expr, decompose
from lowering.spatial import conversions, functions
from lowering.spatial.graph import Graph, Word, alu, select
from lowering.spatial.vector import Formula

_RECODINGS: functions.Table = {
    f"{recode.__name__} {dtype}": functools.partial(recode, dtype=dtype)
    for recode in (conversions.encode, conversions.decode)
    for dtype in DTYPES.values()
}


class Term(NamedTuple):
    """An operand: the next input, of `dtype`, plus the integer `word`. With no type, just the bits `word`."""

    dtype: DType | None
    word: int = 0


def _table(compute: DType) -> functions.Table:
    if compute is float32:
        return functions.FLOAT
    return (functions.SIGNED if compute is int32 else functions.UNSIGNED) | _RECODINGS


@functools.lru_cache(maxsize=1024)
def formula(expr: Expr, spelling: str, terms: tuple[Term, ...], compute: DType, dtype: DType, merges: bool) -> Formula:
    """With `merges` there are two more inputs: the old word, and the mask of the lanes that change.

    `spelling` is the expression's repr, which unlike the expression tells -0.0 from 0.0 in the cache.
    """
    graph, table, in_floats = Graph(), _table(compute), compute is float32
    operands, inputs = [], 0
    for term in terms:
        if term.dtype is None:
            operands.append(graph.word(term.word))
            continue
        word = alu("add", graph.input(inputs), term.word) if term.word else graph.input(inputs)
        operands.append(conversions.widen(word, term.dtype) if in_floats else word)
        inputs += 1

    def build(node: Expr) -> Word:
        if isinstance(node, int):
            return operands[node]
        if node[0] == "const":
            return graph.word(float(node[1]) if in_floats else int(node[1]))
        return table[node[0]](*map(build, node[1:]))

    result = (conversions.narrow if in_floats else conversions.low_bits)(build(decompose(expr, table)), dtype)
    return Formula(select(graph.input(inputs + 1), result, graph.input(inputs)) if merges else result)


_GRAPH = Graph()
_FIRST, _SECOND, _THIRD = map(_GRAPH.input, range(3))
SAME = Formula(_FIRST)
MASKED = Formula(_FIRST & _SECOND)
MERGED = Formula(select(_THIRD, _FIRST, _SECOND))
UPPER_HALF, LOWER_HALF = Formula(_FIRST & 0xFFFF0000), Formula(_FIRST << 16)
BOTH_HALVES = Formula((_FIRST & 0xFFFF0000) | (_SECOND >> 16))


@functools.cache
def padded_with(value: float) -> Formula:
    """Of words and a mask."""
    return Formula(select(_SECOND, _FIRST, value))


ZERO = Formula(_GRAPH.word(0))
