"""Rows of any length, for kernels that pass over them more than once: first for statistics, then for the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor
from stdlib_kernels.tiling import WIDTH, boxes
from stdlib_kernels.transfers import load

RESIDENT = 8 * WIDTH
"""The longest row that stays in SBUF from pass to pass. A longer one is loaded again."""


class Rows:
    """At most 128 rows, each the last `columns` axes of `block`. Iterating gives each piece's key and float32 tile."""

    def __init__(self, block: Tensor, columns: int = 1) -> None:
        shape = block.shape[block.ndim - columns :]
        self.length = math.prod(shape)
        self.keys = [(..., *box) for box in boxes(shape, WIDTH)]

        def piece(number: int) -> Tensor:
            return load(block[self.keys[number]], nl.float32, columns)

        self._piece: Callable[[int], Tensor] = functools.cache(piece) if self.length <= RESIDENT else piece

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        return ((key, self._piece(number)) for number, key in enumerate(self.keys))

    def fold(self, op: Any, column_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Combines a column from each piece."""
        total: Tensor = functools.reduce(op, (column_of(tile) for _, tile in self))
        return total

    def negated_mean(self) -> Tensor:
        return nl.multiply(self.fold(nl.add, lambda tile: nl.sum(tile, axis=1)), -1 / self.length)

    def negated_maximum(self) -> Tensor:
        return nl.negative(self.fold(nl.maximum, lambda tile: nl.max(tile, axis=1)))

    def sum_of(self, function: Any, shift: Tensor | None) -> Tensor:
        """The sum of `function(row + shift)`."""
        return self.fold(nl.add, lambda tile: apply_and_sum(function, tile, shift)[1])


def apply_and_sum(function: Any, tile: Tensor, shift: Tensor | None, dtype: Any = nl.float32) -> tuple[Tensor, Tensor]:
    """`function(tile + shift)` and the sum of each of its rows, in one instruction."""
    values, sums = nl.ndarray(tile.shape, dtype), nl.ndarray((tile.shape[0], 1), nl.float32)
    nisa.activation_reduce(values, function, tile, nl.add, sums, bias=shift)
    return values, sums


def shifted(tile: Tensor, shift: Tensor, op: Any, column: Tensor) -> Tensor:
    """`op(tile + shift, column)`, in one instruction."""
    result = nl.ndarray(tile.shape, nl.float32)
    nisa.tensor_scalar(result, tile, nl.add, shift, op1=op, operand1=column)
    return result
