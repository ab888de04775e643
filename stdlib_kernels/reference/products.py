from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from stdlib_kernels.reference.activations import activate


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
