"""A JAX array cannot change, so what a kernel does in place comes back as a new array."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array


def gather(table: Array, indices: Array) -> Array:
    return jnp.asarray(table)[indices]


def scatter(table: Array, indices: Array, updates: Array, reduction: str | None = None) -> Array:
    updates = jnp.broadcast_to(updates, (*indices.shape, *table.shape[1:])).reshape(-1, *table.shape[1:])
    indices = jnp.ravel(indices)
    if reduction is None:  # JAX leaves open which of repeated indices wins
        last = jnp.zeros(len(table), jnp.int32).at[indices].max(jnp.arange(len(indices)))
        return jnp.asarray(table).at[indices].set(updates[last[indices]].astype(table.dtype))
    work = jnp.float32 if jnp.issubdtype(table.dtype, jnp.floating) else table.dtype
    combined: Array = getattr(jnp.asarray(table, work).at[indices], reduction)(updates.astype(work))
    return combined.astype(table.dtype)


def scatter_add(table: Array, indices: Array, updates: Array) -> Array:
    return scatter(table, indices, updates, "add")


def dynamic_slice(x: Array, start: Array, size: int, axis: int = 0) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start.reshape(()), size, axis % x.ndim)


def dynamic_update(x: Array, update: Array, start: Array, axis: int = 0) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(x, update.astype(x.dtype), start.reshape(()), axis % x.ndim)
