from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(jax.nn, name) for name in ("relu", "silu", "sigmoid", "softplus", "mish")},
    **{
        name: getattr(jnp, name)
        for name in ("tanh", "exp", "log", "sqrt", "reciprocal", "square", "abs", "sign", "copy")
    },
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_apprx_tanh": jax.nn.gelu,
    "gelu_apprx_sigmoid": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "erf": jax.lax.erf,
    "rsqrt": jax.lax.rsqrt,
}


def activate(x: Array, activation: Any) -> Array:
    """`activation` is None, a name or an `nl` function."""
    return x if activation is None else ACTIVATIONS[getattr(activation, "__name__", activation)](x)


def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    activation: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    operand_dtype: Any = None,
) -> Array:
    dtype = jnp.promote_types(*(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32 for x in (a, b)))
    a, b = (jnp.asarray(x, operand_dtype or dtype).astype(jnp.float32) for x in (a, b))
    a, b = (x.mT if transposed and x.ndim > 1 else x for x, transposed in ((a, transpose_a), (b, transpose_b)))
    product = jnp.atleast_1d(jnp.matmul(a, b, precision="highest"))
    return activate(product if bias is None else product + bias, activation).astype(dtype)


def gemv(w: Array, x: Array, bias: Array | None = None, activation: Any = None, operand_dtype: Any = None) -> Array:
    return matmul(x, w, bias, activation, transpose_b=True, operand_dtype=operand_dtype)
