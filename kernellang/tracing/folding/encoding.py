"""An instruction as a kind, which two passes of a loop must share, and the integers in which they may differ.

Each view, binding and iota is a slot of two integers: the number of its buffer, and its offset in bytes. Buffers on
chip are numbered from 0 in the order of their first use, and are made anew from their numbers. Tensors in HBM are kept,
and have negative numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from kernellang.ir import ops
from kernellang.ir.functions import ZERO, Call, buffers_of
from kernellang.ir.memory import HBM, Buffer, View
from kernellang.tracing.folding.recognition import Kind, Numbers, Recognizer

IOTA = -1
"""The number that stands where an iota has no buffer."""
_REPEATS = 8  # the least average number of operations of a kind


@dataclass(slots=True, eq=False)
class Leaf(Kind):
    """`ops` are the first instruction of this kind, and `buffers` what its slots named.

    An `opaque` one cannot stand in a function, and occurs once. It has a slot for each distinct buffer.
    """

    ops: Sequence[ops.Op]
    buffers: list[Buffer]
    opaque: bool


def may_fold(body: Sequence[ops.Op]) -> bool:
    """A quick test that spares an irregular trace the encoding: its operations must be of few kinds."""
    kinds = set()
    for op in body:
        dst = getattr(op, "dst", None)
        numbers = [each for each in op.operands if type(each) in (int, float)] if type(op) is ops.Map else ()
        tile = None if dst is None or dst.storage.space in HBM else (dst.storage.name, dst.storage.address)
        kinds.add((op.instruction.site, None if dst is None else dst.shape, tile, *numbers))
    return len(kinds) <= max(len(body) // _REPEATS, _REPEATS)


class Encoder:
    """`kinds` and `rows` are the instructions that the recognizer has yet to see. `count` buffers have a number."""

    BATCH = 4096

    def __init__(self) -> None:
        self.kinds: list[Kind] = []
        self.rows: list[Numbers] = []
        self._recognizer = Recognizer()
        self.tensors: dict[Buffer, int] = {}
        self.count = 0
        self._forms: dict[Hashable, int] = {}
        self._leaves: dict[Hashable, Leaf] = {}

    def add(self, body: Sequence[ops.Op]) -> None:
        """Takes whole instructions. This loop runs for every operation of a long trace, so it calls little."""
        kinds, rows = self.kinds, self.rows
        leaves, tensors, start, end = self._leaves, self.tensors, 0, len(body)
        while start < end:
            op: Any = body[start]
            instruction, before, stop, opaque = op.instruction, self.count, start, False
            key: list[Any] = [instruction.site, instruction.name, instruction.engine, instruction.mode]
            numbers: Numbers = []
            while op.instruction is instruction:
                kind = type(op)
                views: Any
                if kind is ops.Copy:
                    key.append(kind)
                    views = (op.dst, op.src)
                    if op.dst.index is not None or op.src.index is not None:
                        views = _with_indices(views, key)
                elif kind is ops.Matmul:
                    key += op.accumulate, op.lanes
                    views = (op.dst, op.stationary, op.moving)
                else:
                    views = self._other(op, key, numbers)
                    if views is None:
                        views, opaque = (), True
                for view in views:
                    buffer = view.storage
                    number, dtype = buffer.number, view.dtype
                    if number < 0:
                        number = tensors.get(buffer) or self.number(buffer, key)
                    key += view.shape, view.strides, dtype, buffer.form
                    numbers += number, view.offset * dtype.itemsize
                stop += 1
                if stop == end:
                    break
                op = body[stop]
            if opaque:
                leaf, numbers = self._opaque(body[start:stop], before)
            elif (leaf := leaves.get(frozen := tuple(key))) is None:  # type: ignore[assignment]
                group = body[start:stop]
                buffers = [buffer for each in group for buffer in _slots(each)]
                leaf = Leaf(len(numbers), _instructions(group), self.count - before, group, buffers, False)
                leaves[frozen] = leaf
            kinds.append(leaf)
            rows.append(numbers)
            start = stop

    def recognise(self) -> None:
        self._recognizer.feed(self.kinds, self.rows)
        self.kinds, self.rows = [], []

    def finish(self) -> tuple[list[Kind], list[Numbers]]:
        self.recognise()
        return self._recognizer.finish()

    def _other(self, op: ops.Op, key: list[Any], numbers: Numbers) -> Sequence[View] | None:
        """Adds what is particular to the operation, and gives its views."""
        if type(op) is ops.Map:
            key += op.expr, op.compute
            views = [op.dst]
            for operand in op.operands:
                if isinstance(operand, View):
                    key.append(View)
                    views.append(operand)
                elif type(operand) is ops.Iota:
                    key.append(operand.strides)
                    numbers += IOTA, operand.offset
                else:
                    key.append(repr(operand))  # 0.0 is not -0.0, and NaN is NaN
            return views
        if type(op) is Call:
            key += op.function, op.caller
            for buffer, offset in op.bindings:
                numbers += self.number(buffer, key), offset
                key.append(buffer.form)
            return ()
        if type(op) is ops.Reduce:
            key += ops.Reduce, op.function, op.compute
        elif type(op) is ops.Scan:
            key += ops.Scan, op.inner, op.outer, op.reverse_inner, op.reverse_outer
        elif type(op) is ops.Sort:
            key.append(ops.Sort)
        else:
            return None
        return (*op.writes(), *op.reads())

    def number(self, buffer: Buffer, key: list[Any] | None = None) -> int:
        """A first use of a buffer on chip is noted in `key`."""
        if buffer.number >= 0:
            return buffer.number
        if buffer.form is None:
            self.describe(buffer)
        if buffer.space in HBM:
            return self.tensors.setdefault(buffer, IOTA - 1 - len(self.tensors))
        buffer.number = number = self.count
        self.count += 1
        if key is not None:
            key.append("fresh")
        return number

    def describe(self, buffer: Buffer) -> None:
        """Gives the buffer its `form`. That of a tensor is no number of this encoder, since other cores share it."""
        form = (buffer.shape, buffer.dtype, id(buffer.space), buffer.data is None)
        if buffer.space in HBM:
            buffer.form = form
        else:
            buffer.form = self._forms.setdefault((form, buffer.site, buffer.name, buffer.address), len(self._forms))

    def _opaque(self, group: Sequence[ops.Op], before: int) -> tuple[Leaf, Numbers]:
        used = dict.fromkeys(buffer for op in ops.walk(group) for buffer in buffers_of(op))
        buffers = [buffer for buffer in used if buffer is not ZERO]
        numbers = [each for buffer in buffers for each in (self.number(buffer), 0)]
        return Leaf(len(numbers), 1, self.count - before, group, buffers, True), numbers


def _with_indices(views: Sequence[View], key: list[Any]) -> list[View]:
    result = []
    for view in views:
        index = view.index
        key.append(index and (index.scale, index.limit, index.skip))
        result += [view] if index is None else [view, *_with_indices([index.values], key)]
    return result


def _slots(op: ops.Op) -> list[Buffer]:
    """An operation's iotas come before its views."""
    if type(op) is Call:
        return buffers_of(op)
    views: list[View] = []
    op.copied(op.instruction, lambda view: views.append(view) or view)  # type: ignore[func-returns-value]
    iotas = [ZERO for each in op.operands if type(each) is ops.Iota] if type(op) is ops.Map else []
    return [*iotas, *(view.storage for view in _with_indices(views, []))]


def _instructions(group: Sequence[ops.Op]) -> int:
    return group[0].function.instructions if type(group[0]) is Call else 1
