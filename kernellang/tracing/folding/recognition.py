"""Nested loop recognition in a stream of items, each a kind with a list of integers.

    a(0) b(5) a(1) b(7) a(2) b(9) c()      ->      Nest(3 times a b, steps 1 2)(0, 5) c()

A loop is a run of passes with the same kinds, whose integers change by constant steps. It is an item again, with its
first pass's integers. Each stage finds the innermost loops of its stream and hands the result to the next stage, so
the result does not depend on how the stream is cut into pieces.

The integers come in pairs: the number of a buffer, and an offset in it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

Numbers = list[int]

_FIRST_REVIEW = 64  # items


@dataclass(slots=True, eq=False)
class Kind:
    """An item has `width` integers, stands for `instructions`, and is the first to use `fresh` buffers."""

    width: int
    instructions: int
    fresh: int


@dataclass(slots=True, eq=False)
class Nest(Kind):
    count: int
    body: tuple[Kind, ...]
    steps: tuple[int, ...]


@dataclass(slots=True)
class _OpenLoop:
    body: list[Kind]
    first: Numbers
    steps: Numbers
    expected: Numbers
    count: int


class Recognizer:
    """One stage."""

    def __init__(self) -> None:
        self._kinds: list[Kind] = []
        self._numbers: list[Numbers] = []
        self._next: Recognizer | None = None
        self._nests: dict[Hashable, Nest] = {}
        self._rotations: dict[tuple[Kind, ...], int] = {}
        self._loop: _OpenLoop | None = None
        self._start = 0  # the items before it have been handed on, or belong to the open loop
        self._search_from(0)

    def _search_from(self, position: int) -> None:
        self._start = self._position = position
        self._last: dict[Kind, int] = {}
        self._review = position + _FIRST_REVIEW
        self._period = self._matched = self._needed = 0

    def feed(self, kinds: list[Kind], numbers: list[Numbers], final: bool = False) -> None:
        self._kinds += kinds
        self._numbers += numbers
        done: tuple[list[Kind], list[Numbers]] = ([], [])
        while self._extend(done, final) if self._loop else self._search(done):
            pass
        if done[0]:
            self._next = self._next or Recognizer()
            self._next.feed(*done)
        if self._start:
            del self._kinds[: self._start], self._numbers[: self._start]
            self._search_from(0)

    def finish(self) -> tuple[list[Kind], list[Numbers]]:
        self.feed([], [], final=True)
        if self._next is None:
            return self._kinds, self._numbers
        self._next.feed(self._kinds, self._numbers)
        return self._next.finish()

    def _search(self, done: tuple[list[Kind], list[Numbers]]) -> bool:
        """Opens the first loop that has two passes. Its period is the distance between two items of one kind.

        That misses a pass in which no kind is unique, as with rings of two and of three tiles. So each time that the
        items without a loop have doubled, their later half is searched for any period.
        """
        kinds, last, review = self._kinds, self._last, self._review
        period, matched, needed = self._period, self._matched, self._needed
        for position in range(self._position, len(kinds)):
            kind = kinds[position]
            if period and kinds[position - period] is kind:
                matched += 1
            else:
                period, matched, needed = position - last.get(kind, position), 1, 0
            last[kind] = position
            if position == review:
                length = position - self._start
                review = self._review = position + length
                if not needed and (found := _shortest_period(kinds[position - length // 2 : position + 1])):
                    period = matched = found
            if matched == period and not needed:
                needed = self._first_pass(position + 1 - 2 * period, period) + 2 * period
            if needed and needed <= position + 1:
                self._open(done, needed - 2 * period, period)
                return True
        self._position, self._period, self._matched, self._needed = len(kinds), period, matched, needed
        return False

    def _first_pass(self, start: int, period: int) -> int:
        kinds = self._kinds
        while start > self._start and kinds[start - 1] is kinds[start - 1 + period]:
            start -= 1
        body = tuple(kinds[start : start + period])
        if body not in self._rotations:
            self._rotations[body] = _cleanest_cut(self._numbers[start : start + 2 * period])
        return start + self._rotations[body]

    def _open(self, done: tuple[list[Kind], list[Numbers]], start: int, period: int) -> None:
        done[0].extend(self._kinds[self._start : start])
        done[1].extend(self._numbers[self._start : start])
        first, second = (_joined(self._numbers[at : at + period]) for at in (start, start + period))
        steps = list(map(operator.sub, second, first))
        self._loop = _OpenLoop(self._kinds[start : start + period], first, steps, second, 1)
        self._start = start + period

    def _extend(self, done: tuple[list[Kind], list[Numbers]], final: bool) -> bool:
        """Takes the passes that follow. Gives whether the loop has ended."""
        loop, kinds, numbers, start = self._loop, self._kinds, self._numbers, self._start
        assert loop is not None
        body, steps, expected, period = loop.body, loop.steps, loop.expected, len(loop.body)
        while kinds[start : start + period] == body and _joined(numbers[start : start + period]) == expected:
            expected = list(map(operator.add, expected, steps))
            start += period
        loop.count += (start - self._start) // period
        loop.expected, self._start = expected, start
        if start + period > len(kinds) and not final:
            return False
        done[0].append(self._nest(loop.count, tuple(body), tuple(steps)))
        done[1].append(loop.first)
        self._loop = None
        self._search_from(start)
        return True

    def _nest(self, count: int, body: tuple[Kind, ...], steps: tuple[int, ...]) -> Nest:
        nest = self._nests.get((count, body, steps))
        if nest is None:
            instructions, fresh = sum(kind.instructions for kind in body), sum(kind.fresh for kind in body)
            nest = Nest(len(steps), count * instructions, count * fresh, count, body, steps)
            self._nests[count, body, steps] = nest
        return nest


def _shortest_period(kinds: Sequence[Kind]) -> int:
    """0 unless it occurs twice. It comes from the failure function of Knuth, Morris and Pratt."""
    borders, border = [0], 0
    for kind in kinds[1:]:
        while border and kinds[border] is not kind:
            border = borders[border - 1]
        border += kinds[border] is kind
        borders.append(border)
    return len(kinds) - border if 2 * border >= len(kinds) else 0


def _joined(numbers: Sequence[Numbers]) -> Numbers:
    return functools.reduce(operator.iadd, numbers, [])


def _cleanest_cut(numbers: Sequence[Numbers]) -> int:
    """Where in two passes a pass should start, so that the fewest buffers live on from one pass into the next."""
    period = len(numbers) // 2
    births: dict[int, int] = {}
    for position in reversed(range(period)):
        pairs = zip(numbers[position][::2], numbers[position + period][::2], strict=True)
        births.update((buffer, position) for buffer, following in pairs if following != buffer)
    deaths = {buffer: position for position, each in enumerate(numbers) for buffer in each[::2]}
    changes = [0] * (2 * period + 1)
    for buffer, birth in births.items():
        changes[birth + 1] += 1
        changes[deaths[buffer] + 1] -= 1
    live = list(itertools.accumulate(changes))
    return min(range(period), key=lambda cut: live[cut] + live[cut + period])
