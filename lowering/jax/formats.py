"""Element types in JAX.

XLA on a CPU moves narrow floats by way of float32, which changes NaN payloads and converts whole arrays to reach one
tile. So only float32 is held as a float. Every other type is held as unsigned integers of its size, and a narrow
float's tangent travels beside its bits in a float32 *shadow*, whose own value is never used.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernellang.ir.dtypes import UNSIGNED, DType, bfloat16, float32, tfloat32
from kernellang.targets.machine import UNWRITTEN_INTEGER
from lowering.jax.derivatives import with_tangent_of

FLOAT32 = np.dtype(np.float32)
_TFLOAT32_DROPPED_BITS = 13


class HeldArray(NamedTuple):
    """Elements as they are held. A narrow float's `data` is float32 where the target is not precise."""

    data: Array
    shadow: Array | None = None

    def reshaped(self, shape: tuple[int, ...]) -> HeldArray:
        return HeldArray._make(None if plane is None else lax.reshape(plane, shape) for plane in self)


def carrier(dtype: DType) -> np.dtype[Any]:
    """The type that holds a type exactly."""
    return FLOAT32 if dtype.numpy == FLOAT32 else UNSIGNED[dtype.itemsize].numpy


def as_type(array: Array, dtype: np.dtype[Any] | type) -> Array:
    """The same bits in another type of the same size."""
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)


def split(array: Array, unit_bytes: int) -> Array:
    """Each element as unsigned units along a new last axis, lowest first.

    This and `join` shift, because XLA merges a chain of bitcasts between sizes into one of the wrong shape.
    """
    words = as_type(array, UNSIGNED[array.dtype.itemsize].numpy)[..., None]
    if array.dtype.itemsize == unit_bytes:
        return words
    places = lax.broadcasted_iota(words.dtype, (*array.shape, array.dtype.itemsize // unit_bytes), array.ndim)
    return lax.shift_right_logical(words, places * words.dtype.type(8 * unit_bytes)).astype(UNSIGNED[unit_bytes].numpy)


def join(units: Array, dtype: np.dtype[Any]) -> Array:
    """Undoes `split`."""
    word = UNSIGNED[dtype.itemsize].numpy
    words = units[..., 0].astype(word)
    for place in range(1, units.shape[-1]):
        words |= units[..., place].astype(word) << word.type(8 * units.dtype.itemsize * place)
    return as_type(words, dtype)


def unwritten(dtype: DType) -> np.ndarray[Any, Any]:
    """One element that nothing wrote, of `carrier(dtype)`."""
    return np.array(np.nan if dtype.kind == "float" else UNWRITTEN_INTEGER).astype(dtype.numpy).view(carrier(dtype))


def from_user(array: Array, dtype: DType) -> Array:
    return array.astype(np.uint8) if dtype.kind == "bool" else as_type(array, carrier(dtype))


def to_user(held: HeldArray, dtype: DType) -> Array:
    if dtype.kind == "bool":
        return held.data != 0
    array = as_type(held.data, dtype.numpy)
    return array if held.shadow is None else with_tangent_of(array, held.shadow.astype(array.dtype))


def widen(held: HeldArray, dtype: DType) -> Array:
    data = held.data
    if data.dtype == FLOAT32:
        wide = data
    elif dtype is bfloat16:
        wide = as_type(lax.shift_left(lax.convert_element_type(data, np.uint32), np.uint32(16)), FLOAT32)
    else:
        wide = lax.convert_element_type(to_user(HeldArray(data), dtype), FLOAT32)
    return wide if held.shadow is None else with_tangent_of(wide, held.shadow)


def narrow(wide: Array, dtype: DType) -> Array:
    """The nearest values of that type, in its carrier. Only float32 and tfloat32 keep a tangent."""
    if dtype is float32:
        return wide
    if dtype is tfloat32:
        return with_tangent_of(_round_to_tfloat32(wide), wide)
    if dtype.kind == "bool":
        # XLA compares subnormals as zero.
        return ((as_type(wide, np.uint32) << np.uint32(1)) != 0).astype(np.uint8)
    if dtype.kind == "int":
        # XLA's conversion saturates and takes NaN to 0.
        wide = lax.round(lax.stop_gradient(wide), lax.RoundingMethod.TO_NEAREST_EVEN)
    return as_type(lax.convert_element_type(wide, dtype.numpy), carrier(dtype))


def _round_to_tfloat32(wide: Array) -> Array:
    bits, dropped = as_type(wide, np.uint32), np.uint32(_TFLOAT32_DROPPED_BITS)
    below_half = np.uint32((1 << _TFLOAT32_DROPPED_BITS - 1) - 1)
    rounded = (bits + below_half + (bits >> dropped & np.uint32(1))) >> dropped << dropped
    return as_type(jnp.where(jnp.isnan(wide), bits, rounded), FLOAT32)


def extend(data: Array, compute: DType) -> Array:
    """Integer bits, extended with zeros, in a 32-bit type."""
    return as_type(lax.convert_element_type(data, np.uint32), compute.numpy)


def truncate(words: Array, dtype: DType) -> Array:
    if dtype.kind == "bool":
        return (words != 0).astype(np.uint8)
    return lax.convert_element_type(as_type(words, np.uint32), carrier(dtype))
