"""Loop-invariant code motion: a line that makes the same tile again reuses the first one, if SBUF has room to keep it.

    for i: for k: w = load W[k]; use w      ->      for k: w[k] = load W[k];  for i: for k: use w[k]

Arithmetic is hoisted before loads are, so what is computed from a hoisted load stays in its loop.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from backends.neuron.description import NeuronCore
from kernellang.ir.memory import SBUF, Buffer, View
from kernellang.ir.ops import Copy, Instruction, Iota, Map, Op, Reduce
from kernellang.ir.source import Site
from lowering.neuron.issues import Issue, TimedStep
from lowering.neuron.loads import is_load

Rewrite = tuple[list[TimedStep], list[Instruction]]


def hoist_loads(steps: Sequence[TimedStep], machine: NeuronCore) -> Rewrite:
    return _hoisted(steps, machine, is_load)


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


def _hoisted(steps: Sequence[TimedStep], machine: NeuronCore, applies: Callable[[Issue], bool]) -> Rewrite:
    room = machine.hoisting_share * (machine.sbuf_bytes - machine.sbuf_reserved_bytes)
    originals: dict[Issue, Buffer] = {}
    kept: dict[int, float] = collections.defaultdict(float)
    needs = [(_peak_bytes(line.repeats), line) for line in _lines(steps, room, applies) if line.repeats]
    for need, line in sorted(needs, key=lambda pair: pair[0]):
        core = next(iter(line.repeats)).instruction.core
        if kept[core] + need <= room:
            kept[core] += need
            originals |= line.repeats
    tiles = {issue.writes[0].storage: tile for issue, tile in originals.items()}
    result = [_reading(step, tiles) for step in steps if step not in originals] if tiles else list(steps)
    return result, [issue.instruction for issue in originals]


def _lines(steps: Sequence[TimedStep], room: float, applies: Callable[[Issue], bool]) -> list[_LineResults]:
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
    return list(lines.values())


def _is_plain(view: View) -> bool:
    return view.storage.address is None and view.index is None


def _layout(view: View) -> tuple[Hashable, ...]:
    return view.dtype, view.shape, view.strides, view.offset


def _function(op: Op) -> Hashable:
    if type(op) is Map:
        numbers = ((each.strides, each.offset) if type(each) is Iota else each for each in op.operands)
        return op.expr, *(None if isinstance(each, View) else each for each in numbers)
    return op.function if type(op) is Reduce else Copy


def _peak_bytes(repeats: dict[Issue, Buffer]) -> int:
    """The most bytes of a partition that are kept at once, each tile from its first repeat to its last."""
    left = collections.Counter(repeats.values())
    live: set[Buffer] = set()
    held = peak = 0
    for tile in repeats.values():
        if tile not in live:
            live.add(tile)
            held += tile.partition_bytes
        peak = max(peak, held)
        left[tile] -= 1
        held -= 0 if left[tile] else tile.partition_bytes
    return peak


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
