"""Convolution and pooling."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from stdlib_kernels.reference.activations import activate


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    operand_dtype: Any = None,
) -> jax.Array:
    rank, (images, weights) = x.ndim - 2, _operands(x, w, operand_dtype)
    y = lax.conv_general_dilated(
        lax.pad(images, 0.0, [(0, 0, 0)] * 2 + [(*ends, 0) for ends in _ends(padding, rank)]),
        weights,
        _each(stride, rank),
        "VALID",
        rhs_dilation=_each(dilation, rank),
        feature_group_count=groups,
        precision="highest",
    )
    return _finish(y, bias, activation).astype(jnp.result_type(x, w))


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
    activation: Any = None,
    operand_dtype: Any = None,
) -> jax.Array:
    rank, kernel = x.ndim - 2, w.shape[2:]
    images, weights = _operands(x, w, operand_dtype)
    weights = weights.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(groups * w.shape[1], -1, *kernel)
    full = lax.conv_general_dilated(
        images,
        jnp.flip(weights, range(2, x.ndim)),
        [1] * rank,
        [((taps - 1) * gap,) * 2 for taps, gap in zip(kernel, _each(dilation, rank), strict=True)],
        lhs_dilation=_each(stride, rank),
        rhs_dilation=_each(dilation, rank),
        feature_group_count=groups,
        precision="highest",
    )
    ends = zip(_ends(padding, rank), _each(output_padding, rank), strict=True)
    y = lax.pad(full, 0.0, [(0, 0, 0)] * 2 + [(-before, added - after, 0) for (before, after), added in ends])
    return _finish(y, bias, activation).astype(jnp.result_type(x, w))


def max_pool(x: Any, window: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> jax.Array:
    lowest = -math.inf if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype != bool and jnp.iinfo(x.dtype).min
    return _pool(jnp.asarray(x), lowest, lax.max, window, stride, padding, dilation)


def average_pool(
    x: Any, window: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, count_padding: bool = False
) -> jax.Array:
    sums, counts = (
        _pool(each, 0, lax.add, window, stride, padding, dilation) for each in (jnp.float32(x), jnp.ones(x.shape))
    )
    divisors = math.prod(_each(window, x.ndim - 2)) if count_padding else jnp.maximum(counts, 1)
    return (sums / divisors).astype(x.dtype)


def _pool(x: jax.Array, start: Any, op: Any, window: Any, stride: Any, padding: Any, dilation: Any) -> jax.Array:
    rank = x.ndim - 2
    sizes, steps, gaps = ([1, 1, *_each(value, rank)] for value in (window, stride or window, dilation))
    ends = [(0, 0), (0, 0), *_ends(padding, rank)]
    pooled: jax.Array = lax.reduce_window(x, x.dtype.type(start), op, sizes, steps, ends, window_dilation=gaps)
    return pooled


def _each(value: Any, count: int) -> Any:
    return tuple(value) if isinstance(value, tuple | list) else (value,) * count


def _ends(padding: Any, rank: int) -> list[tuple[int, int]]:
    return [_each(ends, 2) for ends in _each(padding, rank)]


def _operands(x: Any, w: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    return jnp.float32(jnp.asarray(x, dtype)), jnp.float32(jnp.asarray(w, dtype))


def _finish(y: jax.Array, bias: Any, activation: Any) -> jax.Array:
    return activate(y if bias is None else y + jnp.float32(bias).reshape(-1, *[1] * (y.ndim - 2)), activation)
