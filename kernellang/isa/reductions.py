"""Reductions and scans."""

from __future__ import annotations

import math
from typing import Any

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import Shape, View, broadcast, sliced
from kernellang.ir.scalars import const, intern
from kernellang.isa import accumulators, constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    as_rows,
    judged,
    scalar_or_column,
    usable,
)
from kernellang.isa.operators import (
    BITWISE,
    FOLDS,
    LOGICAL,
    UNARY,
    name_of,
    stage,
)
from kernellang.isa.partitions import row_length
from kernellang.tensor.arguments import as_axis, as_ints
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin, kept_shape

_RESET_REDUCE = constants.reduce_cmd.reset_reduce


@memoised
def tensor_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """Folds the last free dimensions, which `axis` lists. `subtract` gives the first element less all the others."""
    builder = begin("nisa.tensor_reduce", "vector")
    function, axes = name_of(op), trailing_axes(builder, usable(builder, "data", data), axis)
    tensors = {"dst": dst, "data": data}
    target, source = judged(builder, "tensor_reduce", tensors, op=function, axes=axes, negate=bool(negate))
    if not negate:
        fold(builder, target, function, source, axes)
    else:
        builder.map(target, ("negative", 0), fold(builder, builder.scratch(target.shape), function, source, axes))
    return ISSUED


def trailing_axes(builder: Builder, data: View, axis: Any) -> Shape:
    rank = len(data.shape)
    if rank == 2 and type(axis) is int and axis == 1:
        return (1,)
    axes = tuple(sorted(as_axis(each, rank, "axis") for each in as_ints(axis, "an axis")))
    judged(builder, "@axes", {}, axes=axes, shape=data.shape)
    return axes


def fold(builder: Builder, dst: View, function: str, src: View, axes: Shape) -> View:
    if function in FOLDS:
        return builder.reduce(dst, function, src, axes)
    if function in BITWISE:
        return builder.reduce(dst, function, src, axes, dtypes.uint32)
    if function in LOGICAL:
        truths = builder.map(builder.scratch(src.shape, dtypes.uint8), ("not_equal", 0, const(0)), src)
        return builder.map(dst, 0, builder.reduced(LOGICAL[function], truths, axes, dtypes.uint32))
    if function == "average":
        count = src.size // math.prod(kept_shape(src.shape, axes))
        return builder.map(dst, ("divide", 0, 1), builder.reduced("add", src, axes), float(count))
    rows = builder.source(src, (dst.size, src.size // dst.size))
    if rows.shape[1] == 1:
        return builder.map(dst, 0, rows)
    rest = builder.reduced("add", sliced(rows, 1, 1, rows.shape[1] - 1), (1,))
    return builder.map(dst, ("subtract", 0, 1), sliced(rows, 1, 0, 1), rest)


def tensor_partition_reduce(dst: NkiTensor, op: Any, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Folds the partitions into the first one of `dst`, with add, average, maximum, or bitwise and, or or xor."""
    builder = begin("nisa.tensor_partition_reduce", "gpsimd")
    function = name_of(op)
    target, source = judged(builder, "tensor_partition_reduce", {"dst": dst, "data": data}, op=function)
    fold(builder, sliced(target, 0, 0, 1), function, source, (0,))
    return ISSUED


@memoised
def tensor_scalar_reduce(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: NkiTensor | None = None,
    reverse0: bool = False,
    reduce_cmd: constants.reduce_cmd = _RESET_REDUCE,
    reduce_init: Any = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = data op0 operand0`, with each row of that folded into the accumulators and read into `reduce_res`."""
    builder = begin("nisa.tensor_scalar_reduce", "vector")
    function, reducer, command = name_of(op0), name_of(reduce_op), accumulators.command_of(builder, reduce_cmd)
    target, source = judged(
        builder,
        "tensor_scalar_reduce",
        {"dst": dst, "data": data},
        op0=function,
        operand0=operand0,
        reduce_op=reducer,
        reverse0=bool(reverse0),
        reduce_init=reduce_init,
        negate=bool(reduce_res_negate),
        **accumulators.settings(command, reduce_res),
    )
    operands: list[View | float] = [source]
    if function not in UNARY:
        operands.append(scalar_or_column(builder, "operand0", operand0, source))
    expr = intern(stage(function, 0, 1, reverse0))
    accumulators.map_and_reduce(
        builder, target, expr, operands, command, reducer, reduce_res, reduce_init, reduce_res_negate
    )
    return ISSUED


def tensor_tensor_scan(
    dst: NkiTensor,
    data0: NkiTensor,
    data1: NkiTensor,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """Along each row, `s = (data0[i] op0 s) op1 data1[i]` in float32, from `s = initial`; `dst[i]` is each `s`."""
    builder = begin("nisa.tensor_tensor_scan", "vector")
    inner, outer, tensors = name_of(op0), name_of(op1), {"dst": dst, "data0": data0, "data1": data1}
    target, first, second = judged(builder, "tensor_tensor_scan", tensors, op0=inner, op1=outer, initial=initial)
    first, second = as_rows(builder, first), as_rows(builder, second)
    column = sliced(first, 1, 0, 1)
    start = scalar_or_column(builder, "initial", initial, column)
    if not isinstance(start, View):
        start = builder.computed(column.shape, 0, start)
    out = builder.destination(target, first.shape)
    builder.emit(
        ops.Scan(builder.instruction, out, first, second, start, inner, outer, bool(reverse0), bool(reverse1)), out
    )
    builder.deliver(target, out)
    return ISSUED


def running(builder: Builder, function: str, src: View, initial: View) -> View:
    """`s = src[i] function s` along the rows of a two-dimensional view, in a new scratch buffer."""
    out = builder.scratch(src.shape)
    nothing = broadcast(builder.computed((1, 1), 0, -0.0), src.shape)  # x + -0.0 is x, for every x
    builder.emit(ops.Scan(builder.instruction, out, src, nothing, initial, function, "add", False, False), out)
    return out


def tensor_scalar_cumulative(
    dst: NkiTensor,
    src: NkiTensor,
    op0: Any,
    op1: Any,
    imm0: Any,
    imm1: Any = None,
    reduce_cmd: constants.reduce_cmd = _RESET_REDUCE,
    name: str | None = None,
) -> NkiInstruction:
    """Along each row, `acc = (src[i] op0 imm0) op1 acc`, and `dst[i]` is each `acc`. `imm1` seeds `load_reduce`."""
    builder = begin("nisa.tensor_scalar_cumulative", "vector")
    first, second, command = name_of(op0), name_of(op1), accumulators.command_of(builder, reduce_cmd)
    target, source = judged(
        builder,
        "tensor_scalar_cumulative",
        {"dst": dst, "src": src},
        op0=first,
        op1=second,
        imm0=imm0,
        imm1=imm1,
        reduce_cmd=command.name,
    )
    accumulators.follow(builder, command, is_read=False)
    held = accumulators.lanes(builder, source)
    accumulators.prepare(builder, held, command, second, imm1)
    shape = (source.shape[0], row_length(source))
    terms = builder.computed(shape, intern((first, 0, 1)), source, scalar_or_column(builder, "imm0", imm0, source))
    sums = running(builder, second, terms, held)
    builder.copy(held, sliced(sums, 1, shape[1] - 1, 1))
    builder.copy(target, sums)
    return ISSUED


def bn_stats(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Six values a row: count, mean and count times variance of its even positions, then of its odd ones."""
    builder = begin("nisa.bn_stats", "vector")
    target, source = judged(builder, "bn_stats", {"dst": dst, "data": data})
    rows = as_rows(builder, source)
    partitions, length = rows.shape
    stats = builder.computed((partitions, 6), 0, 0.0)
    for parity in range(min(2, length)):
        part = sliced(rows, 1, parity, (length - parity + 1) // 2, 2)
        count, mean, spread = (sliced(stats, 1, 3 * parity + place, 1) for place in range(3))
        builder.map(count, 0, float(part.shape[1]))
        fold(builder, mean, "average", part, (1,))
        squares = builder.computed(part.shape, ("square", ("subtract", 0, 1)), part, broadcast(mean, part.shape))
        builder.reduce(spread, "add", squares, (1,))
    builder.copy(target, stats)
    return ISSUED


def bn_aggr(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Merges the triples that `bn_stats` made into the mean and the variance of each row."""
    builder = begin("nisa.bn_aggr", "vector")
    target, source = judged(builder, "bn_aggr", {"dst": dst, "data": data})
    rows = as_rows(builder, source)
    partitions, length = rows.shape
    counts, means, spreads = (sliced(rows, 1, place, length // 3, 3) for place in range(3))
    total, result = builder.reduced("add", counts, (1,)), builder.scratch((partitions, 2))
    weighted = builder.computed(counts.shape, ("multiply", 0, 1), counts, means)
    mean = builder.map(sliced(result, 1, 0, 1), ("divide", 0, 1), builder.reduced("add", weighted, (1,)), total)
    about_mean = ("add", 0, ("multiply", 1, ("square", ("subtract", 2, 3))))
    terms = builder.computed(counts.shape, about_mean, spreads, counts, means, broadcast(mean, counts.shape))
    builder.map(sliced(result, 1, 1, 1), ("divide", 0, 1), builder.reduced("add", terms, (1,)), total)
    builder.copy(target, result)
    return ISSUED
