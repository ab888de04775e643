"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernellang.frontends.pytorch.rules.table import AtenCall, axis_of, rule, whole, widened, with_an_axis
from kernellang.frontends.terms import Term


def _softmax(name: str, op: str) -> None:
    @rule(name)
    def softmax(call: AtenCall, x: Term, dim: int, half_to_float: bool) -> Term:
        """In float16, ONNX rounds after each step and torch does not."""
        x = widened(x) if x.dtype == np.float16 or half_to_float else x
        return with_an_axis(x).map(op, axis=axis_of(dim, x)).reshape(call.shape)


_softmax("_softmax", "Softmax")
_softmax("_log_softmax", "LogSoftmax")


def _affine(x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None) -> list[Term]:
    """The operand, a weight and a bias in one type. torch lets a narrow operand have float32 weights."""
    x = x if all(each is None or each.dtype == x.dtype for each in (weight, bias)) else widened(x)
    pairs = (weight, 1), (bias, 0)
    return [x, *(x.like(plain).broadcast(shape) if each is None else each.cast(x.dtype) for each, plain in pairs)]


@whole("layer_norm")
def _layer_norm(
    call: AtenCall,
    x: Term,
    shape: Sequence[int],
    weight: Term | None,
    bias: Term | None,
    eps: float,
    cudnn_enable: bool,
) -> Term:
    x, scale, shift = _affine(x, shape, weight, bias)
    operands = [scale] if bias is None else [scale, shift]
    return x.op("LayerNormalization", *operands, shape=x.shape, axis=-len(shape), epsilon=float(eps))


@whole("rms_norm")
def _rms_norm(call: AtenCall, x: Term, shape: Sequence[int], weight: Term | None, eps: float | None) -> Term:
    x, scale, _ = _affine(x, shape, weight, None)
    epsilon = np.finfo(widened(x).dtype).eps if eps is None else eps
    return x.op("RMSNormalization", scale, shape=x.shape, axis=-len(shape), epsilon=float(epsilon))


@whole("group_norm")
def _group_norm(
    call: AtenCall, x: Term, groups: int, weight: Term | None, bias: Term | None, eps: float, cudnn_enabled: bool
) -> Term:
    x, scale, shift = _affine(x, x.shape[1:2], weight, bias)
    return x.op("GroupNormalization", scale, shift, shape=x.shape, num_groups=groups, epsilon=float(eps))


@whole("instance_norm", when=lambda x, weight, bias, mean, variance, *rest: mean is None and variance is None)
def _instance_norm(call: AtenCall, x: Term, weight: Term | None, bias: Term | None, *rest: Any) -> Term:
    _mean, _variance, _use_input_stats, _momentum, eps, _cudnn_enabled = rest
    x, scale, shift = _affine(x, x.shape[1:2], weight, bias)
    return x.op("InstanceNormalization", scale, shift, shape=x.shape, epsilon=float(eps))


@whole("batch_norm", when=lambda x, weight, bias, mean, variance, training, *rest: not training)
def _batch_norm(call: AtenCall, x: Term, weight: Term | None, bias: Term | None, *rest: Any) -> Term:
    mean, variance, _training, _momentum, eps, _cudnn_enabled = rest
    x, scale, shift = _affine(x, x.shape[1:2], weight, bias)
    return x.op("BatchNormalization", scale, shift, mean, variance, shape=x.shape, epsilon=float(eps))
