"""`precision-loss`: an instruction computes on integers in float32, and its result is not the exact one.

Either float32 rounds an integer, or the integer does not fit the destination and saturates. Floats that saturate are
left alone, since that is how kernels quantise. The positions of an iota must also fit a narrow float.

A range analysis leaves out the operations whose integers are sure to be small, as most index arithmetic is.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from kernellang.callsite import is_library
from kernellang.checks.run_time.values import (
    Fault,
    computes_in_float,
    evaluate,
    finding_at,
    first_of,
    folded_axes,
    operands_of,
    reached,
)
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.dtypes import DType, float32
from kernellang.ir.memory import SCRATCH, Buffer, View, extent, is_whole
from kernellang.ir.ops import Copy, Iota, Loop, Map, Matmul, Op, Operand, Reduce, Scan, Sort, scratch, walk
from kernellang.ir.scalars import Expr, const, positions_in, substitute
from kernellang.targets.machine import UNWRITTEN_INTEGER

_EXACT = 2.0**24  # float32 holds every integer up to this
_ARITHMETIC = ("add", "subtract", "multiply", "square", "power")
_CHOICES = ("maximum", "minimum", "abs_max", "abs_min", "abs", "negative", "relu", "floor", "ceil", "trunc")
_SEARCHES = ("nisa.nc_find_index8", "nisa.nc_match_replace8", "nisa.topk")
_TRUTHS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "sign")
_INTEGRAL = frozenset({*_ARITHMETIC, *_CHOICES, *_TRUTHS, "where"})


@dataclasses.dataclass(frozen=True)
class Suspect:
    """An operation that may lose bits. `integers` are the positions of its operands that may be large integers.

    With `stays_whole`, its result counts as integers too: it is of an integer type, or is held in float32 between
    two stages of one instruction. With `may_not_fit`, integers may give a result that its type cannot hold.
    """

    integers: tuple[int, ...]
    stays_whole: bool
    may_not_fit: bool


def _operands(op: Op) -> Sequence[Operand]:
    return op.operands if type(op) is Map else (op.src,) if type(op) is Copy else op.reads()


def _holds_integers(operand: Operand, op: Op) -> bool:
    """A number counts only if float32 rounds it on its way to an integer."""
    if isinstance(operand, View):
        return operand.dtype.kind == "int"
    if isinstance(operand, Iota):
        return True
    return (
        _EXACT < abs(operand) < 2**32 and op.writes()[0].dtype.kind == "int" and float(np.float32(operand)) != operand
    )


def find_suspects(schedule: list[Op]) -> dict[Op, Suspect]:
    for op in filter(computes_in_float, walk(schedule)):
        for operand in _operands(op):
            if _holds_integers(operand, op):
                return _Ranges(schedule).suspects
    return {}


@functools.cache
def _largest_of(dtype: DType) -> float:
    return 2.0 ** (8 * dtype.itemsize) if dtype.kind == "int" else 1.0 if dtype.kind == "bool" else math.inf


class _Ranges:
    """For each buffer of integers, a bound on their magnitudes."""

    def __init__(self, schedule: list[Op]) -> None:
        self.suspects: dict[Op, Suspect] = {}
        self._bounds: dict[Buffer, float] = {}
        self._whole: set[Buffer] = set()  # float32 scratch that holds integers
        self._naturals: set[Buffer] = set()  # that hold no negative number
        self._follow(schedule)

    def _follow(self, body: list[Op]) -> None:
        for op in body:
            if type(op) is Loop:
                self._bounds.update((view.storage, math.inf) for inner in walk(op.body) for view in inner.writes())
                self._naturals -= {view.storage for inner in walk(op.body) for view in inner.writes()}
                unknown = dict(self._bounds), set(self._naturals)
                self._follow(op.body)
                self._bounds, self._naturals = unknown
            for dst in op.writes():
                self._write(op, dst)

    def _bound(self, operand: Operand, op: Op) -> float:
        if isinstance(operand, Iota):
            return max(abs(operand.offset + end) for end in extent(op.writes()[0].shape, operand.strides))
        if not isinstance(operand, View):
            return abs(operand)
        storage = operand.storage
        is_followed = not storage.punned and (storage.dtype.kind == "int" or storage in self._whole)
        known = self._bounds.get(storage, math.inf) if is_followed else math.inf
        return min(known, _largest_of(operand.dtype))

    def _is_natural(self, operand: Operand, op: Op) -> bool:
        if isinstance(operand, Iota):
            return operand.offset + extent(op.writes()[0].shape, operand.strides)[0] >= 0
        if not isinstance(operand, View):
            return operand >= 0
        return operand.dtype.numpy.kind in "ub" or (operand.storage in self._naturals and not operand.storage.punned)

    def _write(self, op: Op, dst: View) -> None:
        operands, storage = _operands(op), dst.storage
        tiles = [each for each in operands if isinstance(each, View | Iota)]
        integers = [
            place
            for place, each in enumerate(operands)
            if _holds_integers(each, op) or (isinstance(each, View) and each.storage in self._whole)
        ]
        is_stage = storage.space is SCRATCH and dst.dtype is float32
        if not integers and dst.dtype.kind != "int" and not is_stage:
            return
        bounds = [self._bound(each, op) for each in operands]
        result, peak = _result_bounds(op, bounds)
        is_natural = all(self._is_natural(each, op) for each in operands) and _keeps_sign(op)
        numbers = [each for each in operands if not isinstance(each, View | Iota)]
        is_integral = len(tiles) == sum(isinstance(operands[place], View | Iota) for place in integers)
        is_integral = is_integral and all(float(number).is_integer() for number in numbers)
        if type(op) is Map:
            integers = sorted(set(integers) & set(positions_in(_without_predicate(op.expr))))
        is_stage = is_stage and bool(integers) and (type(op) is not Map or 0 in integers or len(tiles) == len(integers))
        if integers and computes_in_float(op):
            stays_whole = is_stage or dst.dtype.kind in ("int", "bool")
            # What an earlier stage left in float32 cannot be rounded again on its way in.
            wide = tuple(place for place in integers if bounds[place] > _EXACT and _holds_integers(operands[place], op))
            may_not_fit = is_integral and _may_not_fit(op, result, is_natural)
            if wide or (stays_whole and peak > _EXACT) or may_not_fit:
                self.suspects[op] = Suspect(wide, stays_whole, may_not_fit)
        elif isinstance(op, Map | Reduce) and op.compute is not float32 and _may_wrap(op, dst):
            result = math.inf
        if not computes_in_float(op) and result > _EXACT:
            is_natural = False  # it may have wrapped
        if is_stage:
            self._whole.add(storage)
        else:
            self._whole.discard(storage)
        replaces = is_whole(dst) and not (type(op) is Copy and op.index)
        is_fresh = storage.core is not None and storage.data is None
        before = 0 if replaces else self._bounds.get(storage, UNWRITTEN_INTEGER if is_fresh else math.inf)
        self._bounds[storage] = max(before, result)
        if not is_natural:
            self._naturals.discard(storage)
        elif replaces:
            self._naturals.add(storage)


def _functions_in(op: Op) -> set[str]:
    def inside(expr: Expr) -> set[str]:
        if isinstance(expr, int):
            return set()
        if expr[0] == "const":
            return {"negative"} if expr[1] < 0 else set()
        return {expr[0]}.union(*map(inside, expr[1:]))

    if type(op) is Scan:
        return {op.inner, op.outer}
    return inside(op.expr) if type(op) is Map else {op.function} if type(op) is Reduce else set()


def _keeps_sign(op: Op) -> bool:
    return _functions_in(op) <= _INTEGRAL - {"subtract", "negative"}


def _may_not_fit(op: Op, bound: float, is_natural: bool) -> bool:
    """The library saturates where it says so, and a search marks what it does not find in that way."""
    dst = op.writes()[0]
    if isinstance(op, Sort | Matmul) or op.instruction.name in _SEARCHES or is_library(op.instruction.site.file):
        return False
    if dst.dtype.kind == "float" and op.instruction.name == "nisa.iota":
        return bool(bound > 2 ** (ml_dtypes.finfo(dst.dtype.numpy).nmant + 1))
    if dst.dtype.kind != "int" or not _functions_in(op) <= _INTEGRAL:
        return False
    limits = np.iinfo(dst.dtype.numpy)
    return bool(bound > limits.max or (limits.min == 0 and not is_natural))


def _may_wrap(op: Map | Reduce, dst: View) -> bool:
    """In integer arithmetic, a small negative number can become a large one: unsigned, or extended with zeros."""
    views = [dst, *op.reads()]
    return op.compute.numpy.kind == "u" or any(
        view.dtype is not op.compute for view in views if view.dtype.kind == "int"
    )


def _without_predicate(expr: Expr) -> Expr:
    """No rounding makes a zero of what was none."""
    return ("maximum", *expr[2:]) if type(expr) is tuple and expr[0] == "where" and type(expr[1]) is int else expr


def _result_bounds(op: Op, bounds: list[float]) -> tuple[float, float]:
    """Bounds on the magnitudes of the result, and of all the sums and products on the way to it."""
    if type(op) is Map:
        return _expression_bounds(op.expr, bounds)
    if type(op) is Copy or (type(op) is Reduce and op.function in _CHOICES):
        return bounds[0], 0
    if type(op) is Sort:
        return op.src.shape[1], 0
    result = bounds[0] * (op.src.size // op.dst.size) if type(op) is Reduce and op.function == "add" else math.inf
    return result, 0 if type(op) is Matmul else result


def _expression_bounds(expr: Expr, bounds: list[float]) -> tuple[float, float]:
    if isinstance(expr, int):
        return bounds[expr], 0
    function = expr[0]
    if function == "const":
        return abs(expr[1]), 0
    sizes, peaks = zip(*(_expression_bounds(argument, bounds) for argument in expr[1:]), strict=True)
    if function == "power":
        return math.inf, math.inf
    if function in _ARITHMETIC:
        result = sum(sizes) if function in ("add", "subtract") else sizes[0] * sizes[-1] if all(sizes) else 0
        return result, max(result, *peaks)
    if function in _TRUTHS or function.startswith("logical"):
        return 1, max(peaks)
    if function == "where":
        return max(sizes[1:]), max(peaks)
    return (max(sizes) + 1 if function in _CHOICES else math.inf), max(peaks)


def _sums_and_products(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, tuple) and expr[0] != "const":
        if expr[0] in _ARITHMETIC:
            yield expr
        for argument in expr[1:]:
            yield from _sums_and_products(argument)


def screen(op: Op, suspect: Suspect) -> list[list[Op]]:
    """Lists of operations, of which each last one writes a 1 where a value is too large to be sure of."""
    instruction, operands = op.instruction, _operands(op)

    def mapped(expr: Expr, *views: Operand) -> Map:
        shape = op.writes()[0].shape if type(op) is Map else next(v.shape for v in views if isinstance(v, View))
        return Map(instruction, scratch(instruction, shape), expr, views, float32)

    def large(*terms: Expr) -> Expr:
        largest: Expr = ("abs", terms[0])
        for term in terms[1:]:
            largest = ("maximum", largest, ("abs", term))
        return ("less_equal", const(_EXACT), largest)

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
    if suspect.stays_whole and (type(op) is Scan or (type(op) is Reduce and op.function in _ARITHMETIC)):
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
        if not in_stages or op.function not in _ARITHMETIC:
            return exact, np.zeros(())
        reach = function.reduce(np.abs(operands[0]), axes, keepdims=True)
        is_integral = (operands[0] == np.rint(operands[0])).all(axes, keepdims=True)
        return exact, np.where(is_integral & (reach > _EXACT), np.where(_is_rounded(exact), exact, _EXACT + 1), 0)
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
    lost = np.broadcast_to((culprit != 0) & (exact != result), result.shape)
    if not lost.any():
        return None
    value = int(np.broadcast_to(culprit, lost.shape)[first_of(lost)])
    what = f"computes in float32, which turns the integer {value:,} into {int(np.float32(value)):,}"
    advice = "float32 holds integers up to 2**24; nisa.tensor_tensor on int32 tiles in SBUF is exact"
    return Fault(finding_at(op, "precision-loss", what, lost, advice, "warning"), np.where(lost, other, result))
