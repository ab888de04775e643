"""Works out the indices and select conditions that depend on no argument, so that the checks can be exact about them.

    for i in dynamic_range(2):           out[0] = tile
        out[i] = tile              ->    out[1] = tile
    y = where(positions < 5, x, 0)       y = where(constant, x, 0)

The operations that make those values are run on the NumPy target. Nothing else is.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np

from kernellang.checks.footprints import Array
from kernellang.ir.dtypes import bool_
from kernellang.ir.lifetimes import maybe_unwritten
from kernellang.ir.memory import SCRATCH, SHARED_HBM, Buffer, View, restrided, sliced, without_repeats
from kernellang.ir.ops import Copy, Loop, Map, Op, Print, scratch, walk
from kernellang.ir.program import Program
from kernellang.ir.scalars import Expr, const
from kernellang.runtime.options import Options
from kernellang.runtime.targets import target

_MOST_UNROLLED = 20_000  # operations that unrolling may add to a schedule
_MOST_RUNS = 128


def settle(program: Program, asked: Collection[Op]) -> list[Op] | None:
    """The schedule with all that can be known filled in, or None if that tells nothing about the `asked` operations."""
    schedule, _ = _unrolled(program.schedule, _MOST_UNROLLED)
    steered = {op: views for op in walk(schedule) if (views := _steering(op))}
    static = _static_buffers(program, schedule, steered)
    known = {op for op, views in steered.items() if all(view.storage in static for view in views)}
    if known.isdisjoint(asked):
        return None
    return _Probes(program, schedule, known, static).rewritten(schedule)


def _unrolled(body: list[Op], budget: int) -> tuple[list[Op], int]:
    """The body with its counted loops unrolled where they steer anything, and what is left of the budget."""
    result: list[Op] = []
    for op in body:
        if type(op) is Loop and op.trips is not None and any(_steering(inner) for inner in walk(op.body)):
            inner, budget = _unrolled(op.body, budget)
            added = op.trips * sum(1 for _ in walk(inner))
            if added <= budget:
                budget -= added
                result += inner * op.trips
                continue
        result.append(op)
    return result, budget


def _positions_in(expr: Expr) -> Iterator[int]:
    """The operands that an expression uses."""
    if isinstance(expr, int):
        yield expr
    elif expr[0] != "const":
        for argument in expr[1:]:
            yield from _positions_in(argument)


def _steering(op: Op) -> list[View]:
    """For a gather, a scatter or a select, the views that steer it."""
    if type(op) is Copy:
        return [] if op.index is None else [op.index.values]
    # A select that can hide an operand stands at the top of its instruction's expression.
    if type(op) is Map and type(op.expr) is tuple and op.expr[0] == "where":
        operands = (op.operands[position] for position in _positions_in(op.expr[1]))
        return [operand for operand in operands if isinstance(operand, View)]
    return []


def _static_buffers(program: Program, schedule: list[Op], steered: dict[Op, list[View]]) -> set[Buffer]:
    """Of the buffers from which steering views are made, those that are the same in every run."""
    writers: dict[Buffer, list[Op]] = {}
    varying = set(program.arguments)
    for op in schedule:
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
        if any(view.storage in static for view in outer.writes()):
            uses.append(outer)
    discard(list(maybe_unwritten(uses, (), ())))
    return static


class _Probes:
    """The values that steer each of the `known` operations, in the order in which `walk` meets them."""

    def __init__(self, program: Program, schedule: list[Op], known: set[Op], static: set[Buffer]) -> None:
        self._known = known
        self._values: collections.deque[Array | Buffer] = collections.deque()
        self._constants: dict[Hashable, Buffer] = {}
        self._ops: list[Op] = []
        for outer in schedule:
            for op in walk((outer,)):
                if op in known:
                    self._probe(op)
            if any(view.storage in static for view in outer.writes()):
                self._ops.append(outer)
        made = dataclasses.replace(program, cores=[], schedule=self._ops, arguments=[], outputs=[], returned=[])
        target("trn3").machine.compile(made, Options(checks=(("out-of-bounds", "off"),)))([])

    def _probe(self, op: Op) -> None:
        if type(op) is Copy:
            self._ops.append(Print(op.instruction, (indices_of(op),), self._values.extend))
            return
        assert type(op) is Map and isinstance(op.expr, tuple)
        used = set(_positions_in(op.expr[1]))
        operands = tuple(operand if position in used else 0 for position, operand in enumerate(op.operands))
        flags = scratch(op.instruction, op.dst.shape, dtype=bool_)
        self._ops.append(Map(op.instruction, flags, ("not_equal", op.expr[1], const(0)), operands, op.compute))
        self._ops.append(Print(op.instruction, (flags,), functools.partial(self._keep_flags, flags.storage)))

    def _keep_flags(self, buffer: Buffer, values: Sequence[Array]) -> None:
        constant = Buffer(buffer.shape, bool_, SCRATCH, buffer.site, None)
        constant.data = values[0]
        self._values.append(self._constants.setdefault((buffer.shape, np.packbits(values[0]).tobytes()), constant))

    def rewritten(self, body: list[Op]) -> list[Op]:
        result: list[Op] = []
        for op in body:
            if type(op) is Loop:
                result.append(dataclasses.replace(op, body=self.rewritten(op.body)))
            elif op not in self._known:
                result.append(op)
            elif isinstance(value := self._values.popleft(), Buffer):
                assert type(op) is Map and isinstance(op.expr, tuple)
                expr = ("where", len(op.operands), *op.expr[2:])
                result.append(dataclasses.replace(op, expr=expr, operands=(*op.operands, value.whole())))
            else:
                assert type(op) is Copy
                result += resolved(op, value)
        return result


def indices_of(copy: Copy) -> View:
    assert copy.index is not None
    return without_repeats(copy.index.values)


def resolved(copy: Copy, indices: Array) -> list[Op]:
    """A gather or scatter as plain copies, one for each evenly spaced run of its indices, where those are few."""
    indexed, plain = (copy.dst, copy.src) if copy.src.index is None else (copy.src, copy.dst)
    index = indexed.index
    assert index is not None
    axes = [axis for axis, size in enumerate(indices.shape) if size > 1] or [0]
    values = indices.reshape(-1).tolist() if len(axes) == 1 else []
    runs = _runs(values, index.limit)
    if not values or len(runs) > _MOST_RUNS or (len(runs) > 1 and indexed.storage is plain.storage):
        return [copy]
    axis = axes[0]
    copies: list[Op] = []
    for start, count, step in runs:
        ours, other = restrided(indexed, indexed.shape, indexed.strides, values[start] * index.scale), plain
        if len(values) > 1:
            ours, other = sliced(ours, axis, start, count), sliced(plain, axis, start, count)
            strides = list(ours.strides)
            strides[axis] += step * index.scale
            ours = restrided(ours, ours.shape, tuple(strides))
        copies.append(Copy(copy.instruction, *((ours, other) if indexed is copy.dst else (other, ours))))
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
