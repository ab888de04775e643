"""Plans a crossing of the L1Bs with `l2bmi`, which serves several of them in a step, while L2BM takes two for each.

    0 > 1, 1 > 2, ... 6 > 7      ->      {1, 5} to their halves;  the even to the odd;  3 > 4 through L2BM

A multicast also reaches L1Bs that want something else, so what follows it must overwrite those.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial import links
from backends.spatial.chip import real_chip
from backends.spatial.rules.hazards import GAPS
from lowering.spatial.layout.lanes import L1BS

Pairs = tuple[tuple[int, int | None], ...]
"""A sender and its receiver, or None for all."""

_SETS = [isa.L1Set(base, free) for free in range(L1BS - 1) for base in range(L1BS) if not base & free]
_MOST_SETS = 2
_PAUSE = GAPS["l1bm>l1bm", "l1bm>l1bm"].steps


class Passage(NamedTuple):
    """The multicasts in their order, and the pairs that then go through L2BM."""

    senders: tuple[isa.L1Set, ...]
    rest: Pairs


@functools.lru_cache(maxsize=1024)
def plan_passage(pairs: Pairs, long_words: int) -> Passage:
    def passage(senders: tuple[isa.L1Set, ...]) -> Passage:
        holds: dict[int | None, int] = {}
        for each in senders:
            holds.update(links.receivers(each, real_chip()).items())
        return Passage(senders, tuple(pair for pair in pairs if holds.get(pair[1]) != pair[0]))

    def steps(option: Passage) -> int:
        return len(option.senders) * (long_words + _PAUSE) + 2 * len(option.rest) * long_words

    orders = (order for count in range(_MOST_SETS + 1) for order in itertools.permutations(_SETS, count))
    return min(map(passage, orders), key=steps)
