"""Double-precision MAU arithmetic, in Python's integers: exact, and slow where the PEs' values differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from backends.spatial.execution.bus import Array
from backends.spatial.formats import DOUBLE, Format

_SKIPPED = 16
"""The multiplier leaves out the product of this many low bits of each mantissa."""
_HIDDEN = 1 << DOUBLE.mantissa_bits
_UNIT = -DOUBLE.bias - DOUBLE.mantissa_bits


def _product(left: int, right: int) -> int:
    skipped = (left % (1 << _SKIPPED)) * (right % (1 << _SKIPPED))
    return left * right - skipped + (1 << (2 * _SKIPPED - 2) if skipped else 0)


def _add(product: int, scale: int | None, addend: int, result: Format) -> int:
    """`product * 2**scale + addend`. The scale None means that nothing was multiplied."""
    sign, exponent, mantissa = DOUBLE.fields(addend)
    if exponent == DOUBLE.top_exponent:
        return result.infinity | (result.sign if sign < 0 else 0)
    digits = mantissa | _HIDDEN if exponent else 0
    if scale is None:
        return result.rounded(sign * digits, exponent + _UNIT)
    # The adder ends at the product's lowest digit. What lies below is jammed into that digit, or dropped.
    shift = scale + _SKIPPED - exponent - _UNIT
    if shift > 0:
        digits = (digits >> shift) | bool(digits % (1 << shift)) if digits >> (shift - 1) else 0
    return result.rounded(product + sign * (digits << (_SKIPPED + max(-shift, 0))), scale)


def multiply_add(values: Sequence[int], result: Format) -> int:
    """For the bits of `left`, `right` and `addend`."""
    (left_sign, left_exponent, left), (right_sign, right_exponent, right) = map(DOUBLE.fields, values[:2])
    addend, sign = values[2], left_sign * right_sign
    if not left_exponent or not right_exponent:
        return _add(0, None, addend, result)
    if DOUBLE.top_exponent in (left_exponent, right_exponent):
        negative = sign < 0 and DOUBLE.fields(addend)[:2] != (1, DOUBLE.top_exponent)
        return result.infinity | (result.sign if negative else 0)
    product = sign * _product(left | _HIDDEN, right | _HIDDEN)
    return _add(product, left_exponent + right_exponent + 2 * _UNIT, addend, result)


def dot_add(values: Sequence[int], result: Format) -> int:
    """For the bits of a block-float row of four, a block-float vector of four, and the addend."""
    row, vector = [DOUBLE.fields(bits) for bits in values[:4]], [DOUBLE.fields(bits) for bits in values[4:8]]
    exponents = (row[0][1], vector[0][1])
    if 0 in exponents:
        return _add(0, None, values[8], result)
    if DOUBLE.top_exponent in exponents:
        return result.infinity
    total = sum(left[0] * right[0] * _product(left[2], right[2]) for left, right in zip(row, vector, strict=True))
    # Block float has no hidden bit, so its unit is twice an ordinary float's.
    return _add(total, sum(exponents) + 2 * (_UNIT + 1), values[8], result)


def for_each(function: Callable[[Sequence[int], Format], int], inputs: Sequence[Array], result: Format) -> Array:
    """Apply a function across uint64 arrays, once for each distinct set of values."""
    stacked = np.stack(np.broadcast_arrays(*inputs), axis=-1)
    rows = list(map(tuple, stacked.reshape(-1, len(inputs)).tolist()))
    results = {row: function(row, result) for row in set(rows)}
    return np.array([results[row] for row in rows], np.uint64).reshape(stacked.shape[:-1])
