"""Folds the tandem repeats in a sequence of tokens into nested loops, shortest period first.

    a d a b c d a b c b c b c d    ->    (a (b c)* d)*

A loop's token leaves out its number of passes. A body that repeats anywhere becomes a loop everywhere, and a loop whose
length varies may be empty. So the rows of a triangular nest are equal, and fold in their turn. Each round takes a few
passes of NumPy over what is left.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

Integers = np.ndarray[Any, np.dtype[np.int64]]
Body = tuple[int, ...]

_BASE = np.uint64(0x9E3779B97F4A7C15)


class Folder:
    """Numbers the tokens, and remembers the loops that it makes.

    An item of a sequence is a token and the position at which it starts. `bodies` has the tokens of each loop.
    `rows[token, start]` has the starts of that loop's items, in rows. A row is one pass, or as many as `passes` has
    for the loop's token and the row's start.
    """

    def __init__(self) -> None:
        self.bodies: dict[int, Body] = {}
        self.rows: dict[tuple[int, int], Integers] = {}
        self.passes: dict[tuple[int, int], int] = {}
        self.known: dict[Hashable, int] = {}
        self._ranks: list[tuple[Any, int]] = []
        self._optional: dict[tuple[int, int], int] = {}  # the loop of varying length between two tokens
        self._new_rows = collections.ChainMap(self.rows)

    def add(self, key: Hashable, source_order: tuple[int, ...]) -> int:
        """A token for a key that is not `known`. A loop begins at the token that comes first in the source."""
        token = self.known[key] = len(self._ranks)
        self._ranks.append((source_order, token))
        return token

    def add_loop(self, body: Integers, starts: Integers, start: int, passes: int) -> int:
        """The token of a loop that is given, with one row for all its passes."""
        token = self._loop_token(tuple(body.tolist()))
        self.rows[token, start], self.passes[token, int(starts[0])] = starts[np.newaxis], passes
        return token

    def fold(self, tokens: Integers, starts: Integers) -> tuple[Integers, Integers]:
        given, self._optional = np.unique(tokens).tolist(), {}
        folded = self._fold(tokens, starts, given)
        # Rows in which a loop is empty may have folded before that loop was found. It then has to come first.
        pairs = {pair for loop in self._loops_in(folded[0].tolist()) for pair in itertools.pairwise(self.bodies[loop])}
        if missed := [token for pair in pairs & self._optional.keys() for token in (*pair, self._optional[pair])]:
            folded = self._fold(tokens, starts, given + missed)
        self.rows.update(self._new_rows.maps[0])
        return folded

    def _fold(self, tokens: Integers, starts: Integers, given: Iterable[int]) -> tuple[Integers, Integers]:
        """The loops that are given come first, and take in the passes beside them, such as one that was peeled."""
        self._new_rows = collections.ChainMap({}, self.rows)
        for loop in sorted(self._loops_in(given)):
            body = self.bodies[loop]
            tokens, starts = self._replace(tokens, starts, {body}, np.flatnonzero(tokens == body[0]))
        while len(tokens) > 1:
            windows = _RollingHashes(tokens)
            found = (self._repeated_bodies(tokens, period) for period in windows.periods())
            bodies = next(filter(None, found), None)
            if bodies is None:
                break
            period = len(next(iter(bodies)))
            hashes = windows.hashes(np.arange(len(tokens) - period + 1), period)
            candidates = np.flatnonzero(np.isin(hashes, hashes[list(bodies.values())]))
            tokens, starts = self._replace(tokens, starts, bodies, candidates)
        return tokens, starts

    def size(self, token: int) -> int:
        """How many tokens that are no loops it holds."""
        return sum(map(self.size, self.bodies[token])) if token in self.bodies else 1

    def _loops_in(self, tokens: Iterable[int]) -> set[int]:
        """At any depth. An inner loop has a lower token than those around it."""
        loops = {token for token in tokens if token in self.bodies}
        return loops.union(*(self._loops_in(self.bodies[loop]) for loop in loops))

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
        self, tokens: Integers, starts: Integers, bodies: Collection[Body], candidates: Integers
    ) -> tuple[Integers, Integers]:
        """The bodies have one length, and stand nowhere but at some of the candidates."""
        period = len(next(iter(bodies)))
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
            self._new_rows[loop, int(starts[begin])] = starts[begin:end].reshape(-1, period)
        tokens, starts = folded[kept], starts[kept]
        for loop in [self.known[body] for body in bodies if body in self.known]:
            tokens, starts = self._with_empty_loops(*self._joined(tokens, starts, loop), loop)
        return tokens, starts

    def _joined(self, tokens: Integers, starts: Integers, loop: int) -> tuple[Integers, Integers]:
        """With neighbouring instances of the loop as one."""
        edges, kept = np.flatnonzero(np.diff(tokens == loop, prepend=False, append=False)), np.ones(len(tokens), bool)
        for begin, end in edges.reshape(-1, 2).tolist():
            rows = [self._new_rows[loop, start] for start in starts[begin:end].tolist()]
            self._new_rows[loop, int(starts[begin])], kept[begin + 1 : end] = np.concatenate(rows), False
        return tokens[kept], starts[kept]

    def _with_empty_loops(self, tokens: Integers, starts: Integers, loop: int) -> tuple[Integers, Integers]:
        """If the loop's length varies, it is put, with no passes, between the same two tokens as elsewhere."""
        inside, base = np.flatnonzero(tokens[1:-1] == loop) + 1, len(self._ranks)
        around, lengths = tokens[inside - 1] * base + tokens[inside + 1], collections.defaultdict(set)
        for pair, start in zip(around.tolist(), starts[inside].tolist(), strict=True):
            rows = self._new_rows[loop, start][:, 0].tolist()
            lengths[pair].add(sum(self.passes.get((loop, row), 1) for row in rows))
        varying = [pair for pair, seen in lengths.items() if len(seen) > 1]
        self._optional.update((divmod(pair, base), loop) for pair in varying)
        gaps = np.flatnonzero(np.isin(tokens[:-1] * base + tokens[1:], varying)) + 1
        gaps = gaps[[(loop, start) not in self._new_rows for start in starts[gaps].tolist()]]
        for start in starts[gaps].tolist():
            self._new_rows[loop, start] = np.zeros((0, len(self.bodies[loop])), np.int64)
        return np.insert(tokens, gaps, loop), np.insert(starts, gaps, starts[gaps])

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
