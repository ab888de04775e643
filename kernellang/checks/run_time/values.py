"""Tests on the values that one operation takes and gives: `nan`, repeated indices, and what the other tests share."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernellang.errors import Finding, Severity
from kernellang.ir.analysis.footprints import Array, affine
from kernellang.ir.dtypes import float32
from kernellang.ir.memory import SCRATCH, View
from kernellang.ir.ops import Copy, Iota, Map, Matmul, Op, Reduce, Scan, Sort
from kernellang.ir.scalars import FUNCTIONS, Expr, decompose

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_PRIMITIVES = frozenset(name for name, function in FUNCTIONS.items() if function.decomposition is None)


class Fault(NamedTuple):
    """What one operation did wrong, and a result that it would or might have had without that."""

    finding: Finding
    other_result: Array


def evaluate(expr: Expr, operands: Sequence[Array]) -> Array:
    """In the float type of the operands."""
    if isinstance(expr, int):
        return operands[expr]
    dtype = operands[0].dtype
    if expr[0] == "const":
        return np.array(expr[1], dtype)
    if expr[0] not in _PRIMITIVES:
        return evaluate(decompose(expr, _PRIMITIVES), operands)
    function = np.vectorize(math.erf) if expr[0] == "erf" else getattr(np, expr[0])
    return np.asarray(function(*(evaluate(argument, operands) for argument in expr[1:])), dtype)


def folded_axes(op: Reduce) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(op.dst.shape) if size == 1)


def finding_at(op: Op, code: str, what: str, flags: Array, advice: str, severity: Severity = "error") -> Finding:
    instruction, dst = op.instruction, op.writes()[0]
    where = ""
    if dst.storage.space is not SCRATCH:
        where = f", at element {list(first_of(flags))} of what it writes to {dst.storage.label}"
    message = f"{instruction.name} on {instruction.place} {what}{where}"
    return instruction.site.finding(code, message, advice, severity=severity)


def first_of(flags: Array) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(flags.argmax(), flags.shape))


def operands_of(op: Op, inputs: Sequence[Array]) -> list[Array]:
    """An array for each operand of a map, numbers and iotas included; for other operations, the inputs."""
    if type(op) is not Map:
        return list(inputs)
    rest, operands = iter(inputs), []
    for operand in op.operands:
        if isinstance(operand, Iota):
            operands.append(affine(op.dst.shape, operand.strides, operand.offset))
        else:
            operands.append(next(rest) if isinstance(operand, View) else np.array(operand, np.float64))
    return operands


def reached(op: Op, flags: Sequence[Array]) -> Array:
    """The elements of the result that are made from a flagged element of an operand."""
    if type(op) is Matmul:
        flags = [np.asarray(flags[0].any(axis=0))[:, None], np.asarray(flags[1].any(axis=0)), *flags[2:]]
    any_of: Array = functools.reduce(np.logical_or, flags, np.array(False))
    if isinstance(op, Reduce | Sort):
        return np.asarray(any_of.any(axis=folded_axes(op) if type(op) is Reduce else 1, keepdims=True))
    return np.logical_or.accumulate(any_of, axis=1) if type(op) is Scan else any_of


def computes_in_float(op: Op) -> bool:
    if type(op) is Copy:
        return op.src.dtype is not op.dst.dtype
    return op.compute is float32 if isinstance(op, Map | Reduce) else isinstance(op, Matmul | Scan | Sort)


def may_make_nan(op: Op) -> bool:
    return computes_in_float(op) and bool(op.reads()) and op.writes()[0].dtype.kind == "float"


def made_nan(op: Op, inputs: Sequence[Array], result: Array, padding: Array) -> Finding | None:
    """An infinity may come from an infinity, and a NaN from a NaN. The largest float32 stands for infinity in masks.

    `padding` flags the elements of the result that are made from never-written data. They raise no alarm.
    """
    if np.isfinite(result).all():
        return None
    operands = operands_of(op, inputs)
    excused = padding | reached(op, [np.isnan(each) for each in operands]) | _filled(op, result)
    had_infinity = reached(op, [np.abs(each) >= _LARGEST_FLOAT32 for each in operands])
    made = ~excused & (np.isnan(result) | (np.isinf(result) & ~had_infinity))
    if not made.any():
        return None
    place = first_of(made)
    what = f"makes {result[place]} in {op.writes()[0].dtype}"
    if isinstance(op, Copy | Map):
        what += f" from {' and '.join(f'{np.broadcast_to(each, made.shape)[place]:g}' for each in operands)}"
    advice = "keep the values in range: subtract the maximum before exp, add an epsilon, or use a wider dtype"
    return finding_at(op, "nan", what, made, advice)


def _filled(op: Op, result: Array) -> Array:
    """Where a select put in a number that is too large for the destination, as masks do on purpose."""
    filled = np.array(False)
    if type(op) is Map and isinstance(op.expr, tuple) and op.expr[0] == "where":
        for number in (op.operands[choice] for choice in op.expr[2:] if isinstance(choice, int)):
            if isinstance(number, float | int) and abs(number) > float(ml_dtypes.finfo(op.dst.dtype.numpy).max):
                filled = filled | (result == math.copysign(math.inf, number))
    return filled


def is_scatter_add(op: Op) -> bool:
    return type(op) is Copy and op.dst.index is not None and op.instruction.name == "nisa.dma_compute"


def repeats_in(scatter: Copy, indices: Array) -> Array:
    """The indices in range that occur more than once, in order."""
    assert scatter.dst.index is not None
    rows, counts = np.unique(indices[(indices >= 0) & (indices < scatter.dst.index.limit)], return_counts=True)
    return np.asarray(rows[counts > 1])


def repeated_index(op: Op, indices: Array) -> Finding | None:
    assert type(op) is Copy
    if not (rows := repeats_in(op, indices)).size:
        return None
    message = (
        f"{op.instruction.name}: index {rows[0]} of {op.dst.storage.label} occurs more than once "
        "in one scatter-add, so all but one of its updates are lost"
    )
    advice = "merge the repeats first; give padding an index that is out of range, with oob_mode=nisa.oob_mode.skip"
    return op.instruction.site.finding("illegal-operand", message, advice, severity="warning")
