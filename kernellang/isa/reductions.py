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
    SBUF_ONLY,
    as_rows,
    has_dtype,
    has_size,
    illegal,
    member,
    not_both_in_psum,
    read,
    row_length,
    same_size,
    scalar_or_column,
    write,
)
from kernellang.isa.operators import ARITHMETIC, BITWISE, WORDS, check_unary, need_integers, operator, stage
from kernellang.tensor.arguments import as_axis, as_ints
from kernellang.tensor.memo import memoised
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin, kept_shape

BN_STATS_MAX = 512
_RESET_REDUCE, _LOAD_REDUCE = constants.reduce_cmd.reset_reduce, constants.reduce_cmd.load_reduce
_FOLDS = ("add", "multiply", "maximum", "minimum")
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
_BEFORE_FOLD = ARITHMETIC | {"abs": None}
_REDUCERS = (*_FOLDS, "subtract", *_LOGICAL, *_LOGICAL.values())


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
    function = operator(builder, "op", op, _REDUCERS)
    target, source = write(builder, "dst", dst), read(builder, "data", data)
    axes = trailing_axes(builder, source, axis)
    kept = math.prod(source.shape[1 : axes[0]])
    has_size(builder, "dst", target, source.shape[0], kept, f"that is what axes {list(axes)} leave of {source.shape}")
    if not negate:
        fold(builder, target, function, source, axes)
    elif function in BITWISE:
        builder.fail("illegal-operand", f"nl.{function} cannot be negated", "leave negate out")
    else:
        builder.map(target, ("negative", 0), fold(builder, builder.scratch(target.shape), function, source, axes))
    return ISSUED


def trailing_axes(builder: Builder, data: View, axis: Any) -> Shape:
    rank = len(data.shape)
    if rank == 2 and type(axis) is int and axis == 1:
        return (1,)
    axes = tuple(sorted(as_axis(each, rank, "axis") for each in as_ints(axis, "an axis")))
    if 0 in axes:
        advice = "transpose first, multiply by a column of ones, or use nisa.tensor_partition_reduce"
        builder.fail("illegal-operand", "axis 0 lies across the partitions and cannot be reduced", advice)
    if not axes or axes != tuple(range(rank - len(axes), rank)):
        message = f"axes {list(axes)} are not the last dimensions of shape {data.shape}"
        builder.fail("illegal-operand", message, "list every axis up to the last, or .permute() the view first")
    return axes


def fold(builder: Builder, dst: View, function: str, src: View, axes: Shape) -> View:
    if function in _FOLDS:
        return builder.reduce(dst, function, src, axes)
    if function in BITWISE:
        need_integers(builder, function, dst=dst, data=src)
        return builder.reduce(dst, function, src, axes, dtypes.uint32)
    if function in _LOGICAL:
        truths = builder.map(builder.scratch(src.shape, dtypes.uint8), ("not_equal", 0, const(0)), src)
        return builder.map(dst, 0, builder.reduced(_LOGICAL[function], truths, axes, dtypes.uint32))
    if function == "average":
        count = src.size // math.prod(kept_shape(src.shape, axes))
        return builder.map(dst, ("divide", 0, 1), builder.reduced("add", src, axes), float(count))
    rows = builder.source(src, (dst.size, src.size // dst.size))
    if rows.shape[1] == 1:
        return builder.map(dst, 0, rows)
    rest = builder.reduced("add", sliced(rows, 1, 1, rows.shape[1] - 1), (1,))
    return builder.map(dst, ("subtract", 0, 1), sliced(rows, 1, 0, 1), rest)


def tensor_partition_reduce(dst: NkiTensor, op: Any, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Folds the partitions into one, with add, average, maximum, bitwise_or or bitwise_and."""
    builder = begin("nisa.tensor_partition_reduce", "gpsimd")
    function = operator(builder, "op", op, ("add", "average", "maximum", "bitwise_or", "bitwise_and"))
    target, source = write(builder, "dst", dst, SBUF_ONLY), read(builder, "data", data, SBUF_ONLY)
    has_size(builder, "dst", target, 1, row_length(source), "the result is one partition")
    fold(builder, target, function, source, (0,))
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
    function, reducer = operator(builder, "op0", op0, _BEFORE_FOLD), operator(builder, "reduce_op", reduce_op, _FOLDS)
    target, source = accumulators.destination(builder, dst, reduce_cmd), read(builder, "data", data)
    same_size(builder, "dst", target, "data", source)
    if reverse0:
        builder.report("unsupported", "NKI does not implement reverse0 here", "use tensor_scalar and tensor_reduce")
    if reduce_init is not None and reduce_cmd is not _LOAD_REDUCE:
        illegal(builder, "reduce_init is given without load_reduce", "pass reduce_cmd=nisa.reduce_cmd.load_reduce")
    operands: list[View | float] = [source]
    if function == "abs":
        check_unary(builder, function, "operand0", operand0)
    else:
        operands.append(scalar_or_column(builder, "operand0", operand0, source))
    expr = intern(stage(function, 0, 1, reverse0))
    accumulators.map_and_reduce(
        builder, target, expr, operands, reduce_cmd, reducer, reduce_res, reduce_init, reduce_res_negate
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
    inner, outer = operator(builder, "op0", op0, ARITHMETIC), operator(builder, "op1", op1, ARITHMETIC)
    target, first, second = write(builder, "dst", dst), read(builder, "data0", data0), read(builder, "data1", data1)
    same_size(builder, "data0", first, "data1", second)
    same_size(builder, "dst", target, "data0", first)
    not_both_in_psum(builder, "data0", first, "data1", second)
    first, second = as_rows(builder, first), as_rows(builder, second)
    column = sliced(first, 1, 0, 1)
    start = scalar_or_column(builder, "initial", initial, column, None)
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
    first, second = operator(builder, "op0", op0, ARITHMETIC), operator(builder, "op1", op1, (*_FOLDS, "subtract"))
    target, source = write(builder, "dst", dst), read(builder, "src", src)
    same_size(builder, "dst", target, "src", source)
    narrow = [dtype for dtype in dtypes.DTYPES.values() if dtype.kind in ("float", "int") and dtype not in WORDS]
    has_dtype(builder, "src", source, narrow)
    has_dtype(builder, "dst", target, narrow)
    command = member(builder, "reduce_cmd", reduce_cmd, constants.reduce_cmd)
    if command.name in ("idle", "reset"):
        builder.fail("illegal-operand", f"reduce_cmd is {command.name}", "use reset_reduce, reduce or load_reduce")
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
    target, rows = write(builder, "dst", dst), as_rows(builder, read(builder, "data", data))
    partitions, length = rows.shape
    has_size(builder, "dst", target, partitions, 6, "it takes two triples of count, mean and count times variance")
    if length > BN_STATS_MAX:
        advice = "take the statistics of pieces, and merge them with nisa.bn_aggr"
        illegal(builder, f"data has {length} elements a partition, and the limit is {BN_STATS_MAX}", advice)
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
    target, rows = write(builder, "dst", dst), as_rows(builder, read(builder, "data", data))
    partitions, length = rows.shape
    has_size(builder, "dst", target, partitions, 2, "it takes a mean and a variance")
    if length % 3:
        builder.fail("illegal-operand", f"data has {length} elements a partition", "pass whole triples from bn_stats")
    counts, means, spreads = (sliced(rows, 1, place, length // 3, 3) for place in range(3))
    total, result = builder.reduced("add", counts, (1,)), builder.scratch((partitions, 2))
    weighted = builder.computed(counts.shape, ("multiply", 0, 1), counts, means)
    mean = builder.map(sliced(result, 1, 0, 1), ("divide", 0, 1), builder.reduced("add", weighted, (1,)), total)
    about_mean = ("add", 0, ("multiply", 1, ("square", ("subtract", 2, 3))))
    terms = builder.computed(counts.shape, about_mean, spreads, counts, means, broadcast(mean, counts.shape))
    builder.map(sliced(result, 1, 1, 1), ("divide", 0, 1), builder.reduced("add", terms, (1,)), total)
    builder.copy(target, result)
    return ISSUED
