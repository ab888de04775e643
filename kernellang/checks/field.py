"""Arithmetic on fingerprints: integers modulo a prime that stand for values which only a run would know.

Sums and products are the field's own, and maxima and the like are sums in disguise, so a fingerprint does not depend on
the order or the tiling of a reduction. Every other function scrambles its arguments.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from kernellang.checks.footprints import Array
from kernellang.ir.dtypes import DType, float32

PRIME = 1_048_573  # small enough that a matrix product of fingerprints is exact in float64
_SMALL = 1024
_ROUNDINGS = {"bfloat16": 2, "float16": 3, "tfloat32": 4, "float8_e4m3": 5, "float8_e4m3fn": 6, "float8_e5m2": 7}
_NEUTRAL = {"maximum": -math.inf, "minimum": math.inf, "bitwise_and": -1, "bitwise_or": 0, "bitwise_xor": 0}


@functools.cache
def _shuffles() -> tuple[Array, Array]:
    forth = np.random.default_rng(0).permutation(PRIME)
    back = np.empty_like(forth)
    back[forth] = np.arange(PRIME)
    return forth, back


def _salt(name: str) -> int:
    return zlib.crc32(name.encode()) % PRIME


def number(value: float) -> Array:
    """A finite number is the fraction that it is, so 0 and 1 keep their meaning."""
    if not math.isfinite(value):
        return np.array(_salt(str(value)), np.int64)
    numerator, denominator = float(value).as_integer_ratio()
    return np.array(numerator * pow(denominator, -1, PRIME) % PRIME, np.int64)


def scrambled(name: str, *arguments: Array) -> Array:
    forth = _shuffles()[0]
    state = np.array(_salt(name), np.int64)
    for argument in arguments:
        state = np.asarray(forth[(forth[state] + argument) % PRIME])
    return state


def unknown(name: str, addresses: Array) -> Array:
    """What a tensor holds at these addresses before the kernel runs."""
    return scrambled(name, addresses // PRIME, addresses % PRIME)


def rounded(values: Array, dtype: DType, origin: DType) -> Array:
    """Narrowing changes most values, but none twice, and no small whole number."""
    if dtype is float32 or dtype is origin or (dtype.kind != "float" and dtype.itemsize >= 4 and origin.kind == "int"):
        return values
    step = _ROUNDINGS.get(dtype, 7 + dtype.itemsize)
    return np.where(values < _SMALL, values, values - (values - _SMALL) % step)


def apply(function: str, arguments: Sequence[Array]) -> Array:
    if function == "add":
        return np.asarray((arguments[0] + arguments[1]) % PRIME)
    if function == "subtract":
        return np.asarray((arguments[0] - arguments[1]) % PRIME)
    if function == "negative":
        return np.asarray(-arguments[0] % PRIME)
    if function in ("multiply", "square"):
        return np.asarray(arguments[0] * arguments[-1] % PRIME)
    if function in _NEUTRAL:
        left, right = arguments
        return _revealed(function, _disguised(function, left) + _disguised(function, right))
    return scrambled(function, *arguments)


def fold(function: str, values: Array, axes: tuple[int, ...]) -> Array:
    if function == "add":
        return np.asarray(values.sum(axes, keepdims=True) % PRIME)
    if function != "multiply":
        return _revealed(function, _disguised(function, values).sum(axes, keepdims=True))
    for axis in axes:
        values = functools.reduce(lambda left, right: left * right % PRIME, np.split(values, values.shape[axis], axis))
    return values


def product(left: Array, right: Array) -> Array:
    return np.asarray((left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64) % PRIME)


def _disguised(function: str, values: Array) -> Array:
    forth, salt = _shuffles()[0], _salt(function)
    return np.asarray(forth[(values + salt) % PRIME] - forth[(number(_NEUTRAL[function]) + salt) % PRIME])


def _revealed(function: str, sums: Array) -> Array:
    (forth, back), salt = _shuffles(), _salt(function)
    return np.asarray((back[(sums + forth[(number(_NEUTRAL[function]) + salt) % PRIME]) % PRIME] - salt) % PRIME)
