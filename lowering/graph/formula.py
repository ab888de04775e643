"""Fused element-wise steps, as the function on tiles that a library kernel is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import kernellang.language as nl
from kernellang.ir.dtypes import DType
from lowering.graph.scalars import SCALARS
from lowering.graph.values import Number

_FOLDS = {"sum": nl.sum, "mean": nl.mean, "prod": nl.prod, "max": nl.max, "min": nl.min}


@dataclass(frozen=True, eq=False)
class FormulaTerm:
    """With `column`, it is the same along each row, and is computed once for it."""

    column: bool


@dataclass(frozen=True, eq=False)
class Given(FormulaTerm):
    position: int


@dataclass(frozen=True, eq=False)
class Applied(FormulaTerm):
    function: str
    operands: tuple[FormulaTerm | Number, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Folded(FormulaTerm):
    op: str
    source: FormulaTerm


@dataclass(frozen=True, eq=False)
class Formula:
    """Each of `terms` uses only earlier ones, and the last is the result."""

    terms: Sequence[FormulaTerm]

    def __call__(self, *tiles: Any) -> Any:
        width = tiles[0].shape[1]
        made: dict[FormulaTerm, Any] = {}

        def operand(term: FormulaTerm, column: bool) -> Any:
            tile = made[term]
            if tile.dtype.kind == "float" and tile.dtype is not nl.float32:
                tile = made[term] = nl.copy(tile, dtype=nl.float32)
            return tile.broadcast(1, width) if term.column and not column else tile

        for term in self.terms:
            if isinstance(term, Given):
                made[term] = tiles[term.position][:, 0:1] if term.column else tiles[term.position]
            elif isinstance(term, Folded):
                made[term] = _FOLDS[term.op](operand(term.source, False), axis=1, keepdims=True)
            elif isinstance(term, Applied):
                operands = [
                    operand(each, term.column) if isinstance(each, FormulaTerm) else each for each in term.operands
                ]
                made[term] = SCALARS[term.function].on_tiles(*operands, dtype=term.dtype)
        return made[self.terms[-1]]

    def __str__(self) -> str:
        names = (term.function if isinstance(term, Applied) else getattr(term, "op", "") for term in self.terms)
        return " ".join(filter(None, names))
