"""Loop-invariant code motion: a line that makes the same tile again reuses the first one, if SBUF has room to keep it.

    for i: for k: w = load W[k]; use w      ->      for k: w[k] = load W[k];  for i: for k: use w[k]

Arithmetic is hoisted before loads are, so what is computed from a hoisted load stays in its loop.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from backends.neuron.description import NeuronCore
from kernellang.ir.memory import SBUF, Buffer, View
from kernellang.ir.ops import Copy, Instruction, Iota, Map, Op, Reduce
from kernellang.ir.source import Site
from kernellang.profiling.record import Floats
from lowering.neuron.issues import Issue, TimedStep
from lowering.neuron.loads import is_load

Rewrite = tuple[list[TimedStep], list[Instruction]]


def hoist_loads(steps: Sequence[TimedStep], machine: NeuronCore) -> Rewrite:
    return _hoisted(steps, machine, lambda issue: issue.instruction.engine == "dma" and is_load(issue))


def hoist_arithmetic(steps: Sequence[TimedStep], machine: NeuronCore) -> Rewrite:
    return _hoisted(steps, machine, _is_arithmetic)


def _is_arithmetic(issue: Issue) -> bool:
    """A copy or a fill is left alone: it starts a tile that the loop is about to change."""
    is_pure = len(issue.ops) == 1 and type(issue.ops[0]) in (Map, Reduce)
    return is_pure and bool(issue.reads) and all(view.storage.space is SBUF for view in issue.views)


@dataclass
class _LineResults:
    """`tiles` are its latest results by what they hold, and `repeats` the later tiles that hold the same."""

    tiles: collections.OrderedDict[Hashable, Buffer] = field(default_factory=collections.OrderedDict)
    repeats: dict[Issue, Buffer] = field(default_factory=dict)


class _Lifetimes:
    """The first and the last step that uses each tile of SBUF."""

    def __init__(self, steps: Sequence[TimedStep]) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._count = len(steps)
        for position, step in enumerate(steps):
            for view in step.views if type(step) is Issue else ():
                if view.storage.space is SBUF:
                    self.first.setdefault(view.storage, position)
                    self.last[view.storage] = position

    def held(self, tiles: Iterable[Buffer], until: Mapping[Buffer, int] | None = None) -> Floats:
        """The bytes of a partition that those tiles hold at each step."""
        last = until or self.last
        spans = np.array([(self.first[tile], last[tile] + 1, tile.partition_bytes) for tile in tiles], np.int64)
        starts, stops, sizes = spans.reshape(-1, 3).T
        return (np.bincount(starts, sizes, self._count + 1) - np.bincount(stops, sizes, self._count + 1)).cumsum()


def _hoisted(steps: Sequence[TimedStep], machine: NeuronCore, applies: Callable[[Issue], bool]) -> Rewrite:
    size = machine.sbuf_bytes - machine.sbuf_reserved_bytes
    room = machine.hoisting_share * size
    lines = {key: line for key, line in _lines(steps, room, applies).items() if line.repeats}
    if not lines:
        return list(steps), []
    lifetimes, originals = _Lifetimes(steps), dict[Issue, Buffer]()
    for core in dict.fromkeys(core for _, core in lines):
        own = [line for (_, each), line in lines.items() if each == core]
        held = lifetimes.held(tile for tile in lifetimes.first if (tile.core or 0) == core)
        kept = np.zeros_like(held)
        for line in sorted(own, key=lambda line: _kept_by(line, lifetimes).max()):
            keeps, written = _kept_by(line, lifetimes), [issue.writes[0].storage for issue in line.repeats]
            more = keeps - lifetimes.held({*written, *line.repeats.values()})
            if (kept + keeps).max() <= room and not ((more > 0) & (held + more > size)).any():
                kept, held = kept + keeps, held + more
                originals |= line.repeats
    tiles = {issue.writes[0].storage: tile for issue, tile in originals.items()}
    result = [_reading(step, tiles) for step in steps if step not in originals]
    return result, [issue.instruction for issue in originals]


def _kept_by(line: _LineResults, lifetimes: _Lifetimes) -> Floats:
    """A hoisted tile is held from the pass that makes it to the last use of any of its repeats."""
    until: dict[Buffer, int] = {}
    for issue, tile in line.repeats.items():
        until[tile] = max(until.get(tile, lifetimes.last[tile]), lifetimes.last[issue.writes[0].storage])
    return lifetimes.held(until, until)


def _lines(
    steps: Sequence[TimedStep], room: float, applies: Callable[[Issue], bool]
) -> dict[tuple[Site, int], _LineResults]:
    """By site and core."""
    writers = collections.Counter(view.storage for step in steps if type(step) is Issue for view in step.writes)
    versions: collections.Counter[Buffer] = collections.Counter()
    lines: dict[tuple[Site, int], _LineResults] = collections.defaultdict(_LineResults)
    for step in steps:
        if type(step) is not Issue:
            continue
        is_only_writer = len(step.writes) == 1 and writers[step.writes[0].storage] == 1
        if is_only_writer and applies(step) and all(map(_is_plain, step.views)):
            line, tile = lines[step.instruction.site, step.instruction.core], step.writes[0].storage
            read = [(view.storage, versions[view.storage], *_layout(view)) for view in step.reads]
            key = (_function(step.ops[0]), tile.shape, tile.dtype, *_layout(step.writes[0]), *read)
            if (original := line.tiles.setdefault(key, tile)) is not tile:
                line.repeats[step] = original
                line.tiles.move_to_end(key)
            elif len(line.tiles) * tile.partition_bytes > room:
                line.tiles.popitem(last=False)
        for view in step.writes:
            versions[view.storage] += 1
    return lines


def _is_plain(view: View) -> bool:
    return view.storage.address is None and view.index is None


def _layout(view: View) -> tuple[Hashable, ...]:
    return view.dtype, view.shape, view.strides, view.offset


def _function(op: Op) -> Hashable:
    if type(op) is Map:
        numbers = ((each.strides, each.offset) if type(each) is Iota else each for each in op.operands)
        return op.expr, *(None if isinstance(each, View) else each for each in numbers)
    return op.function if type(op) is Reduce else Copy


def _reading(step: TimedStep, tiles: dict[Buffer, Buffer]) -> TimedStep:
    if type(step) is not Issue or not any(view.storage in tiles for view in step.reads):
        return step
    reads = [
        View(tiles[view.storage], view.dtype, view.shape, view.strides, view.offset, view.index)
        if view.storage in tiles
        else view
        for view in step.reads
    ]
    return Issue(step.instruction, step.ops, reads, step.writes, (*reads, *step.writes))
