"""The arithmetic that runs along an axis: reductions, scans and sorts."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernellang.ir import ops
from kernellang.ir.memory import Shape
from lowering.jax import scalars
from lowering.jax.derivatives import multiply, with_tangent_of
from lowering.jax.formats import as_type

_BITWISE = {"bitwise_and": lax.reduce_and, "bitwise_or": lax.reduce_or, "bitwise_xor": lax.reduce_xor}
_MINUS_ZERO = np.uint32(1 << 31)


def reduce(function: str, values: Array, axes: Shape, differentiable: bool) -> Array:
    """Leaves the axes in place, with size 1."""
    if function == "add":
        return lax.expand_dims(lax.reduce_sum(values, axes), axes)
    if function == "multiply":
        for axis in axes:
            values = _product(values, axis)
        return values
    if function in _BITWISE:
        return lax.expand_dims(_BITWISE[function](values, axes), axes)
    fixed = lax.stop_gradient(values) if differentiable else values
    extreme = lax.expand_dims(_extreme(fixed, axes, function == "maximum"), axes)
    if not differentiable:
        return extreme
    # As in JAX, equal extremes share the derivative.
    hits = (fixed == extreme).astype(np.float32)
    shares = multiply(values, hits / hits.sum(axes, keepdims=True), absorbing=True)
    return with_tangent_of(extreme, shares.sum(axes, keepdims=True))


def _extreme(values: Array, axes: Shape, largest: bool) -> Array:
    # XLA hands a plain maximum to a library that drops NaN on a CPU, so the comparison is spelled out.
    def better(left: Array, right: Array) -> Array:
        return lax.select((left > right if largest else left < right) | (left != left), left, right)

    return lax.reduce(values, np.float32(-np.inf if largest else np.inf), better, axes)  # type: ignore[no-any-return]


def _product(values: Array, axis: int) -> Array:
    """By halves, out of products whose derivatives absorb."""
    while (size := values.shape[axis]) > 1:
        lower, upper, odd = lax.split(values, (size // 2, size // 2, size % 2), axis)
        values = lax.concatenate([multiply(lower, upper), odd], axis)
    return values


def scan(op: ops.Scan, first: Array, second: Array, initial: Array) -> Array:
    def advance(state: Array, column: tuple[Array, Array]) -> tuple[Array, Array]:
        state = scalars.apply(op.inner, *((state, column[0]) if op.reverse_inner else (column[0], state)))
        state = scalars.apply(op.outer, *((column[1], state) if op.reverse_outer else (state, column[1])))
        return state, state

    return lax.scan(advance, initial[:, 0], (first.T, second.T))[1].T


def largest(values: Array, count: int) -> Array:
    """The positions of each row's largest values. `top_k` would put NaN first, and 0 ahead of -0."""
    bits = as_type(jnp.where(jnp.isnan(values), np.float32(-np.inf), values), np.uint32)
    return lax.top_k(as_type(jnp.where(bits == _MINUS_ZERO, np.uint32(0), bits), np.float32), count)[1]
