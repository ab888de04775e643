"""Plans the moves between PEs that turn one arrangement of elements into another. Every view is served this way.

The plan starts from a table of the place that each [row, lane] wants. Elements cross the L1Bs, then the MABs, then
the PEs of a MAB. Before each crossing every PE picks the words that leave together, and after the last it picks them
into their rows. A level that no element crosses costs nothing, and a pick that is the same in every PE is an address.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from lowering.spatial.layout.lanes import (
    L1B,
    LANES,
    LEVELS,
    NOTHING,
    PE,
    Array,
    TreeLevel,
    distinct_rows,
    ranked,
    round_up,
)

WORKSPACE = 2 * LANES
"""The most rows between two crossings. One wanted row never needs more, so splitting a table always ends."""
_COMFORTABLE = LANES


class Pick(NamedTuple):
    """Row `r` is row `bases[r]`, plus for each lane `offsets[choices[r]]` unless the choice is NOTHING."""

    bases: Array
    choices: Array
    offsets: Array


class Parcel(NamedTuple):
    """Rows that cross together: `key` positions further on, or, when spreading, from position `key` to all."""

    key: int
    rows: slice
    senders: list[int]


class Crossing(NamedTuple):
    level: TreeLevel
    spreads: bool
    pick: Pick
    parcels: list[Parcel]


class Route(NamedTuple):
    """`sources` are the rows that it starts from, and `last` picks the wanted rows."""

    sources: Array
    crossings: list[Crossing]
    last: Pick


class RoutingPlan(NamedTuple):
    """Wanted row `r` is source row `rows[r]` if there are no routes, and else row `rows[r]` of all their results."""

    rows: Array
    routes: list[Route]


class Router:
    """Remembers its routes, since a kernel's loops ask for the same ones at other addresses."""

    def __init__(self) -> None:
        self._known: dict[bytes, RoutingPlan] = {}

    def plan(self, table: Array) -> RoutingPlan:
        wanted = table != NOTHING
        rows = table.max(axis=1) // LANES
        if ((table == rows[:, None] * LANES + np.arange(LANES)) | ~wanted).all():
            return RoutingPlan(rows, [])
        sources, position = ranked(table[wanted] // LANES)
        compact = np.full(table.shape, NOTHING, np.int32)
        compact[wanted] = position * LANES + table[wanted] % LANES
        key = hashlib.blake2b(compact.tobytes()).digest()
        if key not in self._known:
            distinct, positions = distinct_rows(compact)
            self._known[key] = RoutingPlan(np.where(wanted.any(axis=1), positions, NOTHING), _routes(distinct))
        rows, routes = self._known[key]
        return RoutingPlan(rows, [route._replace(sources=sources[route.sources]) for route in routes])


def _routes(table: Array) -> list[Route]:
    route = _route(table)
    needed = max([len(route.sources), *(len(crossing.pick.bases) for crossing in route.crossings)])
    if needed <= _COMFORTABLE or len(table) == 1:
        assert needed <= WORKSPACE
        return [route]
    step = max(1, len(table) >> ((needed - 1) // _COMFORTABLE).bit_length())
    return [each for start in range(0, len(table), step) for each in _routes(table[start : start + step])]


def _route(table: Array) -> Route:
    slot, lane = np.nonzero(table != NOTHING)
    if not len(slot):
        return Route(np.zeros(0, np.int64), [], _pick(table))
    source_row, at = np.divmod(table[slot, lane], LANES)
    sources, row = ranked(source_row)
    crossings = []
    for level in LEVELS:
        here, there = level.position[at], level.position[lane]
        if (here == there).all():
            continue
        options = [_crossing(level, False, (there - here) % level.size, at, row)]
        if level is not PE:
            options.append(_crossing(level, True, here, at, row))
        crossing, row = min(options, key=lambda option: _cost(option[0]))
        crossings.append(crossing)
        at = level.lane_at[at, there]
    last = np.full(table.shape, NOTHING, np.int32)
    last[slot, lane] = row
    return Route(sources, crossings, _pick(last))


def _cost(crossing: Crossing) -> int:
    """L1Bs send one at a time, while the MABs of an L1B all send at once."""
    return sum(
        (parcel.rows.stop - parcel.rows.start) * (1 + len(parcel.senders) * (crossing.level is L1B))
        for parcel in crossing.parcels
    )


def _crossing(level: TreeLevel, spreads: bool, keys: Array, at: Array, row: Array) -> tuple[Crossing, Array]:
    """The crossing of elements that lie at [row, at], and the rows in which they arrive."""
    height = int(row.max()) + 1
    distinct, inverse = ranked((keys * LANES + at) * height + row)
    arrival = np.empty(len(distinct), np.int64)
    bounds = np.searchsorted(distinct, np.arange(level.size + 1) * LANES * height)
    tables, parcels, start = [], [], 0
    for key in np.flatnonzero(np.diff(bounds)).tolist():
        part = slice(bounds[key], bounds[key + 1])
        lanes, rows = np.divmod(distinct[part] % (LANES * height), height)
        packed = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
        whole_rows = ranked(rows)[1]
        # Sending whole rows needs no offsets, which is worth some words that nobody wants.
        position = whole_rows if whole_rows.max() <= 2 * packed.max() + 1 else packed
        table = np.full((round_up(int(position.max()) + 1, 2), LANES), NOTHING, np.int32)
        table[position, lanes] = rows
        arrival[part] = start + position
        tables.append(table)
        parcels.append(Parcel(key, slice(start, start + len(table)), ranked(level.position[lanes])[0].tolist()))
        start += len(table)
    return Crossing(level, spreads, _pick(np.concatenate(tables)), parcels), arrival[inverse]


def _pick(table: Array) -> Pick:
    """`table` holds the row that each [row, lane] takes from its own lane."""
    wanted, highest = table != NOTHING, table.max(axis=1)
    bases = np.where(wanted, table, highest[:, None]).min(axis=1)
    varies = bases != highest
    choices = np.full(len(table), NOTHING)
    offsets, choices[varies] = distinct_rows(((table - bases[:, None]) * wanted)[varies])
    return Pick(bases, choices, offsets)
