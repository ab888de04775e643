from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array


def reduce(x: Array, op: str, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    folded = jnp.atleast_1d(getattr(jnp, op)(x.astype(jnp.float32) if is_float else x, axes, keepdims=keepdims))
    return folded.astype(x.dtype) if is_float else folded


def cumsum(x: Array, axis: int = -1) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.cumsum(x, axis, jnp.float32).astype(x.dtype)
    return jnp.cumsum(x, axis, jnp.uint32 if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else jnp.int32)


def argmax(x: Array, axis: int = -1) -> Array:
    return jnp.atleast_1d(jnp.argmax(x, axis)).astype(jnp.int32)


def top_k(x: Array, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    indices = jnp.take(jnp.argsort(x, axis, stable=True, descending=largest), jnp.arange(k), axis)
    return jnp.take_along_axis(x, indices, axis), indices.astype(jnp.int32)
