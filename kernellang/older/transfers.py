"""Loads, stores and other DMAs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir.memory import PSUM, SBUF
from kernellang.isa.rules.transfers import TRANSPOSE_AXES
from kernellang.older import assignment
from kernellang.older.boxes import conditions_of
from kernellang.older.creation import full
from kernellang.older.elementwise import current_operator
from kernellang.older.emission import OlderCall, in_sbuf, into_sbuf
from kernellang.older.number_types import is_number
from kernellang.older.tensor import OlderTensor, as_tensor, as_tile
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail


def _in_hbm(name: str, role: str, value: Any) -> OlderTensor:
    tensor = as_tensor(value, role)
    if tensor.declaration.on_chip:
        fail(
            "illegal-operand", f"{name}: {role} is in {tensor.buffer}, and must be in HBM", "between tiles, use nl.copy"
        )
    return tensor


def _modes(kwargs: dict[str, Any]) -> dict[str, Any]:
    """`nl.load` and `nl.store` call the mode for indices out of range `mode`."""
    modes = {"oob_mode": kwargs.get("oob_mode", kwargs.get("mode")), "dge_mode": kwargs.get("dge_mode")}
    return {key: mode for key, mode in modes.items() if mode is not None}


def load(src: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """Copies from HBM into SBUF. A vector becomes a column."""
    tile, modes = as_tile(_in_hbm("nl.load", "src", src), "src"), _modes(kwargs)
    call = OlderCall("nl.load", tile.shape, mask, lambda dst, view: nisa.dma_copy(dst, view, **modes), tile)
    call.is_dma = True
    return into_sbuf(call).value(tile.element, dtype)


def store(dst: Any, value: Any, *, mask: Any = None, **kwargs: Any) -> None:
    """Copies a tile to HBM, with broadcasting, or fills HBM with a number."""
    target = _in_hbm("nl.store", "dst", dst)
    if type(value) is OlderTensor and not value.declaration.on_chip:
        message = "nl.store: the value is in HBM, so AWS's compiler may refuse this"
        target.declaration.instance.warn("illegal-operand", message, "load it first, or call nisa.dma_copy")
    assignment.copy("nl.store", target, value, mask, **_modes(kwargs))


def _added(dst: OlderTensor, value: Any) -> Any:
    return full(as_tile(dst, "dst").shape, value, dst.element) if is_number(value) else value


def atomic_rmw(dst: Any, value: Any, op: Any, *, mask: Any = None, **kwargs: Any) -> None:
    """Adds to rows of HBM. An index may repeat."""
    target = _in_hbm("nl.atomic_rmw", "dst", dst)
    options = {"dst_rmw_op": current_operator(op), "unique_indices": False, **_modes(kwargs)}
    assignment.copy("nl.atomic_rmw", target, _added(target, value), mask, **options)


def dma_copy(
    *,
    dst: Any,
    src: Any,
    mask: Any = None,
    dst_rmw_op: Any = None,
    oob_mode: nisa.oob_mode = nisa.oob_mode.error,
    dge_mode: nisa.dge_mode = nisa.dge_mode.unknown,
    **kwargs: Any,
) -> None:
    """Copies among HBM and SBUF. With `dst_rmw_op=np.add` it adds to `dst`."""
    options: dict[str, Any] = {"oob_mode": oob_mode, "dge_mode": dge_mode}
    if dst_rmw_op is not None:
        options |= {"dst_rmw_op": current_operator(dst_rmw_op), "unique_indices": False}
    target = as_tile(dst, "dst") if as_tensor(dst, "dst").declaration.on_chip else dst
    if PSUM in (target.buffer, as_tensor(src, "src").buffer):
        message = "nisa.dma_copy cannot reach PSUM, so AWS's compiler may refuse this"
        target.declaration.instance.warn("illegal-operand", message, "go through SBUF, with nisa.tensor_copy")
    assignment.copy("nisa.dma_copy", target, src, mask, **options)


def _swapped(name: str, tile: OlderTensor, order: Sequence[int], mask: Any, run: Any) -> OlderCall:
    if tile.dynamic is not None:
        fail("illegal-operand", f"{name} takes no tile as an index", "gather with nl.load, then transpose")
    call = OlderCall(name, tile.shape, mask, run, tile)
    call.result, call.is_dma = (tuple(tile.shape[axis] for axis in order), order), True
    return call


def load_transpose2d(src: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """Loads a matrix, transposed. The mask is over the axes of `src`."""
    tile = as_tile(_in_hbm("nl.load_transpose2d", "src", src), "src")
    if tile.ndim != 2:
        fail("illegal-operand", f"nl.load_transpose2d: src has shape {tile.shape}", "index it down to two dimensions")
    call = _swapped("nl.load_transpose2d", tile, (1, 0), mask, lambda dtype, view: nl.load_transpose2d(view, dtype))
    call.makes_tile = True
    return call.value(tile.element, dtype)


def dma_transpose(src: Any, *, axes: Any = None, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """Copies from HBM or SBUF with the axes permuted: (1, 0), (2, 1, 0) or (3, 1, 2, 0), by rank."""
    tile, modes = as_tile(src, "src"), _modes(kwargs)
    order = TRANSPOSE_AXES.get(tile.ndim, ())
    if not order or (axes is not None and as_ints(axes, "an axis") != order):
        message = f"nisa.dma_transpose cannot permute shape {tile.shape} by {axes}"
        fail("illegal-operand", message, "it takes (1, 0), (2, 1, 0) or (3, 1, 2, 0)")

    def run(dst: NkiTensor, view: NkiTensor) -> None:
        shape = tuple(view.shape[axis] for axis in order)
        is_fit = dst.dtype is view.dtype and dst.shape == shape and not dst.offset * dst.dtype.itemsize % 32
        nisa.dma_transpose(made := dst if is_fit else NkiTensor(shape, view.dtype, SBUF), in_sbuf(view), order, **modes)
        if not is_fit:
            nisa.tensor_copy(dst, made)

    return into_sbuf(_swapped("nisa.dma_transpose", tile, order, mask, run)).value(tile.element, dtype)


def broadcast_to(src: Any, shape: Any, **kwargs: Any) -> OlderTensor:
    """Repeats the dimensions of size 1, the partitions included, into a new tile."""
    tile = as_tile(src, "src")
    wide = tile.broadcast_to(shape)
    return (
        tile
        if wide is tile
        else OlderCall("nl.broadcast_to", wide.shape, None, nisa.tensor_copy, wide).value(tile.element)
    )


def device_print(prefix: str, x: Any, *, mask: Any = None, **kwargs: Any) -> None:
    """Prints a tensor's values when the kernel runs."""
    tile = as_tile(x, "x")
    call = OlderCall(
        "nl.device_print", tile.shape, conditions_of(mask, tile.shape), lambda view: nl.device_print(prefix, view), tile
    )
    call.is_dma = True
    call.now(None)


def expand_dims(data: Any, axis: Any) -> Any:
    """A view with new dimensions of size 1."""
    return np.expand_dims(data, axis) if isinstance(data, np.ndarray) else as_tensor(data, "data").expand_dims(axis)
