"""Unrolls device loops, and turns the indices that their counters give into offsets by constant propagation.

    i = 0; loop 2 trips { t = x[i * 512]; i += 1 }      ->      i = 0; t = x[0]; i += 1; t = x[512]; i += 1

A branch or a loop whose condition follows from those counters is settled in the same way.
A print becomes a copy to DRAM, which the host reads after the run.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kernellang.checks.rewriting import interpreted, skipping
from kernellang.collector import collector_paused
from kernellang.errors import KernelError
from kernellang.interpreter.formats import Array
from kernellang.interpreter.scalar_functions import FUNCTIONS
from kernellang.ir.analysis.liveness import maybe_unwritten
from kernellang.ir.dtypes import float32, int32, uint32
from kernellang.ir.faults import cores_diverge
from kernellang.ir.functions import count_instructions
from kernellang.ir.inline import inline
from kernellang.ir.memory import SHARED_HBM, Buffer, View
from kernellang.ir.ops import Copy, Instruction, Loop, Map, Matmul, Op, Operand, Print, walk, with_views
from kernellang.ir.program import Program
from kernellang.ir.scalars import Expr
from kernellang.ir.verify import after_pass
from kernellang.targets.machine import UNWRITTEN_INTEGER, Executable
from kernellang.targets.options import Options
from lowering.spatial.layout.tasks import bare, is_in_dram, views_of
from lowering.spatial.scalars.nans import NAN

_FOLDED = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_WORD = (1 << 32) - 1
_EXACT = 1 << 24
"""Whole numbers below this are the same in every arithmetic of the IR."""


class Printout(NamedTuple):
    sink: Callable[[Sequence[Any]], None]
    buffers: list[Buffer]


class Unrolled(NamedTuple):
    """`blank` are the buffers in DRAM of which some part may be read, or returned, unwritten.

    `unsettled` are the loops and branches whose conditions only a run knows. They are left out of `ops`.
    """

    ops: list[Op]
    printouts: list[Printout]
    blank: set[Buffer]
    unsettled: Sequence[Instruction] = ()


def unroll(program: Program, max_instructions: int) -> Unrolled:
    """It inlines too. A program that would be too long is refused from its counts, before anything is copied."""
    added = sum(_length([op]) - 1 for op in program.schedule if type(op) is Loop)
    if added > 0 and added + count_instructions(program.schedule) > max_instructions:
        _refuse_length(program, max_instructions)
    constants = _ConstantPropagation(program, max_instructions)
    ops: list[Op] = []
    printouts = []
    for op in constants.unrolled(inline(program).schedule):
        if type(op) is Print:
            buffers = [Buffer(each.shape, each.dtype, SHARED_HBM, op.instruction.site, None) for each in op.values]
            ops += [Copy(op.instruction, buffer.whole(), view) for buffer, view in zip(buffers, op.values, strict=True)]
            printouts.append(Printout(op.sink, buffers))
        else:
            ops.append(op)
    ops = [op for op in ops if all(view.size for view in op.writes())]
    blank = maybe_unwritten(ops, program.arguments, program.outputs)
    tiles = {buffer for buffer in blank if not is_in_dram(buffer)}
    return Unrolled(
        after_pass(list(_with_marked_tiles(ops, set(tiles)))), printouts, blank - tiles, constants.unsettled
    )


def _refuse_length(program: Program, max_instructions: int) -> NoReturn:
    message = f"with its device loops unrolled, {program.name} has over {max_instructions:,} operations"
    advice = "the chip has no loops: shorten them, or raise kl.options(max_instructions=...)"
    raise KernelError(program.site.finding("too-many-instructions", message, advice))


def interpret(program: Program, ops: Sequence[Op]) -> Executable:
    """Unrolled operations on the interpreter, which leaves all faults to the chip's own run."""

    def legal(op: Op) -> Op:
        """The mark of an unwritten tile is a word of the chip."""
        if type(op) is Map and op.compute is not float32 and op.dst.dtype.kind == "float" and not op.reads():
            return Map(op.instruction, op.dst, 0, (math.nan if op.operands[0] else 0.0,), float32)
        return op

    with collector_paused():
        unrolled = dataclasses.replace(program, schedule=list(map(legal, ops)))
        return interpreted(unrolled, skipping(Options()))


def _length(body: Sequence[Op]) -> int:
    return sum((op.trips or 0) * _length(op.body) if type(op) is Loop else 1 for op in body)


def _with_marked_tiles(ops: Sequence[Op], tiles: set[Buffer]) -> Iterator[Op]:
    """A tile that may be read unwritten starts as on the other targets, not as what its memory last held.

    A product refuses a NaN, so padding on its way to one starts as zero.
    """
    factors: set[Buffer] = set()
    for op in reversed(ops) if tiles else ():
        if type(op) is Matmul:
            factors |= {op.stationary.storage, op.moving.storage}
        elif any(view.storage in factors for view in op.writes()):
            factors.update(view.storage for view in op.reads())
    for op in ops:
        for storage in dict.fromkeys(view.storage for view in views_of(op) if view.storage in tiles):
            tiles.remove(storage)
            word = NAN if storage.dtype.kind == "float" else UNWRITTEN_INTEGER
            yield Map(op.instruction, storage.whole(), 0, (0 if storage in factors else word,), uint32)
        yield op


class _ConstantPropagation:
    """Follows the values of buffers that hold one 32-bit integer. `_known` has their bits."""

    def __init__(self, program: Program, max_instructions: int) -> None:
        self.unsettled: list[Instruction] = []
        self._program, self._most = program, max_instructions
        self._known: dict[Buffer, int] = {}
        self._settled = 0  # operations in passes that were not counted beforehand

    def unrolled(self, body: Sequence[Op]) -> Iterator[Op]:
        for op in body:
            if type(op) is not Loop:
                yield self._followed(with_views(op, bare))
            elif op.trips is None:
                yield from self._while_known(op)
            else:
                for _ in range(op.trips):
                    yield from self.unrolled(op.body)

    def _while_known(self, loop: Loop) -> Iterator[Op]:
        while None not in (values := [self._known.get(each.storage) for each in loop.conditions]):
            if not any(values):
                return
            if not all(values):
                raise KernelError(cores_diverge(loop.instruction))
            self._settled += _length(loop.body)
            if self._settled > self._most:
                _refuse_length(self._program, self._most)
            yield from self.unrolled(loop.body)
        self.unsettled.append(loop.instruction)
        for view in (view for op in walk(loop.body) for view in op.writes()):
            self._known.pop(view.storage, None)

    def _followed(self, op: Op) -> Op:
        known, result = self._known, None
        if type(op) is Copy:
            op = Copy(op.instruction, self._resolved(op.dst), self._resolved(op.src)) if op.index else op
            result = _known_value(op.src, known, op.src.dtype is op.dst.dtype)
        elif type(op) is Map and op.dst.storage.size == 1:
            is_integer = op.compute is not float32
            operands = [_known_value(operand, known, is_integer) for operand in op.operands]
            result = _in_words(op, operands) if is_integer else _evaluate(op.expr, operands)
        for view in op.writes():
            known.pop(view.storage, None)
            if result is not None and _is_cell(view):
                known[view.storage] = result
        return op

    def _resolved(self, view: View) -> View:
        value = _known_value(view.index.values, self._known) if view.index else None
        if view.index is None or value is None or value >= view.index.limit:
            return view
        return View(view.storage, view.dtype, view.shape, view.strides, view.offset + value * view.index.scale)


def _is_cell(view: View) -> bool:
    storage = view.storage
    return storage.size == 1 and not view.index and view.dtype is storage.dtype and view.dtype in (int32, uint32)


def _known_value(operand: Operand, known: dict[Buffer, int], as_bits: bool = False) -> int | None:
    """Without `as_bits`, only a value that is the same in every arithmetic."""
    value = (known.get(operand.storage) if _is_cell(operand) else None) if isinstance(operand, View) else operand
    if not isinstance(value, int | float) or value % 1 != 0:
        return None
    return int(value) & _WORD if as_bits else int(value) if 0 <= value < _EXACT else None


def _in_words(op: Map, operands: Sequence[int | None]) -> int | None:
    """The bits of an integer map's result."""

    def word(bits: int) -> Array:
        return np.array([int(bits) & _WORD], np.uint32).view(op.compute.numpy)

    def value(expr: Expr) -> Array:
        if isinstance(expr, int):
            return word(operands[expr] or 0)
        if expr[0] == "const":
            return word(expr[1])
        arguments, out = list(map(value, expr[1:])), word(0)
        if expr[0].endswith("_shift"):
            FUNCTIONS[expr[0]](*(each.view(np.uint32) for each in (*arguments, out)))
        else:
            FUNCTIONS[expr[0]](*arguments, out)
        return out

    return None if None in operands else int(value(op.expr).item()) & _WORD


def _evaluate(expr: Expr, operands: Sequence[int | None]) -> int | None:
    if isinstance(expr, int):
        return operands[expr]
    if expr[0] == "const":
        return _known_value(expr[1], {})
    arguments = [_evaluate(argument, operands) for argument in expr[1:]]
    return _known_value(_FOLDED[expr[0]](*arguments), {}) if expr[0] in _FOLDED and None not in arguments else None
