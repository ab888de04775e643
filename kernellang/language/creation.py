"""New tensors with contents."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.memory import SBUF, SHARED_HBM, Buffer, Space
from kernellang.isa.elementwise import fill
from kernellang.isa.matmul import identity
from kernellang.isa.operands import SBUF_ONLY, has_size, resolved, write
from kernellang.isa.random import uniform
from kernellang.targets.arrays import kind_of, to_carrier
from kernellang.tensor.arguments import as_dtype
from kernellang.tensor.tensor import NkiTensor, tensor_of
from kernellang.tracing.builder import begin, current, fail


def _filled(name_of_call: str, shape: Any, value: Any, dtype: Any, buffer: Space, name: str | None) -> NkiTensor:
    builder = begin(name_of_call, "vector")
    tensor = NkiTensor(shape, dtype, buffer, name)
    if tensor.size:
        fill(builder, tensor, value)
    return tensor


def zeros(shape: Any, dtype: Any, buffer: Space = SBUF, name: str | None = "") -> NkiTensor:
    """A new tensor of zeros."""
    return _filled("nl.zeros", shape, 0, dtype, buffer, name)


def ones(shape: Any, dtype: Any, buffer: Space = SBUF, name: str | None = "") -> NkiTensor:
    """A new tensor of ones."""
    return _filled("nl.ones", shape, 1, dtype, buffer, name)


def full(shape: Any, fill_value: Any, dtype: Any, buffer: Space = SBUF, name: str | None = "") -> NkiTensor:
    """A new tensor filled with one number."""
    return _filled("nl.full", shape, fill_value, dtype, buffer, name)


def zeros_like(x: NkiTensor, dtype: Any = None, buffer: Space | None = None, name: str | None = "") -> NkiTensor:
    """Zeros with the shape of `x`, and by default its dtype. They are in SBUF unless `buffer` says otherwise."""
    resolved(begin("nl.zeros_like", "vector"), "x", x)
    return _filled("nl.zeros_like", x.shape, 0, dtype or x.dtype, buffer or SBUF, name)


def rand(shape: Any, dtype: Any, buffer: Space = SBUF, name: str | None = "") -> NkiTensor:
    """A new tile of values uniform in [0, 1)."""
    builder = begin("nl.rand", "vector")
    tile = NkiTensor(shape, dtype, buffer, name)
    if write(builder, "the result", tile).dtype.kind != "float":
        builder.fail("illegal-operand", f"{tile.dtype} has no values in [0, 1) but 0", "use nisa.rng for random bits")
    builder.copy(tile, uniform(builder, tile, tile.dtype))
    return tile


def shared_identity_matrix(n: int, dtype: Any = dtypes.uint8, dst: NkiTensor | None = None) -> NkiTensor:
    """An n by n identity matrix in SBUF: in `dst`, or else in a new tile."""
    builder = begin("nl.shared_identity_matrix", "dma")
    tile = NkiTensor((n, n), dtype) if dst is None else dst
    target = write(builder, "dst", tile, SBUF_ONLY)
    has_size(builder, "dst", target, n, n, "it holds the matrix")
    builder.deliver(target, identity(builder, builder.destination(target, (n, n))))
    return tile


def shared_constant(constant: Any) -> NkiTensor:
    """A tensor in shared HBM that holds an array, or a `.npy` file, and is the same on every core."""
    builder = current("nl.shared_constant")
    if isinstance(constant, NkiTensor):  # the array came in among the arguments, and is in HBM already
        return constant
    if isinstance(constant, str | os.PathLike):
        builder.launch.files.append(Path(constant).absolute())
        try:
            constant = np.load(constant, allow_pickle=False)
        except (OSError, ValueError, EOFError) as problem:
            fail("bad-argument", f"cannot read the constant {constant}: {problem}", "save it with np.save")
    if kind_of(constant) not in ("numpy", "jax", "torch") or not constant.shape:
        advice = "pass an array with at least one dimension, or a .npy path; a JAX tracer has to be an argument"
        fail("bad-argument", f"a {type(constant).__name__} cannot be a shared constant", advice)
    if getattr(constant, "requires_grad", False):
        fail(
            "bad-argument",
            "the constant requires grad, and would lose its gradient",
            "pass it as an argument, or detach it",
        )
    dtype = as_dtype(constant.dtype)
    buffer = Buffer(tuple(constant.shape), dtype, SHARED_HBM, builder.site(), None)
    buffer.data = to_carrier(constant, buffer.dtype).copy()
    return tensor_of(builder.share(buffer), builder.scope)
