"""Normalization"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import stdlib_kernels as kernels
from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import apply, in_float32, merged, on_axis, where, widened
from lowering.graph.operators.conversions import dtype_of
from lowering.graph.operators.table import Operation, axis_of, one_of, rule
from lowering.graph.operators.windows import windows
from lowering.graph.values import Value


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = x.graph.reduce("mean", widened(x), axes, keepdims=True)
    centred = widened(x) - mean
    return mean, x.graph.reduce("mean", centred * centred, axes, keepdims=True)


def _as_row(parameter: Value | None, x: Value, axis: int) -> Value | None:
    """As the vector that the kernels take, or None if it changes from row to row too."""
    if parameter is None or not x.size or any((spread := parameter.broadcast_to(x.shape)).strides[:axis]):
        return None
    return merged(spread[(0,) * axis], 0)


@rule("LayerNormalization")
def layer_normalization(
    op: Operation, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    axis = axis_of(axis, x.ndim)
    rows, weight = merged(x, axis), _as_row(scale, x, axis)
    shift = None if weight is None else _as_row(bias, x, axis)
    y = op.graph.call(kernels.layer_norm, rows, weight, shift, epsilon, like=(rows.shape, x.dtype)).reshape(x.shape)
    y = y * scale if weight is None else y
    y = y + bias if bias is not None and shift is None else y
    if not op.wants(1) and not op.wants(2):
        return (y,)
    mean, variance = _moments(x, range(axis, x.ndim))
    return y, mean.astype(dtype_of(stash_type)), apply("rsqrt", variance + epsilon).astype(dtype_of(stash_type))


@rule("RMSNormalization")
def rms_normalization(op: Operation, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    axis = axis_of(axis, x.ndim)
    rows, weight = merged(x, axis), _as_row(scale, x, axis)
    y = op.graph.call(kernels.rms_norm, rows, weight, epsilon, like=(rows.shape, scale.dtype)).reshape(x.shape)
    return y * scale if weight is None else y


def _per_channel(parameter: Value, x: Value) -> Value:
    if parameter.shape != (x.shape[1:2] or (1,)):
        raise ValueError(f"a parameter of shape {list(parameter.shape)} is not one for each channel")
    return on_axis(widened(parameter), min(1, x.ndim - 1), x.ndim)


@rule("BatchNormalization")
def batch_normalization(
    op: Operation, x: Value, *parameters: Value, epsilon: float, momentum: float, training_mode: int = 0
) -> tuple[Value, ...]:
    """Training mode from opset 14 on."""
    scale, bias, mean, variance = (_per_channel(each, x) for each in parameters)
    if not training_mode:
        if len(op.wanted) > 1:
            raise Unsupported("it has the outputs of training mode: export the model for inference")
        factor = scale * apply("rsqrt", variance + epsilon)
        return ((widened(x) * factor + (bias - mean * factor)).astype(x.dtype),)
    now = _moments(x, [0, *range(2, x.ndim)])
    y = (widened(x) - now[0]) * (scale * apply("rsqrt", now[1] + epsilon)) + bias
    running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), now, strict=True))
    return y.astype(x.dtype), *(merged(each, 0).astype(parameters[2].dtype) for each in running)


@rule("GroupNormalization")
def group_normalization(
    op: Operation, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Value:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not make {num_groups} groups")
    rows = x.reshape([x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups])
    y = op.graph.call(kernels.layer_norm, rows, None, None, epsilon, like=(rows.shape, np.float32))
    if scale.size != num_groups:  # version 18 has a scale for each group, and later ones for each channel
        y = y.reshape(x.shape)
    return (y * _per_channel(scale, y) + _per_channel(bias, y)).astype(x.dtype).reshape(x.shape)


@rule("InstanceNormalization")
def instance_normalization(op: Operation, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return group_normalization(op, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@rule("LpNormalization")
@in_float32
def lp_normalization(op: Operation, x: Value, *, axis: int, p: int) -> Value:
    one_of("p", p, (1, 2))
    total = op.graph.reduce("sum", apply("abs", x) if p == 1 else x * x, [axis], keepdims=True)
    return x / where(apply("equal", total, 0), 1, total if p == 1 else apply("sqrt", total))


@rule("LRN")
@in_float32
def lrn(op: Operation, x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    at = windows(x.shape[1:2], [size], auto_pad="SAME_UPPER")
    means = op.graph.reduce("mean", at.view((x * x).moveaxis(1, -1), 0), [-1]).moveaxis(-1, 1)
    return x * apply("power", means * alpha + bias, -beta)
