"""The DMA engines: copies, transposes and sums among HBM and SBUF."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from kernellang.ir import dtypes
from kernellang.ir.memory import HBM, Index, View, permuted, sliced
from kernellang.ir.scalars import Expr
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    DMA_REACH,
    SBUF_ONLY,
    convertible,
    has_dtype,
    illegal,
    member,
    need_generation,
    read,
    same_dtype,
    write,
)
from kernellang.isa.operators import operator
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.grid_data import GridData, in_grid_order, ready_to_transpose
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tensor.wide import halves, refuse_int64
from kernellang.tracing.builder import Builder, begin

_ERROR, _ANY_DGE, _ANY_ENGINE = constants.oob_mode.error, constants.dge_mode.unknown, constants.engine.unknown
_HARDWARE_DGE = constants.dge_mode.hwdge
TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


@memoised
def dma_copy(
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: constants.oob_mode = _ERROR,
    dge_mode: constants.dge_mode = _ANY_DGE,
    engine: constants.engine = _ANY_ENGINE,
    name: str | None = None,
    *,
    dst_rmw_op: Any = None,
    unique_indices: bool = True,
) -> NkiInstruction:
    """Copies among HBM and SBUF, in row-major order. The element counts must be equal; unequal dtypes convert.

    A view with a run-time index gathers or scatters. `oob_mode.skip` leaves out the indices that are out of range.
    `dst_rmw_op=nl.add`, from NKI 0.2, adds to `dst` instead.
    """
    builder = begin("nisa.dma_copy", "dma")
    if type(dst) is GridData or type(src) is GridData:
        dst, src = in_grid_order(dst, src)
    target, source = write(builder, "dst", dst, DMA_REACH, True), read(builder, "src", src, DMA_REACH, True)
    if priority is not None or oob_mode is not _ERROR or dge_mode is not _ANY_DGE or engine is not _ANY_ENGINE:
        if isinstance(priority, constants.oob_mode):  # before NKI 0.4 there was no priority
            priority, oob_mode, dge_mode = None, priority, _ANY_DGE if oob_mode is _ERROR else oob_mode
        _check_modes(builder, priority, dge_mode, engine, dst, src)
        target, source = _with_mode(builder, oob_mode, target), _with_mode(builder, oob_mode, source)
    if dst_rmw_op is None:
        transfer(builder, target, source)
    else:
        operator(builder, "dst_rmw_op", dst_rmw_op, ("add",))
        builder.instruction.name = "nisa.dma_compute"  # which is what it has become
        _accumulate(builder, target, [target, source], unique_indices)
    return ISSUED


def transfer(builder: Builder, dst: View, src: View) -> None:
    if dst.shape != src.shape:
        _same_count(builder, dst, "src", src)
    if dst.dtype is dtypes.int64 or src.dtype is dtypes.int64:
        if dst.dtype is not src.dtype:
            refuse_int64(builder, "only one side", dst if dst.dtype is dtypes.int64 else src)
        dst, src = halves(dst), halves(src)
    convertible(builder, "dst", dst.dtype, "src", src.dtype)
    if dst.index is not None and src.index is not None and src.index.skip:
        builder.fail("unsupported", "both sides have a run-time index with oob_mode.skip", "go through a tile")
    builder.copy(dst, src)


def _same_count(builder: Builder, dst: View, role: str, src: View) -> None:
    if dst.size != src.size:
        builder.fail(
            "illegal-operand",
            f"dst has shape {dst.shape} ({dst.size} elements) and {role} has shape {src.shape} ({src.size})",
            "a DMA needs equal element counts; at a ragged edge, slice the tile as well as the tensor",
        )


def _with_mode(builder: Builder, mode: Any, view: View) -> View:
    index = view.index
    if member(builder, "oob_mode", mode, constants.oob_mode) is _ERROR or index is None:
        return view
    skipping = Index(index.values, index.scale, index.limit, skip=True)
    return View(view.storage, view.dtype, view.shape, view.strides, view.offset, skipping)


def check_priority(builder: Builder, priority: Any) -> None:
    if priority is not None:
        need_generation(builder, 4, "priority=")
        if priority not in range(4):
            illegal(builder, f"priority is {priority!r}", "use 0, 1, 2 or 3")


def _check_modes(builder: Builder, priority: Any, mode: Any, engine: Any, dst: NkiTensor, src: NkiTensor) -> None:
    check_priority(builder, priority)
    mode = member(builder, "dge_mode", mode, constants.dge_mode)
    if mode is _HARDWARE_DGE:
        need_generation(builder, 3, "dge_mode.hwdge")
        if dst.dtype is not src.dtype:
            message = f"dge_mode.hwdge cannot convert {src.dtype} to {dst.dtype}"
            illegal(builder, message, "use dge_mode.swdge, or convert with nisa.tensor_copy")
    chosen = member(builder, "engine", engine, constants.engine).name
    if chosen != "unknown" and (mode is not _HARDWARE_DGE or chosen not in ("sync", "scalar")):
        illegal(builder, f"engine.{chosen} cannot start this DMA", "engine= is sync or scalar, with dge_mode.hwdge")


@memoised
def dma_transpose(
    dst: NkiTensor,
    src: NkiTensor,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: constants.dge_mode = _ANY_DGE,
    oob_mode: constants.oob_mode = _ERROR,
    name: str | None = None,
) -> NkiInstruction:
    """Copies from HBM or SBUF to SBUF with the axes permuted: (1, 0), (2, 1, 0) or (3, 1, 2, 0), by rank."""
    builder = begin("nisa.dma_transpose", "dma")
    dst, src, axes = ready_to_transpose(dst, src, axes)
    target, source = write(builder, "dst", dst, SBUF_ONLY, True), read(builder, "src", src, DMA_REACH, True)
    if isinstance(priority, constants.dge_mode):  # before NKI 0.4 there was no priority
        priority, dge_mode, oob_mode = None, priority, _ERROR if dge_mode is _ANY_DGE else dge_mode
    same_dtype(builder, "dst", target, "src", source)
    _check_modes(builder, priority, dge_mode, _ANY_ENGINE, dst, src)
    order = TRANSPOSES.get(source.ndim)
    if order is None or (axes is not None and as_ints(axes, "an axis") != order):
        message = f"cannot transpose shape {source.shape} by axes {axes}"
        builder.fail("illegal-operand", message, "the axes are (1, 0), (2, 1, 0) or (3, 1, 2, 0), by the rank of src")
    turned = permuted(_with_mode(builder, oob_mode, source), order)
    if turned.shape != target.shape:
        message = f"dst has shape {target.shape}, and src transposed has shape {turned.shape}"
        builder.fail("illegal-operand", message, "give dst exactly that shape")
    if src.dynamic is not None and src.dynamic.kind == "vector":
        _check_gather_transpose(builder, src, src.dynamic.source)
    elif member(builder, "dge_mode", dge_mode, constants.dge_mode) is _HARDWARE_DGE:
        rows = src.shape[0]
        fits = rows == 16 if src.ndim == 2 else rows in (1, 2, 4, 8, 16) and rows * src.shape[-2] % 16 == 0
        if not fits or src.shape[-1] > 128 or src.dtype.itemsize != 2:
            advice = "it takes a 2-byte dtype, 16 rows and a last dimension up to 128; leave dge_mode out"
            illegal(builder, f"dge_mode.hwdge cannot transpose {src.dtype}{list(src.shape)}", advice)
    transfer(builder, _with_mode(builder, oob_mode, target), turned)
    return ISSUED


def _check_gather_transpose(builder: Builder, src: NkiTensor, indices: NkiTensor) -> None:
    need_generation(builder, 3, "a gathering transpose")
    has_dtype(builder, "the index tile", indices, (dtypes.uint32,))
    if src.storage.space not in HBM or src.dtype.itemsize != 2 or src.shape[-1] > 128 or src.shape[0] % 16:
        advice = "it takes a 2-byte dtype in HBM, a multiple of 16 rows and a last dimension up to 128"
        illegal(builder, f"cannot gather and transpose {src.dtype}{list(src.shape)}", advice)
    if indices.shape[0] % 16 or (indices.size > indices.shape[0] and indices.shape[0] != 128):
        advice = "it has a multiple of 16 rows, and exactly 128 if it has several columns"
        illegal(builder, f"the index tile has shape {indices.shape}", advice)


def dma_compute(
    dst: NkiTensor,
    srcs: Sequence[NkiTensor],
    reduce_op: Any,
    scales: Any = None,
    unique_indices: bool = True,
    oob_mode: constants.oob_mode = _ERROR,
    name: str | None = None,
) -> NkiInstruction:
    """Sums up to 16 tensors in HBM or SBUF. With a vector offset, two, one of them `dst`: a gather- or scatter-add."""
    builder = begin("nisa.dma_compute", "dma")
    if callable(scales):  # NKI 0.2 had these two the other way round
        reduce_op, scales = scales, reduce_op
    operator(builder, "reduce_op", reduce_op, ("add",))
    if not isinstance(srcs, list | tuple) or not srcs:
        builder.fail("illegal-operand", "srcs must be a list of tensors", "write srcs=[a, b]")
    if len(srcs) > 16:
        illegal(builder, f"there are {len(srcs)} sources", "add at most 16 at a time")
    if scales is not None and not (isinstance(scales, list | tuple) and list(scales) == [1] * len(srcs)):
        builder.fail("unsupported", f"scales is {scales}", "give 1.0 for each source, and scale with tensor_scalar")
    dst, *srcs = in_grid_order(dst, *srcs)
    target = _with_mode(builder, oob_mode, write(builder, "dst", dst, DMA_REACH))
    sources = [_with_mode(builder, oob_mode, read(builder, f"srcs[{i}]", src, DMA_REACH)) for i, src in enumerate(srcs)]
    gathers = any(each.dynamic is not None and each.dynamic.kind == "vector" for each in (dst, *srcs))
    if gathers and (len(srcs) != 2 or all(src.storage is not dst.storage for src in srcs)):
        illegal(builder, "a vector offset is used without dst among two sources", "write srcs=[dst, other]")
    _accumulate(builder, target, sources, unique_indices)
    return ISSUED


def _accumulate(builder: Builder, dst: View, sources: Sequence[View], unique_indices: bool) -> None:
    if dst.index is not None and not unique_indices and builder.launch.older_api:  # its compiler orders the rows
        rows = [builder.source(each, dst.shape) if each is not dst else each for each in sources]
        for row in range(dst.shape[0]):
            _accumulate(builder, _row(dst, row), [_row(each, row) for each in rows], True)
        return
    if dst.index is not None and not unique_indices:
        advice = "the hardware cannot add to one row twice in one scatter; merge the repeats first"
        builder.fail("unsupported", "unique_indices=False", advice)
    terms = []
    for place, source in enumerate(sources):
        _same_count(builder, dst, f"srcs[{place}]", source)
        convertible(builder, f"srcs[{place}]", source.dtype, "the sum", dtypes.float32)
        if source.index is not None and source.index.skip:
            gathered = builder.computed(source.shape, 0, 0.0)
            builder.copy(gathered, source)
            source = gathered
        terms.append(source)
    builder.map(dst, _sum_of(len(terms)), *terms)


def _row(view: View, row: int) -> View:
    part = sliced(view, 0, row, 1)
    if (index := view.index) is not None:
        part.index = Index(sliced(index.values, 0, row, 1), index.scale, index.limit, index.skip)
    return part


@functools.cache
def _sum_of(count: int) -> Expr:
    return 0 if count == 1 else ("add", _sum_of(count - 1), count - 1)
