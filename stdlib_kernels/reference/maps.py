"""Here `function` takes and returns two-dimensional JAX arrays, where the kernel's takes tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def elementwise(function: Callable[..., Array], *inputs: Array, dtype: Any = None) -> Array:
    return rowwise(function, *inputs, dtype=dtype)


def rowwise(function: Callable[..., Array], *inputs: Array, axis: int = -1, dtype: Any = None) -> Array:
    moved = [jnp.moveaxis(x, axis, -1) for x in jnp.broadcast_arrays(*inputs)]
    rows = function(*(x.reshape(-1, x.shape[-1]) for x in moved))
    return jnp.moveaxis(rows.reshape(*moved[0].shape[:-1], -1), -1, axis).astype(dtype or rows.dtype)
