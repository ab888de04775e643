"""The activations that kernels take by name."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

_FUNCTIONS: dict[str, Any] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_apprx_tanh": jax.nn.gelu,
    "gelu_apprx_sigmoid": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "erf": jax.lax.erf,
    "rsqrt": jax.lax.rsqrt,
}


def activate(x: jax.Array, activation: Any) -> jax.Array:
    """`activation` is None, a name, or the `nl` function of that name."""
    name = getattr(activation, "operator", activation) or "copy"
    result: jax.Array = (_FUNCTIONS.get(name) or getattr(jax.nn, name, None) or getattr(jnp, name))(x)
    return result
