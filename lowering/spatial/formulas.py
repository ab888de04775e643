"""A map's expression as a formula of the chip's operations, with its conversions and its masks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from kernellang.ir.dtypes import DTYPES, DType, float32, int32, uint32
from kernellang.ir.scalars import Expr, decompose
from lowering.spatial import conversions, functions, nans
from lowering.spatial.graph import Graph, alu, select
from lowering.spatial.vector import Formula

T = TypeVar("T")

_RECODINGS: functions.Table = {
    f"{recode.__name__} {dtype}": functools.partial(recode, dtype=dtype)
    for recode in (conversions.encode, conversions.decode)
    for dtype in DTYPES.values()
}


class Term(NamedTuple):
    """An operand: the next input, of `dtype`, plus the integer `word`. With no type, just the bits `word`.

    One that `is_finite` needs no checks for NaN.
    """

    dtype: DType | None
    word: int = 0
    is_finite: bool = False


_INTEGER = {int32: functions.SIGNED | _RECODINGS, uint32: functions.UNSIGNED | _RECODINGS}


def _evaluate(
    expr: Expr, table: Mapping[str, Callable[..., T]], operands: Sequence[T], constant: Callable[..., T]
) -> T:
    def build(node: Expr) -> T:
        if isinstance(node, int):
            return operands[node]
        return constant(node[1]) if node[0] == "const" else table[node[0]](*map(build, node[1:]))

    return build(decompose(expr, table))


@functools.lru_cache(maxsize=1024)
def formula(expr: Expr, spelling: str, terms: tuple[Term, ...], compute: DType, dtype: DType, merges: bool) -> Formula:
    """With `merges` there are two more inputs: the old word, and the mask of the lanes that change.

    `spelling` is the expression's repr, which unlike the expression tells -0.0 from 0.0 in the cache.
    """
    graph, words, inputs = Graph(), [], 0
    for term in terms:
        if term.dtype is None:
            words.append(graph.word(term.word))
            continue
        words.append(alu("add", graph.input(inputs), term.word) if term.word else graph.input(inputs))
        inputs += 1
    if compute is float32:
        reals = [
            nans.constant(word) if term.dtype is None else nans.widened(word, term.dtype, term.is_finite)
            for word, term in zip(words, terms, strict=True)
        ]
        real = _evaluate(expr, nans.FUNCTIONS, reals, lambda value: nans.constant(graph.word(float(value))))
        result = nans.narrowed(real, dtype)
    else:
        word = _evaluate(expr, _INTEGER[compute], words, lambda value: graph.word(int(value)))
        result = conversions.low_bits(word, dtype)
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


@functools.cache
def filled_with(value: float) -> Formula:
    return Formula(_GRAPH.word(value))
