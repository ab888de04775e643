"""Checking a kernel's arguments. A fault is a `bad-argument` error at the line that called the kernel.

So a kernel that hands its caller's arguments on to another calls `other.func`. The library keeps to the public
language, and therefore cannot use the language's own checks.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

import kernellang as kl
import kernellang.language as nl

Tensor = nl.NkiTensor
Shape = tuple[int, ...]
TileFunction = Callable[..., Tensor]

ACTIVATIONS = (
    *("relu", "gelu", "gelu_apprx_tanh", "gelu_apprx_sigmoid", "silu", "sigmoid", "tanh", "softplus", "mish"),
    *("erf", "exp", "log", "sqrt", "rsqrt", "reciprocal", "square", "abs", "sign", "copy"),
)


def refuse(message: str, help: str | None = None) -> NoReturn:
    raise kl.KernelError(kl.Finding(code="bad-argument", message=message, help=help))


def check_tensors(**tensors: Any) -> None:
    """Each is a view of HBM with at least one element."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            refuse(f"{name} must be a tensor, not {type(tensor).__name__}", "pass an array")
        if not nl.is_hbm(tensor.buffer):
            refuse(f"{name} is a tile in {tensor.buffer}", "a library kernel works from HBM to HBM: store it first")
        if tensor.is_indirect():
            refuse(f"{name} has a run-time index", "copy it out first, with dynamic_slice or gather")
        if not tensor.size:
            refuse(f"{name} is empty: its shape is {tensor.shape}", "skip the call where there is nothing to do")


def check_floats(**tensors: Any) -> None:
    check_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.dtype.kind != "float":
            refuse(f"{name} is {tensor.dtype}, and must be a float", "convert it with copy(x, dtype=nl.float32)")


def as_int(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral):
        refuse(f"{name} must be an integer, not {value!r}", "pass a Python int; an array becomes a tensor in HBM")
    return int(value)


def as_axis(axis: Any, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= as_int(axis, "an axis") < rank:
        refuse(f"axis {axis} does not exist among {rank} dimensions", f"use {-rank} to {rank - 1}")
    return int(axis) % rank


def as_operand_dtype(given: Any, default: nl.DType) -> nl.DType:
    """The type to multiply in, for a name, for a NumPy, JAX or torch type, or for None."""
    dtype = default if given is None else nl.ndarray((1, 1), given).dtype
    if dtype.kind != "float":
        refuse(f"operand_dtype is {dtype}", "the tensor engine multiplies floats")
    return dtype


def check_choice(value: Any, choices: Collection[str], role: str) -> None:
    if not isinstance(value, str) or value not in choices:
        refuse(f"{value!r} is not {role}", f"use one of {', '.join(map(repr, choices))}")


def as_activation(activation: Any) -> Any:
    """The `op` of `nisa.activation` for a name or an `nl` function. None stays None."""
    if activation is None:
        return None
    name = activation if isinstance(activation, str) else getattr(activation, "operator", None)
    if name not in ACTIVATIONS:
        advice = f"use one of {', '.join(ACTIVATIONS)}, or pass any other function as epilogue="
        refuse(f"{name or activation!r} is not an activation", advice)
    return getattr(nl, name)


def common_shape(*shapes: Sequence[int]) -> Shape:
    """What the shapes broadcast to, as in NumPy."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        pass
    listed = " and ".join(str(tuple(shape)) for shape in shapes)
    refuse(f"shapes {listed} do not broadcast", "counted from the last, sizes must be equal or 1")


def wider(first: nl.DType, second: nl.DType) -> nl.DType:
    """The float type that holds both."""
    if first.itemsize == second.itemsize:
        return first if first == second else nl.float32
    return max(first, second, key=lambda dtype: dtype.itemsize)
