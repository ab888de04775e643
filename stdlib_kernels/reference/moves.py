from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

Bounds = Sequence[int | None]


def fill(value: float, shape: Any, dtype: Any = None) -> Array:
    return jnp.full(shape, value, dtype)


def copy(x: Array, dtype: Any = None) -> Array:
    """The language rounds to the nearest integer and saturates, where JAX truncates or wraps."""
    if dtype is None or not jnp.issubdtype(dtype, jnp.integer):
        return jnp.array(x, dtype)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize == jnp.dtype(dtype).itemsize == 4:
        return jnp.array(x).view(dtype)
    return jnp.round(jnp.asarray(x, jnp.float32)).astype(dtype)


def transpose(x: Array, axes: Sequence[int] | None = None) -> Array:
    return jnp.transpose(x, axes)


def concatenate(xs: Sequence[Array], axis: int = 0) -> Array:
    return jnp.concatenate(xs, axis)


def slice(x: Array, starts: Bounds, stops: Bounds, steps: Bounds | None = None) -> Array:
    bounds = zip(starts, stops, steps or [1] * x.ndim, strict=True)
    return jnp.asarray(x)[tuple(jnp.s_[start:stop:step] for start, stop, step in bounds)]


def pad(x: Array, widths: Any, value: float = 0, mode: str = "constant") -> Array:
    return jnp.pad(x, widths, constant_values=value) if mode == "constant" else jnp.pad(x, widths, mode)
