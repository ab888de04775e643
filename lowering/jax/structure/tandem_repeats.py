"""Folds a sequence of tokens into nested loops, shortest period first.

    a b c b c b c d a b c d    ->    (a (b c)* d)*

A loop's token leaves out its number of passes, and a body that repeats anywhere becomes a loop everywhere, so the
rows of a triangular nest are equal and fold in their turn. Each round takes a few passes of NumPy over what is left.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

Integers = np.ndarray[Any, np.dtype[np.int64]]
Body = tuple[int, ...]

_BASE = np.uint64(0x9E3779B97F4A7C15)


class Folder:
    """Numbers the tokens, and remembers the loops that it makes.

    An item of a sequence is a token and the position at which it starts. `bodies` has the tokens of each loop.
    `passes[token, start]` has the starts of that loop's items, a row for each pass.
    """

    def __init__(self) -> None:
        self.bodies: dict[int, Body] = {}
        self.passes: dict[tuple[int, int], Integers] = {}
        self.known: dict[Hashable, int] = {}
        self._ranks: list[tuple[Any, int]] = []

    def add(self, key: Hashable, source_order: tuple[int, ...]) -> int:
        """A token for a key that is not `known`. A loop begins at the token that comes first in the source."""
        token = self.known[key] = len(self._ranks)
        self._ranks.append((source_order, token))
        return token

    def fold(self, tokens: Integers, starts: Integers) -> tuple[Integers, Integers]:
        while len(tokens) > 1:
            windows = _RollingHashes(tokens)
            found = (self._repeated_bodies(tokens, period) for period in windows.periods())
            bodies = next(filter(None, found), None)
            if bodies is None:
                break
            tokens, starts = self._replace(tokens, starts, bodies, windows)
        return tokens, starts

    def _repeated_bodies(self, tokens: Integers, period: int) -> dict[Body, int]:
        """The bodies of that length that stand twice in a row, each with one place where it does."""
        bodies = {}
        for begin, end in _periodic_stretches(tokens, period):
            ranks = [self._ranks[token] for token in tokens[begin : begin + period].tolist()]
            begin += ranks.index(min(ranks))
            if end - begin >= 2 * period:
                bodies[tuple(tokens[begin : begin + period].tolist())] = begin
        return bodies

    def _replace(
        self, tokens: Integers, starts: Integers, bodies: dict[Body, int], windows: _RollingHashes
    ) -> tuple[Integers, Integers]:
        period = len(next(iter(bodies)))
        hashes = windows.hashes(np.arange(len(tokens) - period + 1), period)
        candidates = np.flatnonzero(np.isin(hashes, hashes[list(bodies.values())]))
        listed, folded, kept = tokens.tolist(), tokens.copy(), np.ones(len(tokens), bool)
        end = 0
        for begin in candidates.tolist():
            if begin < end or tuple(body := listed[begin : begin + period]) not in bodies:
                continue
            end = begin + period
            while listed[end : end + period] == body:
                end += period
            folded[begin] = loop = self._loop_token(tuple(body))
            kept[begin + 1 : end] = False
            self.passes[loop, int(starts[begin])] = starts[begin:end].reshape(-1, period)
        return folded[kept], starts[kept]

    def _loop_token(self, body: Body) -> int:
        token = self.known.get(body)
        if token is None:
            token = self.known[body] = len(self._ranks)
            self._ranks.append(self._ranks[body[0]])
            self.bodies[token] = body
        return token


class _RollingHashes:
    """Polynomial hashes of stretches of a sequence. They only suggest: every match is then compared in full."""

    def __init__(self, tokens: Integers) -> None:
        self._tokens = tokens
        powers = np.cumprod(np.full(len(tokens), _BASE))
        self._falling = powers[::-1]
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum((tokens + 1).astype(np.uint64) * powers)])

    def hashes(self, begins: Integers, lengths: Integers | int) -> np.ndarray[Any, Any]:
        return np.asarray((self._sums[begins + lengths] - self._sums[begins]) * self._falling[begins])

    def periods(self) -> list[int]:
        """Ascending, each distance from a token to its next occurrence over which the sequence repeats."""
        order = np.argsort(self._tokens, kind="stable")
        here, there = order[:-1], order[1:]
        possible = (self._tokens[here] == self._tokens[there]) & (2 * there - here <= len(order))
        here, there = here[possible], there[possible]
        gaps = there - here
        return [int(gap) for gap in np.unique(gaps[self.hashes(here, gaps) == self.hashes(there, gaps)])]


def _periodic_stretches(tokens: Integers, period: int) -> Iterator[tuple[int, int]]:
    """The longest stretches that have the period and hold it at least twice."""
    edges = np.flatnonzero(np.diff(tokens[period:] == tokens[:-period], prepend=False, append=False))
    begins, ends = edges[::2], edges[1::2]
    long = ends - begins >= period
    return zip(begins[long].tolist(), (ends[long] + period).tolist(), strict=True)
