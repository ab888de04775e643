"""Activations"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import stdlib_kernels as kernels
from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import apply, checked, clip, full, iota, merged, where, widened
from lowering.graph.operators.reductions import argmax
from lowering.graph.operators.table import Operation, axis_of, one_of, rule
from lowering.graph.values import Value


@rule("Relu")
def relu(op: Operation, x: Value) -> Value:
    return apply("relu", x)


@rule("Sigmoid")
def sigmoid(op: Operation, x: Value) -> Value:
    return apply("sigmoid", x)


@rule("Softplus")
def softplus(op: Operation, x: Value) -> Value:
    return apply("softplus", x)


@rule("Softsign")
def softsign(op: Operation, x: Value) -> Value:
    return x / (apply("abs", x) + 1)


@rule("Gelu")
def gelu(op: Operation, x: Value, *, approximate: str) -> Value:
    one_of("approximate", approximate, ("none", "tanh"))
    return apply("gelu" if approximate == "none" else "gelu_apprx_tanh", x)


@rule("LeakyRelu")
def leaky_relu(op: Operation, x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, x * alpha, x)


@rule("PRelu")
def prelu(op: Operation, x: Value, slope: Value) -> Value:
    return checked(lambda x, slope: where(x < 0, x * slope, x), x, slope.broadcast_to(x.shape))


@rule("Elu")
def elu(op: Operation, x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, apply("expm1", x) * alpha, x)


@rule("Selu")
def selu(op: Operation, x: Value, *, alpha: float, gamma: float) -> Value:
    return elu(op, x, alpha=alpha) * gamma


@rule("Celu")
def celu(op: Operation, x: Value, *, alpha: float) -> Value:
    return where(x < 0, apply("expm1", x / alpha) * alpha, x)


@rule("HardSigmoid")
def hard_sigmoid(op: Operation, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@rule("ThresholdedRelu")
def thresholded_relu(op: Operation, x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@rule("Shrink")
def shrink(op: Operation, x: Value, *, bias: float, lambd: float) -> Value:
    wide = widened(x)
    return where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)).astype(x.dtype)


def _along(op: Operation, x: Value, axis: int, function: Callable[[Value, int], Value]) -> Value:
    """Before opset 13, these operators take all the axes from `axis` on as one."""
    axis = axis_of(axis, x.ndim)
    if not x.size:
        return x
    return function(x, axis) if op.version >= 13 else function(merged(x, axis), axis).reshape(x.shape)


@rule("Softmax")
def softmax(op: Operation, x: Value, *, axis: int, log: bool = False) -> Value:
    return _along(op, x, axis, lambda x, axis: op.graph.call(kernels.softmax, x, axis, log, like=(x.shape, x.dtype)))


@rule("LogSoftmax")
def log_softmax(op: Operation, x: Value, *, axis: int) -> Value:
    return softmax(op, x, axis=axis, log=True)


@rule("Hardmax")
def hardmax(op: Operation, x: Value, *, axis: int) -> Value:
    def first_largest(x: Value, axis: int) -> Value:
        return apply("equal", argmax(x, axis), iota(op.graph, x.shape[axis], axis, x.ndim)).astype(x.dtype)

    return _along(op, x, axis, first_largest)


@rule("Dropout")
def dropout(
    op: Operation, x: Value, ratio: Any = None, training: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    """In training mode the ratio must be 0."""
    if training is not None:
        drops = training if ratio is None else training & apply("not_equal", ratio, 0)
        message = "dropping at random, in training mode, is not implemented"
        if drops.data is not None and drops.data.any():
            raise Unsupported(f"{message}: export the model for inference")
        op.graph.forbid(drops, message)
    return x, full(op.graph, x.shape, True, bool if op.version >= 10 else x.dtype)
