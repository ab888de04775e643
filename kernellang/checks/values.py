"""`nan`, `precision-loss` and `out-of-domain`: tests on the values that one operation takes and gives.

`padding` flags the elements of its result that are made from never-written data. They raise no alarm.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from kernellang.checks.footprints import Array, affine
from kernellang.errors import Finding, Severity
from kernellang.ir.dtypes import float32
from kernellang.ir.memory import SCRATCH, View
from kernellang.ir.ops import Copy, Iota, Map, Matmul, Op, Operand, Reduce, Scan
from kernellang.ir.scalars import Expr

# The arguments that the scalar engine's fits cover, from NKI's reference for nisa.activation.
DOMAINS = {
    "log": (2.0**-64, 2.0**64),
    "sin": (-math.pi, math.pi),
    "arctan": (-math.pi / 2, math.pi / 2),
    "sqrt": (2.0**-116, 2.0**118),
    "rsqrt": (2.0**-87, 2.0**97),
    "reciprocal": (2.0**-42, 2.0**42),  # of the magnitude
}
_ACTIVATIONS = ("nisa.activation", "nisa.activation_reduce", "nisa.activate2")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_EXACT = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def _finding(op: Op, code: str, what: str, flags: Array, advice: str, severity: Severity = "error") -> Finding:
    instruction, dst = op.instruction, op.writes()[0]
    where = ""
    if dst.storage.space is not SCRATCH:
        where = f", at element {list(_first(flags))} of what it writes to {dst.storage.label}"
    message = f"{instruction.name} on core {instruction.core} {what}{where}"
    return instruction.site.finding(code, message, advice, severity=severity)


def _first(flags: Array) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(flags.argmax(), flags.shape))


def _operands(op: Op, inputs: Sequence[Array]) -> list[Array]:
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


def _reached(op: Op, flags: Sequence[Array]) -> Array:
    """The elements of the result that are made from a flagged element of an operand."""
    if type(op) is Matmul:
        flags = [np.asarray(flags[0].any(axis=0))[:, None], np.asarray(flags[1].any(axis=0)), *flags[2:]]
    reached: Array = functools.reduce(np.logical_or, flags, np.array(False))
    if type(op) is Reduce:
        axes = tuple(axis for axis, size in enumerate(op.dst.shape) if size == 1)
        return np.asarray(reached.any(axis=axes, keepdims=True))
    return np.logical_or.accumulate(reached, axis=1) if type(op) is Scan else reached


def _computes_in_float(op: Op) -> bool:
    if type(op) is Copy:
        return op.src.dtype is not op.dst.dtype
    return op.compute is float32 if isinstance(op, Map | Reduce) else isinstance(op, Matmul | Scan)


def may_make_nan(op: Op) -> bool:
    return _computes_in_float(op) and bool(op.reads()) and op.writes()[0].dtype.kind == "float"


def made_nan(op: Op, inputs: Sequence[Array], result: Array, padding: Array) -> Finding | None:
    """An infinity may come from an infinity, and a NaN from a NaN. The largest float32 stands for infinity in masks."""
    if np.isfinite(result).all():
        return None
    operands = _operands(op, inputs)
    excused = padding | _reached(op, [np.isnan(each) for each in operands]) | _filled(op, result)
    had_infinity = _reached(op, [np.abs(each) >= _LARGEST_FLOAT32 for each in operands])
    made = ~excused & (np.isnan(result) | (np.isinf(result) & ~had_infinity))
    if not made.any():
        return None
    place = _first(made)
    what = f"makes {result[place]} in {op.writes()[0].dtype}"
    if isinstance(op, Copy | Map):
        what += f" from {' and '.join(f'{np.broadcast_to(each, made.shape)[place]:g}' for each in operands)}"
    advice = "keep the values in range: subtract the maximum before exp, add an epsilon, or use a wider dtype"
    return _finding(op, "nan", what, made, advice)


def _filled(op: Op, result: Array) -> Array:
    """Where a select put in a number that is too large for the destination, as masks do on purpose."""
    filled = np.array(False)
    if type(op) is Map and isinstance(op.expr, tuple) and op.expr[0] == "where":
        for number in (op.operands[choice] for choice in op.expr[2:] if isinstance(choice, int)):
            if isinstance(number, float | int) and abs(number) > float(ml_dtypes.finfo(op.dst.dtype.numpy).max):
                filled = filled | (result == math.copysign(math.inf, number))
    return filled


def _is_word(operand: Operand) -> bool:
    return isinstance(operand, Iota) or (
        isinstance(operand, View) and operand.dtype.kind == "int" and operand.dtype.itemsize == 4
    )


def may_lose_bits(op: Op) -> bool:
    operands = op.operands if type(op) is Map else op.reads()[:1] if type(op) is Copy else op.reads()
    return _computes_in_float(op) and any(map(_is_word, (*operands, *op.writes())))


def lost_bits(op: Op, inputs: Sequence[Array], result: Array, padding: Array) -> Finding | None:
    """Looks at the integers that go in and, where integers are added or multiplied into integers, at what comes out."""
    operands = _operands(op, inputs)
    predicate = op.expr[1] if type(op) is Map and isinstance(op.expr, tuple) and op.expr[0] == "where" else None
    for place, values in enumerate(operands):
        if values.dtype.kind not in "iu" or place == predicate:
            continue
        inexact = values.astype(np.float32).astype(np.int64) != values
        alone = [inexact if other == place else np.zeros((1,) * each.ndim, bool) for other, each in enumerate(operands)]
        flags = np.broadcast_to(_reached(op, alone) & ~padding, result.shape)
        if flags.any():
            culprits = np.broadcast_to(values, flags.shape)[flags] if isinstance(op, Copy | Map) else values[inexact]
            return _rounding(op, int(culprits[0]), flags)
    exact = _exact_result(op, operands) if result.dtype.kind in "iu" else None
    if exact is None:
        return None
    flags = (exact.astype(np.float32) != exact) & (np.abs(exact) <= np.iinfo(result.dtype).max) & ~padding
    flags = np.broadcast_to(flags & (exact == np.round(exact)), result.shape)
    return _rounding(op, int(np.broadcast_to(exact, flags.shape)[_first(flags)]), flags) if flags.any() else None


def _exact_result(op: Op, operands: Sequence[Array]) -> Array | None:
    def evaluate(expr: Expr) -> Array | None:
        if isinstance(expr, int):
            return operands[expr].astype(np.float64)
        if expr[0] not in _EXACT:
            return None
        left, right = evaluate(expr[1]), evaluate(expr[2])
        return None if left is None or right is None else np.asarray(_EXACT[expr[0]](left, right))

    if type(op) is Reduce and op.function in _EXACT:
        axes = tuple(axis for axis, size in enumerate(op.dst.shape) if size == 1)
        return np.asarray(_EXACT[op.function].reduce(operands[0].astype(np.float64), axes, keepdims=True))
    return evaluate(op.expr) if type(op) is Map else None


def _rounding(op: Op, value: int, flags: Array) -> Finding:
    what = f"computes in float32, which turns the integer {value:,} into {int(np.float32(value)):,}"
    advice = "float32 holds integers up to 2**24; nisa.tensor_tensor on int32 tiles in SBUF is exact"
    return _finding(op, "precision-loss", what, flags, advice, "warning")


def has_domain(op: Map) -> bool:
    return op.instruction.name in _ACTIVATIONS and isinstance(op.expr, tuple) and op.expr[0] in DOMAINS


def left_domain(op: Op, argument: Array, padding: Array) -> Finding | None:
    """`argument` is what the function was given, after scale and bias."""
    assert type(op) is Map and isinstance(op.expr, tuple)
    function = op.expr[0]
    low, high = DOMAINS[function]
    measured = np.abs(argument) if function == "reciprocal" else argument
    outside = ((measured < np.float32(low)) | (measured > np.float32(high))) & ~padding
    if not outside.any():
        return None
    covered = f"{'magnitudes of ' if function == 'reciprocal' else ''}{low:.4g} to {high:.4g}"
    what = f"gives nl.{function} {argument[_first(outside)]:g}, and the hardware's fit covers {covered}"
    return _finding(op, "out-of-domain", what, outside, "reduce or clamp the argument to that range first")


def is_scatter_add(op: Op) -> bool:
    return type(op) is Copy and op.dst.index is not None and op.instruction.name == "nisa.dma_compute"


def repeated_index(op: Copy, indices: Array) -> Finding | None:
    assert op.dst.index is not None
    rows, counts = np.unique(indices[(indices >= 0) & (indices < op.dst.index.limit)], return_counts=True)
    if not (counts > 1).any():
        return None
    message = (
        f"{op.instruction.name}: index {rows[counts > 1][0]} of {op.dst.storage.label} occurs more than once "
        "in one scatter-add, so all but one of its updates are lost"
    )
    advice = "merge the repeats first; give padding an index that is out of range, with oob_mode=nisa.oob_mode.skip"
    return op.instruction.site.finding("illegal-operand", message, advice, severity="warning")
