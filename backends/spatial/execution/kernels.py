"""The compiled loops of the chip's arithmetic. Loops that call each other share a file: numba's cache watches one.

Sums are formed in float64 and rounded to odd, after which one more rounding to single or half is the correct one.
Every loop is free of branches that the compiler cannot turn into selects, so that it runs as vector code.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from backends.spatial.execution.bus import Array
from kernellang.native import Function, njit

Integer = Any
"""Inside compiled code, Python's integers and NumPy's are the same machine words."""


def compiled(function: Function) -> Function:
    return njit(error_model="numpy")(function)


@compiled
def _power_of_two(exponent: Integer) -> Any:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@compiled
def _single(bits: Integer) -> Any:
    """A single's value. Callers treat infinity apart."""
    return np.float64(np.uint32(bits if bits & 0x7F800000 else 0).view(np.float32))


@compiled
def _cut(addend: float, lowest: Integer) -> Any:
    """The addend as an adder whose lowest digit is `2**lowest` takes it: jammed into that digit, or dropped."""
    digits = abs(addend) * _power_of_two(-lowest)
    kept = digits if np.floor(digits) == digits else 2.0 * np.floor(0.5 * digits) + 1.0
    return np.copysign(kept * _power_of_two(lowest) if digits >= 0.5 else 0.0, addend)


@compiled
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


@compiled
def _infinity(negative: bool, exponent_bits: int, mantissa_bits: int) -> Any:
    return (((1 << exponent_bits) - 1) | (1 << exponent_bits if negative else 0)) << mantissa_bits


@compiled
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
        product = _single(first) * _single(second) + (-correction if negative else correction) if nonzero else 0.0
        lowest = first_exponent + second_exponent - 295 if cuts & nonzero else -300
        bits = _rounded_sum(product, _cut(_single(third), lowest), exponent_bits, mantissa_bits)
        product_infinite = nonzero & ((first_exponent == 255) | (second_exponent == 255))
        addend_infinite = (third >> 23) & 255 == 255
        both_negative = (negative | (not product_infinite)) & ((third >> 31 != 0) | (not addend_infinite))
        infinity = _infinity(both_negative, exponent_bits, mantissa_bits)
        result[index] = infinity if product_infinite | addend_infinite else bits
    return result


@compiled
def _shift_rounding(value: Integer, shift: Integer) -> Any:
    """`value / 2**shift` to nearest even, for a value below `2**60`."""
    bounded = min(shift, 61) + 1
    return (2 * value + (1 << (bounded - 1)) - 1 + ((value >> (bounded - 1)) & 1)) >> bounded


@compiled
def to_block_float(elements: Array, exponent_bits: int, mantissa_bits: int, unused: int) -> Array:
    """Convert `[blocks, elements, n]` singles or doubles. The lowest `unused` mantissa bits come out zero."""
    blocks, count, length = elements.shape
    top, hidden, sign = (1 << exponent_bits) - 1, 1 << mantissa_bits, 1 << (exponent_bits + mantissa_bits)
    result = np.empty_like(elements)
    for block in range(blocks):
        common = np.zeros(length, np.int64)
        for element in range(count):
            for index in range(length):
                magnitude = np.int64(elements[block, element, index]) & (sign - 1)
                # The block's exponent is one higher if the largest element will round up to the next power of two.
                carried = (np.minimum(magnitude, top << mantissa_bits) + (1 << unused)) >> mantissa_bits
                common[index] = max(common[index], carried if magnitude >= hidden else 0)
        for element in range(count):
            for index in range(length):
                bits, shared = np.int64(elements[block, element, index]), common[index]
                exponent = (bits >> mantissa_bits) & top
                digits = _shift_rounding((bits & (hidden - 1)) | hidden, shared - exponent + 1 + unused) << unused
                mantissa = digits if (exponent != 0) & (shared != top) else 0
                result[block, element, index] = (bits & sign) | (shared << mantissa_bits) | mantissa
    return result


@compiled
def read_block_float(words: Array, ignored: int) -> Any:
    """For `[blocks, elements, n]` singles: the signed mantissas, and each block's highest and lowest exponent field."""
    blocks, count, length = words.shape
    digits = np.empty(words.shape, np.float64)
    highest, lowest = np.zeros((blocks, length), np.int32), np.full((blocks, length), 255, np.int32)
    for block in range(blocks):
        for element in range(count):
            for index in range(length):
                bits = words[block, element, index]
                exponent, mantissa = np.int32((bits >> 23) & 255), np.int32(bits & (0x800000 - (1 << ignored)))
                highest[block, index] = max(highest[block, index], exponent)
                lowest[block, index] = min(lowest[block, index], exponent)
                digits[block, element, index] = np.int32(-mantissa if bits >> 31 else mantissa)
    return digits, highest, lowest


@compiled
def dot_products(matrix: Array, vectors: Array) -> Array:
    """`[rows, terms, n]` and `[cycles, terms, n]` to `[cycles, rows, n]`."""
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


@compiled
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


@compiled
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
