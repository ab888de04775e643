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
from kernellang.ir.analysis.accesses import buffers_written
from kernellang.ir.analysis.liveness import lifetimes, maybe_unwritten
from kernellang.ir.dtypes import float32
from kernellang.ir.functions import Function, Invocation, is_origin, reaches, stored_ops
from kernellang.ir.memory import Buffer, View
from kernellang.ir.program import Program
from lowering.jax.structure.flattening import StackNumbers, operation_parts

LEAST_SAVING = 64
"""A stretch becomes a segment if that spares XLA this many operations. Each executable has a cost of its own."""

Bundle = tuple[Buffer, ...]
"""Buffers that pass between segments in one array. They are allocated alike, as the cores' tiles of an edge are."""


@dataclass(eq=False)
class Segment:
    """`body` is that of its first occurrence. It takes `inputs` from outside, and writes `outputs` for the outside.

    `ports` are the program's arguments and outputs. An occurrence with the number `n` has `n` times `steps[op][k]`
    added to the offset of the binding `k` of an invocation. The numbers lie below `passes`.
    """

    body: Sequence[ops.Op]
    inputs: list[Bundle]
    outputs: list[Bundle]
    ports: set[Buffer]
    steps: dict[ops.Op, dict[int, int]] = field(default_factory=dict)
    passes: int = 1

    @functools.cached_property
    def unchanged(self) -> set[Bundle]:
        """The inputs that it does not write."""
        return set(filter(_written(self.body).isdisjoint, self.inputs))


class Occurrence(NamedTuple):
    """Its own operations, and the buffers that take the places of the segment's."""

    segment: Segment
    number: int
    body: Sequence[ops.Op]
    inputs: list[Bundle]
    outputs: list[Bundle]


class _Outline(NamedTuple):
    """Stretches with equal keys do the same to their inputs, but for the `offsets` of some of their bindings."""

    key: int
    inputs: list[Bundle]
    outputs: list[Bundle]
    offsets: dict[tuple[ops.Op, int], int]


def cut_into_segments(program: Program) -> list[Occurrence]:
    body = [op for op in program.schedule if type(op) is not ops.Barrier]
    outliner = _Outliner(program, body)
    spans = outliner.spans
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


def _statements(body: Sequence[ops.Op]) -> list[slice]:
    """The shortest stretches that hold all operations of each outermost call site in them."""
    stacks = StackNumbers()
    sites = [stacks.number(tuple(op.instruction.site.stack())[-1]) for op in body]
    last = {site: position for position, site in enumerate(sites)}
    reached = itertools.accumulate((last[site] for site in sites), max)
    return _spans(position + 1 for position, end in enumerate(reached) if end == position)


def _spans(ends: Iterable[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def _joined(spans: Sequence[slice], joins: Iterable[bool]) -> list[slice]:
    """`joins` has an entry for each two neighbours."""
    return _spans(span.stop for span, joined in zip(spans, [*joins, False], strict=True) if not joined)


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
        self.spans = _statements(body)
        self._body = body
        first, last = lifetimes(body)
        first.update(dict.fromkeys(program.arguments, -1))
        last.update(dict.fromkeys(program.outputs, len(body)))
        # Any other buffer, such as an engine's accumulator, is written before it is read in each stretch that uses it.
        flowing = self.ports | {buffer for buffer in first if buffer.data is not None and buffer.written}
        for span in self.spans[1:]:
            exposed = maybe_unwritten(body[span], self.ports, ())
            flowing.update(buffer for buffer in exposed if first[buffer] < span.start)
        stacks, alike = StackNumbers(), collections.defaultdict(list)
        for buffer in filter(flowing.__contains__, first):
            is_alone = buffer in self.ports or buffer.data is not None
            alike[buffer if is_alone else stacks.allocation(buffer)].append(buffer)
        self._bundles = {buffer: bundle for bundle in map(tuple, alike.values()) for buffer in bundle}
        self._first = {each[0]: min(first[buffer] for buffer in each) for each in alike.values()}
        self._last = {each[0]: max(last.get(buffer, -1) for buffer in each) for each in alike.values()}
        self._numbers: dict[Hashable, int] = {}
        self._functions: dict[Function, int] = {}

    def outline(self, span: slice) -> _Outline:
        body, buffers = self._body[span], dict[Buffer, int]()
        key = list(self._words(body, buffers))
        written, reached = _written(body), {buffer for buffer, _ in reaches(body)}
        used = dict.fromkeys(self._bundles[each] for each in buffers if each in reached and each in self._bundles)
        inputs = [bundle for bundle in used if self._first[bundle[0]] < span.start]
        new = (bundle for bundle in used if self._first[bundle[0]] >= span.start or not written.isdisjoint(bundle))
        outputs = [bundle for bundle in new if self._last[bundle[0]] >= span.stop]
        outside, offsets = set(itertools.chain(*inputs, *outputs)), {}
        for op, binding, buffer, offset in _single_bindings(body):
            if buffer in outside or is_origin(buffer):
                offsets[op, binding] = offset
            else:
                key.append(offset)
        key += (tuple(tuple(map(buffers.get, bundle)) for bundle in each) for each in (inputs, outputs))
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
                yield type(op), op.instruction.site.levels, details, accumulates, *map(spelled, views), *numbers


def _single_bindings(body: Iterable[ops.Op]) -> Iterator[tuple[ops.Op, int, Buffer, int]]:
    """Each binding that is no table: its invocation, its position there, its buffer and its offset."""
    for op in body:
        if isinstance(op, Invocation):
            yield from ((op, number, *table[0]) for number, (table, _) in enumerate(op.series) if len(table) == 1)


def _written(body: Iterable[ops.Op]) -> set[Buffer]:
    return {buffer for op in body for buffer in buffers_written(op)}
