"""Calls and repeats while a plan runs. A function's steps stand once, and each pass rebinds its parameters.

A call costs about as much as three NumPy calls on tiny tiles, so one of less than `LEAST_WORK` is inlined instead. So
are the calls of a program with fewer than `FEWEST_INSTRUCTIONS`, which is quick to plan anyway. Repeats stay.

A repeat that gives every pass the same part of a tensor in HBM, and does not write it, makes the same loads from it in
every pass. Those that fill a large tile are made in the first pass alone, and the tiles are kept until the repeat ends.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kernellang.interpreter.copy_propagation import KEPT_ELEMENTS
from kernellang.interpreter.formats import Array
from kernellang.interpreter.steps import NumpyCall, replay
from kernellang.interpreter.storage import Parameter, ParameterView, Pool, Slot
from kernellang.ir.analysis.accesses import per_function
from kernellang.ir.functions import Call, Function, Invocation
from kernellang.ir.inline import Inliner, has_calls
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Op
from kernellang.ir.verify import after_pass

FEWEST_INSTRUCTIONS = 8192
LEAST_WORK = 32
"""An operation counts 1, and 1 more for each `_ELEMENTS_A_UNIT` elements of its largest view."""
_ELEMENTS_A_UNIT = 2048

AnyOp = TypeVar("AnyOp", bound=Op)
Bound = tuple[Slot, int]
"""A slot, and an offset into it in bytes."""


@per_function
def _work(function: Function) -> int:
    return sum(
        op.count * _work(op.function)
        if isinstance(op, Invocation)
        else 1 + max(view.size for view in (*op.reads(), *op.writes())) // _ELEMENTS_A_UNIT
        for op in function.body
    )


def inline_small_calls(function: Function, is_program: bool) -> Function:
    inliner, is_small = Inliner(), is_program and function.instructions < FEWEST_INSTRUCTIONS

    def expanded(body: Iterable[Op]) -> Iterator[Op]:
        for op in body:
            if type(op) is Call and (is_small or _work(op.function) < LEAST_WORK):
                yield from expanded(inliner.body(op))
            else:
                yield op

    if not has_calls(function.body):
        return function
    return after_pass(dataclasses.replace(function, body=list(expanded(function.body))))


@dataclass(eq=False)
class PlannedBody:
    """The steps of a function, or of the program itself. `invoker` is what is running it."""

    parameters: list[Parameter]
    steps: list[NumpyCall] = field(default_factory=list)
    invoker: Invoker | None = None

    def as_inlined(self, op: AnyOp) -> AnyOp:
        """An operation of this body with the buffers, the core and the call stack that it has at this moment."""
        if (invoker := self.invoker) is None:
            return op
        call = invoker.caller.as_inlined(invoker.op.call(invoker.number))
        return Inliner().substitution(call).op(op)  # type: ignore[return-value]


class KeptTiles:
    """The memory for loads that later passes use again."""

    def __init__(self) -> None:
        self._pool, self._room = Pool(), KEPT_ELEMENTS

    def take(self, tile: Buffer) -> Slot | None:
        if tile.size > self._room:
            return None
        self._room -= tile.size
        return self._pool.take(tile, raw=False)

    def give_back(self, slot: Slot) -> None:
        assert slot.array is not None
        self._room += slot.array.size
        self._pool.give_back(slot)


@dataclass(eq=False)
class RepeatedLoad:
    """`steps` copy from `source` into the tile `buffer`. It is held in `home` where it is not kept."""

    steps: list[NumpyCall]
    source: Parameter
    buffer: Buffer
    tile: Parameter
    home: Slot
    kept: KeptTiles

    def run(self) -> None:
        loads, key = self.source.loads, (self, self.source.start)
        if loads is not None and key in loads:
            self.tile.bind(loads[key], 0)
            return
        slot = None if loads is None else self.kept.take(self.buffer)
        if loads is not None and slot is not None:
            loads[key] = slot
        self.tile.bind(slot or self.home, 0)
        replay(self.steps)


class Invoker:
    """Runs a call or a repeat. `tables` has each parameter's slots, and `before` the steps that precede a pass."""

    def __init__(
        self,
        op: Invocation,
        caller: PlannedBody,
        callee: PlannedBody,
        tables: Mapping[Parameter, Sequence[Slot]],
        before: dict[int, list[NumpyCall]],
        kept: KeptTiles,
    ) -> None:
        self.op, self.caller, self.number = op, caller, 0
        self._callee, self._before, self._kept = callee, before, kept
        self._fixed: list[tuple[Parameter, Slot, int]] = []
        self._invariant: list[Parameter] = []
        # Where only its own views see a parameter move, an iterator for each is faster than binding it anew.
        self._iterated: list[tuple[Parameter, Callable[[ParameterView], Iterator[Array]]]] = []
        self._rebound: list[tuple[Parameter, list[Bound], int]] = []
        self._in_hbm = [parameter for parameter in tables if parameter.in_hbm]
        for param, parameter, series in zip(op.function.params, callee.parameters, op.series, strict=True):
            if parameter not in tables:
                continue
            scale, slots = parameter.scale, tables[parameter]
            table = [(slot, offset * scale) for slot, (_, offset) in zip(slots, series.table, strict=True)]
            self._add(parameter, table, series.step * scale if op.count > 1 else 0, param)
            for slot in slots:
                if type(slot) is Parameter:
                    slot.is_followed = True
                    slot.feeds_tiles |= parameter.feeds_tiles

    def _add(self, parameter: Parameter, table: list[Bound], step: int, param: Buffer) -> None:
        if len(table) == 1 and not step:
            self._fixed.append((parameter, *table[0]))
            if parameter.feeds_tiles and not self.op.function.reach[param].written:
                self._invariant.append(parameter)
        elif parameter.is_followed or (len(table) > 1 and parameter.in_hbm):
            self._rebound.append((parameter, table, step))
        elif len(table) == 1:
            self._iterated.append((parameter, functools.partial(_stepped, *table[0], step, self.op.count)))
        else:
            distinct: dict[Bound, int] = {}
            moved = ((slot, offset + step * number) for number, (slot, offset) in enumerate(table))
            order = [distinct.setdefault(bound, len(distinct)) for bound in moved]
            self._iterated.append((parameter, functools.partial(_tabled, list(distinct), order)))

    def call(self) -> None:
        self._callee.invoker = self
        for parameter, slot, offset in self._fixed:
            parameter.bind(slot, offset)
        for function, arguments in self._callee.steps:
            function(*arguments)
        for parameter in self._in_hbm:
            parameter.release()

    def repeat(self) -> None:
        self._callee.invoker = self
        for parameter, slot, offset in self._fixed:
            parameter.bind(slot, offset)
        keeping = [parameter for parameter in self._invariant if parameter.loads is None]
        for parameter in keeping:
            parameter.loads = {}
        try:
            self._passes()
        finally:
            for parameter in keeping:
                for slot in (parameter.loads or {}).values():
                    self._kept.give_back(slot)
        for parameter in self._in_hbm:
            parameter.release()

    def _passes(self) -> None:
        moving = []
        for parameter, views_of in self._iterated:
            parameter.array = None
            moving += [(*use, views_of(view)) for view, uses in parameter.uses.items() for use in uses]
        steps, before, rebound = self._callee.steps, self._before, self._rebound
        for self.number in range(self.op.count):  # noqa: B020
            if before:
                replay(before.get(self.number, ()))
            if rebound:
                for parameter, table, step in rebound:
                    slot, offset = table[self.number % len(table)]
                    parameter.bind(slot, offset + step * self.number)
            for holder, place, views in moving:
                holder[place] = next(views)
            for function, arguments in steps:
                function(*arguments)


def _stepped(slot: Slot, offset: int, step: int, count: int, view: ParameterView) -> Iterator[Array]:
    return view.stepped(slot.array, slot.start + offset, step, count)


def _tabled(distinct: list[Bound], order: list[int], view: ParameterView) -> Iterator[Array]:
    return map([view.at(slot.array, slot.start + offset) for slot, offset in distinct].__getitem__, order)
