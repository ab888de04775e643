"""Value range analysis of integers: finds the operations that may lose bits in float32 or saturate.

Most index arithmetic is sure to stay small, and needs no check in a run. A function is analysed once for each set of
ranges that its parameters come with, and an operation is a suspect if it is one in any of them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from kernellang.callsite import is_library
from kernellang.checks.run_time.values import (
    computes_in_float,
)
from kernellang.ir.dtypes import DType, float32
from kernellang.ir.functions import ZERO, Function, Invocation, is_origin
from kernellang.ir.memory import HBM, SCRATCH, Buffer, View, extent, is_whole
from kernellang.ir.ops import Copy, Iota, Loop, Map, Matmul, Op, Operand, Reduce, Scan, Sort, walk
from kernellang.ir.scalars import Expr, positions_in
from kernellang.targets.machine import UNWRITTEN_INTEGER

EXACT = 2.0**24  # float32 holds every integer up to this
ARITHMETIC = ("add", "subtract", "multiply", "square", "power")
_CHOICES = ("maximum", "minimum", "abs_max", "abs_min", "abs", "negative", "relu", "floor", "ceil", "trunc")
_SEARCHES = ("nisa.nc_find_index8", "nisa.nc_match_replace8", "nisa.topk")
_TRUTHS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "sign")
_INTEGRAL = frozenset({*ARITHMETIC, *_CHOICES, *_TRUTHS, "where"})
_EXACT_PASSES = 1024  # of a repeat; ranges that still grow after these are widened


@dataclasses.dataclass(frozen=True)
class Suspect:
    """An operation that may lose bits. `integers` are the positions of its operands that may be large integers.

    With `stays_whole`, its result counts as integers too: it is of an integer type, or is held in float32 between
    two stages of one instruction. With `may_not_fit`, integers may give a result that its type cannot hold.
    """

    integers: tuple[int, ...]
    stays_whole: bool
    may_not_fit: bool

    def joined(self, other: Suspect) -> Suspect:
        integers = tuple(sorted({*self.integers, *other.integers}))
        return Suspect(integers, self.stays_whole or other.stays_whole, self.may_not_fit or other.may_not_fit)


class _Range(NamedTuple):
    """What is known of a buffer where a call starts or ends. See `_RangeAnalysis`."""

    bound: float
    is_whole: bool
    is_natural: bool


_Offsets = tuple[int, int]
"""The lowest and the highest that an iota's origin is bound at."""


def inputs_of(op: Op) -> Sequence[Operand]:
    return op.operands if type(op) is Map else (op.src,) if type(op) is Copy else op.reads()


def _holds_integers(operand: Operand, op: Op) -> bool:
    """A number counts only if float32 rounds it on its way to an integer."""
    if isinstance(operand, View):
        return operand.dtype.kind == "int"
    if isinstance(operand, Iota):
        return True
    return EXACT < abs(operand) < 2**32 and op.writes()[0].dtype.kind == "int" and float(np.float32(operand)) != operand


def computes_on_integers(op: Op) -> bool:
    """In float32. A program without such an operation has no suspects."""
    return computes_in_float(op) and any(_holds_integers(operand, op) for operand in inputs_of(op))


def find_suspects(schedule: list[Op]) -> dict[Op, Suspect]:
    """Those in functions too."""
    analysis = _RangeAnalysis({}, {}, {ZERO: (0, 0)})
    analysis.follow(schedule)
    return analysis.suspects


@functools.cache
def _largest_of(dtype: DType) -> float:
    return 2.0 ** (8 * dtype.itemsize) if dtype.kind == "int" else 1.0 if dtype.kind == "bool" else math.inf


class _RangeAnalysis:
    """For each buffer of integers in one body, a bound on their magnitudes. All bodies share `suspects` and `calls`."""

    def __init__(
        self, suspects: dict[Op, Suspect], calls: dict[Hashable, list[_Range]], origins: dict[Buffer, _Offsets]
    ) -> None:
        self.suspects, self._calls, self._origins = suspects, calls, origins
        self._bounds: dict[Buffer, float] = {}
        self._whole: set[Buffer] = set()  # float32 scratch that holds integers
        self._naturals: set[Buffer] = set()  # that hold no negative number

    def follow(self, body: list[Op]) -> None:
        for op in body:
            if isinstance(op, Invocation):
                self._invoke(op)
                continue
            if type(op) is Loop:
                self._bounds.update((view.storage, math.inf) for inner in walk(op.body) for view in inner.writes())
                self._naturals -= {view.storage for inner in walk(op.body) for view in inner.writes()}
                unknown = dict(self._bounds), set(self._naturals)
                self.follow(op.body)
                self._bounds, self._naturals = unknown
            for dst in op.writes():
                self._write(op, dst)

    def _invoke(self, op: Invocation) -> None:
        function, reach = op.function, op.function.reach
        origins, followed = {ZERO: (0, 0)}, {}
        for param, series in zip(function.params, op.series, strict=True):
            if is_origin(param):
                passes = range(op.count) if len(series.table) > 1 else (0, op.count - 1)
                ends = [end + offset for buffer, offset in map(series.at, passes) for end in self._origins[buffer]]
                origins[param] = min(ends), max(ends)
            elif param in reach and (param.dtype.kind != "float" or param.space is SCRATCH):
                followed[param] = series
            elif param in reach and reach[param].written:
                self._naturals.difference_update(buffer for buffer, _ in series.table)
        has_tables = any(len(series.table) > 1 for series in followed.values())
        seen: set[Hashable] = set()
        latest: Hashable = None
        for number in range(op.count):
            bound = {param: series.at(number).buffer for param, series in followed.items()}
            before = [self._range(buffer) for buffer in bound.values()]
            if len(seen) >= _EXACT_PASSES:
                pairs = zip(bound, before, strict=True)
                before = [each._replace(bound=math.inf) if reach[param].written else each for param, each in pairs]
            key = (function, *origins.values(), *before)
            if key == latest and not has_tables:
                break
            latest = key
            seen.add(key)
            if key not in self._calls:
                self._calls[key] = self._call(function, origins, dict(zip(bound, before, strict=True)))
            for (param, buffer), after in zip(bound.items(), self._calls[key], strict=True):
                if reach[param].written:
                    self._set(buffer, after)

    def _call(self, function: Function, origins: dict[Buffer, _Offsets], given: dict[Buffer, _Range]) -> list[_Range]:
        callee = _RangeAnalysis(self.suspects, self._calls, origins)
        for param, known in given.items():
            callee._set(param, known)
        callee.follow(function.body)
        return list(map(callee._range, given))

    def _range(self, buffer: Buffer) -> _Range:
        if buffer.punned:
            return _Range(math.inf, buffer in self._whole, False)
        bound = self._bounds.get(buffer, math.inf if buffer.space in HBM else _unwritten_bound(buffer))
        return _Range(bound, buffer in self._whole, buffer in self._naturals)

    def _set(self, buffer: Buffer, known: _Range) -> None:
        self._bounds[buffer] = known.bound
        (self._whole.add if known.is_whole else self._whole.discard)(buffer)
        (self._naturals.add if known.is_natural else self._naturals.discard)(buffer)

    def _positions(self, iota: Iota, op: Op) -> tuple[int, int]:
        (low, high), (first, last) = extent(op.writes()[0].shape, iota.strides), self._origins[iota.origin or ZERO]
        return iota.offset + first + low, iota.offset + last + high

    def _bound(self, operand: Operand, op: Op) -> float:
        if isinstance(operand, Iota):
            return max(map(abs, self._positions(operand, op)))
        if not isinstance(operand, View):
            return abs(operand)
        storage = operand.storage
        is_followed = not storage.punned and (storage.dtype.kind == "int" or storage in self._whole)
        known = self._bounds.get(storage, math.inf) if is_followed else math.inf
        return min(known, _largest_of(operand.dtype))

    def _is_natural(self, operand: Operand, op: Op) -> bool:
        if isinstance(operand, Iota):
            return self._positions(operand, op)[0] >= 0
        if not isinstance(operand, View):
            return operand >= 0
        return operand.dtype.numpy.kind in "ub" or (operand.storage in self._naturals and not operand.storage.punned)

    def _write(self, op: Op, dst: View) -> None:
        operands, storage = inputs_of(op), dst.storage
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
            wide = tuple(place for place in integers if bounds[place] > EXACT and _holds_integers(operands[place], op))
            may_not_fit = is_integral and _may_not_fit(op, result, is_natural)
            if wide or (stays_whole and peak > EXACT) or may_not_fit:
                suspect = Suspect(wide, stays_whole, may_not_fit)
                self.suspects[op] = suspect.joined(self.suspects.get(op, suspect))
        elif isinstance(op, Map | Reduce) and op.compute is not float32 and _may_wrap(op, dst):
            result = math.inf
        if not computes_in_float(op) and result > EXACT:
            is_natural = False  # it may have wrapped
        if is_stage:
            self._whole.add(storage)
        else:
            self._whole.discard(storage)
        replaces = is_whole(dst) and not (type(op) is Copy and op.index)
        before = 0 if replaces else self._bounds.get(storage, _unwritten_bound(storage))
        self._bounds[storage] = max(before, result)
        if not is_natural:
            self._naturals.discard(storage)
        elif replaces:
            self._naturals.add(storage)


def _unwritten_bound(buffer: Buffer) -> float:
    return UNWRITTEN_INTEGER if buffer.core is not None and buffer.data is None else math.inf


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
    if function in ARITHMETIC:
        result = sum(sizes) if function in ("add", "subtract") else sizes[0] * sizes[-1] if all(sizes) else 0
        return result, max(result, *peaks)
    if function in _TRUTHS or function.startswith("logical"):
        return 1, max(peaks)
    if function == "where":
        return max(sizes[1:]), max(peaks)
    return (max(sizes) + 1 if function in _CHOICES else math.inf), max(peaks)
