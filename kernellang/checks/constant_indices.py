"""Constant folding of the indices and select conditions that depend on no argument, so that the checks are exact there.

    for i in dynamic_range(2):           out[0] = tile
        out[i] = tile              ->    out[1] = tile
    y = where(positions < 5, x, 0)       y = where(constant, x, 0)

The operations that make those values are run on the interpreter. Nothing else is.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from kernellang.checks.rewriting import TooLargeToInline, interpreted, rewritten, skipping
from kernellang.ir.analysis.accesses import buffers_written, per_function
from kernellang.ir.analysis.data_flow import (
    direct_inputs,
    distinct_bindings,
    function_graph,
    reachable,
    transposed,
)
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.analysis.liveness import maybe_unwritten
from kernellang.ir.dtypes import bool_
from kernellang.ir.functions import Function, Invocation, count_instructions
from kernellang.ir.inline import Inliner, has_calls
from kernellang.ir.memory import SCRATCH, SHARED_HBM, Buffer, View, restrided, sliced, without_repeats
from kernellang.ir.ops import Copy, Loop, Map, Op, Print, scratch, walk
from kernellang.ir.program import Program
from kernellang.ir.scalars import const, positions_in
from kernellang.ir.verify import after_pass
from kernellang.targets.options import Options

_MOST_UNROLLED = 20_000  # operations that unrolling may add to a schedule
_MOST_RUNS = 128


def fold_constant_indices(program: Program, asked: Collection[Op]) -> list[Op] | None:
    """The schedule with all that can be known filled in, or None if that tells nothing about the `asked` operations.

    It does not look into calls: see `with_constant_steering_inlined`.
    """
    schedule, _ = _unrolled(program.schedule, _MOST_UNROLLED)
    steered = {op: views for op in walk(schedule) if (views := steering_of(op))}
    static = _static_buffers(program, schedule, steered)
    known = {op for op, views in steered.items() if all(view.storage in static for view in views)}
    if known.isdisjoint(asked):
        return None
    return _worked_out(program, schedule, known, static)


def with_constant_steering_inlined(program: Program, asked: Collection[Op]) -> Program:
    """Inlines the calls that hold indices or conditions which may be constant, and the calls that make their values.

    The program is returned as it is if no `asked` operation holds any. Past its `max_instructions`, this raises.
    """
    schedule, inliner = program.schedule, Inliner()
    if not any(map(_steering, asked)):
        return program
    while has_calls(schedule):
        graph = direct_inputs(schedule)
        users = transposed(graph)
        varying = reachable(users, [*program.arguments, *(buffer for buffer in graph if buffer.space is SHARED_HBM)])
        steered = {op: roots for op in walk(schedule) if (roots := list(filter(varying.isdisjoint, _steering(op))))}
        if schedule is program.schedule and steered.keys().isdisjoint(asked):
            break
        feeding = reachable(graph, (buffer for roots in steered.values() for each in roots for buffer in each))
        chosen = {
            op
            for op in schedule
            if isinstance(op, Invocation) and (op in steered or not feeding.isdisjoint(buffers_written(op)))
        }
        if not chosen:
            break
        if len(schedule) + sum(op.count * _steered_size(op.function) for op in chosen) > program.max_instructions:
            raise TooLargeToInline(next(filter(chosen.__contains__, schedule)), count_instructions(chosen))
        bodies: dict[Op, list[Op]] = {op: [each for call in op.calls() for each in inliner.body(call)] for op in chosen}
        schedule = [each for op in schedule for each in bodies.get(op, (op,))]
    return program if schedule is program.schedule else after_pass(dataclasses.replace(program, schedule=schedule))


def _steering(op: Op) -> set[frozenset[Buffer]]:
    """For each gather, scatter or select that the operation is or calls, the buffers that steer it."""
    if not isinstance(op, Invocation):
        return {frozenset(view.storage for view in views)} if (views := steering_of(op)) else set()
    inner = _steering_parameters(op.function)
    return {frozenset(bound[param] for param in params) for params in inner for bound in distinct_bindings(op)}


@per_function
def _steering_parameters(function: Function) -> set[frozenset[Buffer]]:
    roots = {each for op in function.body for each in _steering(op)}
    return {frozenset(reachable(function_graph(function), each).intersection(function.params)) for each in roots}


@per_function
def _steered_size(function: Function) -> int:
    """The operations of a call in which the callees that hold a gather, a scatter or a select are inlined."""
    calls = (op for op in function.body if isinstance(op, Invocation) and _steering_parameters(op.function))
    return len(function.body) + sum(op.count * _steered_size(op.function) for op in calls)


def _unrolled(body: list[Op], budget: int) -> tuple[list[Op], int]:
    """The body with its counted loops unrolled where they steer anything, and what is left of the budget."""
    result: list[Op] = []
    for op in body:
        if type(op) is Loop and op.trips is not None and any(steering_of(inner) for inner in walk(op.body)):
            inner, budget = _unrolled(op.body, budget)
            added = op.trips * sum(1 for _ in walk(inner))
            if added <= budget:
                budget -= added
                result += inner * op.trips
                continue
        result.append(op)
    return result, budget


def steering_of(op: Op) -> list[View]:
    """For a gather, a scatter or a select, the views that steer it."""
    if type(op) is Copy:
        return [] if op.index is None else [op.index.values]
    # A select that can hide an operand stands at the top of its instruction's expression.
    if type(op) is Map and type(op.expr) is tuple and op.expr[0] == "where":
        operands = (op.operands[position] for position in positions_in(op.expr[1]))
        return [operand for operand in operands if isinstance(operand, View)]
    return []


def _static_buffers(program: Program, schedule: list[Op], steered: dict[Op, list[View]]) -> set[Buffer]:
    """Of the buffers from which steering views are made, those that are the same in every run."""
    writers: dict[Buffer, list[Op]] = {}
    varying = set(program.arguments)
    for op in schedule:
        if isinstance(op, Invocation):
            varying.update(buffers_written(op))
            continue
        if type(op) is Loop:
            varying.update(view.storage for inner in walk(op.body) for view in inner.writes())
        for view in op.writes():
            writers.setdefault(view.storage, []).append(op)
    users: dict[Buffer, list[Buffer]] = {view.storage: [] for views in steered.values() for view in views}
    pending = list(users)
    while pending:
        buffer = pending.pop()
        if buffer.space is SHARED_HBM and buffer.written:  # its value may hang on a race
            varying.add(buffer)
        for op in () if buffer in varying else writers.get(buffer, ()):
            for view in op.reads():
                if view.storage not in users:
                    pending.append(view.storage)
                users.setdefault(view.storage, []).append(buffer)
    static = set(users)

    def discard(pending: list[Buffer]) -> None:
        while pending:
            buffer = pending.pop()
            if buffer in static:
                static.remove(buffer)
                pending += users[buffer]

    discard(list(varying))
    # Garbage has no value to work out, and has to stay in sight as the index or condition that it is.
    uses: list[Op] = []
    for outer in schedule if static else ():
        for op in walk((outer,)):
            if views := tuple(view for view in steered.get(op, ()) if view.storage in static):
                uses.append(Print(op.instruction, views, lambda values: None))
        if _writes_any(outer, static):
            uses.append(outer)
    discard(list(maybe_unwritten(uses, (), ())))
    return static


def _writes_any(op: Op, static: set[Buffer]) -> bool:
    return not isinstance(op, Invocation) and any(view.storage in static for view in op.writes())


def _worked_out(program: Program, schedule: list[Op], known: set[Op], static: set[Buffer]) -> list[Op]:
    """The schedule with the values that steer the `known` operations filled in."""
    values: collections.deque[Array] = collections.deque()
    ops: list[Op] = []
    for outer in schedule:
        for op in walk((outer,)):
            if op in known:
                ops += probe(op, values.extend)
        if _writes_any(outer, static):
            ops.append(outer)
    made = dataclasses.replace(program, cores=[], schedule=ops, arguments=[], outputs=[], returned=[])
    interpreted(made, skipping(Options()))([])
    filler = Filler(_MOST_RUNS)
    return rewritten(schedule, lambda op: filler.filled_in(op, values.popleft()) if op in known else [op])


def probe(op: Op, sink: Callable[[Sequence[Array]], None]) -> list[Op]:
    """Operations that hand `sink` the indices of a gather or scatter, or the condition of a select."""
    if type(op) is Copy:
        return [Print(op.instruction, (indices_of(op),), sink)]
    assert type(op) is Map and isinstance(op.expr, tuple)
    used = set(positions_in(op.expr[1]))
    operands = tuple(operand if position in used else 0 for position, operand in enumerate(op.operands))
    flags = scratch(op.instruction, op.dst.shape, dtype=bool_)
    return [
        Map(op.instruction, flags, ("not_equal", op.expr[1], const(0)), operands, op.compute),
        Print(op.instruction, (flags,), sink),
    ]


class Filler:
    """Puts what a `probe` saw into its operation. Indices of over `most_runs` evenly spaced runs stay as they are."""

    def __init__(self, most_runs: float = math.inf) -> None:
        self._most_runs = most_runs
        self._constants: dict[Hashable, Buffer] = {}

    def filled_in(self, op: Op, values: Array) -> list[Op]:
        if type(op) is Copy:
            if values.size > self._most_runs * max(values.shape):
                return [op]
            copies = _resolved(op, values)
            return [op] if len(copies) > self._most_runs else copies
        assert type(op) is Map and isinstance(op.expr, tuple)
        constant = Buffer(values.shape, bool_, SCRATCH, op.instruction.site, None)
        constant.data = values
        constant = self._constants.setdefault((values.shape, np.packbits(values).tobytes()), constant)
        expr = ("where", len(op.operands), *op.expr[2:])
        return [dataclasses.replace(op, expr=expr, operands=(*op.operands, constant.whole()))]


def indices_of(copy: Copy) -> View:
    assert copy.index is not None
    return without_repeats(copy.index.values)


def _resolved(copy: Copy, indices: Array) -> list[Op]:
    """A gather or scatter as plain copies, one for each evenly spaced run of its indices."""
    instruction, is_gather = copy.instruction, copy.src.index is not None
    indexed, plain = (copy.src, copy.dst) if is_gather else (copy.dst, copy.src)
    index = indexed.index
    assert index is not None
    if indexed.storage is plain.storage and indices.size > 1:  # all is read before any is written
        between = scratch(instruction, plain.shape, dtype=plain.dtype)
        if not is_gather:
            return [Copy(instruction, between, plain), *_resolved(Copy(instruction, indexed, between), indices)]
        gathers = _resolved(Copy(instruction, between, indexed), indices)
        return [Copy(instruction, between, plain), *gathers, Copy(instruction, plain, between)]
    axis = int(np.argmax(indices.shape))
    copies: list[Op] = []
    for line in np.ndindex(*indices.shape[:axis], 1, *indices.shape[axis + 1 :]):
        views = [restrided(indexed, indexed.shape, indexed.strides), plain]
        for other, position in enumerate(line):
            if other != axis and indices.shape[other] > 1:
                views = [sliced(view, other, position, 1) for view in views]
        values = indices[(*line[:axis], slice(None), *line[axis + 1 :])].tolist()
        for start, count, step in _runs(values, index.limit):
            ours, theirs = [sliced(view, axis, start, count) for view in views] if len(values) > 1 else views
            strides = list(ours.strides)
            strides[axis] += step * index.scale
            ours = restrided(ours, ours.shape, tuple(strides), values[start] * index.scale)
            copies.append(Copy(instruction, *((theirs, ours) if is_gather else (ours, theirs))))
    return copies


def _runs(values: list[int], limit: int) -> list[tuple[int, int, int]]:
    """(first position, count, step) for the values that are in range. Equal values never share a run."""
    runs: list[tuple[int, int, int]] = []
    for position, value in enumerate(values):
        if not 0 <= value < limit:
            continue
        if runs:
            start, count, step = runs[-1]
            change = value - values[position - 1]
            if start + count == position and change and (count == 1 or change == step):
                runs[-1] = (start, count + 1, change)
                continue
        runs.append((position, 1, 0))
    return runs
