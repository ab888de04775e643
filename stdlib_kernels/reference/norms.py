"""Softmax, cross entropy and the normalisations."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp


def softmax(x: Any, axis: int = -1, log: bool = False) -> jax.Array:
    return (jax.nn.log_softmax if log else jax.nn.softmax)(jnp.float32(x), axis).astype(x.dtype)


def cross_entropy(logits: Any, labels: Any, ignore_index: int = -100) -> jax.Array:
    wanted = jnp.int32(labels)[..., None]
    chosen = (wanted == jnp.arange(logits.shape[-1])) & (wanted != ignore_index)
    return jnp.where(chosen, -jax.nn.log_softmax(jnp.float32(logits)), 0).sum(-1).astype(logits.dtype)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> jax.Array:
    wide = jnp.float32(x)
    normal = (wide - wide.mean(-1, keepdims=True)) * jax.lax.rsqrt(wide.var(-1, keepdims=True) + eps)
    return _affine(normal, weight, bias).astype(x.dtype)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> jax.Array:
    wide = jnp.float32(x)
    return _affine(wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + eps), weight, None).astype(x.dtype)


def batch_norm(x: Any, weight: Any, bias: Any, mean: Any = None, variance: Any = None, eps: float = 1e-5) -> jax.Array:
    wide, others = jnp.moveaxis(jnp.float32(x), 1, -1), tuple(range(x.ndim - 1))
    if mean is None:
        mean, variance = wide.mean(others), wide.var(others)
    normal = (wide - jnp.float32(mean)) * jax.lax.rsqrt(jnp.float32(variance) + eps)
    return jnp.moveaxis(_affine(normal, weight, bias), -1, 1).astype(x.dtype)


def _affine(x: jax.Array, weight: Any, bias: Any) -> jax.Array:
    x = x if weight is None else x * jnp.float32(weight)
    return x if bias is None else x + jnp.float32(bias)
