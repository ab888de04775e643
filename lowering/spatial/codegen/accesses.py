"""Finds the units of DRAM that a load or store reaches, and the cores that one sequence of instructions can serve."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kernellang.ir.memory import Buffer, View
from lowering.spatial.codegen.fetching import Units
from lowering.spatial.layout.dram import STRIPED, Home
from lowering.spatial.layout.lanes import LANES, NOTHING, Array, ranked
from lowering.spatial.layout.layouts import ViewPattern, pattern_of
from lowering.spatial.layout.paging import PagedTensor, Paging
from lowering.spatial.layout.tasks import Task


class DramAccess(NamedTuple):
    """Cores that reach DRAM alike. `shared` says whether the units hold other elements as well."""

    units: Units
    places: Array
    shared: bool

    def in_parts(self, at_once: int) -> Iterator[tuple[range, Array, Array]]:
        """So many units at a time: their positions, their rows, and the element that each [row, lane] takes."""
        count, unit_rows = len(next(iter(self.units.homes.values()))), self.units.unit_rows
        elements = np.full(count * unit_rows * LANES, NOTHING, np.int32)
        elements[self.places] = np.arange(len(self.places))
        for first in range(0, count, at_once):
            positions = range(first, min(first + at_once, count))
            rows = np.arange(positions.start * unit_rows, positions.stop * unit_rows)
            yield positions, rows, elements.reshape(-1, LANES)[rows]


def find_accesses(tensors: Mapping[Buffer, PagedTensor], task: Task, view: View, writes: bool) -> list[DramAccess]:
    accesses: list[tuple[DramAccess, dict[int, list[Home]]]] = []
    known: dict[tuple[Buffer, ViewPattern], tuple[list[Home], Array, bool]] = {}
    for core, form in zip(task.cores, task.of_each_core(view), strict=True):
        paging, region, _ = tensors[form.storage]
        if (key := (form.storage, pattern_of(form))) not in known:
            known[key] = _reach(paging, key[1], writes)
        homes, local, shared = known[key]
        for access, members in accesses:
            alike = access.units.region == region and access.shared == shared
            if alike and _can_join(homes, members, writes) and np.array_equal(access.places, local):
                members[core] = homes
                break
        else:
            members = {core: homes}
            accesses.append((DramAccess(Units(region, members, paging.unit_rows), local, shared), members))
    return [access for access, _ in accesses]


def _reach(paging: Paging, pattern: ViewPattern, writes: bool) -> tuple[list[Home], Array, bool]:
    unit_places = paging.unit_rows * LANES
    unit, within = np.divmod(pattern.of(paging.places).reshape(-1), unit_places)
    units, position = ranked(unit)
    local = position * unit_places + within
    shared = writes and sum(paging.occupancy[each] for each in units) > len(ranked(local)[0])
    return [paging.homes[each] for each in units], local, shared


def _can_join(homes: list[Home], members: Mapping[int, list[Home]], writes: bool) -> bool:
    """A broadcast gives every L2B the same unit, and cores that write to one unit must take turns."""
    if writes and any(not set(homes).isdisjoint(others) for others in members.values()):
        return False
    model = next(iter(members.values()))
    pairs = zip(homes, model, strict=False)
    return len(homes) == len(model) and all(
        one == other or STRIPED not in (one.group, other.group) for one, other in pairs
    )
