"""Exact integer functions on tiles.

Only an instruction on two tiles of 32-bit integers, or a bit operator, is exact. One that takes a number goes through
float32, which holds integers up to 2**24.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import kernellang.language as nl

Tile = Any

_WORDS = (nl.int32, nl.uint32)
_EXACT_IN_FLOAT = 1 << 24


def is_tile(operand: Any) -> bool:
    return not isinstance(operand, bool | int | float)


def shape_of(*operands: Any) -> Any:
    return next(each.shape for each in operands if is_tile(each))


def words(operands: Sequence[Any], dtype: Any) -> list[Tile]:
    """Tiles and numbers as tiles of the 32-bit type that holds `dtype`."""
    word = dtype if dtype in _WORDS else nl.int32
    shape = shape_of(*operands)
    return [cast(each, word) if is_tile(each) else nl.full(shape, int(each), word) for each in operands]


def wrapped(x: Tile, dtype: Any) -> Tile:
    """The low bits of a tile of words. A plain conversion would saturate."""
    if x.dtype == dtype:
        return x
    if dtype in _WORDS:
        return nl.bitwise_or(x, 0, dtype=dtype)
    half = 1 << 8 * dtype.itemsize - 1
    low = nl.bitwise_and(x, 2 * half - 1)
    return nl.copy(low, dtype=dtype) if dtype.startswith("u") else nl.subtract(nl.bitwise_xor(low, half), half, dtype)


def cast(x: Tile, dtype: Any) -> Tile:
    """Floats round toward zero, and integers wrap."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "bool":
        return nl.copy(x, dtype=dtype)
    if x.dtype.kind == "float":
        x = nl.trunc(x, dtype=nl.uint32 if dtype == nl.uint32 else nl.int32)
    elif x.dtype not in _WORDS:
        x = nl.copy(x, dtype=nl.int32)
    return wrapped(x, dtype)


def compare(relation: Callable[..., Tile], x: Any, y: Any) -> Tile:
    tiles = [each for each in (x, y) if is_tile(each)]
    # Rounding keeps the order, so it cannot carry an integer past a number that float32 holds with its neighbours.
    small = any(not is_tile(each) and abs(each) < _EXACT_IN_FLOAT for each in (x, y))
    if small or any(tile.dtype not in _WORDS for tile in tiles):
        return relation(x, y, dtype=nl.bool_)
    return nl.copy(relation(*words((x, y), tiles[0].dtype)), dtype=nl.bool_)


def negative(x: Tile) -> Tile:
    return nl.subtract(nl.zeros_like(x), x)


def relu(x: Tile) -> Tile:
    return nl.maximum(x, nl.zeros_like(x))


def _sign_bits(x: Tile) -> Tile:
    """All ones where x is negative, else zero."""
    return nl.zeros_like(x) if x.dtype == nl.uint32 else negative(nl.right_shift(x, 31))


def _negated_by(x: Tile, sign_bits: Tile) -> Tile:
    return nl.subtract(nl.bitwise_xor(x, sign_bits), sign_bits)


def magnitude(x: Tile) -> Tile:
    return _negated_by(x, _sign_bits(x))


def right_shift(x: Tile, places: Tile) -> Tile:
    sign = _sign_bits(x)
    return nl.bitwise_xor(nl.right_shift(nl.bitwise_xor(x, sign), places), sign)


def _divide_magnitudes(x: Tile, y: Tile) -> tuple[Tile, Tile]:
    """Quotient and remainder. A float estimate, never too large, gives 19 bits a round, and at last misses by 1."""
    left, divisor = (wrapped(magnitude(each), nl.uint32) for each in (x, y))
    inverse = nl.multiply(nl.reciprocal(nl.maximum(divisor, 1, dtype=nl.float32)), 1 - 2**-20)
    quotient = nl.zeros_like(left)
    for last in (False, False, True):
        part = nl.less_equal(divisor, left) if last else nl.floor(nl.multiply(left, inverse), dtype=nl.uint32)
        quotient, left = nl.add(quotient, part), nl.subtract(left, nl.multiply(part, divisor))
    return wrapped(quotient, x.dtype), wrapped(left, x.dtype)


def divide(x: Tile, y: Tile) -> Tile:
    return _negated_by(_divide_magnitudes(x, y)[0], _sign_bits(nl.bitwise_xor(x, y)))


def fmod(x: Tile, y: Tile) -> Tile:
    return _negated_by(_divide_magnitudes(x, y)[1], _sign_bits(x))


def mod(x: Tile, y: Tile) -> Tile:
    left = fmod(x, y)
    wrong_sign = nl.less(nl.multiply(nl.sign(left, dtype=nl.float32), y), 0, dtype=nl.bool_)
    return nl.where(wrong_sign, nl.add(left, y), left)


def power(x: Tile, y: Tile) -> Tile:
    """By squaring. A negative exponent gives 0 but for a base of 1 or -1, as the true power rounds."""
    result, square = nl.full(x.shape, 1, x.dtype), x
    for place in range(31):
        result = nl.where(nl.bitwise_and(y, 1 << place), nl.multiply(result, square), result)
        square = nl.multiply(square, square)
    fraction = nl.logical_and(nl.less(y, 0, dtype=nl.bool_), nl.not_equal(nl.abs(x), 1, dtype=nl.bool_))
    return nl.where(fraction, 0, result)
