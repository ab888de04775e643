"""A map's expression as a formula of the chip's operations, with its conversions and its masks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from kernellang.ir.dtypes import DTYPES, DType, float32, int32, uint32
from kernellang.ir.scalars import Expr, decompose
from lowering.spatial.codegen.vector import VectorFormula
from lowering.spatial.scalars import conversions, functions, nans
from lowering.spatial.scalars.graph import Word, WordGraph, alu, select
from lowering.spatial.scalars.ranges import Range, range_up_to

T = TypeVar("T")

_RECODINGS: functions.Table = {
    f"{recode.__name__} {dtype}": functools.partial(recode, dtype=dtype)
    for recode in (conversions.encode, conversions.decode)
    for dtype in DTYPES.values()
}


class FormulaOperand(NamedTuple):
    """An operand: the next input, of `dtype`, plus the integer `word`. With no type, just the bits `word`."""

    dtype: DType | None
    word: int = 0
    values: Range = Range.ANY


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
def formula(
    expr: Expr,
    spelling: str,
    terms: tuple[FormulaOperand, ...],
    compute: DType,
    dtype: DType,
    merges: bool = False,
    background: int | None = None,
) -> VectorFormula:
    """With a `background` for the other lanes, one more input is the mask of those that change. With `merges`, that
    mask and the old word follow.

    `spelling` is the expression's repr, which unlike the expression tells -0.0 from 0.0 in the cache.
    """
    graph, inputs = WordGraph(), sum(term.dtype is not None for term in terms)
    words = _words(graph, terms)
    if compute is float32:
        result = nans.narrowed(_real(graph, expr, terms, words), dtype)
    else:
        word = _evaluate(expr, _INTEGER[compute], words, lambda value: graph.word(int(value)))
        result = conversions.low_bits(word, dtype)
    if merges:
        return VectorFormula(select(graph.input(inputs), result, graph.input(inputs + 1)))
    if background is None:
        return VectorFormula(result)
    return VectorFormula(
        select(graph.input(inputs), result, background) if background else result & graph.input(inputs)
    )


@functools.lru_cache(maxsize=1024)
def result_range(expr: Expr, terms: tuple[FormulaOperand, ...], compute: DType, dtype: DType) -> Range:
    graph = WordGraph()
    if compute is float32:
        return nans.range_of(_real(graph, expr, terms, _words(graph, terms)), dtype)
    if not isinstance(expr, int):
        moves = expr[0] == "where" and all(isinstance(argument, int) for argument in expr[2:])
        return max(result_range(each, terms, compute, dtype) for each in expr[2:]) if moves else Range.BITS
    if (source := terms[expr].dtype) is not None:
        return terms[expr].values if source.kind == "float" else Range.BITS
    number = nans.constant(graph.word(terms[expr].word))
    if number.flaw is None:
        return range_up_to(number.bound)
    return Range.ANY if terms[expr].word == nans.NAN else Range.BITS


def _words(graph: WordGraph, terms: Sequence[FormulaOperand]) -> list[Word]:
    words, inputs = [], map(graph.input, itertools.count())
    for term in terms:
        if term.dtype is None:
            words.append(graph.word(term.word))
        else:
            words.append(alu("add", next(inputs), term.word) if term.word else next(inputs))
    return words


def _real(graph: WordGraph, expr: Expr, terms: Sequence[FormulaOperand], words: Sequence[Word]) -> nans.Real:
    reals = [
        nans.constant(word) if term.dtype is None else nans.widened(word, term.dtype, term.values)
        for word, term in zip(words, terms, strict=True)
    ]
    return _evaluate(expr, nans.FUNCTIONS, reals, lambda value: nans.constant(graph.word(float(value))))


_FIRST, _SECOND, _THIRD = map(WordGraph().input, range(3))
SAME = VectorFormula(_FIRST)
MASKED = VectorFormula(_FIRST & _SECOND)
MERGED = VectorFormula(select(_THIRD, _FIRST, _SECOND))
WITH_ONE_NAN = VectorFormula(nans.widened(_FIRST, float32, Range.BITS).value)
UPPER_HALF, LOWER_HALF = VectorFormula(_FIRST & 0xFFFF0000), VectorFormula(_FIRST << 16)
BOTH_HALVES = VectorFormula((_FIRST & 0xFFFF0000) | (_SECOND >> 16))


@functools.cache
def padded_with(value: float) -> VectorFormula:
    """Of words and a mask."""
    words, mask = map(WordGraph().input, range(2))
    return VectorFormula(select(mask, words, value))


@functools.lru_cache(maxsize=1024, typed=True)
def filled_with(value: float) -> VectorFormula:
    """A single, or for an int those bits."""
    return VectorFormula(WordGraph().word(value))
