"""Loading, storing and rearranging, with the result in a new tile."""

from __future__ import annotations

from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import HBM, ON_CHIP, PSUM, broadcast, permuted
from kernellang.isa import matmul as tensor_engine
from kernellang.isa.dma import transfer
from kernellang.isa.elementwise import copy_tile, fill
from kernellang.isa.gather import gather_rows
from kernellang.isa.operands import DMA_REACH, SBUF_ONLY, as_rows, judged, read, resolved, write
from kernellang.isa.partitions import row_length
from kernellang.isa.psum import multiply
from kernellang.releases.forms import UNTRANSPOSED_MATMUL
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.grid import NkiGrid
from kernellang.tensor.grid_data import GridData, fitted_to_partitions, in_grid_order, laid_out_like
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import begin


@memoised
def load(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copies from HBM into a new SBUF tile."""
    builder = begin("nl.load", "dma")
    is_grid = type(src) is GridData
    source = read(builder, "src", fitted_to_partitions(src, builder.rules.partitions) if is_grid else src, HBM, True)
    tile = NkiTensor(source.shape if len(source.shape) > 1 else (*source.shape, 1), dtype or source.dtype)
    transfer(builder, tile, source)
    return laid_out_like(tile, src) if is_grid else tile


@memoised
def store(dst: NkiTensor, value: NkiTensor) -> None:
    """Copies an SBUF tile to HBM."""
    builder = begin("nl.store", "dma")
    if getattr(dst, "buffer", None) in ON_CHIP and getattr(value, "buffer", None) in HBM:
        builder.fail("illegal-operand", "dst is a tile, and value is in HBM", "the destination comes first: swap them")
    if type(dst) is GridData or type(value) is GridData:
        dst, value = in_grid_order(dst, value)
    transfer(builder, write(builder, "dst", dst, HBM, True), read(builder, "value", value, SBUF_ONLY, True))


def assign(dst: NkiTensor, value: Any) -> None:
    """`tensor[key] = value`: a memset, a copy between tiles, or a DMA."""
    on_chip = dst.storage.space in ON_CHIP and getattr(value, "buffer", PSUM) in ON_CHIP
    builder = begin("assignment", "vector" if on_chip else "dma")
    if isinstance(value, NkiGrid):
        resolved(builder, "the value", value)
    dst, value = in_grid_order(dst, value)
    reach = ON_CHIP if on_chip or not isinstance(value, NkiTensor) else DMA_REACH
    target = write(builder, "the destination", dst, reach, True)
    if isinstance(value, NkiTensor):
        (copy_tile if on_chip else transfer)(builder, target, read(builder, "the value", value, reach, True))
    else:
        fill(builder, target, value)


NkiTensor._assign = assign


def load_transpose2d(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Loads a matrix from HBM, transposed. Any further dimensions have size 1, and stay."""
    builder = begin("nl.load_transpose2d", "dma")
    source = read(builder, "src", src, HBM, True)
    if source.ndim < 2 or source.size != source.shape[0] * source.shape[1]:
        builder.fail("illegal-operand", f"src has shape {source.shape}", "index or reshape it to two dimensions")
    order = (1, 0, *range(2, source.ndim))
    tile = NkiTensor(tuple(source.shape[axis] for axis in order), dtype or source.dtype)
    transfer(builder, tile, permuted(source, order))
    return tile


def broadcast_to(x: NkiTensor, shape: Any, dtype: Any = None) -> NkiTensor:
    """Repeats the dimensions of size 1. Unlike the view `.broadcast`, it can grow the partitions."""
    builder = begin("nl.broadcast_to", "vector")
    source, sizes = read(builder, "x", x), as_ints(shape, "a size")
    if len(sizes) != source.ndim or any(old not in (1, new) for old, new in zip(source.shape, sizes, strict=True)):
        message = f"cannot broadcast shape {source.shape} to {sizes}"
        builder.fail("illegal-operand", message, "the ranks must be equal, and only sizes of 1 can grow")
    if sizes == x.shape and (dtype is None or x.dtype == dtype):
        return x
    if sizes[0] != source.shape[0]:
        builder.instruction.engine = "tensor"  # a product with a row of ones
    tile = NkiTensor(sizes, dtype or source.dtype)
    builder.copy(tile, broadcast(builder.source(source, source.shape), sizes))
    return tile


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    """A view with a new dimension of size 1."""
    if not isinstance(x, NkiTensor):
        resolved(begin("nl.expand_dims", "vector"), "x", x)
    return x.expand_dim(axis)


def gather_flattened(data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: Any = None) -> NkiTensor:
    """`result[p, i] = data[p, indices[p, i]]`, with the free dimensions of `data` flattened. `axis` has no effect."""
    builder = begin("nl.gather_flattened", "gpsimd")
    source = read(builder, "data", data, SBUF_ONLY)
    tile = NkiTensor(read(builder, "indices", indices, SBUF_ONLY).shape, dtype or source.dtype)
    gather_rows(builder, tile, source, indices)
    return tile


def transpose(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Swaps the partitions with the free elements, into a new PSUM tile."""
    builder = begin("nl.transpose", "tensor")
    source = read(builder, "x", x, SBUF_ONLY)
    tile = NkiTensor((row_length(source), source.shape[0]), dtype or source.dtype, PSUM)
    if tile.dtype is not source.dtype:
        source = builder.map(builder.scratch(source.shape, tile.dtype), 0, source)
    tensor_engine.transpose(builder, tile, source)
    return tile


def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    """`x.T @ y` with `transpose_x`, in a new float32 PSUM tile. Without it `x @ y`, and a warning: NKI lacks that."""
    builder = begin("nl.matmul", "tensor")
    left, right = (as_rows(builder, read(builder, role, tile, SBUF_ONLY)) for role, tile in (("x", x), ("y", y)))
    if not transpose_x:
        builder.uses(UNTRANSPOSED_MATMUL)
        builder.report(
            "unsupported",
            "NKI compiles this only with transpose_x=True",
            "load x transposed, or transpose it with nisa.nc_transpose",
            severity="warning",
        )
        left = permuted(left, (1, 0))
    tile = NkiTensor((left.shape[1], right.shape[1]), dtypes.float32, PSUM)
    judged(builder, "nc_matmul", {"dst": tile, "stationary": left, "moving": right})
    multiply(builder, tile, tile, left, right, False)
    return tile


def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    """Prints a tensor's values when the kernel runs, on every launch."""
    builder = begin("nl.device_print", "dma")
    source = read(builder, "tensor", tensor, (*ON_CHIP, *HBM), True)
    label = f"[core {builder.core}] {print_prefix}" if builder.launch.cores > 1 else str(print_prefix)
    builder.emit(ops.Print(builder.instruction, (builder.source(source, source.shape),), ops.Printer(label)))
