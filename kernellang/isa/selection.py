"""Instructions that make positions, and choose between values by position or by a predicate."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import Shape, View, row_major
from kernellang.ir.scalars import const, intern
from kernellang.isa import constants
from kernellang.isa.accumulators import map_and_reduce
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    SBUF_ONLY,
    as_signed,
    has_dtype,
    illegal,
    need_generation,
    not_both_in_psum,
    number,
    read,
    row_length,
    same_dtype,
    same_size,
    scalar_or_column,
    word,
    write,
)
from kernellang.isa.operators import COMPARISONS, FLOATS, INTEGERS, WORDS, constant_for, exact_for, operator
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

LOWEST_FLOAT32 = float(np.finfo(np.float32).min)


def _affine(builder: Builder, dst: View, pattern: Any, offset: Any, multiplier: Any) -> tuple[Shape, ops.Iota]:
    pairs = [as_ints(pair, "a step or a count") for pair in pattern] if isinstance(pattern, list | tuple) else []
    if not pairs or any(len(pair) != 2 or pair[1] < 1 for pair in pairs):
        builder.fail("illegal-operand", f"{pattern!r} is not a pattern", "write [[step, count], ...]")
    if len(pairs) > 4:
        illegal(builder, f"the pattern has {len(pairs)} pairs", "use at most 4")
    steps, counts = zip(*pairs, strict=True)
    if math.prod(counts) != row_length(dst):
        message = f"the pattern makes {math.prod(counts)} elements, and dst has {row_length(dst)} in each partition"
        builder.fail("illegal-operand", message, "the counts multiply to the free size; partitions have no pair")
    strides = (word(builder, "channel_multiplier", multiplier), *(word(builder, "a step", step) for step in steps))
    return (dst.shape[0], *counts), ops.Iota(strides, word(builder, "offset", offset))


def iota(
    dst: NkiTensor, pattern: Any, offset: int = 0, channel_multiplier: int = 0, name: str | None = None
) -> NkiInstruction:
    """Writes `offset + partition * channel_multiplier + sum(step * index)`, over `[step, count]` pairs."""
    builder = begin("nisa.iota", "gpsimd")
    target = write(builder, "dst", dst, SBUF_ONLY)
    shape, values = _affine(builder, target, pattern, offset, channel_multiplier)
    builder.deliver(target, builder.map(builder.destination(target, shape), 0, values, compute=exact_for(target)))
    return ISSUED


def affine_select(
    dst: NkiTensor,
    pattern: Any,
    channel_multiplier: int,
    on_true_tile: Any,
    on_false_value: Any,
    cmp_op: Any = np.equal,
    offset: Any = 0,
    name: str | None = None,
) -> NkiInstruction:
    """Keeps `on_true_tile` where `cmp_op(value, 0)` holds for the value that `iota` would write there."""
    builder = begin("nisa.affine_select", "gpsimd")
    if isinstance(on_false_value, NkiTensor) and not isinstance(on_true_tile, NkiTensor):  # NKI 0.2 had offset third
        later = (on_true_tile, on_false_value, cmp_op, offset or np.equal)
        offset, (channel_multiplier, on_true_tile, on_false_value, cmp_op) = channel_multiplier, later
    comparison = operator(builder, "cmp_op", cmp_op, COMPARISONS)
    target, source = write(builder, "dst", dst, SBUF_ONLY), read(builder, "on_true_tile", on_true_tile, SBUF_ONLY)
    same_size(builder, "dst", target, "on_true_tile", source)
    shape, values = _affine(builder, target, pattern, offset, channel_multiplier)
    compute = exact_for(target, source)
    filler = constant_for(compute, number(builder, "on_false_value", on_false_value))
    if compute is dtypes.uint32:  # the comparison is signed
        compute, filler = dtypes.int32, as_signed(int(filler))
    expr = intern(("where", (comparison, 1, const(0)), 0, 2))
    builder.deliver(
        target, builder.map(builder.destination(target, shape), expr, source, values, filler, compute=compute)
    )
    return ISSUED


def range_select(
    dst: NkiTensor,
    on_true_tile: NkiTensor,
    comp_op0: Any,
    comp_op1: Any,
    bound0: NkiTensor,
    bound1: NkiTensor,
    reduce_cmd: constants.reduce_cmd = constants.reduce_cmd.reset_reduce,
    reduce_res: NkiTensor | None = None,
    reduce_op: Any = np.maximum,
    range_start: int = 0,
    on_false_value: float = LOWEST_FLOAT32,
    name: str | None = None,
) -> NkiInstruction:
    """Keeps the elements whose `range_start + position` passes both bounds, and takes each row's maximum (trn2 on)."""
    builder = begin("nisa.range_select", "vector")
    need_generation(builder, 3)
    allowed = [each for each in COMPARISONS if each != "not_equal"]
    first, second = operator(builder, "comp_op0", comp_op0, allowed), operator(builder, "comp_op1", comp_op1, allowed)
    reducer = operator(builder, "reduce_op", reduce_op, ("maximum",))
    target, source = write(builder, "dst", dst), read(builder, "on_true_tile", on_true_tile)
    same_size(builder, "dst", target, "on_true_tile", source)
    has_dtype(builder, "on_true_tile", source, FLOATS)
    filler = number(builder, "on_false_value", on_false_value)
    if not math.isclose(filler, LOWEST_FLOAT32, rel_tol=1e-7):
        illegal(builder, f"on_false_value is {filler}", "the hardware fills with the lowest float32; leave it out")
    bounds = [scalar_or_column(builder, f"bound{i}", bound, source) for i, bound in enumerate((bound0, bound1))]
    positions = ops.Iota((0, *row_major(target.shape[1:])), word(builder, "range_start", range_start))
    expr = intern(("where", ("multiply", (first, 1, 2), (second, 1, 3)), 0, 4))
    map_and_reduce(builder, target, expr, (source, positions, *bounds, filler), reduce_cmd, reducer, reduce_res)
    return ISSUED


def select_reduce(
    dst: NkiTensor,
    predicate: NkiTensor,
    on_true: NkiTensor,
    on_false: Any,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: constants.reduce_cmd = constants.reduce_cmd.idle,
    reduce_op: Any = np.maximum,
    reverse_pred: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`on_true` where the predicate is set, else a number or a column, with an optional maximum of each row."""
    builder = begin("nisa.select_reduce", "vector")
    reducer = operator(builder, "reduce_op", reduce_op, ("maximum",))
    target, source, mask = (
        write(builder, "dst", dst),
        read(builder, "on_true", on_true),
        read(builder, "predicate", predicate),
    )
    same_size(builder, "dst", target, "on_true", source)
    same_size(builder, "on_true", source, "predicate", mask)
    not_both_in_psum(builder, "on_true", source, "predicate", mask)
    has_dtype(builder, "predicate", mask, [*(dtype for dtype in INTEGERS if dtype not in WORDS), dtypes.bool_])
    has_dtype(builder, "on_true", source, [each for each in (*FLOATS, *INTEGERS) if each not in (*WORDS, "tfloat32")])
    operands = (source, mask, scalar_or_column(builder, "on_false", on_false, source, None))
    expr = ("where", 1, 2, 0) if reverse_pred else ("where", 1, 0, 2)
    map_and_reduce(builder, target, expr, operands, reduce_cmd, reducer, reduce_res)
    return ISSUED


def tensor_copy_predicated(
    dst: NkiTensor, src: Any, predicate: NkiTensor, reverse_pred: bool = False, name: str | None = None
) -> NkiInstruction:
    """Writes `src`, a tile of the same dtype or a number, where the predicate is set, and leaves the rest."""
    builder = begin("nisa.tensor_copy_predicated", "vector")
    target, mask = write(builder, "dst", dst), read(builder, "predicate", predicate)
    same_size(builder, "dst", target, "predicate", mask)
    has_dtype(builder, "predicate", mask, (*dtypes.UNSIGNED.values(), dtypes.bool_))
    source: View | float
    if isinstance(src, NkiTensor):
        source = read(builder, "src", src)
        same_size(builder, "dst", target, "src", source)
        same_dtype(builder, "dst", target, "src", source)
        not_both_in_psum(builder, "src", source, "predicate", mask)
        compute = exact_for(target, source) if mask.dtype.kind != "float" else dtypes.float32
    else:
        compute = exact_for(target) if mask.dtype.kind != "float" else dtypes.float32
        source = constant_for(compute, number(builder, "src", src))
    builder.map(
        target, ("where", 0, 2, 1) if reverse_pred else ("where", 0, 1, 2), mask, source, target, compute=compute
    )
    return ISSUED
