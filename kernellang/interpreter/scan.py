"""The scan along a row. Each step needs the one before, which NumPy cannot vectorise, so this loop is compiled."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from kernellang.native import njit

# A function's place in this list is its number in `_apply`.
OPERATORS = (
    "add", "multiply", "subtract", "maximum", "minimum", "equal", "not_equal", "less", "less_equal", "greater",
    "greater_equal", "logical_and", "logical_or", "logical_xor", "abs_max", "abs_min", "power", "divide", "fmod", "mod",
)  # fmt: skip


@njit(error_model="numpy", inline="always")
def _apply(operator: int, left: Any, right: Any) -> Any:
    if operator == 0:
        return left + right
    if operator == 1:
        return left * right
    return _apply_rare(operator, left, right)


@njit(error_model="numpy")
def _apply_rare(operator: int, left: Any, right: Any) -> Any:
    if operator < 5:
        return left - right if operator == 2 else np.maximum(left, right) if operator == 3 else np.minimum(left, right)
    if operator < 11:
        truths = (left == right, left != right, left < right, left <= right, left > right, left >= right)
        return np.float32(truths[operator - 5])
    if operator < 14:
        count = (left != 0) + (right != 0)
        return np.float32((count == 2, count > 0, count == 1)[operator - 11])
    if operator < 16:
        return left if (abs(left) > abs(right) if operator == 14 else abs(left) < abs(right)) else right
    if operator < 18:
        return np.power(left, right) if operator == 16 else left / right
    return np.fmod(left, right) if operator == 18 else np.mod(left, right)


_READ = numba.types.Array(numba.float32, 2, "A", readonly=True)
_SIGNATURE = (numba.float32[:, :], _READ, _READ, _READ, numba.int64, numba.int64, numba.boolean, numba.boolean)


def _scan(
    out: Any, first: Any, second: Any, initial: Any, inner: int, outer: int, reverse_inner: bool, reverse_outer: bool
) -> None:
    for row in range(out.shape[0]):
        state = initial[row, 0]
        for column in range(out.shape[1]):
            given, added = first[row, column], second[row, column]
            state = _apply(inner, state, given) if reverse_inner else _apply(inner, given, state)
            state = _apply(outer, added, state) if reverse_outer else _apply(outer, state, added)
            out[row, column] = state


scan = njit(_SIGNATURE, nogil=True)(_scan)
scan_any_type = njit(nogil=True)(_scan)  # compiled at its first call, which few processes make
