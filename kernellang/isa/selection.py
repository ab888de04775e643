"""Instructions that make positions, and choose between values by position or by a predicate."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import Shape, View, broadcast, row_major
from kernellang.ir.scalars import const, intern
from kernellang.isa import constants
from kernellang.isa.accumulators import command_of, map_and_reduce, settings
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    as_signed,
    judged,
    number,
    scalar_or_column,
    word,
)
from kernellang.isa.operators import (
    WORDS,
    constant_for,
    exact_for,
    name_of,
)
from kernellang.isa.registers import integer_operand
from kernellang.isa.rules.selection import LOWEST_FLOAT32
from kernellang.tensor.arguments import as_ints
from kernellang.tensor.run_time import RunTimeValue
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin


def _pattern(builder: Builder, pattern: Any) -> tuple[Shape, Shape]:
    """The steps and the counts."""
    pairs = [as_ints(pair, "a step or a count") for pair in pattern] if isinstance(pattern, list | tuple) else []
    if not pairs or any(len(pair) != 2 or pair[1] < 1 for pair in pairs):
        builder.fail("illegal-operand", f"{pattern!r} is not a pattern", "write [[step, count], ...]")
    steps, counts = zip(*pairs, strict=True)
    return steps, counts


def _affine(
    builder: Builder, shape: Shape, steps: Shape, offset: Any, multiplier: Any, integers: dtypes.DType = dtypes.int32
) -> ops.Operand:
    strides = (word(builder, "channel_multiplier", multiplier), *(word(builder, "a step", step) for step in steps))
    if not isinstance(offset, RunTimeValue):
        return ops.Iota(strides, word(builder, "offset", offset))
    start = integer_operand(builder, "offset", offset)
    assert isinstance(start, View)
    return builder.computed(shape, ("add", 0, 1), ops.Iota(strides, 0), broadcast(start, shape), compute=integers)


def iota(
    dst: NkiTensor, pattern: Any, offset: Any = 0, channel_multiplier: int = 0, name: str | None = None
) -> NkiInstruction:
    """Writes `offset + partition * channel_multiplier + sum(step * index)`, over `[step, count]` pairs.

    `offset` is an int, a register or a scalar.
    """
    builder = begin("nisa.iota", "gpsimd")
    steps, counts = _pattern(builder, pattern)
    (target,) = judged(builder, "iota", {"dst": dst}, counts=counts)
    shape, compute = (target.shape[0], *counts), exact_for(target)
    values = _affine(builder, shape, steps, offset, channel_multiplier, compute if compute in WORDS else dtypes.int32)
    builder.deliver(target, builder.map(builder.destination(target, shape), 0, values, compute=compute))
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
    is_older = isinstance(on_false_value, NkiTensor) and not isinstance(on_true_tile, NkiTensor)
    if is_older:  # NKI 0.2 had offset third
        later = (on_true_tile, on_false_value, cmp_op, offset or np.equal)
        offset, (channel_multiplier, on_true_tile, on_false_value, cmp_op) = channel_multiplier, later
    comparison, (steps, counts) = name_of(cmp_op), _pattern(builder, pattern)
    tensors = {"dst": dst, "on_true_tile": on_true_tile}
    target, source = judged(
        builder, "affine_select", tensors, cmp_op=comparison, counts=counts, offset_comes_third=is_older
    )
    shape = (target.shape[0], *counts)
    values = _affine(builder, shape, steps, offset, channel_multiplier)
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
    first, second, reducer = name_of(comp_op0), name_of(comp_op1), name_of(reduce_op)
    filler, start = number(builder, "on_false_value", on_false_value), word(builder, "range_start", range_start)
    command = command_of(builder, reduce_cmd)
    target, source = judged(
        builder,
        "range_select",
        {"dst": dst, "on_true_tile": on_true_tile},
        comp_op0=first,
        comp_op1=second,
        bound0=bound0,
        bound1=bound1,
        range_start=start,
        on_false_value=filler,
        reduce_op=reducer,
        **settings(command, reduce_res),
    )
    bounds = [scalar_or_column(builder, f"bound{i}", bound, source) for i, bound in enumerate((bound0, bound1))]
    positions = ops.Iota((0, *row_major(target.shape[1:])), start)
    expr = intern(("where", ("multiply", (first, 1, 2), (second, 1, 3)), 0, 4))
    map_and_reduce(builder, target, expr, (source, positions, *bounds, filler), command, reducer, reduce_res)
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
    reducer, command = name_of(reduce_op), command_of(builder, reduce_cmd)
    tensors = {"dst": dst, "on_true": on_true, "predicate": predicate}
    target, source, mask = judged(
        builder, "select_reduce", tensors, on_false=on_false, reduce_op=reducer, **settings(command, reduce_res)
    )
    operands = (source, mask, scalar_or_column(builder, "on_false", on_false, source))
    expr = ("where", 1, 2, 0) if reverse_pred else ("where", 1, 0, 2)
    map_and_reduce(builder, target, expr, operands, command, reducer, reduce_res)
    return ISSUED


def tensor_copy_predicated(
    dst: NkiTensor, src: Any, predicate: NkiTensor, reverse_pred: bool = False, name: str | None = None
) -> NkiInstruction:
    """Writes `src`, a tile of the same dtype or a number, where the predicate is set, and leaves the rest."""
    builder = begin("nisa.tensor_copy_predicated", "vector")
    tensors, reverse = {"dst": dst, "predicate": predicate}, bool(reverse_pred)
    source: View | float
    if isinstance(src, NkiTensor):
        target, mask, source = judged(builder, "tensor_copy_predicated", tensors | {"src": src}, reverse_pred=reverse)
        compute = exact_for(target, source) if mask.dtype.kind != "float" else dtypes.float32
    else:
        target, mask = judged(builder, "tensor_copy_predicated", tensors, src=src, reverse_pred=reverse)
        compute = exact_for(target) if mask.dtype.kind != "float" else dtypes.float32
        source = constant_for(compute, number(builder, "src", src))
    builder.map(
        target, ("where", 0, 2, 1) if reverse_pred else ("where", 0, 1, 2), mask, source, target, compute=compute
    )
    return ISSUED
