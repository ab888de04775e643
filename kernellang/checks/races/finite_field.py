"""Arithmetic on fingerprints: integers of 62 bits that stand for values which only a run would know.

Sums and products are taken modulo the product of two primes, and maxima and the like are sums in disguise, so a
fingerprint does not depend on the order or the tiling of a reduction. Every other function scrambles its arguments.

A minus sign is -1 modulo one prime and 1 modulo the other. So `(x + c) - c`, which rounds `x`, is not taken for `x`.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from kernellang.ir.analysis.footprints import Array
from kernellang.ir.dtypes import DType, float32

_PRIMES = (2**31 - 19, 2**31 - 61)
MODULUS = math.prod(_PRIMES)
_MINUS = (1 - 2 * _PRIMES[1] * pow(_PRIMES[1], -1, _PRIMES[0])) % MODULUS
_HALF_BITS, _LIMB_BITS = 31, 21  # products of two limbs, summed 2,048 times, are exact in float64
_LOW_HALF, _ALL_BITS = (1 << _HALF_BITS) - 1, (1 << 2 * _HALF_BITS) - 1
_MIXERS = (0x1F51AFD7ED558CCD, 0x04CEB9FE1A85EC53)
_UNMIXERS = tuple(pow(factor, -1, _ALL_BITS + 1) for factor in reversed(_MIXERS))
_NEUTRAL = {"maximum": -math.inf, "minimum": math.inf, "bitwise_and": -1, "bitwise_or": 0, "bitwise_xor": 0}


def _reduced(values: Array) -> Array:
    """Of values above `-MODULUS` and below it."""
    return np.asarray(values + (values >> 63 & MODULUS))


def add(left: Array, right: Array | int) -> Array:
    return _reduced(left - MODULUS + right)


def multiply(left: Array, right: Array | int) -> Array:
    """Each quotient is small enough to be estimated in float64, and what overflows 64 bits cancels."""
    high, low = np.asarray(right >> _HALF_BITS), np.asarray(right & _LOW_HALF)
    share = left / MODULUS
    with np.errstate(over="ignore"):
        upper = left * high - np.rint(share * high).astype(np.int64) * MODULUS
        quotient = np.rint(upper * (2.0**_HALF_BITS / MODULUS) + share * low).astype(np.int64)
        return _reduced((upper << _HALF_BITS) + left * low - quotient * MODULUS)


def _shuffled(values: Array, factors: Sequence[int] = _MIXERS) -> Array:
    """A permutation of the fingerprints, which `_UNMIXERS` undo."""
    mixed = np.array(values ^ values >> _HALF_BITS, np.int64)
    for factor in factors:
        mixed *= factor
        mixed &= _ALL_BITS
        mixed ^= mixed >> _HALF_BITS
    if (outside := mixed >= MODULUS).any():
        mixed[outside] = _shuffled(mixed[outside], factors)
    return mixed


@functools.lru_cache(maxsize=4096)
def _salt(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % MODULUS


def number(value: float) -> Array:
    """A finite number is the fraction that it is, so 0 and 1 keep their meaning."""
    if not math.isfinite(value):
        return np.array(_salt(str(value)), np.int64)
    numerator, denominator = float(abs(value)).as_integer_ratio()
    return np.array(numerator * pow(denominator, -1, MODULUS) * (_MINUS if value < 0 else 1) % MODULUS, np.int64)


def whole_numbers(values: Array) -> Array:
    return np.where(values < 0, multiply(np.abs(values), _MINUS), values) if values.min() < 0 else values


def scrambled(name: str, *arguments: Array) -> Array:
    state = np.array(_salt(name), np.int64)
    for argument in arguments:
        state = _shuffled(add(state, argument))
    return state


def _largest_exact(dtype: DType) -> int:
    """The type holds every whole number up to this."""
    if dtype.kind == "float":
        return 2 << (10 if dtype == "tfloat32" else int(ml_dtypes.finfo(dtype.numpy).nmant))
    return 1 if dtype.kind == "bool" else int(np.iinfo(dtype.numpy).max)


def rounded(values: Array, dtype: DType) -> Array:
    """Changes every value once, and no small whole number. The low half of a rounded value names its type."""
    mark = _salt(dtype) & _LOW_HALF >> 1
    stays = (values <= _largest_exact(dtype)) | (values & _LOW_HALF == mark)
    return np.where(
        stays, values, np.minimum(_shuffled(values) >> _HALF_BITS, (MODULUS >> _HALF_BITS) - 1) << _HALF_BITS | mark
    )


def widened(values: Array, dtype: DType) -> Array:
    """As an operation that computes in float32 sees them."""
    return rounded(values, float32) if dtype.kind == "int" and dtype.itemsize == 4 else values


def narrowed(values: Array, dtype: DType, compute: DType) -> Array:
    """As they are stored by an operation that computes in the type `compute`."""
    is_exact = dtype is float32 or (compute is not float32 and dtype.itemsize == 4)
    return values if is_exact else rounded(values, dtype)


def apply(function: str, arguments: Sequence[Array]) -> Array:
    if function == "add":
        return add(arguments[0], arguments[1])
    if function == "subtract":
        return add(arguments[0], multiply(arguments[1], _MINUS))
    if function == "negative":
        return multiply(arguments[0], _MINUS)
    if function in ("multiply", "square"):
        return multiply(arguments[0], arguments[-1])
    if function in _NEUTRAL:
        left, right = arguments
        return _revealed(function, add(_disguised(function, left), _disguised(function, right)))
    return scrambled(function, *arguments)


def fold(function: str, values: Array, axes: tuple[int, ...]) -> Array:
    if function == "add":
        high, low = (half.sum(axes, keepdims=True) for half in (values >> _HALF_BITS, values & _LOW_HALF))
        return add(multiply(high, 1 << _HALF_BITS), low)
    if function != "multiply":
        return _revealed(function, fold("add", _disguised(function, values), axes))
    for axis in axes:
        values = functools.reduce(multiply, np.split(values, values.shape[axis], axis))
    return values


def product(left: Array, right: Array) -> Array:
    """The matrix product, limb by limb."""
    shifts = (0, _LIMB_BITS, 2 * _LIMB_BITS)
    lefts, rights = (
        [(each >> shift & (1 << _LIMB_BITS) - 1).astype(np.float64) for shift in shifts] for each in (left, right)
    )
    total = np.zeros((), np.int64)
    for place in reversed(range(5)):
        terms = ((lefts[at] @ rights[place - at]).astype(np.int64) for at in range(3) if 0 <= place - at < 3)
        total = add(multiply(total, 1 << _LIMB_BITS), sum(terms))
    return total


@functools.cache
def _zero_of(function: str) -> int:
    return int(_shuffled(add(number(_NEUTRAL[function]), _salt(function))))


def _disguised(function: str, values: Array) -> Array:
    return _reduced(_shuffled(add(values, _salt(function))) - _zero_of(function))


def _revealed(function: str, sums: Array) -> Array:
    return _reduced(_shuffled(add(sums, _zero_of(function)), _UNMIXERS) - _salt(function))
