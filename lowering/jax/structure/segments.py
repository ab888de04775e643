"""Cuts a schedule into segments, so that equal layers are lowered and compiled once.

    call embed(x, h); call layer(h, w0, g); call layer(g, w1, y)      ->      A(x, h); B(h, w0, g); B(g, w1, y)

XLA compiles each call of a function anew, and a scan cannot go over separate arrays. So a segment is a jitted function
of its own, which takes the arrays of each occurrence as arguments. Cuts lie only between a model's nodes, or between
the statements of a kernel's own body, so no cut divides a loop.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernellang.ir import ops
from kernellang.ir.analysis.liveness import lifetimes, maybe_unwritten
from kernellang.ir.dtypes import float32
from kernellang.ir.functions import Function, Invocation, is_origin, reaches, stored_ops
from kernellang.ir.memory import Buffer, View
from kernellang.ir.program import Program
from lowering.jax.structure.flattening import StackNumbers, operation_parts

LEAST_SAVING = 64
"""A stretch becomes a segment if that spares XLA this many operations. Each executable has a cost of its own."""


@dataclass(eq=False)
class Segment:
    """`body` is that of its first occurrence. It takes `inputs` from outside, and writes `outputs` for the outside.

    `ports` are the program's arguments and outputs. An occurrence with the number `n` has `n` times `steps[op][k]`
    added to the offset of the binding `k` of an invocation. The numbers lie below `passes`.
    """

    body: Sequence[ops.Op]
    inputs: list[Buffer]
    outputs: list[Buffer]
    ports: set[Buffer]
    steps: dict[ops.Op, dict[int, int]] = field(default_factory=dict)
    passes: int = 1

    @functools.cached_property
    def unchanged(self) -> set[Buffer]:
        """The inputs that it does not write."""
        return set(self.inputs) - _written(self.body)


class Occurrence(NamedTuple):
    """Its own operations, and the buffers that take the places of the segment's."""

    segment: Segment
    number: int
    body: Sequence[ops.Op]
    inputs: list[Buffer]
    outputs: list[Buffer]


class _Outline(NamedTuple):
    """Stretches with equal keys do the same to their inputs, but for the `offsets` of some of their bindings."""

    key: int
    inputs: list[Buffer]
    outputs: list[Buffer]
    offsets: dict[tuple[ops.Op, int], int]


def cut_into_segments(program: Program) -> list[Occurrence]:
    body = [op for op in program.schedule if type(op) is not ops.Barrier]
    outliner = _Outliner(program, body)
    spans = outliner.divisible()
    if len(spans) > 1:
        keys = [outliner.outline(span).key for span in spans]
        counts, examples = collections.Counter(keys), dict(zip(keys, spans, strict=True))
        sizes = {key: sum(1 for _ in stored_ops(body[examples[key]])) for key in counts if counts[key] > 1}
        shared = [key in sizes and (counts[key] - 1) * sizes[key] >= LEAST_SAVING for key in keys]
        spans = _joined(spans, (not (left or right) for left, right in itertools.pairwise(shared)))
    if len(spans) > 1:
        keys = [outliner.outline(span).key for span in spans]
        counts, pairs = collections.Counter(keys), collections.Counter(itertools.pairwise(keys))
        spans = _joined(spans, (counts[one] == pairs[one, two] == counts[two] for one, two in itertools.pairwise(keys)))
    known: dict[int, list[tuple[Segment, _Outline]]] = collections.defaultdict(list)
    occurrences = []
    for span in spans:
        outline = outliner.outline(span)
        for segment, first in reversed(known[outline.key]):
            if (number := _admit(segment, first, outline)) is not None:
                break
        else:
            segment, number = Segment(body[span], outline.inputs, outline.outputs, outliner.ports), 0
            known[outline.key].append((segment, outline))
        occurrences.append(Occurrence(segment, number, body[span], outline.inputs, outline.outputs))
    return occurrences


def _site_ends(body: Sequence[ops.Op]) -> list[int]:
    """For each operation, the position of the last one with the same outermost caller."""
    stacks = StackNumbers()
    sites = [stacks.number(tuple(op.instruction.site.stack())[-1]) for op in body]
    last = {site: position for position, site in enumerate(sites)}
    return [last[site] for site in sites]


def _closed_spans(reach: Iterable[int]) -> list[slice]:
    """The shortest stretches that hold, with each position, the one that it reaches."""
    ends = [position + 1 for position, end in enumerate(itertools.accumulate(reach, max)) if end == position]
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def _joined(spans: Sequence[slice], joins: Iterable[bool]) -> list[slice]:
    """`joins` has an entry for each two neighbours."""
    ends = [span.stop for span, joined in zip(spans, [*joins, False], strict=True) if not joined]
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def _admit(segment: Segment, first: _Outline, outline: _Outline) -> int | None:
    """The number that gives the segment those offsets, if there is one. The first that differ define the steps."""
    shifts = {
        place: offset - start
        for (place, start), offset in zip(first.offsets.items(), outline.offsets.values(), strict=True)
        if offset != start
    }
    if not shifts:
        return 0
    if not segment.steps:
        for (op, binding), shift in shifts.items():
            segment.steps.setdefault(op, {})[binding] = shift
    steps = {(op, binding): step for op, each in segment.steps.items() for binding, step in each.items()}
    place, step = next(iter(steps.items()))
    number = shifts.get(place, 0) // step
    if number <= 0 or shifts != {place: number * step for place, step in steps.items()}:
        return None
    segment.passes = max(segment.passes, number + 1)
    return number


class _Outliner:
    """Value numbering of stretches and of functions: those that differ only in names and sites get one number."""

    def __init__(self, program: Program, body: Sequence[ops.Op]) -> None:
        self.ports = {*program.arguments, *program.outputs}
        self._body = body
        self._first, self._last = lifetimes(body)
        self._first.update(dict.fromkeys(program.arguments, -1))
        self._last.update(dict.fromkeys(program.outputs, len(body)))
        self._site_ends = _site_ends(body)
        # Any other buffer, such as an engine's accumulator, is written before it is read in each stretch that uses it.
        self._flowing = self.ports | {buffer for buffer in self._first if buffer.data is not None and buffer.written}
        for span in _closed_spans(self._site_ends)[1:]:
            self._flowing |= maybe_unwritten(body[span], self.ports, ())
        self._numbers: dict[Hashable, int] = {}
        self._functions: dict[Function, int] = {}

    def divisible(self) -> list[slice]:
        """Buffers that are allocated alike stay in one stretch, where they can share a variable in a loop."""
        stacks, reach = StackNumbers(), list(self._site_ends)
        own = (buffer for buffer in self._first if buffer.data is None and buffer not in self.ports)
        kinds = {buffer: stacks.allocation(buffer) for buffer in own}
        counts = collections.Counter(kinds.values())
        for buffer, kind in kinds.items():
            if counts[kind] > 1 and buffer in self._flowing:
                reach[self._first[buffer]] = max(reach[self._first[buffer]], self._last[buffer])
        return _closed_spans(reach)

    def outline(self, span: slice) -> _Outline:
        body, buffers = self._body[span], dict[Buffer, int]()
        key = list(self._words(body, buffers))
        written = _written(body)
        used = {buffer for buffer, _ in reaches(body) if buffer in self._flowing}
        inputs = [buffer for buffer in buffers if buffer in used and self._first[buffer] < span.start]
        new = used & written | used.difference(inputs)
        outputs = [buffer for buffer in buffers if buffer in new and self._last[buffer] >= span.stop]
        outside, offsets = {*inputs, *outputs}, {}
        for op, binding, buffer, offset in _single_bindings(body):
            if buffer in outside or is_origin(buffer):
                offsets[op, binding] = offset
            else:
                key.append(offset)
        key += (tuple(map(buffers.get, each)) for each in (inputs, outputs))
        return _Outline(self._number((*key, *map(self._form, buffers))), inputs, outputs, offsets)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _form(self, buffer: Buffer) -> Hashable:
        is_rounded = buffer in self.ports and buffer.dtype is not float32  # even where the target is not precise
        data = None if buffer.data is None else buffer.data.tobytes()
        return buffer.shape, buffer.dtype, buffer.punned, buffer.grain, is_rounded, data

    def _function(self, function: Function) -> int:
        if function not in self._functions:
            buffers = {param: number for number, param in enumerate(function.params)}
            words = list(self._words(function.body, buffers))
            words += (offset for *_, offset in _single_bindings(function.body))
            self._functions[function] = self._number((len(function.params), *words, *map(self._form, buffers)))
        return self._functions[function]

    def _words(self, body: Iterable[ops.Op], buffers: dict[Buffer, int]) -> Iterator[Hashable]:
        """All that the operations do, without the offsets of `_single_bindings`. It numbers their buffers."""

        def name(buffer: Buffer) -> int:
            return buffers.setdefault(buffer, len(buffers))

        def spelled(view: View) -> Hashable:
            index = view.index and (spelled(view.index.values), view.index.scale, view.index.limit, view.index.skip)
            return name(view.storage), view.dtype, view.shape, view.strides, view.offset, index

        def immediate(operand: ops.Operand) -> Hashable:
            if type(operand) is ops.Iota:
                return operand.offset, operand.origin and name(operand.origin)
            return None if isinstance(operand, View) else repr(operand)  # 0.0 is not -0.0, and NaN is NaN

        for op in ops.walk(body):
            if isinstance(op, Invocation):
                yield self._function(op.function), op.count
                for table, step in op.series:
                    yield step, *((name(buffer), offset * (len(table) > 1)) for buffer, offset in table)
            elif type(op) is ops.Loop or type(op) is ops.Print:
                yield op, *map(spelled, op.reads())
            elif type(op) is not ops.Barrier:
                details, dst, sources = operation_parts(op)
                numbers = map(immediate, op.operands) if type(op) is ops.Map else ()
                accumulates = type(op) is ops.Matmul and op.accumulate
                views = sources if dst is None else (dst, *sources)
                yield type(op), details, accumulates, *map(spelled, views), *numbers


def _single_bindings(body: Iterable[ops.Op]) -> Iterator[tuple[ops.Op, int, Buffer, int]]:
    """Each binding that is no table: its invocation, its position there, its buffer and its offset."""
    for op in body:
        if isinstance(op, Invocation):
            yield from ((op, number, *table[0]) for number, (table, _) in enumerate(op.series) if len(table) == 1)


def _written(body: Iterable[ops.Op]) -> set[Buffer]:
    return {buffer for buffer, reach in reaches(body) if reach.written}
