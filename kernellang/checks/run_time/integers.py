"""`precision-loss`: an instruction computes on integers in float32, and its result is not the exact one.

Either float32 rounds an integer, or the integer does not fit the destination and saturates. Floats that saturate are
left alone, since that is how kernels quantise. The positions of an iota must also fit a narrow float.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from kernellang.checks.run_time.value_ranges import ARITHMETIC, EXACT, Suspect, inputs_of
from kernellang.checks.run_time.values import (
    Fault,
    evaluate,
    finding_at,
    first_of,
    folded_axes,
    operands_of,
    reached,
)
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.dtypes import float32
from kernellang.ir.memory import View
from kernellang.ir.ops import Copy, Map, Matmul, Op, Operand, Reduce, Scan, Sort, scratch
from kernellang.ir.scalars import Expr, const, positions_in, substitute


def _sums_and_products(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, tuple) and expr[0] != "const":
        if expr[0] in ARITHMETIC:
            yield expr
        for argument in expr[1:]:
            yield from _sums_and_products(argument)


def screen(op: Op, suspect: Suspect) -> list[list[Op]]:
    """Lists of operations, of which each last one writes a 1 where a value is too large to be sure of."""
    instruction, operands = op.instruction, inputs_of(op)

    def mapped(expr: Expr, *views: Operand) -> Map:
        shape = op.writes()[0].shape if type(op) is Map else next(v.shape for v in views if isinstance(v, View))
        return Map(instruction, scratch(instruction, shape), expr, views, float32)

    def large(*terms: Expr) -> Expr:
        largest: Expr = ("abs", terms[0])
        for term in terms[1:]:
            largest = ("maximum", largest, ("abs", term))
        return ("less_equal", const(EXACT), largest)

    tests: list[list[Op]] = []
    if suspect.may_not_fit and op.writes()[0].dtype.kind == "float":
        tests.append([Map(instruction, scratch(instruction, (1, 1)), 0, (1.0,), float32)])
    elif suspect.may_not_fit:
        assert isinstance(op, Map | Copy | Reduce | Scan)
        limits, wide = np.iinfo(op.dst.dtype.numpy), scratch(instruction, op.dst.shape)
        outside = ("maximum", ("less", 0, const(limits.min)), ("less_equal", const(limits.max + 1), 0))
        tests.append([dataclasses.replace(op, dst=wide), mapped(outside, wide)])
    if type(op) is Map:
        terms = [*suspect.integers, *(_sums_and_products(op.expr) if suspect.stays_whole else ())]
        return [*tests, [mapped(large(*terms), *operands)]] if terms else tests
    tests += [[mapped(large(0), operands[place])] for place in suspect.integers]
    if suspect.stays_whole and (type(op) is Scan or (type(op) is Reduce and op.function in ARITHMETIC)):
        # The same fold of the magnitudes bounds every value on the way, in any order.
        sizes = [mapped(("abs", 0), view) for view in operands]
        total = scratch(instruction, op.dst.shape)
        fold: Op
        if type(op) is Reduce:
            fold = Reduce(instruction, total, op.function, sizes[0].dst, float32)
        else:
            assert type(op) is Scan
            inner, outer = ("multiply" if each == "multiply" else "add" for each in (op.inner, op.outer))
            fold = Scan(instruction, total, sizes[0].dst, sizes[1].dst, sizes[2].dst, inner, outer, False, False)
        tests.append([*sizes, fold, mapped(large(0), total)])
    return tests


def _is_rounded(values: Array) -> Array:
    return np.asarray((values.astype(np.float32) != values) & (values == np.rint(values)))


def _computed(expr: Expr, operands: Sequence[Array], in_stages: bool) -> tuple[Array, Array]:
    """The exact value, and a sum or product of integers on the way to it that float32 rounds, or else 0."""
    culprit = np.zeros(())
    for term in _sums_and_products(expr) if in_stages else ():
        value = evaluate(term, operands)
        wholes = [operands[place] == np.rint(operands[place]) for place in positions_in(term)]
        culprit = np.where(functools.reduce(np.logical_and, wholes, _is_rounded(value)), value, culprit)
    return evaluate(expr, operands), culprit


def _exact(op: Op, operands: list[Array], in_stages: bool) -> tuple[Array, Array]:
    """As `_computed`, for an operation on float64 operands."""
    if type(op) is Map:
        return _computed(op.expr, operands, in_stages)
    if type(op) is Scan:
        inner = (op.inner, 2, 0) if op.reverse_inner else (op.inner, 0, 2)
        step = substitute((op.outer, 1, 0) if op.reverse_outer else (op.outer, 0, 1), (inner, 1))
        state, culprit, columns = operands[2][:, 0], np.zeros(()), []
        for first, second in zip(operands[0].T, operands[1].T, strict=True):
            state, latest = _computed(step, (first, second, state), in_stages)
            culprit = np.where(culprit != 0, culprit, latest)
            columns.append(np.broadcast_arrays(state, culprit))
        values, culprits = np.stack(columns, axis=-1)
        return values, culprits
    if type(op) is Reduce:
        axes, function = folded_axes(op), getattr(np, op.function)
        exact = function.reduce(operands[0], axes, keepdims=True)
        if not in_stages or op.function not in ARITHMETIC:
            return exact, np.zeros(())
        reach = function.reduce(np.abs(operands[0]), axes, keepdims=True)
        is_integral = (operands[0] == np.rint(operands[0])).all(axes, keepdims=True)
        return exact, np.where(is_integral & (reach > EXACT), np.where(_is_rounded(exact), exact, EXACT + 1), 0)
    if type(op) is Matmul:
        return operands[0].T @ operands[1] + (operands[2] if op.accumulate else 0), np.zeros(())
    if type(op) is Sort:
        return np.argsort(-operands[0], axis=1, kind="stable")[:, : op.dst.shape[1]], np.zeros(())
    return operands[0], np.zeros(())


def _saturated(op: Op, exact: Array, result: Array) -> Fault | None:
    """No value of the type is right, so the fault's other result is the neighbour of the limit."""
    limits = np.iinfo(result.dtype)
    outside = (exact < limits.min) | (exact > limits.max)
    if not outside.any():
        return None
    place = first_of(outside)
    what = f"saturates the integer {exact[place]:,.0f} to {int(result[place]):,}, the limit of {result.dtype}"
    advice = "use a wider type; if that is meant, clamp with nl.minimum and nl.maximum first"
    other = np.where(outside, np.where(exact < limits.min, limits.min + 1, limits.max - 1), result)
    return Fault(finding_at(op, "precision-loss", what, outside, advice, "warning"), other)


def _rounded_positions(op: Op, exact: Array, result: Array) -> Fault | None:
    """The fault's other result is a step or two of the type towards the exact one."""
    if not (lost := exact != result).any():
        return None
    dtype, place = op.writes()[0].dtype, first_of(lost)
    what = f"rounds the integer {exact[place]:,.0f} to {result[place]:,.0f} in {dtype}"
    step = float(ml_dtypes.finfo(dtype.numpy).eps) * np.abs(exact)
    other = np.where(lost, np.where(np.isfinite(result), result + np.copysign(step, exact - result), 0), result)
    return Fault(finding_at(op, "precision-loss", what, lost, "keep positions in int32 or float32", "warning"), other)


def examine(op: Op, inputs: Sequence[Array], result: Array, suspect: Suspect) -> Fault | None:
    """The fault's other result is the exact one or, where the destination cannot hold that, its other neighbour."""
    operands = [each.astype(np.float64) for each in operands_of(op, inputs)]
    exact, culprit = _exact(op, operands, suspect.stays_whole)
    misfit = _rounded_positions if result.dtype.kind == "f" else _saturated
    if suspect.may_not_fit and (fault := misfit(op, np.broadcast_to(exact, result.shape), result)):
        return fault
    for place in suspect.integers:
        inexact = _is_rounded(operands[place])
        if inexact.any():
            alone = [inexact if at == place else np.zeros((1,) * each.ndim, bool) for at, each in enumerate(operands)]
            value = operands[place] if isinstance(op, Copy | Map) else operands[place][inexact][0]
            culprit = np.where(reached(op, alone), value, culprit)
    if not culprit.any():
        return None
    if result.dtype.kind == "f":
        nearest = exact.astype(np.float32)
        toward = np.where(exact > result, np.inf, -np.inf).astype(np.float32)
        other = np.where(nearest == result, np.nextafter(result, toward), nearest)
    elif result.dtype.kind == "b":
        other = exact = exact != 0
    else:
        limits = np.iinfo(result.dtype)
        other = exact = np.clip(np.nan_to_num(np.rint(exact)), limits.min, limits.max)
    lost = np.broadcast_to((culprit != 0) & (exact != result) & np.isfinite(result), result.shape)
    if not lost.any():
        return None
    value = int(np.broadcast_to(culprit, lost.shape)[first_of(lost)])
    what = f"computes in float32, which turns the integer {value:,} into {int(np.float32(value)):,}"
    advice = "float32 holds integers up to 2**24; nisa.tensor_tensor on int32 tiles in SBUF is exact"
    return Fault(finding_at(op, "precision-loss", what, lost, advice, "warning"), np.where(lost, other, result))
