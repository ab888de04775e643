"""The compiled loops for halves, which carry every large matmul.

They keep to 32-bit lanes, for twice the vector width: numba widens integers to 64 bits wherever no cast stops it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32, int32

from backends.spatial.execution.bus import Array
from backends.spatial.execution.kernels import Integer, compiled

EXTENSION = 6
"""In half-precision block float, an element with exponent field 0 uses the block's exponent less this."""
_PADDING = 16
"""Unused elements after each row of mantissas. Rows a power of two apart would evict each other from the cache."""


@compiled
def widen(words: Array) -> Array:
    """`[rows, n]` words of two halves to `[rows, 2, n]` singles."""
    result = np.empty((words.shape[0], 2, words.shape[1]), np.uint32)
    for row in range(words.shape[0]):
        for index in range(words.shape[1]):
            result[row, 0, index] = _as_single(int32(words[row, index] >> 16))
            result[row, 1, index] = _as_single(int32(words[row, index] & 0xFFFF))
    return result


@compiled
def _as_single(half: Integer) -> Any:
    exponent = int32(half & 0x7E00)
    finite = int32(((half & 0x7FFF) << 14) + ((127 - 31) << 23))
    magnitude = int32(0x7F800000) if exponent == 0x7E00 else finite if exponent != 0 else int32(0)
    return int32(((half & 0x8000) << 16) | magnitude)


@compiled
def _needed_exponent(half: Integer, carry: Integer) -> Any:
    """The element's exponent field, plus one if rounding will take it to the next power of two."""
    return int32(int32((half & 0x7FFF) + carry) >> 9) if int32(half & 0x7E00) != 0 else int32(-64)


@compiled
def _in_block(half: Integer, shared: Integer, carry: Integer, extends_from: Integer, extends: bool) -> Any:
    exponent = int32((half >> 9) & 63)
    extended = extends & (int32(shared - _needed_exponent(half, carry)) >= extends_from)
    power = int32(exponent - shared + (int32(127 + 8 + EXTENSION) if extended else int32(127 + 8)))
    scaled = int32((power << 23) | ((half & 511) << 14)).view(float32)
    # Adding 2**23 rounds to nearest even, and leaves the integer in the low bits.
    digits = int32(float32(scaled + float32(2**23)).view(int32) & 511) if exponent != 0 else int32(0)
    field = int32(0) if extended | (extends & (digits == 0)) else shared
    return int32((half & 0x8000) | (int32(0x7E00) if shared >= 63 else int32((field << 9) | digits)))


@compiled
def to_block_float(words: Array, unused: int, extends: bool) -> Array:
    """Convert `[blocks, 8 words, n]`. The highest `unused` mantissa bits come out zero, by a larger exponent."""
    blocks, count, length = words.shape
    carry, extends_from = int32(1 << unused), int32(EXTENSION + unused)
    result = np.empty_like(words)
    for block in range(blocks):
        common = np.zeros(length, int32)
        for word in range(count):
            for index in range(length):
                bits = int32(words[block, word, index])
                needed = max(_needed_exponent(int32(bits >> 16), carry), _needed_exponent(bits, carry))
                common[index] = max(common[index], int32(needed + unused))
        for word in range(count):
            for index in range(length):
                bits, shared = int32(words[block, word, index]), common[index]
                first = _in_block(int32(bits >> 16), shared, carry, extends_from, extends)
                result[block, word, index] = (first << 16) | _in_block(bits, shared, carry, extends_from, extends)
    return result


@compiled
def _digits(half: Integer) -> Any:
    value = float32(int32(half & 511)) * (float32(1) if int32(half & 0x7E00) != 0 else float32(2.0**-EXTENSION))
    return -value if int32(half & 0x8000) != 0 else value


@compiled
def read_block_float(words: Array) -> Any:
    """For `[blocks, 8 words, n]`: the signed mantissas, each block's highest and lowest exponent field other than 0,
    and whether any element is extended."""
    blocks, count, length = words.shape
    digits = np.empty((blocks, 2 * count, length + _PADDING), float32)
    highest, lowest = np.zeros((blocks, length), int32), np.full((blocks, length), 63, int32)
    extended = np.zeros(length, int32)
    for block in range(blocks):
        for word in range(count):
            for index in range(length):
                bits = int32(words[block, word, index])
                digits[block, 2 * word, index] = _digits(int32(bits >> 16))
                digits[block, 2 * word + 1, index] = _digits(bits)
            for index in range(length):
                bits = int32(words[block, word, index])
                first, second = int32((bits >> 25) & 63), int32((bits >> 9) & 63)
                highest[block, index] = max(highest[block, index], first, second)
                least = min(first if first != 0 else int32(63), second if second != 0 else int32(63))
                lowest[block, index] = min(lowest[block, index], least)
                extended[index] |= bits & (int32(0 if first != 0 else 511 << 16) | int32(0 if second != 0 else 511))
    return digits, highest, lowest, extended.max() != 0


@compiled
def product_in_singles(
    matrix: Array, row_exponents: Array, vectors: Array, vector_exponents: Array, addend: Array
) -> Array:
    """A matrix product with no extended element, to `[cycles, rows, n]` singles.

    Sixteen products of 9 bits by 9 sum exactly in a float32, and their scale cannot leave its range, so the only
    rounding is that of the last addition.
    """
    cycles, rows, length = addend.shape
    result = np.empty(addend.shape, np.uint32)
    dots = np.empty(length, float32)
    for row in range(rows):
        for cycle in range(cycles):
            for index in range(length):
                total = float32(0)
                for term in range(16):
                    total += matrix[row, term, index] * vectors[cycle, term, index]
                dots[index] = total
            for index in range(length):
                first, second = row_exponents[row, index], vector_exponents[cycle, index]
                third = int32(addend[cycle, row, index])
                nonzero, exponent = (first != 0) & (second != 0), int32(third & 0x7F800000)
                unit = int32((first + second + 127 - 2 * (31 + 8)) << 23) if nonzero else int32(0)
                added = int32(0) if exponent == 0 else int32(third & -0x800000) if exponent == 0x7F800000 else third
                bits = float32(dots[index] * int32(unit).view(float32) + int32(added).view(float32)).view(int32)
                result[cycle, row, index] = int32(0x7F800000) if nonzero & ((first == 63) | (second == 63)) else bits
    return result
