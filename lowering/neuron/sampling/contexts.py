"""Stratified sampling of a sequence. A stratum is a context: a segment with all that can overlap with it on both sides.

sequence    a b b b b b b b b b b b c        with a reach of one segment
weight      1 1 3 3 3 0 . . . . 0 1 1        0 is simulated only to surround a sample, and . is left out
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernellang.profiling.record import Floats, Integers
from lowering.neuron.sampling.segments import Hashes, Segments

Mask = NDArray[np.bool_]

_SHORTEST_REACH, _LONGEST_REACH = 200, 3000
"""In instructions, where a cycle of SBUF's free list is shorter or longer."""
_BASE = 0xD1342543DE82EF95
_MOST_HALVINGS = 4
_LONG_PERIOD = 32
"""What came before a context can shift its cost by a part of a reach. In a period of so many, one sample will do."""


def reach(segments: Segments, room: int, effort: float | Floats) -> tuple[Integers, Integers]:
    """For each segment, the first and the last that it can overlap with: `effort` cycles of the free list away.

    They are -1 and the length where the sequence ends sooner.
    """

    def ends(amounts: Integers, span: Floats | float) -> tuple[Integers, Integers]:
        sums = np.concatenate([[0], amounts.cumsum()])
        return np.searchsorted(sums, sums[:-1] - span, "right") - 1, np.searchsorted(sums, sums[1:] + span) - 1

    back, ahead = ends(segments.allocated, effort * (room >> _halvings(segments, room)))
    near, far = ends(segments.sizes, effort * _SHORTEST_REACH), ends(segments.sizes, effort * _LONGEST_REACH)
    return np.clip(back, far[0], near[0]), np.clip(ahead, near[1], far[1])


def _halvings(segments: Segments, room: int) -> Integers:
    """How often the live tiles halve the room that is left to buffer others."""
    return np.searchsorted([room - (room >> each + 1) for each in range(_MOST_HALVINGS)], segments.live, "right")


class Sample(NamedTuple):
    """`contexts` numbers each segment's stratum. The rest has an entry for each of those that are `kept`.

    `weights` says for how many segments each stands. Summed with `contrasts` instead, their costs give the difference
    between an extrapolation from the later half of each stratum's samples and one from the earlier half.
    """

    contexts: Integers
    kept: Integers
    weights: Floats
    contrasts: Floats

    @property
    def leaves_out(self) -> bool:
        return len(self.kept) < len(self.contexts)

    def extended(self, costs: Floats) -> Floats:
        """From the costs of the kept segments, those of all: a sample's own, or else the mean of its stratum."""
        measured = self.kept[self.weights > 0]
        strata, own = self.contexts[measured], costs[self.weights > 0]
        result: Floats = (np.bincount(strata, own) / np.bincount(strata))[self.contexts]
        result[measured] = own
        return result


def sample(segments: Segments, room: int, effort: int, rate: float) -> Sample:
    """Takes a share `rate` of each context's occurrences, half from the first and half from the last, so drift shows.

    It takes at least those within two reaches of the first, and a second one to compare.
    """
    count = len(segments.kinds)
    back, ahead = reach(segments, room, effort)
    alone = (back < 0) | (ahead >= count)
    back, ahead = np.maximum(back, 0), np.minimum(ahead, count - 1)
    hashes = _window_hashes(segments.kinds + _halvings(segments, room).astype(np.uint64), back, ahead)
    hashes[alone] = np.flatnonzero(alone)
    _, firsts, contexts, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    ranks, places = _ranks(contexts), np.arange(count)
    each_end = rate * counts[contexts] / 2
    chosen = (ranks < each_end) | (ranks >= counts[contexts] - each_end)
    chosen |= places <= ahead[ahead[firsts]][contexts]
    chosen |= (ranks == 1) & (places <= reach(segments, room, effort * _LONG_PERIOD)[1][firsts][contexts])
    chosen[segments.live.argmax()] = True  # if tiles spill anywhere, they do there
    starts, stops = (np.bincount(ends[chosen], minlength=count + 1) for ends in (back, ahead + 1))
    simulated = (starts - stops).cumsum()[:-1] > 0
    gaps = simulated.cumsum()
    simulated |= np.bincount(gaps, segments.sizes * ~simulated)[gaps] < _SHORTEST_REACH  # not worth a cut
    missing = np.concatenate([[0], (~simulated).cumsum()])
    measured = missing[ahead + 1] == missing[back]
    strata = contexts[measured]
    samples = np.bincount(strata)[strata]
    others, earlier = counts[strata] - samples, samples // 2
    weights, contrasts = np.zeros((2, count))
    weights[measured] = 1 + others / samples
    halves = np.where(_ranks(strata) < earlier, -np.maximum(earlier, 1), samples - earlier)
    contrasts[measured] = others * (samples > 1) / halves
    return Sample(contexts, np.flatnonzero(simulated), weights[simulated], contrasts[simulated])


def _window_hashes(kinds: Hashes, back: Integers, ahead: Integers) -> Hashes:
    """A rolling polynomial hash of each `kinds[back : ahead + 1]`, whose powers count from the segment itself."""
    powers, inverses = (np.full(len(kinds), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    sums = np.concatenate([np.zeros(1, np.uint64), (kinds * powers).cumsum()])
    hashes: Hashes = (sums[ahead + 1] - sums[back]) * inverses
    return hashes


def _ranks(groups: Integers) -> Integers:
    """How many earlier entries have each one's value."""
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - (counts.cumsum() - counts)[groups[order]]
    return ranks
