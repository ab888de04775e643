"""A matmul with the sums and roundings of Trainium3's tensor engine, for `bit_exact=True`.

Each partition gives one term: an exact product, or with two or four lanes their products added in pairs, each sum
rounded to 11 bits. A chain adds the terms of 32 partitions in order, and the chains are then added in pairs. These sums
round to 24 bits, and have no limit on the exponent. Only the total is a float32. All roundings are to nearest even.

With four lanes, each 32 partitions are two chains, which take groups of 8 partitions in turn.

Source: jiayi-wang98/MMA-Sim-TPU-Trainium@5269d137:src/mmasim/mmasim/accelerators/reference/trainium.py
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic, overload

from kernellang.interpreter.formats import Array
from kernellang.native import njit

_QUADRANT, _GROUP = 32, 8
_LANE_BITS, _SUM_BITS = 11, 24
# Between these, the last of a product's 48 bits is a normal float32, and so is the sum of 512 products.
_SMALLEST_PRODUCT, _LARGEST_PRODUCT = 2.0**-78, 2.0**118


@intrinsic  # type: ignore[untyped-decorator]
def _fused(context: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return addend(addend, addend, addend), generate


@intrinsic  # type: ignore[untyped-decorator]
def _rounded(context: Any, value: Any, bits: Any) -> Any:
    """A normal float32 or float64, to that many significant bits."""
    word, precision = (numba.uint32, 24) if value is numba.float32 else (numba.uint64, 53)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        one = context.get_constant(word, 1)
        pattern = builder.bitcast(arguments[0], one.type)
        dropped = builder.sub(context.get_constant(word, precision), arguments[1])
        below = builder.sub(builder.shl(one, dropped), one)
        is_odd = builder.and_(builder.lshr(pattern, dropped), one)
        lifted = builder.add(pattern, builder.add(builder.lshr(below, one), is_odd))
        return builder.bitcast(builder.and_(lifted, builder.not_(below)), arguments[0].type)

    return value(value, word), generate


def _added(total: Any, left: Any, right: Any) -> Any:
    """`total + left * right`, rounded once to 24 bits. It exists only in compiled code, for float32 and float64."""


@overload(_added)
def _added_by_type(total, left, right):  # type: ignore[no-untyped-def]
    def in_float64(total, left, right):  # type: ignore[no-untyped-def]
        # Rounding the float64 sum to odd keeps a second rounding from seeing a tie where there is none.
        term = left * right
        near = total + term
        part = near - total
        error = ((total - (near - part)) + (term - part)) * np.copysign(1.0, near)
        pattern = (np.float64(near).view(np.int64) - (error < 0)) | (abs(error) > 0)
        return _rounded(np.int64(pattern).view(np.float64), _SUM_BITS)

    return in_float64 if total is numba.float64 else lambda total, left, right: _fused(left, right, total)


@njit(inline="always")
def _in_lanes(left: Any, right: Any) -> Any:
    """Two terms of 11 bits or fewer, whose sum in either float type rounds to 11 bits as the exact one does."""
    return _rounded(left + right, _LANE_BITS)


@njit(nogil=True)
def _sum_in_chains(out: Any, stationary: Any, moving: Any, lanes: int) -> None:
    """The operands' rows are whole chains, one after another. A step takes four rows, so a sum is stored less often."""
    length, columns, one = _QUADRANT * min(lanes, 2), out.shape[1], stationary.dtype.type(1)
    chains = len(moving) // length
    sums = np.empty((chains, columns), stationary.dtype)
    for result in range(len(out)):
        sums[:] = 0
        for row in range(0, len(moving), 4):
            total = sums[row // length]
            a, b, c, d = stationary[row : row + 4, result]
            first, second, third, fourth = moving[row], moving[row + 1], moving[row + 2], moving[row + 3]
            if lanes == 1:
                for n in range(columns):
                    value = _added(_added(total[n], a, first[n]), b, second[n])
                    total[n] = _added(_added(value, c, third[n]), d, fourth[n])
            elif lanes == 2:
                for n in range(columns):
                    value = _added(total[n], _in_lanes(a * first[n], b * second[n]), one)
                    total[n] = _added(value, _in_lanes(c * third[n], d * fourth[n]), one)
            else:
                for n in range(columns):
                    low, high = _in_lanes(a * first[n], b * second[n]), _in_lanes(c * third[n], d * fourth[n])
                    total[n] = _added(total[n], _in_lanes(low, high), one)
        apart = 1
        while apart < chains:
            for chain in range(0, chains - apart, 2 * apart):
                total, other = sums[chain], sums[chain + apart]
                for column in range(columns):
                    total[column] = _added(total[column], other[column], one)
            apart *= 2
        for column in range(columns):
            out[result, column] = np.float32(sums[0, column]) + np.float32(0)  # which is never -0


@functools.lru_cache(maxsize=64)
def _rows_by_chain(depth: int, lanes: int) -> Array:
    """The rows of whole quadrants in the order in which they are summed. Those from `depth` on are padding."""
    rows = np.arange(depth + -depth % (_QUADRANT * lanes))
    return rows.reshape(-1, 2, 2, _GROUP * lanes).swapaxes(1, 2).ravel() if lanes == 4 else rows


def _in_chains(operand: Array, lanes: int, dtype: type) -> Array:
    rows = _rows_by_chain(len(operand), lanes)
    if len(rows) > len(operand):
        operand = np.concatenate([operand, np.zeros((len(rows) - len(operand), operand.shape[1]), operand.dtype)])
    return np.require(operand[rows] if lanes == 4 else operand, dtype, ["C", "W"])


def _extremes(operand: Array) -> tuple[float, float]:
    """The smallest magnitude other than zero, and the largest."""
    sizes = np.abs(operand)
    smallest = sizes.min(initial=np.inf) or sizes.min(initial=np.inf, where=sizes > 0)
    return float(smallest), float(sizes.max(initial=0))


def _suit_float32(stationary: Array, moving: Array) -> bool:
    """Whether the operands and all sums stay in float32's range, where its faster arithmetic is the chip's."""
    (low, high), (other_low, other_high) = _extremes(stationary), _extremes(moving)
    are_float32 = max(high, other_high) < 2.0**128
    return are_float32 and low * other_low >= _SMALLEST_PRODUCT and high * other_high <= _LARGEST_PRODUCT


def multiply(out: Array, stationary: Array, moving: Array, lanes: int, start: Array | None = None) -> None:
    """`out = start + stationary.T @ moving`. An operand is float32, or float64 if an MX scale may take it beyond."""
    dtype = np.float32 if _suit_float32(stationary, moving) else np.float64
    is_tall = out.shape[0] > out.shape[1]  # the compiled loop is vectorised along the rows of its result
    left, right = (
        _in_chains(each, lanes, dtype) for each in ((moving, stationary) if is_tall else (stationary, moving))
    )
    product = np.zeros((left.shape[1], right.shape[1]), np.float32)
    if len(left):
        _sum_in_chains(product, left, right, lanes)
    if start is not None:
        product += start.T if is_tall else start
    np.copyto(product, np.nan, where=np.isnan(product))  # the host's NaN has a sign and a payload of its own
    out[...] = product.T if is_tall else product
