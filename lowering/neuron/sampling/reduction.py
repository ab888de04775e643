"""The reduced program: the sampled stretches of a program, inlined, with the rest left out.

It is sampled at two levels. A program is a sequence of barrier intervals, of which equal layers repeat the same ones.
An interval that is kept has a sequence of segments on each core.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kernellang.checks.capacity import Capacity
from kernellang.ir.functions import Invocation, buffers_of
from kernellang.ir.inline import Inliner
from kernellang.ir.memory import ON_CHIP, Buffer, is_message
from kernellang.ir.ops import Barrier, Instruction, Loop, Op, walk
from kernellang.ir.program import Program
from lowering.neuron.issues import KeepAlive
from lowering.neuron.sampling.contexts import Sample, sample
from lowering.neuron.sampling.segments import Grain, Item, ItemFacts, SegmentedBody, Segmenter, Segments, items_of

_SPREAD = 6000
"""Instructions that the strata share in proportion to their sizes, beside the least that each gets."""
_LARGEST_SEGMENT = 512
_MOST_SEGMENTS = 50_000
"""About how many the passes of repeats make at most, on one core in one interval."""


@dataclass(eq=False)
class Interval:
    """A barrier or a device loop, if any, and then the work of all cores up to the next.

    Without barriers, a model on one core has an interval for each node. Intervals with one `kind` cost the same.
    """

    opening: Barrier | Loop | None = None
    items: list[ItemFacts] = field(default_factory=list)
    nodes: dict[str, int] = field(default_factory=dict)
    kind: int = 0

    def buffers(self) -> set[Buffer]:
        return {buffer for each in self.items for op in each.item for buffer in buffers_of(op)}

    @property
    def exchanges(self) -> bool:
        return any(map(is_message, self.buffers()))

    def of_core(self, core: int) -> list[ItemFacts]:
        return [each for each in self.items if each.item[0].instruction.core == core]


@dataclass(eq=False)
class Strand:
    """One core's work in an interval that is kept. Its kept segments have the numbers from `first` on."""

    interval: int
    core: int
    effort: int
    grain: Grain
    layout: SegmentedBody
    sample: Sample
    first: int

    @property
    def numbers(self) -> slice:
        return slice(self.first, self.first + len(self.sample.kept))

    @property
    def is_sampled(self) -> bool:
        return self.sample.leaves_out

    @property
    def kept(self) -> Segments:
        return Segments._make(column[self.sample.kept] for column in self.layout.segments)


def _node(op: Op) -> str:
    return ((isinstance(op, Invocation) and op.caller) or op.instruction.site).node


class Outline:
    """What every attempt at sampling a program starts from: its intervals, which are also `segments` of a sequence."""

    def __init__(self, program: Program, sbuf: Capacity) -> None:
        self.cores, self.room, self.segmenter = len(program.cores), sbuf.room, Segmenter(sbuf)
        self.intervals = list(self._split(program.schedule))
        self.segments = Segments.of([self._summarise(interval) for interval in self.intervals])
        users = collections.Counter(buffer for interval in self.intervals for buffer in interval.buffers())
        self.lasting = {buffer for buffer, count in users.items() if count > 1}
        """The buffers that several intervals use."""

    def _split(self, schedule: Sequence[Op]) -> Iterator[Interval]:
        items = list(items_of(schedule))
        by_core = ([item for item in items if item[0].instruction.core == core] for core in range(self.cores))
        described = [iter(self.segmenter.describe(each)) for each in by_core]
        interval = Interval()
        for head, *_ in items:
            description, node = next(described[head.instruction.core]), _node(head)
            if isinstance(head, Barrier | Loop):
                yield interval
                interval = Interval(head)
            elif self.cores == 1 and interval.items and node not in interval.nodes:
                yield interval
                interval = Interval(items=[description])
            else:
                interval.items.append(description)
            interval.nodes.setdefault(node, len(interval.nodes))
        yield interval

    def _summarise(self, interval: Interval) -> tuple[int, int, int, int]:
        segmenter, opening = self.segmenter, interval.opening
        kinds: list[int] = []
        for number, each in enumerate(interval.items):
            head = each.item[0]
            place = interval.nodes[_node(head)]
            interval.items[number] = each._replace(kind=segmenter.number(each.kind, place))
            kinds += head.instruction.core, segmenter.identity(interval.items[number])
        start = (opening.cores, segmenter.place(opening.instruction.site)) if type(opening) is Barrier else opening
        interval.kind = segmenter.number(start, *kinds)
        cores = [interval.of_core(core) for core in range(self.cores)]
        size = max(sum(each.size for each in items) for items in cores) + (opening is not None)
        allocated = max(sum(map(segmenter.allocated, items)) for items in cores)
        return interval.kind, size, allocated, max((each.live for each in interval.items), default=0)


class SamplePlan:
    """Chooses the samples. `efforts` scales the samples of each kind of interval, and under None those of the whole."""

    def __init__(self, outline: Outline, efforts: Mapping[int | None, int]) -> None:
        self.outline = outline
        rate = _SPREAD / int(outline.segments.sizes.sum())
        effort = efforts.get(None, 1)
        self.sample = sample(outline.segments, outline.room, effort, effort * rate)
        self.intervals = [outline.intervals[number] for number in self.sample.kept.tolist()]
        self.strands: list[list[Strand]] = []
        self.count = len(self.intervals)
        """The segments that are kept. The first numbers are those of the intervals' openings."""
        for number, (interval, weight) in enumerate(zip(self.intervals, self.sample.weights.tolist(), strict=True)):
            effort = efforts.get(interval.kind, 1)
            size = int(outline.segments.sizes[self.sample.kept[number]])
            least = 1 << (size // _MOST_SEGMENTS).bit_length()
            grain = Grain(least, effort * max(least, _LARGEST_SEGMENT))
            self.strands.append([])
            for core in range(outline.cores):
                layout = outline.segmenter.lay_out(interval.of_core(core), grain)
                if len(layout.segments.kinds):
                    chosen = sample(layout.segments, outline.room, effort, effort * weight * rate)
                    self.strands[-1].append(Strand(number, core, effort, grain, layout, chosen, self.count))
                    self.count += len(chosen.kept)
        self.instructions = sum(int(strand.kept.sizes.sum()) for strands in self.strands for strand in strands)


class ReducedSchedule:
    """`ops` are the kept segments, inlined, and `segment_of` numbers the segment of each instruction.

    `outer_tiles` are those that are not local to one segment. Where segments are left out, a `KeepAlive` stands for
    their uses of such a tile, so that the same tiles take room as in the whole program.
    """

    def __init__(self, plan: SamplePlan) -> None:
        self.segment_of: dict[Instruction, int] = {}
        self.outer_tiles: set[Buffer] = set()
        self._segmenter, self._inliner = plan.outline.segmenter, Inliner()
        self._ops: list[Op] = []
        self._passed: list[dict[Buffer, None]] = [{} for _ in range(plan.outline.cores)]
        self._gaps: collections.Counter[Buffer] = collections.Counter()
        kept = dict(zip(plan.intervals, enumerate(plan.strands), strict=True))
        for interval in plan.outline.intervals:
            if interval in kept:
                self._interval(interval, *kept[interval])
            else:
                for each in interval.items:
                    self._leave_out(each.item)
        self.ops = [op for op in self._ops if type(op) is not KeepAlive or self._outlasts_gap(op.tile)]

    def _outlasts_gap(self, tile: Buffer) -> bool:
        return tile in self.outer_tiles or self._gaps[tile] > 1

    def _interval(self, interval: Interval, number: int, strands: Sequence[Strand]) -> None:
        if interval.opening is not None:
            for core in range(len(self._passed)):
                self._end_gap(core, number)
            self._ops.append(interval.opening)
            self.outer_tiles.update(buffer for op in walk([interval.opening]) for buffer in buffers_of(op))
            self.segment_of.update((op.instruction, number) for op in walk([interval.opening]))
        by_core = {strand.core: (strand, itertools.pairwise(strand.layout.bounds)) for strand in strands}
        for each in interval.items:
            strand, bounds = by_core[each.item[0].instruction.core]
            self._item(each.item, strand, *next(bounds))

    def _item(self, item: Item, strand: Strand, start: int, stop: int) -> None:
        op, kept = item[0], strand.sample.kept
        low, high = kept.searchsorted((start, stop)).tolist()
        if low == high:
            self._leave_out(item)
        elif not isinstance(op, Invocation):
            self._keep(item, strand, low)
        else:
            passes = item if op.count > 1 else []  # those that are left out whole use the same tiles as the others
            self._leave_out(passes if kept[low] > start else [])
            self._passes(op, strand, start, range(low, high))
            self._leave_out(passes if kept[high - 1] < stop - 1 else [])

    def _passes(self, op: Invocation, strand: Strand, start: int, places: range) -> None:
        function, grain = op.function, strand.grain
        positions = strand.sample.kept[places.start : places.stop] - start
        if not grain.opens(function):
            together = grain.passes(function)
            for place, position in zip(places, positions.tolist(), strict=True):
                passes = range(position * together, min((position + 1) * together, op.count))
                self._keep(list(map(op.call, passes)), strand, place)
            return
        bounds = self._segmenter.layout(function, grain).bounds
        for number in np.unique(positions // bounds[-1]).tolist():
            base = start + number * bounds[-1]
            for item, low, high in zip(items_of(self._inliner.body(op.call(number))), bounds, bounds[1:], strict=False):
                self._item(item, strand, base + low, base + high)

    def _keep(self, item: Item, strand: Strand, place: int) -> None:
        number, ops = strand.first + place, list(self._inliner.expanded(item))
        self._end_gap(strand.core, number)
        self._ops += ops
        self.outer_tiles.update(buffer for op in item for buffer in buffers_of(op))
        self.segment_of.update((op.instruction, number) for op in ops)

    def _leave_out(self, item: Item) -> None:
        for op in item:
            passed = self._passed[op.instruction.core]
            for buffer in buffers_of(op):
                if buffer.space in ON_CHIP:
                    passed[buffer] = passed.pop(buffer, None)  # in the order of their last uses

    def _end_gap(self, core: int, number: int) -> None:
        if passed := self._passed[core]:
            self._gaps.update(passed.keys())
            for tile in passed:
                self._ops.append(KeepAlive(Instruction("keep alive", "sync", tile.site, core), tile))
                self.segment_of[self._ops[-1].instruction] = number
            passed.clear()
