"""A re-rolled body in JAX: its statements in order, and its loops as scans or while loops, and its branches as conds.

Reverse mode needs a bound on every loop. So where the function is to be differentiated, a loop whose length varies
is a scan over the most passes that it can make, with each pass under a `cond`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lowering.jax.formats import HeldArray
from lowering.jax.host import Status
from lowering.jax.operations import BodyState
from lowering.jax.residuals import is_recomputed, lower_statements
from lowering.jax.structure.rerolling import DeviceLoop, Node, RolledLoop, Statement, walk
from lowering.jax.structure.variables import Variable
from lowering.jax.tables import RunIndex

_LONGEST_STRETCH = 64


class _Carry(NamedTuple):
    """`sliced` are arrays that are only read. They go round the loop so that their cotangents are added in place."""

    passes: Array
    written: list[HeldArray]
    sliced: list[HeldArray]
    status: Status | None


_Advance = Callable[[_Carry], _Carry]


def lower_body(frame: BodyState, body: Sequence[Node], max_trips: int) -> None:
    statements: list[Statement] = []
    for node in body:
        if isinstance(node, Statement):
            statements.append(node)
            continue
        lower_statements(frame, statements)
        statements = []
        loop = _Loop(frame, node, max_trips)
        loop.unpack(frame, loop.repeat(node) if isinstance(node, RolledLoop) else loop.device_loop(node))
    lower_statements(frame, statements)


class _Loop:
    def __init__(self, frame: BodyState, nest: RolledLoop | DeviceLoop, max_trips: int) -> None:
        memory = frame.memory
        self._frame, self._nest, self._max_trips = frame, nest, max_trips
        self._sliced: list[Variable] = [
            variable for variable in nest.sliced if memory.differentiable and variable.like.dtype.kind == "float"
        ]
        loops = [each for each in walk([nest]) if memory.differentiable and isinstance(each, RolledLoop)]
        recomputed = [each for each in loops if is_recomputed(each, memory.unchanging)]
        self._is_recomputed = nest in recomputed
        reloaded = [variable for variable in self._sliced if any(variable in each.sliced for each in recomputed)]
        self._unchanging = {variable: memory.contents(variable) for variable in reloaded} | memory.unchanging
        if nest.varies and not self._is_recomputed:
            # Reading a tile again on the way back would make a `cond` hand on the whole argument at every pass.
            self._unchanging = {}
        self._start = _Carry(
            jnp.zeros((), np.int32),
            [memory.contents(variable) for variable in nest.carried],
            [memory.contents(variable) for variable in self._sliced],
            frame.status,
        )
        for variable in nest.written:
            memory.arrays.pop(variable, None)

    def unpack(self, frame: BodyState, carry: _Carry) -> None:
        frame.memory.arrays.update(zip(self._nest.carried, carry.written, strict=True))
        frame.memory.arrays.update(zip(self._sliced, carry.sliced, strict=False))
        frame.status = carry.status

    def _inside(self, carry: _Carry, run: RunIndex) -> BodyState:
        outer = self._frame
        memory = dataclasses.replace(outer.memory, arrays=dict(outer.memory.arrays), looping=set(self._nest.written))
        memory.unchanging, memory.recomputed = self._unchanging, memory.recomputed or self._is_recomputed
        frame = BodyState(memory, outer.host, outer.status, RunIndex(run.number, run.passes))
        self.unpack(frame, carry)
        return frame

    def _one_pass(self, carry: _Carry, run: RunIndex) -> _Carry:
        frame = self._inside(carry, run)
        lower_body(frame, self._nest.body, self._max_trips)
        return _Carry(
            lax.add(carry.passes, np.int32(1)),
            [frame.memory.contents(variable) for variable in self._nest.carried],
            [frame.memory.contents(variable) for variable in self._sliced],
            frame.status,
        )

    def repeat(self, node: RolledLoop) -> _Carry:
        run, lengths = self._frame.run, node.lengths
        first, count = run.integer(np.cumsum(lengths) - lengths), run.integer(lengths)

        def advance(carry: _Carry) -> _Carry:
            if node.passes is None:
                return self._one_pass(carry, RunIndex(lax.add(carry.passes, first), run.passes))
            if (node.counts == 1).all():
                return self._one_pass(carry, RunIndex(run.number, (*run.passes, carry.passes)))
            overall = RunIndex(lax.add(carry.passes, first))
            number = overall.integer(np.repeat(np.arange(len(node.passes)), node.passes))
            before = RunIndex(number).integer(np.cumsum(node.passes) - node.passes)
            return self._one_pass(carry, RunIndex(number, (*run.passes, lax.sub(overall.number, before))))

        def goes_on(carry: _Carry) -> Array:
            return lax.lt(carry.passes, count)

        if not node.varies:
            return _times(int(count), advance, self._start)
        if self._frame.memory.differentiable:
            guarded = _only_while(goes_on, advance)
            guarded = jax.checkpoint(guarded, prevent_cse=False) if self._is_recomputed else guarded
            return _times(int(lengths.max()), guarded, self._start)
        return lax.while_loop(goes_on, advance, self._start)

    def device_loop(self, node: DeviceLoop) -> _Carry:
        run, trips = self._frame.run, node.runs[0].trips
        advance = functools.partial(self._one_pass, run=run)
        if trips is not None:
            return _times(trips, advance, self._start)

        def conditions(carry: _Carry) -> Array:
            frame = self._inside(carry, run)
            return jnp.stack([frame.memory.read(place, frame.run).data.reshape(()) != 0 for place in node.conditions])

        limit = min(self._max_trips, np.iinfo(np.int32).max)

        def goes_on(carry: _Carry) -> Array:
            assert carry.status is not None
            return conditions(carry).all() & (carry.passes < limit) & carry.status.running

        if node.runs[0].is_branch:
            carry: _Carry = lax.cond(conditions(self._start).all(), advance, lambda same: same, self._start)
            if len(node.conditions) == 1:
                return carry
        elif self._frame.memory.differentiable:
            carry = self._in_stretches(goes_on, advance, limit)
        else:
            carry = lax.while_loop(goes_on, advance, self._start)
        assert carry.status is not None
        return carry._replace(status=self._frame.host.check_loop(carry.status, node, run, conditions(carry)))

    def _in_stretches(self, goes_on: Callable[[_Carry], Array], advance: _Advance, limit: int) -> _Carry:
        """At least `limit` passes, as scans within scans, of which reverse mode keeps only one of each level.

        One scan over 100,000 passes would keep room for the intermediate values of them all. Three levels of 47 skip
        what comes after the last pass in whole stretches, and compute each stretch again on the way back.
        """
        levels = max(1, math.ceil(math.log(limit, _LONGEST_STRETCH)))
        length = next(length for length in range(1, _LONGEST_STRETCH + 2) if length**levels >= limit)

        def shortest(carry: _Carry) -> _Carry:
            # A checkpoint would keep a copy of everything that it is handed, so the sliced arrays start afresh here.
            carry = carry._replace(sliced=self._start.sliced)
            return _times(length, _only_while(goes_on, advance), carry)._replace(sliced=[])

        stretch: _Advance = shortest
        for _ in range(levels - 1):
            stretch = functools.partial(
                _times, length, jax.checkpoint(_only_while(goes_on, stretch), prevent_cse=False)
            )
        return jax.checkpoint(stretch, prevent_cse=False)(self._start._replace(sliced=[]))  # type: ignore[no-any-return]


def _times(count: int, advance: _Advance, start: _Carry) -> _Carry:
    return lax.scan(lambda carry, _: (advance(carry), None), start, length=count)[0]


def _only_while(goes_on: Callable[[_Carry], Array], advance: _Advance) -> _Advance:
    return lambda carry: lax.cond(goes_on(carry), advance, lambda same: same, carry)
