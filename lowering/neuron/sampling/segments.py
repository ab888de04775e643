"""A body with calls as a flat sequence of segments: single instructions, and calls too small to be worth opening.

    function row: load; repeat 3 times step; store
    repeat 2 times row                                 ->      load step step step store load step step step store

Segments are rows of arrays, and equal numbers stand for those that cost the same. No operation is copied.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernellang.checks.capacity import Capacity
from kernellang.ir.analysis.accesses import per_function
from kernellang.ir.analysis.liveness import lifetimes, local_lifetimes
from kernellang.ir.functions import Function, Invocation, Repeat, Series
from kernellang.ir.memory import ON_CHIP, SBUF, SCRATCH, Buffer, View, is_message
from kernellang.ir.ops import Barrier, Loop, Op
from kernellang.ir.source import Site
from kernellang.profiling.record import Integers, call_of
from lowering.neuron.costs import cost_class

Hashes = NDArray[np.uint64]
Item = list[Op]
"""The operations of one instruction, or else one call, repeat, barrier or device loop."""

_NEAR = 64
"""Instructions between two uses of a buffer, from which their exact distance is taken not to matter."""
_SHARES = 64
"""The tiles that are loaded for an item count in such parts of SBUF."""
_ODD = 0x2545F4914F6CDD1D


class Segments(NamedTuple):
    """For each: its kind, its instructions, the area of SBUF that it allocates, and the area that is live across it."""

    kinds: Hashes
    sizes: Integers
    allocated: Integers
    live: Integers

    @classmethod
    def of(cls, rows: Sequence[tuple[int, int, int, int]]) -> Segments:
        kinds, sizes, allocated, live = np.array(rows, np.int64).reshape(-1, 4).T.copy()
        return cls(kinds.view(np.uint64), sizes, allocated, live)

    @classmethod
    def joined(cls, parts: Iterable[Segments]) -> Segments:
        return cls._make(map(np.concatenate, zip(cls.of([]), *parts, strict=True)))


class ItemFacts(NamedTuple):
    """An item in its body. `kind` is common to all its segments, and `entry` is how it depends on the items before it.

    `allocated` is the area of the body's tiles that it is first to use, and `live` that of all that are live at it.
    """

    item: Item
    kind: int
    entry: int
    size: int
    allocated: int
    live: int


def items_of(body: Iterable[Op]) -> Iterator[Item]:
    """A repeat that binds other buffers in each pass becomes its calls."""
    for _, run in itertools.groupby(body, _owner):
        first, *_ = ops = list(run)
        if type(first) is Repeat and any(len(table) > 1 for table, _ in first.bindings):
            yield from (Item([call]) for call in first.calls())
        else:
            yield ops


def _owner(op: Op) -> Hashable:
    return op if isinstance(op, Invocation | Barrier | Loop) else op.instruction


def _uses(op: Op) -> list[tuple[Buffer, int, bool]]:
    """Each buffer with its offset in bytes, and whether the operation writes it."""
    if not isinstance(op, Invocation):
        sides = (op.reads(), False), (op.writes(), True)
        return [(each.storage, each.offset * each.dtype.itemsize, writes) for views, writes in sides for each in views]
    reach = op.function.reach
    bound = zip(op.function.params, op.series, strict=True)
    return [(*series.table[0], reach[param].written) for param, series in bound if param in reach]


def _note_unread(unread: set[Buffer], ops: Iterable[Op]) -> None:
    """Updates the buffers whose latest use is a write."""
    for op in ops:
        if isinstance(op, Invocation):
            inner = _left_unread(op.function)
            for param, series in zip(op.function.params, op.series, strict=True):
                (unread.add if param in inner else unread.discard)(series.table[-1].buffer)
        else:
            unread.difference_update([view.storage for view in op.reads()])
            unread.update([view.storage for view in op.writes()])


@per_function
def _left_unread(function: Function) -> set[Buffer]:
    unread: set[Buffer] = set()
    _note_unread(unread, function.body)
    return unread


def _buffer_kind(buffer: Buffer) -> Hashable:
    """A message is like no other, so that every exchange is simulated."""
    return buffer if is_message(buffer) else (buffer.shape, buffer.dtype, id(buffer.space), buffer.address)


class Segmenter:
    """Describes and lays out each function once."""

    def __init__(self, sbuf: Capacity) -> None:
        self._sbuf = sbuf
        self._numbers: dict[Hashable, int] = {}
        self.place = functools.cache(self._place_of)
        self._function_kind = functools.cache(self._kind_of_function)
        self._allocated = functools.cache(self._allocated_by)
        self._inside = functools.cache(self._describe_function)
        self.layout = functools.cache(self._layout_of_function)

    def number(self, *key: Hashable) -> int:
        """Equal for equal keys, and otherwise like a random number."""
        return self._numbers.setdefault(key, hash((len(self._numbers),)))

    def _place_of(self, site: Site | None) -> int:
        """The call stack without the node of a model, so that equal layers are alike."""
        return self.number(site and call_of(site)._replace(node=""))

    def _area(self, buffer: Buffer) -> int:
        is_allocated = buffer.space is SBUF and buffer.address is None
        return self._sbuf.area(buffer.shape[0], buffer.partition_bytes) if is_allocated else 0

    def _allocated_by(self, function: Function) -> int:
        inner = sum(op.count * self._allocated(op.function) for op in function.body if isinstance(op, Invocation))
        return inner + sum(map(self._area, local_lifetimes(function)[0]))

    def _kind_of_function(self, function: Function) -> int:
        return self._kind_of_ops(function.body, function.params)

    def _kind_of_ops(self, ops: Sequence[Op], params: Sequence[Buffer] = ()) -> int:
        """Equal for code that differs only in constants, and in where its tensors in HBM start."""
        order = {param: number for number, param in enumerate(params)}
        starts: dict[Buffer, int] = {}

        def use(buffer: Buffer, offset: int) -> Hashable:
            if buffer.space not in ON_CHIP or not params:
                offset -= starts.setdefault(buffer, offset)
            return order.setdefault(buffer, len(order)), offset

        def view(each: View) -> Hashable:
            index = each.index and (each.index.scale, each.index.limit)
            return use(each.storage, each.offset * each.dtype.itemsize), each.shape, each.strides, each.dtype, index

        def series(each: Series) -> Hashable:
            return *[use(*binding) if binding.buffer.size else None for binding in each.table], each.step

        parts: list[Hashable] = []
        for before, op in zip([None, *ops], ops, strict=False):
            instruction = op.instruction
            if isinstance(op, Invocation):
                parts += self._function_kind(op.function), self.place(op.caller), op.count, *map(series, op.series)
                continue
            if before is None or before.instruction is not instruction:
                parts += instruction.name, instruction.engine, instruction.mode, self.place(instruction.site)
            parts += cost_class(op), *map(view, op.reads()), *map(view, op.writes())
        return self.number(*parts, *map(_buffer_kind, order))

    def _describe_function(self, function: Function) -> list[ItemFacts]:
        return self.describe(list(items_of(function.body)), frozenset(function.params))

    def describe(self, items: Sequence[Item], params: frozenset[Buffer] = frozenset()) -> list[ItemFacts]:
        ops = [op for item in items for op in item]
        numbers = [number for number, item in enumerate(items) for _ in item]
        born, freed = [0] * len(items), [0] * len(items)
        first, last = lifetimes(ops)
        for buffer, position in first.items():
            if buffer not in params and (area := self._area(buffer)):
                born[numbers[position]] += area
                freed[numbers[last[buffer]]] += area
        # The instructions done by the latest use of each buffer, and of each offset in it.
        used: dict[Hashable, int] = {}
        written: dict[Hashable, int] = {}
        unread: set[Buffer] = set()
        result, done, live = [], 0, 0
        for item, more, less in zip(items, born, freed, strict=True):
            head = item[0]
            uses = [use for op in item for use in _uses(op) if use[0].space is not SCRATCH]
            # A load is timed where its tile is first read, and only if nothing writes its tensor.
            fresh = [buffer for buffer, _, _ in uses if buffer in unread]
            state = sum(map(self._area, fresh)) * _SHARES // self._sbuf.room
            tensors = [buffer.written for buffer, _, _ in uses if buffer.space not in ON_CHIP]
            entry: list[Hashable] = [sum(buffer.space in ON_CHIP for buffer in fresh)]
            for buffer, offset, writes in uses:
                latest = used if writes else written
                entry += (min(done - latest.get(key, -_NEAR), _NEAR) for key in (buffer, (buffer, offset)))
            if isinstance(head, Invocation):
                size, kind = head.count * head.function.instructions, self.place(head.caller)
            else:
                size, kind = 1, self._kind_of_ops(item)
            done, live = done + size, live + more
            _note_unread(unread, item)
            for buffer, offset, writes in uses:
                for latest in (used, written) if writes else (used,):
                    latest[buffer] = latest[buffer, offset] = done
            result.append(ItemFacts(item, self.number(kind, state, *tensors), self.number(*entry), size, more, live))
            live -= less
        return result

    def identity(self, description: ItemFacts) -> int:
        """Equal for items that cost the same and depend alike on those before them."""
        whole = self._kind_of_ops(description.item) if isinstance(description.item[0], Invocation) else None
        return self.number(whole, description.kind, description.entry)

    def allocated(self, description: ItemFacts) -> int:
        """With the tiles of its callee."""
        op = description.item[0]
        return description.allocated + (op.count * self._allocated(op.function) if isinstance(op, Invocation) else 0)

    def _layout_of_function(self, function: Function, grain: Grain) -> SegmentedBody:
        return self.lay_out(self._inside(function), grain)

    def lay_out(self, descriptions: Sequence[ItemFacts], grain: Grain) -> SegmentedBody:
        parts: list[Segments] = []
        rows: list[tuple[int, int, int, int]] = []
        counts = []
        for each in descriptions:
            op = each.item[0]
            if isinstance(op, Invocation) and (op.count > 1 or grain.opens(op.function)):
                parts += Segments.of(rows), self._passes(op, each, grain)
                rows = []
                counts.append(len(parts[-1].kinds))
            else:
                callee = self._function_kind(op.function) if isinstance(op, Invocation) else None
                rows.append((self.number(callee, each.kind, each.entry), each.size, self.allocated(each), each.live))
                counts.append(1)
        return SegmentedBody(Segments.joined([*parts, Segments.of(rows)]), [0, *itertools.accumulate(counts)])

    def _passes(self, op: Invocation, description: ItemFacts, grain: Grain) -> Segments:
        function = op.function
        common = self.number(description.kind, *[each.step for each in op.series if each.step])
        if grain.opens(function):
            inner = self.layout(function, grain).segments
            result = Segments._make(np.tile(column, op.count) for column in inner)
        else:
            passes = np.diff([*range(0, op.count, grain.passes(function)), op.count])
            kinds = (passes + self._function_kind(function)).view(np.uint64)
            result = Segments(kinds, passes * function.instructions, passes * self._allocated(function), 0 * passes)
        kinds = result.kinds.view(np.int64)
        kinds *= _ODD
        kinds += common
        kinds[:1] ^= description.entry
        result.allocated[:1] += description.allocated
        result.live[:] += description.live
        return result


class Grain(NamedTuple):
    """A call of up to `largest` instructions is one segment. Passes of a repeat are joined up to `least`."""

    least: int
    largest: int

    def opens(self, function: Function) -> bool:
        return function.instructions > self.largest

    def passes(self, function: Function) -> int:
        return max(self.least // max(function.instructions, 1), 1)


class SegmentedBody(NamedTuple):
    """A body's segments. Those of its item `i` are `bounds[i]:bounds[i + 1]`."""

    segments: Segments
    bounds: list[int]
