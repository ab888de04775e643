"""Makes functions and repeats of recognised loop nests.

A buffer is a local of a loop's function if each pass allocates its own, uses it at the same offsets, and nothing else
sees it. Every other buffer becomes a parameter, once for each way in which it moves from pass to pass. A loop that
would so bind a buffer that it writes twice stays unrolled, and so does a short one.

A pass that hands a new tile on to the next needs a table of those tiles. A long loop of that kind becomes a nest, in
which most of the tiles are locals of the outer functions, so that the tables grow with the logarithm of the passes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernellang.ir import ops
from kernellang.ir.functions import ZERO, Binding, Call, Function, Invocation, Repeat, Series, has_aliases, note_uses
from kernellang.ir.inline import Inliner, Substitution
from kernellang.ir.memory import Buffer, Index, View, retyped
from kernellang.ir.source import Site
from kernellang.tracing.folding.encoding import IOTA, Leaf
from kernellang.tracing.folding.recognition import Kind, Nest, Numbers

SHORTEST_REPEAT = 64
"""Instructions in all passes together."""
GROUP = 16
"""The passes of each level of such a nest."""

Walks = tuple[tuple[int, int], ...]
"""For each loop in which a slot moves from buffer to buffer, the step of its number and the passes."""


class _Item(NamedTuple):
    """`slot` is the place of its first slot among those of the body that it stands in."""

    kind: Kind
    numbers: Numbers
    slot: int


class _Use(NamedTuple):
    """A slot in the first pass of every loop. `like` is a buffer of its form."""

    slot: int
    number: int
    offset: int
    like: Buffer


@dataclass(eq=False)
class _Frame:
    """The buffers of one body. In a loop's frame, the numbers `own` that are not `escaped` are locals.

    `key` is equal for bodies that differ only in where their parameters start.
    """

    own: range
    escaped: set[int]
    motion: Callable[[int], Hashable]
    buffers: dict[Hashable, tuple[Buffer, int, int]] = field(default_factory=dict)  # with its place and its start
    params: dict[Buffer, _Use] = field(default_factory=dict)
    key: list[Hashable] = field(default_factory=list)

    def buffer(self, use: _Use) -> Buffer:
        is_local = use.number in self.own and use.number not in self.escaped
        name = use.number if is_local else (use.number, self.motion(use.slot))
        if name not in self.buffers:
            self.buffers[name] = (_fresh(use.like), len(self.buffers), 0 if is_local else use.offset)
            if not is_local:
                self.params[self.buffers[name][0]] = use
        buffer, place, start = self.buffers[name]
        self.key += is_local, place, use.offset - start
        return buffer

    def buffers_of(self, leaf: Leaf, item: _Item) -> list[Buffer]:
        """For each slot of an instruction."""
        self.key.append(leaf)
        uses = map(_Use, itertools.count(item.slot), item.numbers[::2], item.numbers[1::2], leaf.buffers)
        return list(map(self.buffer, uses))


@dataclass(eq=False)
class _Outermost(_Frame):
    """It has no parameters. The buffers in `kept` exist already."""

    kept: dict[int, Buffer] = field(default_factory=dict)

    def buffer(self, use: _Use) -> Buffer:
        if use.number not in self.kept:
            self.kept[use.number] = _fresh(use.like)
        return self.kept[use.number]

    def buffers_of(self, leaf: Leaf, item: _Item) -> list[Buffer]:
        """All of an irregular trace comes through here, so it calls little."""
        kept, slots = self.kept, zip(item.numbers[::2], leaf.buffers, strict=True)
        return [kept.get(number) or kept.setdefault(number, _fresh(like)) for number, like in slots]


def _fresh(like: Buffer) -> Buffer:
    return Buffer(like.shape, like.dtype, like.space, like.site, like.core, like.name, like.address)


class Decoder:
    """`root` is the caller of the function whose body is decoded, or None for a kernel's."""

    def __init__(self, core: int, root: Site | None) -> None:
        self._core, self._root = core, root
        self._functions: dict[Hashable, tuple[Function, list[int]]] = {}
        self._walks = functools.cache(self._walks_of)
        self._unmoved = Inliner().callers(None, None)

    def decode(self, kinds: Sequence[Kind], numbers: Sequence[Numbers], kept: Mapping[int, Buffer]) -> list[ops.Op]:
        frame = _Outermost(range(0), set(kept), lambda slot: None, kept={**kept, IOTA: ZERO})
        return self._body([_Item(*pair, 0) for pair in zip(kinds, numbers, strict=True)], frame, 0, frame.escaped)

    def _body(self, items: Iterable[_Item], frame: _Frame, first: int, escaped: Iterable[int]) -> list[ops.Op]:
        """`first` is the number of the first buffer that the items allocate."""
        placed: list[tuple[_Item, int]] = []
        foreign = set(escaped)
        for item in _without_short_loops(items):
            placed.append((item, first))
            if isinstance(item.kind, Leaf):
                foreign.update(filter(first.__gt__, item.numbers[::2]))
            else:
                slots = zip(item.numbers[::2], self._walks(item.kind), strict=True)
                foreign.update(*(_visited(number, walks, first) for number, walks in slots if number >= 0))
            first += item.kind.fresh
        ordered, body = sorted(foreign), list[ops.Op]()
        for item, first in placed:
            if isinstance(item.kind, Leaf):
                body += self._instruction(item.kind, item, frame)
                continue
            assert isinstance(item.kind, Nest)
            seen = ordered[bisect.bisect_left(ordered, first) : bisect.bisect_left(ordered, first + item.kind.fresh)]
            escapes = {*seen, *self._carried(item.kind, item.numbers, first)}
            if escapes and item.kind.count >= 4 * max(GROUP, len(escapes)):
                body += self._body(_grouped(item.kind, item), frame, first, seen)
                continue
            repeat = self._repeat(item.kind, item, frame, first, escapes)
            body += self._body(_passes(item.kind, item), frame, first, seen) if has_aliases(repeat) else [repeat]
        return body

    def _walks_of(self, kind: Kind) -> list[Walks]:
        if not isinstance(kind, Nest):
            return [()] * (kind.width // 2)
        inner = zip((walks for each in kind.body for walks in self._walks(each)), kind.steps[::2], strict=True)
        return [((step, kind.count), *walks) if step else walks for walks, step in inner]

    def _repeat(self, nest: Nest, item: _Item, outer: _Frame, first: int, escapes: Iterable[int]) -> Repeat:
        steps, each = nest.steps, nest.fresh // nest.count
        frame = _Frame(
            range(first, first + each),
            {first + (number - first) % each for number in escapes},
            lambda slot: (steps[2 * slot], steps[2 * slot + 1], outer.motion(item.slot + slot)),
        )
        body = self._body(_items(nest, item.numbers, 0), frame, first, frame.escaped)
        starts = [use.offset for use in frame.params.values()]
        made = Function("loop", tuple(frame.params), body, self._root), starts
        function, traced_at = self._functions.setdefault(tuple(frame.key), made)
        series = []
        for use, start in zip(frame.params.values(), traced_at, strict=True):
            stride, step = steps[2 * use.slot : 2 * use.slot + 2]
            numbers = (use.number + stride * number for number in range(nest.count if stride else 1))
            buffers = (outer.buffer(use._replace(slot=item.slot + use.slot, number=number)) for number in numbers)
            series.append(Series(tuple([Binding(buffer, use.offset - start) for buffer in buffers]), step))
            outer.key += len(series[-1].table), step
        outer.key += function, nest.count
        instruction = ops.Instruction("loop", "sync", body[0].instruction.site, self._core)
        repeat = Repeat(instruction, function, self._root, nest.count, tuple(series))
        note_uses(repeat)
        return repeat

    def _carried(self, nest: Nest, numbers: Numbers, first: int) -> Iterator[int]:
        """Of the buffers that the loop allocates, those that another pass uses, or whose views move with the pass."""
        own, each = range(first, first + nest.fresh), nest.fresh // nest.count
        slots = zip(numbers[::2], nest.steps[::2], nest.steps[1::2], self._walks(nest), strict=True)
        for number, stride, step, walks in slots if each else ():
            if number < 0:
                continue
            if stride == each and not step:
                yield from (
                    visited for visited in _visited(number, walks[1:], first) if visited + nest.fresh - each >= first
                )
            else:
                yield from (visited for visited in _visited(number, walks, own.stop) if visited in own)

    def _instruction(self, leaf: Leaf, item: _Item, frame: _Frame) -> list[ops.Op]:
        buffers = frame.buffers_of(leaf, item)
        if leaf.opaque:
            bound = dict(zip(leaf.buffers, map(Binding, buffers), strict=True))
            group = list(map(Substitution(bound, self._core, self._unmoved).op, leaf.ops))
        else:
            old, slots = leaf.ops[0].instruction, zip(buffers, item.numbers[1::2], strict=True)
            instruction = ops.Instruction(old.name, old.engine, old.site, self._core, old.mode)
            group = [_rebuilt(op, instruction, slots) for op in leaf.ops]
        for op in ops.walk(group) if leaf.opaque else group:
            if isinstance(op, Invocation):
                note_uses(op)
                continue
            for view in op.writes():
                view.storage.written = True
            for view in (*op.reads(), *op.writes()) if leaf.opaque else ():
                retyped(view.storage, view.dtype, view.shape, view.strides, view.offset)
        return group


def _rebuilt(op: ops.Op, instruction: ops.Instruction, slots: Iterator[tuple[Buffer, int]]) -> ops.Op:
    def view(old: View) -> View:
        (buffer, offset), index = next(slots), old.index
        new = retyped(buffer, old.dtype, old.shape, old.strides, offset // old.dtype.itemsize)
        new.index = index and Index(view(index.values), index.scale, index.limit, index.skip)
        return new

    def iota(old: ops.Iota) -> ops.Iota:
        origin, offset = next(slots)
        return ops.Iota(old.strides, offset, None if origin is ZERO else origin)

    if type(op) is Call:
        return Call(instruction, op.function, op.caller, tuple([Binding(*next(slots)) for _ in op.bindings]))
    if type(op) is ops.Map and ops.Iota in map(type, op.operands):
        operands = tuple([iota(each) if type(each) is ops.Iota else each for each in op.operands])
        op = ops.Map(instruction, op.dst, op.expr, operands, op.compute)
    return op.copied(instruction, view)


def _items(nest: Nest, numbers: Numbers, slot: int) -> Iterator[_Item]:
    start = 0
    for kind in nest.body:
        yield _Item(kind, numbers[start : start + kind.width], slot + start // 2)
        start += kind.width


def _passes(nest: Nest, item: _Item) -> Iterator[_Item]:
    for count in range(nest.count):
        numbers = [number + count * step for number, step in zip(item.numbers, nest.steps, strict=True)]
        yield from _items(nest, numbers, item.slot)


def _without_short_loops(items: Iterable[_Item]) -> Iterator[_Item]:
    for item in items:
        if isinstance(item.kind, Nest) and item.kind.instructions < SHORTEST_REPEAT:
            yield from _without_short_loops(_passes(item.kind, item))
        else:
            yield item


def _grouped(nest: Nest, item: _Item) -> Iterator[_Item]:
    """The same passes, as a loop over groups of them and a loop over the rest."""

    def shortened(count: int) -> Nest:
        sizes = (total // nest.count * count for total in (nest.instructions, nest.fresh))
        return Nest(nest.width, next(sizes), next(sizes), count, nest.body, nest.steps)

    groups, rest = divmod(nest.count, GROUP)
    outer = shortened(groups * GROUP)
    outer.count, outer.body, outer.steps = groups, (shortened(GROUP),), tuple(step * GROUP for step in nest.steps)
    yield item._replace(kind=outer)
    if rest:
        numbers = [number + groups * step for number, step in zip(item.numbers, outer.steps, strict=True)]
        yield _Item(shortened(rest), numbers, item.slot)


def _visited(number: int, walks: Walks, below: int) -> set[int]:
    """The buffers that a slot names in all passes, as far as their numbers lie below a limit."""
    numbers = {number + sum(min(0, step * (count - 1)) for step, count in walks)}
    for step, count in walks:
        stride = abs(step)
        numbers = {each for start in numbers for each in range(start, min(below, start + stride * count), stride)}
    return {each for each in numbers if each < below}
