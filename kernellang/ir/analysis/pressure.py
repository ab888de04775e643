"""Register pressure for tiles: their live intervals, and the most bytes a partition that are live together.

A position counts the operations of the inlined body, where a device loop is one. Nothing is inlined, though: a function
is analysed once for each pattern in which its caller's tiles start and end inside it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kernellang.ir.functions import Function, Invocation
from kernellang.ir.memory import Buffer, Space
from kernellang.ir.ops import Op, walk

Changes = tuple[tuple[int, int], ...]
"""Positions in order, each with the bytes that become live there, or with a negative number for those that die."""


class LiveInterval(NamedTuple):
    """`last_write` is negative for a tile that is only read."""

    first: int
    last: int
    last_write: int


class LiveIntervals(NamedTuple):
    """`starts` has the position of each operation of a body, and then the body's length."""

    starts: list[int]
    tiles: dict[Buffer, LiveInterval]


class Pressure:
    """For the tiles of one memory. A tile takes all partitions from its first use to its last."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._intervals: dict[Function, LiveIntervals] = {}
        self._peaks: dict[tuple[Function, Changes], int] = {}

    def of_function(self, function: Function) -> LiveIntervals:
        if function not in self._intervals:
            self._intervals[function] = self.of_body(function.body)
        return self._intervals[function]

    def length(self, function: Function) -> int:
        return self.of_function(function).starts[-1]

    def of_body(self, body: Iterable[Op]) -> LiveIntervals:
        starts, tiles = [0], dict[Buffer, LiveInterval]()
        for op in body:
            for tile, use in self._uses(op, starts[-1]):
                old = tiles.get(tile, use)
                tiles[tile] = LiveInterval(min(old[0], use[0]), max(old[1], use[1]), max(old[2], use[2]))
            starts.append(starts[-1] + (op.count * self.length(op.function) if isinstance(op, Invocation) else 1))
        return LiveIntervals(starts, tiles)

    def _uses(self, outer: Op, start: int) -> Iterator[tuple[Buffer, LiveInterval]]:
        if not isinstance(outer, Invocation):
            for op in walk((outer,)):
                for views, write in ((op.reads(), -1), (op.writes(), start)):
                    use = LiveInterval(start, start, write)
                    yield from ((view.storage, use) for view in views if view.storage.space is self._space)
            return
        starts, inner = self.of_function(outer.function)
        for param, (table, _) in zip(outer.function.params, outer.series, strict=True):
            if param in inner:
                first, last, write = inner[param]
                for number, (tile, _) in enumerate(table):
                    begin = start + number * starts[-1]
                    end = begin if len(table) > 1 else start + (outer.count - 1) * starts[-1]
                    yield tile, LiveInterval(begin + first, end + last, write if write < 0 else end + write)

    def peak(self, body: Sequence[Op], changes: Changes) -> int:
        """The most that those changes and the locals of the body's callees add to what is live as the body begins."""
        level = most = done = start = 0
        for op in body:
            callee, count = (op.function, op.count) if isinstance(op, Invocation) else (None, 1)
            length = 1 if callee is None else self.length(callee)
            begin, start = start, start + count * length
            while begin < start:
                inside = []
                while done < len(changes) and changes[done][0] < begin + length:
                    position, size = changes[done]
                    done += 1
                    if position <= begin:
                        level += size
                    else:
                        inside.append((position - begin, size))
                most = max(most, level + (0 if callee is None else self._peak_of_call(callee, tuple(inside))))
                level += sum(size for _, size in inside)
                following = changes[done][0] if done < len(changes) else start
                begin += length if inside else (min(following, start) - begin) // length * length
        return most

    def _peak_of_call(self, function: Function, changes: Changes) -> int:
        if (function, changes) not in self._peaks:
            params, every = set(function.params), list(changes)
            for tile, (first, last, _) in self.of_function(function).tiles.items():
                if tile not in params:
                    every += (first, tile.partition_bytes), (last + 1, -tile.partition_bytes)
            self._peaks[function, changes] = self.peak(function.body, tuple(sorted(every)))
        return self._peaks[function, changes]
