"""Definedness propagation: follows never-written data through a schedule, element by element.

Where the flow hangs on a value that only a run knows, an element counts as garbage only if it is for every such value.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from kernellang.checks.constant_indices import fold_constant_indices, with_constant_steering_inlined
from kernellang.checks.definedness.calls import CallTransfers, Caveats
from kernellang.checks.definedness.shadow_memory import UNWRITTEN, Parts, ShadowMask, ShadowMemory, Stray, within
from kernellang.checks.rewriting import TooLargeToInline
from kernellang.errors import Finding
from kernellang.ir import regions
from kernellang.ir.analysis.footprints import Array, affine, windows
from kernellang.ir.functions import Call, Invocation, Repeat
from kernellang.ir.memory import HBM, Buffer, Index, Shape, View, without_repeats
from kernellang.ir.ops import Copy, Iota, Loop, Map, Matmul, Op, Reduce, Scan, walk
from kernellang.ir.program import Program
from kernellang.ir.regions import EMPTY, Region
from kernellang.ir.scalars import Expr
from kernellang.targets.options import Options

_EXACT_PASSES = 64
_LARGEST_TABLE = 1 << 24  # bytes of a partly written table that a gather is followed through element by element
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_LABELS_A_LEVEL = 1 << 28
_DEFAULTS = Options()
_GOOD = np.zeros((), np.int32)

# What a select chooses by can be known: a constant buffer, or the strides and offset of an iota.
Input = ShadowMask | Buffer | tuple[Shape, int] | None


@dataclass(frozen=True)
class UndefinedRead:
    """A read of never-written bytes."""

    op: Op
    view: View
    region: Region


class Definedness:
    """The state after a schedule.

    `loops`: those with garbage for a condition. `results`: the garbage among the elements that each operation writes.
    `doubted`: the operations that were given the benefit of the doubt. Neither holds the operations inside a call: an
    invocation is doubted in their place. `skipped` warns of constants that were too many to fold.
    """

    def __init__(self, program: Program, schedule: list[Op], options: Options = _DEFAULTS) -> None:
        self.schedule = schedule
        self._options = options
        self.shadows = ShadowMemory(program.arguments)
        self.origins: dict[int, UndefinedRead] = {}
        self.loops: dict[Loop, int] = {}
        self.results: dict[Op, ShadowMask] = {}
        self.doubted: set[Op] = set()
        self.skipped: list[Finding] = []
        self._labelled: dict[Hashable, ShadowMask | None] = {}
        self._spread: dict[Hashable, tuple[ShadowMask | None, bool]] = {}
        self._caveats = Caveats()
        self._calls = CallTransfers(self.shadows, self._follow_callee)
        self._follow(schedule)

    def _follow(self, body: Sequence[Op]) -> None:
        good, write, strays = self.shadows.good, self.shadows.write, self.shadows.strays
        for op in body:
            if strays and not isinstance(op, Invocation):
                for dst in op.writes():
                    if dst.storage in strays:
                        self.shadows.drop_stray(dst.storage, regions.footprint(dst, 1))
            if type(op) is Copy:
                if index := op.index:
                    self._indexed(op, index)
                elif op.src.storage not in good:
                    self._compute(op, op.dst, (op.src,))
                elif op.dst.storage not in good:
                    write(op.dst, None)
            elif type(op) is Loop:
                self._loop(op)
            elif type(op) is Call or type(op) is Repeat:
                caveats = self._calls.invoke(op)
                if caveats.doubted:
                    self.doubted.add(op)
                self._caveats.add(caveats)
            else:
                for dst in op.writes():
                    views = op.reads()
                    for view in views:
                        if view.storage not in good:
                            self._compute(op, dst, views)
                            break
                    else:
                        if dst.storage not in good:
                            write(dst, None)

    def _follow_callee(self, body: list[Op]) -> Caveats:
        outer, self._caveats = self._caveats, Caveats()
        self._follow(body)
        caveats, self._caveats = self._caveats, outer
        caveats.doubted = not self.doubted.isdisjoint(body)
        self.doubted.difference_update(body)
        for op in body:
            self.results.pop(op, None)
        return caveats

    def _read(self, op: Op, view: View) -> ShadowMask | None:
        """The view's mask, in which what nothing wrote now bears the label of this read."""
        mask = self.shadows.read(view)
        if mask is None or not mask.has_unwritten:
            return mask
        self._caveats.labelled = True
        key = (mask, op.instruction.site, view.storage.site)
        if key not in self._labelled:
            # Labels count down, so that where two meet, the maximum keeps the earlier of the strictest.
            leniency = 3 - self._options.strictness("uninitialized-read", op.instruction.site)
            label = UNWRITTEN - 1 - len(self.origins) - leniency * _LABELS_A_LEVEL
            unwritten = regions.intersect(self.shadows.parts(view.storage)[UNWRITTEN], regions.footprint(view, 1))
            self.origins[label] = UndefinedRead(op, view, unwritten)
            self._labelled[key] = self.shadows.mask(np.where(mask.labels == UNWRITTEN, label, mask.labels))
        return self._labelled[key]

    def _write(self, op: Op, dst: View, mask: ShadowMask | None) -> None:
        self._store(op, dst, mask)
        if mask is not None:
            self.results[op] = mask

    def _store(self, op: Op, dst: View, mask: ShadowMask | None) -> None:
        self.shadows.write(dst, mask)
        if mask is not None and dst.storage.space in HBM:
            self.shadows.stores.setdefault(dst.storage, []).append(op)

    def _compute(self, op: Op, dst: View, views: Sequence[View]) -> None:
        masks = [self._read(op, view) for view in views]
        if not any(masks) or (type(op) is Copy and op.src.dtype is dst.dtype):
            self._write(op, dst, masks[0])
            return
        inputs: Sequence[Input] = masks
        rule: Expr | str = type(op).__name__
        if type(op) is Map:
            rule = op.expr
            if len(masks) < len(op.operands) or views[-1].storage.data is not None:
                inputs = _inputs_of(op, masks)
                self._caveats.positional |= _has_select(op.expr)
        key = (rule, dst.shape, *inputs)
        known = self._spread.get(key)
        if known is None:
            labels, doubtful = _spread(op, dst, inputs)
            known = self._spread[key] = self.shadows.mask(labels), doubtful
        if known[1]:
            self.doubted.add(op)
        self._write(op, dst, known[0])

    def _indexed(self, op: Copy, index: Index) -> None:
        steering = _by_element(self._read(op, index.values))
        if op.src.index is None:
            self._scatter(op, steering, index)
            return
        labels = _GOOD
        table = windows(op.src)
        if within(self.shadows.parts(table.storage), regions.footprint(table, 1)):
            self.doubted.add(op)
            if table.size * table.dtype.itemsize <= _LARGEST_TABLE and (mask := self._read(op, table)):
                labels = (mask.labels if op.src.dtype is op.dst.dtype else _by_element(mask)).min(axis=0)
        if index.skip:
            before = self.shadows.read(op.dst)
            labels = _GOOD if before is None else np.minimum(labels, before.labels)
            if before is not None:
                self.doubted.add(op)
        self._write(op, op.dst, self.shadows.mask(np.maximum(labels, steering)))

    def _scatter(self, op: Copy, steering: Array, index: Index) -> None:
        """Garbage that goes with every index is taken to be wherever one can lead. All else there is taken as good."""
        reach = windows(op.dst)
        mask = self._read(op, op.src)
        if mask is not None or self.shadows.parts(reach.storage):
            self.doubted.add(op)
        if mask is None and steering is _GOOD:
            self._store(op, reach, None)
            return
        labels = np.full((1,) * reach.ndim, steering.max())
        if mask is not None:
            self.results[op] = mask
            varies = [size > 1 for size in without_repeats(index.values).shape]
            steps = zip(varies, op.dst.shape, op.dst.strides, strict=True)
            pitch = abs(index.scale)
            rows = (axis for axis, (moves, size, step) in enumerate(steps) if moves or abs(step) * (size - 1) >= pitch)
            labels = np.maximum(labels, _by_element(mask).min(axis=tuple(rows), keepdims=True))
            # Indices may repeat, so of other garbage only what goes with the last of them is sure to stay.
            label = int(mask.labels[tuple(-1 if moves else slice(None) for moves in varies)].max())
            if label and not index.skip:
                self.shadows.strays[reach.storage] = Stray(op, label, regions.footprint(op.dst, 1))
        self._store(op, reach, self.shadows.mask(labels[None]))

    def _loop(self, loop: Loop) -> None:
        """A loop of unknown length is taken to run at least once. What is garbage after every pass stays garbage."""
        written = {view.storage for op in walk(loop.body) for view in op.writes()}

        def take_pass() -> dict[Buffer, Parts]:
            self._follow(loop.body)
            self._test(loop)
            return {buffer: self.shadows.parts(buffer) for buffer in written}

        self._test(loop)
        if loop.trips == 0:
            return
        if loop.trips is None or loop.trips > _EXACT_PASSES:
            self.doubted.add(loop)
        if loop.is_branch:
            self._arm(loop, written)
            return
        before, passes = take_pass(), 1
        while passes != loop.trips:
            after = take_pass()
            passes += 1
            if loop.trips is None or passes > _EXACT_PASSES:
                for buffer, parts in after.items():
                    after[buffer] = within(before[buffer], functools.reduce(regions.union, parts.values(), EMPTY))
                    self.shadows.replace(buffer, after[buffer])
            if after == before:
                return
            before = after

    def _arm(self, arm: Loop, written: set[Buffer]) -> None:
        """After an arm of a branch, an element is garbage only if it is so whether or not the arm runs."""
        shadows = self.shadows
        before, strays = {buffer: shadows.parts(buffer) for buffer in written}, dict(shadows.strays)
        self._follow(arm.body)
        for buffer, parts in before.items():
            garbage = functools.reduce(regions.union, parts.values(), EMPTY)
            shadows.replace(buffer, within(shadows.parts(buffer), garbage))
            if shadows.strays.get(buffer) is not strays.get(buffer):
                shadows.strays.pop(buffer, None)

    def _test(self, loop: Loop) -> None:
        for condition in loop.conditions:
            if mask := self._read(loop, condition):
                self.loops.setdefault(loop, int(mask.labels.max()))


def follow(program: Program, options: Options = _DEFAULTS) -> Definedness:
    """The state after a program. Constant indices and conditions are folded only if a select or an index left doubt."""
    flow = Definedness(program, program.schedule, options)
    skipped = []
    try:
        if flow.doubted and (opened := with_constant_steering_inlined(program, flow.doubted)) is not program:
            program, flow = opened, Definedness(opened, opened.schedule, options)
    except TooLargeToInline as error:
        skipped = [error.finding("never-written data was not followed through constant indices and conditions")]
    if flow.doubted and (folded := fold_constant_indices(program, flow.doubted)) is not None:
        flow = Definedness(program, folded, options)
    flow.skipped = skipped
    return flow


def _has_select(expr: Expr) -> bool:
    return isinstance(expr, tuple) and (expr[0] == "where" or any(map(_has_select, expr[1:])))


def _inputs_of(op: Map, masks: list[ShadowMask | None]) -> list[Input]:
    rest = iter(masks)
    inputs: list[Input] = []
    for operand in op.operands:
        if isinstance(operand, View):
            inputs.append(next(rest) or (None if operand.storage.data is None else operand.storage))
        else:
            inputs.append((operand.strides, operand.offset) if type(operand) is Iota else None)
    return inputs


def _by_element(mask: Input) -> Array:
    return np.asarray(mask.labels.max(axis=-1, keepdims=True)) if isinstance(mask, ShadowMask) else _GOOD


def _spread(op: Op, dst: View, inputs: Sequence[Input]) -> tuple[Array, bool]:
    """The labels of an operation's result, and whether a select of unknown condition hid any."""
    if type(op) is Map:
        return _through_expression(op.expr, inputs, dst.shape)
    labels = [_by_element(each) for each in inputs]
    result = labels[0]
    if type(op) is Matmul:
        rows, columns = (each.max(axis=0) if each.ndim else each for each in labels[:2])
        result = functools.reduce(np.maximum, (rows.reshape(-1, 1, 1), columns.reshape(1, -1, 1), *labels[2:]))
    elif type(op) is Scan:
        result = np.maximum.accumulate(functools.reduce(np.maximum, labels), axis=1)
    elif type(op) is Reduce:
        result = result.max(axis=tuple(axis for axis, size in enumerate(dst.shape) if size == 1), keepdims=True)
    elif type(op) is not Copy:  # a sort
        result = result.max(axis=1, keepdims=True)
    return result, False


def _through_expression(expr: Expr, inputs: Sequence[Input], shape: Shape) -> tuple[Array, bool]:
    if isinstance(expr, int):
        return _by_element(inputs[expr]), False
    if expr[0] == "const":
        return _GOOD, False
    labels, doubts = zip(*(_through_expression(argument, inputs, shape) for argument in expr[1:]), strict=True)
    if expr[0] != "where":
        return functools.reduce(np.maximum, labels), any(doubts)
    condition, if_true, if_false = labels
    chosen = _known_condition(expr[1], inputs, shape)
    if chosen is not None:
        return np.where(chosen[..., None], if_true, if_false), any(doubts)
    either = np.maximum(if_true, if_false)
    certain = np.maximum(condition, np.where(np.minimum(if_true, if_false), either, 0))
    return certain, any(doubts) or bool(np.any((either != 0) & (certain == 0)))


def _known_condition(expr: Expr, inputs: Sequence[Input], shape: Shape) -> Array | None:
    if isinstance(expr, int):
        constant = inputs[expr]
        return constant.data if isinstance(constant, Buffer) else None
    if expr[0] in _COMPARISONS and isinstance(expr[1], int) and expr[2] == ("const", 0):
        iota = inputs[expr[1]]
        if isinstance(iota, tuple):
            return np.asarray(getattr(np, expr[0])(affine(shape, *iota), 0))
    return None
