"""Convolutions"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import stdlib_kernels as kernels
from kernellang.ir.dtypes import float32
from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import merged, on_axis, widened
from lowering.graph.operators.conversions import centred, quantized
from lowering.graph.operators.products import EXACT_TERMS, rounds_products
from lowering.graph.operators.table import Operation, one_of, rule
from lowering.graph.operators.windows import Sizes, explicit_padding, halves, per_axis, windows
from lowering.graph.values import Value


def _check(x: Value, w: Value, bias: Value | None, inputs: int, outputs: int, kernel_shape: Sizes) -> None:
    if w.ndim != x.ndim or x.shape[1] != inputs or (kernel_shape and tuple(kernel_shape) != w.shape[2:]):
        raise ValueError("the weights do not fit the input's channels, the groups or kernel_shape")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"the bias must have the shape [{outputs}]")
    if x.ndim > 5:
        raise Unsupported("there are more than 3 spatial axes")


def _check_groups(w: Value, group: int) -> None:
    if group < 1 or w.shape[0] % group:
        raise ValueError(f"{w.shape[0]} channels do not make {group} groups")


@rule("Conv")
def conv(
    op: Operation,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: Sizes = None,
    exact: bool = False,
    **geometry: Any,
) -> Value:
    """Up to 3 spatial axes."""
    _check_groups(w, group)
    _check(x, w, bias, w.shape[1] * group, w.shape[0], kernel_shape)
    at = windows(x.shape[2:], w.shape[2:], **geometry)
    like = ((x.shape[0], w.shape[0], *at.outputs), x.dtype)
    if exact and rounds_products():
        raise Unsupported(
            'the target rounds convolutions to 16 bits, so integers would not be exact: set offload="never"'
        )
    options = {"operand_dtype": float32} if exact else {}
    return op.graph.call(kernels.conv, x, w, bias, at.strides, at.padding, at.dilations, group, like=like, **options)


@rule("ConvTranspose")
def conv_transpose(
    op: Operation,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Value:
    """Up to 3 spatial axes."""
    one_of("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    _check_groups(w, group)
    _check(x, w, bias, w.shape[0], w.shape[1] * group, kernel_shape)
    rank, sizes = x.ndim - 2, np.array(x.shape[2:])
    steps, gaps = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    extra = per_axis(output_padding, rank, "output_padding", 0)
    whole = (sizes - 1) * steps + (np.array(w.shape[2:]) - 1) * gaps + 1 + extra
    padding = explicit_padding(pads if auto_pad == "NOTSET" else (), rank)
    if output_shape or auto_pad.startswith("SAME"):
        totals = (whole - (output_shape[-rank:] if output_shape else sizes * steps)).tolist()
        padding = [halves(total, auto_pad == "SAME_UPPER") if total > 0 else (0, total) for total in totals]
    outputs = whole - np.sum(padding, axis=1)
    if outputs.min() < 1:
        raise ValueError("the pads leave nothing of the result")
    cropped = tuple((before, after - more) for (before, after), more in zip(padding, extra, strict=True))
    like = ((x.shape[0], w.shape[1] * group, *outputs), x.dtype)
    return op.graph.call(kernels.conv_transpose, x, w, bias, steps, cropped, gaps, group, like=like)


def _integer_conv(op: Operation, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, **at: Any) -> Value:
    """In float32, a few channels at a time, so that every sum is exact."""
    taps, group = math.prod(w.shape[2:]), at["group"]
    if taps > EXACT_TERMS:
        raise Unsupported(f"a window of more than {EXACT_TERMS} elements would not be summed exactly")
    _check_groups(w, group)
    _check(x, w, None, w.shape[1] * group, w.shape[0], None)
    x, w = centred(x, x_zero), centred(w, None if w_zero is None else on_axis(w_zero, 0, w.ndim))
    grouped, step = x.reshape([x.shape[0], group, w.shape[1], *x.shape[2:]]), EXACT_TERMS // taps
    parts = [slice(start, start + step) for start in range(0, w.shape[1], step)]
    sums = [
        conv(op, merged(grouped[:, :, part], 1, 3), w[:, part], exact=True, **at).astype(np.int32) for part in parts
    ]
    return sum(sums[1:], sums[0])


@rule("ConvInteger")
def conv_integer(
    op: Operation, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **at: Any
) -> Value:
    """Windows of up to 256 elements."""
    return _integer_conv(op, x, w, x_zero, w_zero, **at)


@rule("QLinearConv")
def q_linear_conv(op: Operation, *operands: Value, **at: Any) -> Value:
    """Windows of up to 256 elements."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = (each for each in operands if each is not None)
    sums = sum((on_axis(each, 1, x.ndim) for each in bias), _integer_conv(op, x, w, x_zero, w_zero, **at))
    return quantized(widened(sums) * (x_scale * on_axis(w_scale, 1, x.ndim) / scale), zero, zero.dtype)
