"""The compiled loops of the chip's arithmetic. They share one file because numba's cache watches only that file.

Sums are formed in float64 and rounded to odd, after which one more rounding to single or half is the correct one.
Every loop is free of branches that the compiler cannot turn into selects, so that it runs as vector code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from backends.spatial.execution.bus import Array

Function = TypeVar("Function", bound=Callable[..., Any])

Integer = Any
"""Inside compiled code, Python's integers and NumPy's are the same machine words."""

EXTENSION = 6
"""In half-precision block float, an element with exponent field 0 uses the block's exponent less this."""


def _compiled(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


@_compiled
def _power_of_two(exponent: Integer) -> Any:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@_compiled
def _single(bits: Integer) -> Any:
    """A single's value. Callers treat infinity apart."""
    return np.float64(np.uint32(bits if bits & 0x7F800000 else 0).view(np.float32))


@_compiled
def _cut(addend: float, lowest: Integer) -> Any:
    """The addend as an adder whose lowest digit is `2**lowest` takes it: jammed into that digit, or dropped."""
    digits = abs(addend) * _power_of_two(-lowest)
    kept = digits if np.floor(digits) == digits else 2.0 * np.floor(0.5 * digits) + 1.0
    return np.copysign(kept * _power_of_two(lowest) if digits >= 0.5 else 0.0, addend)


@_compiled
def _rounded_sum(first: float, second: float, exponent_bits: int, mantissa_bits: int) -> Any:
    total = first + second
    part = total - first
    error = (first - (total - part)) + (second - part)
    magnitude = np.float64(total).view(np.int64) & 0x7FFFFFFFFFFFFFFF
    magnitude = (magnitude - (1 if error * total < 0 else 0)) | (1 if error != 0 else 0)
    shift = 52 - mantissa_bits
    bits = (magnitude + (1 << (shift - 1)) - 1 + ((magnitude >> shift) & 1)) >> shift
    bits -= (1024 - (1 << (exponent_bits - 1))) << mantissa_bits
    sign = 1 << (exponent_bits + mantissa_bits) if total < 0 else 0
    bounded: Integer = min(bits, ((1 << exponent_bits) - 1) << mantissa_bits)
    return bounded | sign if bits >= 1 << mantissa_bits else 0


@_compiled
def _infinity(negative: bool, exponent_bits: int, mantissa_bits: int) -> Any:
    return (((1 << exponent_bits) - 1) | (1 << exponent_bits if negative else 0)) << mantissa_bits


@_compiled
def multiply_add(left: Array, right: Array, addend: Array, cuts: bool, exponent_bits: int, mantissa_bits: int) -> Array:
    """Vectors of singles to `left * right + addend`, rounded once to the given format."""
    result = np.empty(left.size, np.uint32)
    for index in range(left.size):
        first, second, third = np.int64(left[index]), np.int64(right[index]), np.int64(addend[index])
        first_exponent, second_exponent = (first >> 23) & 255, (second >> 23) & 255
        negative = (first ^ second) >> 31 != 0
        nonzero = (first_exponent != 0) & (second_exponent != 0)
        # The multiplier skips the product of the lowest five bits, and puts 2**8 of their units in its place.
        skipped = np.int32(first & 31) * np.int32(second & 31)
        correction = np.float64(np.int32(256 - skipped if nonzero & (skipped != 0) else 0))
        correction *= _power_of_two(first_exponent + second_exponent - 300)
        product = _single(first) * _single(second) + (-correction if negative else correction)
        lowest = first_exponent + second_exponent - 295 if cuts & nonzero else -300
        bits = _rounded_sum(product, _cut(_single(third), lowest), exponent_bits, mantissa_bits)
        product_infinite = nonzero & ((first_exponent == 255) | (second_exponent == 255))
        addend_infinite = (third >> 23) & 255 == 255
        both_negative = (negative | (not product_infinite)) & ((third >> 31 != 0) | (not addend_infinite))
        infinity = _infinity(both_negative, exponent_bits, mantissa_bits)
        result[index] = infinity if product_infinite | addend_infinite else bits
    return result


@_compiled
def widen_halves(words: Array) -> Array:
    """`[rows, n]` words of two halves to `[rows, 2, n]` singles."""
    result = np.empty((words.shape[0], 2, words.shape[1]), np.uint32)
    for row in range(words.shape[0]):
        for position in range(2):
            for index in range(words.shape[1]):
                half = np.int64(words[row, index]) >> (16 - 16 * position)
                exponent = (half >> 9) & 63
                magnitude = 0x7F800000 if exponent == 63 else ((half & 0x7FFF) << 14) + ((127 - 31) << 23)
                result[row, position, index] = ((half & 0x8000) << 16) | (magnitude if exponent != 0 else 0)
    return result


@_compiled
def _shift_rounding(value: Integer, shift: Integer) -> Any:
    """`value / 2**shift` to nearest even, for a value below `2**60`."""
    bounded = min(shift, 61) + 1
    return (2 * value + (1 << (bounded - 1)) - 1 + ((value >> (bounded - 1)) & 1)) >> bounded


@_compiled
def to_block_float(
    words: Array, per_word: int, exponent_bits: int, mantissa_bits: int, kept: int, small: bool
) -> Array:
    """Convert `[blocks, words, n]`, each word holding `per_word` elements. `small` lets elements use the extension."""
    blocks, count, length = words.shape
    width, top, hidden = 1 + exponent_bits + mantissa_bits, (1 << exponent_bits) - 1, 1 << mantissa_bits
    unused = mantissa_bits - kept
    # Halves give up mantissa bits at the top, by a larger exponent; pseudo-singles give them up at the bottom.
    raised = unused if per_word == 2 else 0
    result = np.zeros_like(words)
    for block in range(blocks):
        common = np.zeros(length, np.int64)
        for element in range(count * per_word):
            source, offset = words[block, element // per_word], element % per_word * width
            for index in range(length):
                magnitude = (np.int64(source[index]) >> offset) & ((1 << (width - 1)) - 1)
                carried = (magnitude + (1 << unused)) >> mantissa_bits
                common[index] = max(common[index], carried + raised if magnitude >= hidden else 0)
        for element in range(count * per_word):
            source, offset = words[block, element // per_word], element % per_word * width
            target = result[block, element // per_word]
            for index in range(length):
                bits, shared = np.int64(source[index]) >> offset, common[index]
                exponent, mantissa = (bits >> mantissa_bits) & top, bits & (hidden - 1)
                carried = exponent + ((mantissa + (1 << unused)) >> mantissa_bits)
                extended = small & (shared - carried >= EXTENSION + raised)
                shift = shared - exponent + 1 + unused - raised - (EXTENSION if extended else 0)
                digits = _shift_rounding(mantissa | hidden, max(shift, 0)) << (unused - raised) if exponent != 0 else 0
                field = 0 if extended | (small & (digits == 0)) else shared
                packed = top << mantissa_bits if shared >= top else (field << mantissa_bits) | digits
                target[index] = np.int64(target[index]) | ((packed | (bits & (1 << (width - 1)))) << offset)
    return result


@_compiled
def _read_block_float(words: Array, per_word: int, exponent_bits: int, mantissa_bits: int, ignored: int) -> Any:
    blocks, count, length = words.shape
    width, top = 1 + exponent_bits + mantissa_bits, (1 << exponent_bits) - 1
    digits = np.empty((blocks, count * per_word, length), np.float32)
    highest = np.zeros((blocks, length), np.int32)
    lowest = np.full((blocks, length), top, np.int32)
    extended = np.int32(0)
    for block in range(blocks):
        high, low = highest[block], lowest[block]
        for element in range(count * per_word):
            source, offset = words[block, element // per_word], np.uint32(element % per_word * width) & 31
            target = digits[block, element]
            for index in range(length):
                bits = np.uint32(source[index] >> offset)
                exponent = np.int32((bits >> (mantissa_bits & 31)) & top)
                mantissa = np.int32(bits & ((1 << mantissa_bits) - (1 << ignored)))
                small = (per_word == 2) & (exponent == 0)
                high[index] = max(high[index], exponent)
                low[index] = min(low[index], np.int32(top) if small else exponent)
                extended |= mantissa if small else np.int32(0)
                value = np.float32(mantissa) * (np.float32(2.0**-EXTENSION) if small else np.float32(1))
                target[index] = -value if np.uint32(bits & (1 << (width - 1))) != 0 else value
    return digits, highest, lowest, extended


def read_block_float(
    words: Array, per_word: int, exponent_bits: int, mantissa_bits: int, ignored: int
) -> tuple[Array, Array, Array, bool]:
    """For `[blocks, words, n]`: the signed mantissas, each block's exponent field, whether its elements disagree on
    that, and whether any element is extended."""
    digits, highest, lowest, extended = _read_block_float(words, per_word, exponent_bits, mantissa_bits, ignored)
    return digits, highest, lowest < highest, bool(extended)


@_compiled
def dot_products(matrix: Array, vectors: Array) -> Array:
    """`[rows, terms, n]` and `[cycles, terms, n]` to `[cycles, rows, n]`. The caller picks a type that is exact."""
    rows, terms, length = matrix.shape
    result = np.zeros((vectors.shape[0], rows, length), matrix.dtype)
    for row in range(rows):
        for cycle in range(vectors.shape[0]):
            total, left, right = result[cycle, row], matrix[row], vectors[cycle]
            for term in range(0, terms, 4):
                for index in range(length):
                    total[index] += (
                        left[term, index] * right[term, index] + left[term + 1, index] * right[term + 1, index]
                    ) + (
                        left[term + 2, index] * right[term + 2, index] + left[term + 3, index] * right[term + 3, index]
                    )
    return result


@_compiled
def accumulate(
    dots: Array,
    row_exponents: Array,
    vector_exponents: Array,
    addend: Array,
    top: int,
    scale: int,
    lowest: int,
    exponent_bits: int,
    mantissa_bits: int,
) -> Array:
    """Scale `[cycles, rows, n]` dot products by their blocks' exponents and `2**scale`, add singles and round.

    `top` is the exponent field of infinity, and the adder's lowest digit is `2**lowest` in the units of `dots`.
    """
    cycles, rows, length = dots.shape
    result = np.empty(dots.shape, np.uint32)
    for cycle in range(cycles):
        for row in range(rows):
            for index in range(length):
                first, second = np.int64(row_exponents[row, index]), np.int64(vector_exponents[cycle, index])
                third = np.int64(addend[cycle, row, index])
                nonzero = (first != 0) & (second != 0)
                unit = first + second + scale
                product = dots[cycle, row, index] * (_power_of_two(unit) if nonzero else 0.0)
                added = _cut(_single(third), unit + lowest if nonzero else -300)
                bits = _rounded_sum(product, added, exponent_bits, mantissa_bits)
                # An infinite block has no sign of its own: the product is +infinity, whatever is added.
                block_infinite = nonzero & ((first == top) | (second == top))
                infinity = _infinity((third >> 31 != 0) & (not block_infinite), exponent_bits, mantissa_bits)
                result[cycle, row, index] = infinity if block_infinite | ((third >> 23) & 255 == 255) else bits
    return result


@_compiled
def tree_add(terms: Array, exponent_bits: int, mantissa_bits: int, out_exponent_bits: int, out_bits: int) -> Array:
    """One stage of a tree addition over int64 `[terms, n]`: align with three guard bits, round, add and round."""
    count, length = terms.shape
    top, hidden, sign = (1 << exponent_bits) - 1, 1 << mantissa_bits, 1 << (exponent_bits + mantissa_bits)
    largest, total = np.zeros(length, np.int64), np.zeros(length, np.int64)
    positive_infinities = np.zeros(length, np.int64)
    for term in range(count):
        for index in range(length):
            largest[index] = max(largest[index], (terms[term, index] >> mantissa_bits) & top)
    for term in range(count):
        for index in range(length):
            bits = terms[term, index]
            exponent = (bits >> mantissa_bits) & top
            digits = ((bits & (hidden - 1)) | hidden) << 3 if exponent != 0 else 0
            aligned = _shift_rounding(digits, largest[index] - exponent)
            total[index] += -aligned if bits & sign else aligned
            positive_infinities[index] += 1 if (exponent == top) & (bits & sign == 0) else 0
    rebias = (1 << (out_exponent_bits - 1)) - (1 << (exponent_bits - 1))
    for index in range(length):
        magnitude = abs(total[index])
        leading = (np.float64(magnitude | 1).view(np.int64) >> 52) - 1023
        leading -= 1 if magnitude >> leading == 0 else 0
        excess = leading - out_bits
        digits = _shift_rounding(magnitude, excess) if excess > 0 else magnitude << -excess
        field = largest[index] + rebias + leading - mantissa_bits - 3 + (digits >> (out_bits + 1))
        if largest[index] == top:
            total[index] = _infinity(positive_infinities[index] == 0, out_exponent_bits, out_bits)
        elif magnitude == 0 or field <= 0:
            total[index] = 0
        elif field >= (1 << out_exponent_bits) - 1:
            total[index] = _infinity(total[index] < 0, out_exponent_bits, out_bits)
        else:
            negative = 1 << (out_exponent_bits + out_bits) if total[index] < 0 else 0
            total[index] = negative | (field << out_bits) | (digits & ((1 << out_bits) - 1))
    return total
