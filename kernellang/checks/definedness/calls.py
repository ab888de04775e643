"""Definedness through calls and repeats, by memoised transfer functions.

A call whose inputs are defined, and whose function reads no unwritten local, just defines what it writes. Any other
call is inlined by one level and followed, once for each pattern of garbage in its inputs, and if it reads unwritten
bytes, for each call stack. Later calls of that kind replay the result. So every label and every finding is that of the
inlined program.

A repeat is followed pass by pass until a pass changes nothing but to define what moves, and the rest is one step.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from kernellang.checks.definedness.shadow_memory import (
    UNWRITTEN,
    CallStores,
    Parts,
    ShadowMemory,
    Stray,
    frozen,
    within,
)
from kernellang.ir import regions
from kernellang.ir.analysis.accesses import BoundParameter, bound_parameters, passes_of
from kernellang.ir.analysis.liveness import reads_unwritten
from kernellang.ir.functions import Call, Invocation, buffers_of, is_origin
from kernellang.ir.inline import Inliner
from kernellang.ir.memory import HBM, Buffer
from kernellang.ir.ops import Op


@dataclass(slots=True)
class Caveats:
    """What happened while some operations were followed.

    `doubted`: one was given the benefit of the doubt. `positional`: an iota or a constant chose among garbage, so the
    result depends on where the call lies. `labelled`: one read unwritten bytes, so it depends on the call stack.
    """

    doubted: bool = False
    positional: bool = False
    labelled: bool = False

    def add(self, other: Caveats) -> None:
        self.doubted |= other.doubted
        self.positional |= other.positional
        self.labelled |= other.labelled


class _Garbage(NamedTuple):
    """What a call that was bound at `offset` left in one parameter."""

    offset: int
    parts: Parts
    stores: CallStores | None
    stray: Stray | None


class _TransferFunction(NamedTuple):
    """`garbage` is by parameter. All else that the call writes becomes defined."""

    garbage: dict[Buffer, _Garbage]
    caveats: Caveats


_CLEAN = _TransferFunction({}, Caveats())
_Inputs = dict[Buffer, Hashable]


class CallTransfers:
    """`follow` takes the shadow memory through the operations of an inlined body."""

    def __init__(self, shadows: ShadowMemory, follow: Callable[[list[Op]], Caveats]) -> None:
        self._shadows = shadows
        self._follow = follow
        self._inliner = Inliner()
        self._known: dict[Hashable, _TransferFunction] = {}

    def invoke(self, op: Invocation) -> Caveats:
        caveats, previous, next_try = Caveats(), None, 0
        for number, call in enumerate(op.calls()):
            inputs = self._inputs(call)
            key = (op.function, tuple(inputs.items()))
            transfer = self._lookup(key, call) if inputs or reads_unwritten(op.function) else _CLEAN
            if transfer is None:
                transfer = self._record(call)
                self._known[key, _context(call, transfer.caveats.positional, transfer.caveats.labelled)] = transfer
                caveats.add(transfer.caveats)
            else:
                caveats.add(transfer.caveats)
                is_steady = inputs == previous or not (inputs or transfer.garbage)
                if is_steady and next_try <= number < op.count - 1:
                    next_try = 2 * number + 1
                    if self._finish(passes_of(op, number, op.count), inputs, transfer):
                        break
                self._replay(call, transfer)
            previous = inputs
        return caveats

    def _lookup(self, key: Hashable, call: Call) -> _TransferFunction | None:
        for positional, labelled in itertools.product((False, True), repeat=2):
            if transfer := self._known.get((key, _context(call, positional, labelled))):
                return transfer
        return None

    def _garbage_in(self, buffer: Buffer, bound: BoundParameter) -> Parts:
        """Where the call reads what it has not written, or may leave the old contents."""
        parts = self._shadows.parts(buffer)
        return parts and within(parts, bound.effects().consumed)

    def _inputs(self, call: Call) -> _Inputs:
        inputs: _Inputs = {}
        for buffer, bound in bound_parameters(call):
            if parts := self._garbage_in(buffer, bound):
                inputs[bound.param] = (UNWRITTEN in parts and buffer.site, frozen(_moved(parts, -bound.offset, buffer)))
        return inputs

    def _record(self, call: Call) -> _TransferFunction:
        shadows, body = self._shadows, self._inliner.body(call)
        written = [(buffer, bound) for buffer, bound in bound_parameters(call) if bound.is_written]
        before = [(len(shadows.stores.get(buffer, ())), shadows.strays.get(buffer)) for buffer, _ in written]
        caveats = self._follow(body)
        for local in {buffer for op in body for buffer in buffers_of(op)} - set(buffers_of(call)):
            shadows.free(local)
        garbage: dict[Buffer, _Garbage] = {}
        for (buffer, bound), (count, old_stray) in zip(written, before, strict=True):
            region, stray = bound.effects().written, shadows.strays.get(buffer)
            parts, stray = within(shadows.parts(buffer), region), None if stray is old_stray else stray
            stores = shadows.stores.get(buffer, [])
            made = CallStores(stores[count:], region, 0) if parts and len(stores) > count else None
            stores[count:] = [made] if made else []
            if parts or stray:
                garbage[bound.param] = _Garbage(bound.offset, parts, made, stray)
        return _TransferFunction(garbage, caveats)

    def _replay(self, call: Call, transfer: _TransferFunction) -> None:
        shadows = self._shadows
        for buffer, bound in bound_parameters(call):
            if bound.param not in transfer.garbage:
                self._define(buffer, bound)
                continue
            offset, parts, stores, stray = transfer.garbage[bound.param]
            shift = bound.offset - offset
            shadows.overwrite(buffer, bound.effects().written, _moved(parts, shift, buffer))
            if stores:
                shadows.stores.setdefault(buffer, []).append(stores._replace(shift=shift))
            if stray:
                reach = regions.moved(stray.reach, shift, regions.row_bytes(buffer))
                shadows.strays[buffer] = stray._replace(reach=reach)

    def _define(self, buffer: Buffer, bound: BoundParameter) -> None:
        if bound.is_written and (buffer not in self._shadows.good or buffer in self._shadows.strays):
            self._shadows.overwrite(buffer, bound.effects().written, {})

    def _finish(self, rest: Invocation, inputs: _Inputs, transfer: _TransferFunction) -> bool:
        """Takes all the passes at once, if garbage enters and leaves only through parameters that stay in place."""
        series = zip(rest.function.params, rest.series, strict=True)
        moving = {param: table for param, (table, step) in series if step or len(table) > 1}
        if any(param in inputs or param in transfer.garbage for param in moving):
            return False
        if transfer.caveats.positional and any(_is_position(each.buffer) for t in moving.values() for each in t):
            return False
        uses = list(bound_parameters(rest))
        if any(self._garbage_in(buffer, bound) for buffer, bound in uses if bound.param not in inputs):
            return False
        for buffer, bound in uses:
            if bound.param not in transfer.garbage:
                self._define(buffer, bound)
        return True


def _moved(parts: Parts, shift: int, buffer: Buffer) -> Parts:
    width = regions.row_bytes(buffer)
    return {label: regions.moved(region, shift, width) for label, region in parts.items()} if shift else parts


def _is_position(buffer: Buffer) -> bool:
    """Whether a select's known condition can come from it."""
    return is_origin(buffer) or (buffer.data is not None and buffer.space not in HBM)


def _context(call: Call, positional: bool, labelled: bool) -> Hashable:
    """What a transfer with those caveats depends on, apart from the garbage in its inputs."""
    positions = positional and tuple([binding for binding in call.bindings if _is_position(binding.buffer)])
    return positions, labelled and call.caller
