"""An expression's reservation table: the slots of its step, and the cells of memory that it reads and writes.

These are the assembler's rules in a form that a scheduler can test with one AND. They err toward caution, and the
assembler checks every finished program again.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial import links
from backends.spatial.chip import CYCLES, real_chip
from backends.spatial.rules.hazards import GAPS, REACH

_CHIP = real_chip()
_CELL_SIZES = {"m": 2, "n": 2, "r": 2, "s": 2, "l1bm": 64, "l2bm": 256}
"""Addresses that are tracked as one."""
_COUNTS = {name: _CHIP.size(name) // size for name, size in _CELL_SIZES.items()}
_COUNTS |= {"t": CYCLES, "x": 1, "y": 1, "omr": 1, "dar": 1}
_FIRST = {name: sum(list(_COUNTS.values())[:position]) for position, name in enumerate(_COUNTS)}
CELLS = sum(_COUNTS.values())
ADDRESS_TABLE = _FIRST["dar"]

_FAR_LATENCY = CYCLES * (REACH - 1)
_LATENCY = {name: GAPS[name, name].cycles for name in "mnrst"}


class Slots(NamedTuple):
    """An expression goes where none of `needs` is marked, and then marks resources at steps relative to its own.

    In a pattern of `marks`, bit REACH is the expression's own step.
    """

    needs: tuple[str, ...]
    marks: tuple[tuple[str, int], ...]


class Reservation(NamedTuple):
    """`reads` pairs each cell with the cycle of the read, and `writes` with the last cycle that is too soon for one."""

    slots: Slots
    reads: list[tuple[int, int]]
    writes: list[tuple[int, int]]


def cells(memory: str, address: int, length: int) -> list[int]:
    size, first, count = _CELL_SIZES[memory], _FIRST[memory], _COUNTS[memory]
    return [first + cell % count for cell in range(address // size, (address + length - 1) // size + 1)]


@functools.cache
def _slots(own: tuple[str, ...], read_paths: tuple[str, ...], write_paths: tuple[str, ...], mode: str) -> Slots:
    """`mode` is how the MAU is used. It has one precision in a step, and a vector product excludes a matrix write."""
    marks = [(resource, 1 << REACH) for resource in own]
    for (written, read), gap in GAPS.items():
        steps = (1 << gap.steps) - 1
        if steps and written in write_paths:
            marks.append((f"read {read}", steps << REACH + 1))
        if steps and read in read_paths:
            marks.append((f"write {written}", steps << REACH - gap.steps))
    needs = [*own, *(f"read {path}" for path in read_paths), *(f"write {path}" for path in write_paths)]
    if mode:
        needs.append(f"mode {mode}")
        marks += [(f"mode {other}", 1 << REACH) for other in "hgf" if other != mode]
    return Slots(tuple(needs), tuple(marks))


@functools.lru_cache(maxsize=1 << 14)
def _local_cells(memory: str, addresses: tuple[int, ...], width: int, delay: int) -> list[tuple[int, int]]:
    return [(cell, cycle + delay) for cycle, start in enumerate(addresses) for cell in cells(memory, start, width)]


def _operand_cells(operand: isa.Operand, place: str, delay: int) -> list[tuple[int, int]]:
    if isinstance(operand, isa.Local):
        return _local_cells(place, operand.addresses, operand.width, delay)
    return [(_FIRST["t"] + cycle, cycle + delay) for cycle in range(CYCLES)]


def _l2_demand(move: isa.L2Down | isa.L2Up) -> Reservation:
    l2_rate, l1_rate = links.l2_rates(move, _CHIP)
    upper, lower = cells("l2bm", move.l2_address, CYCLES * l2_rate), cells("l1bm", move.l1_address, CYCLES * l1_rate)
    source, target, path = (upper, lower, "l2bm>l1bm") if isinstance(move, isa.L2Down) else (lower, upper, "l1bm>l2bm")
    slots = _slots(("l2bm",), (path,), (path,), "")
    return Reservation(slots, [(cell, 0) for cell in source], [(cell, _FAR_LATENCY) for cell in target])


def reservation_of(expression: isa.Expression) -> Reservation:
    if isinstance(expression, isa.L2Down | isa.L2Up):
        return _l2_demand(expression)
    if isinstance(expression, isa.L2Across):
        source, target = (
            cells("l1bm", address, CYCLES * links.L1_LINK)
            for address in (expression.source_address, expression.destination_address)
        )
        slots = _slots(("l2bm",), ("l1bm>l1bm",), ("l1bm>l1bm",), "")
        return Reservation(slots, [(cell, 0) for cell in source], [(cell, _FAR_LATENCY) for cell in target])
    if isinstance(expression, isa.StageAddresses):
        staged = cells("l2bm", expression.l2_address, links.STAGED_LONG_WORDS)
        return Reservation(_slots(("l2bm",), (), (), ""), [(cell, 0) for cell in staged], [(ADDRESS_TABLE, 0)])
    if isinstance(expression, isa.WriteAddresses):
        return Reservation(_slots((), (), (), ""), [], [(ADDRESS_TABLE, 0)])
    unit = isa.unit_of(expression)
    own, read_paths, write_paths, mode = ["l1bm" if unit == "turnaround" else unit], [], [], ""
    reads: list[tuple[int, int]] = []
    writes: list[tuple[int, int]] = []
    for operand in isa.sources_of(expression):
        if (place := isa.place_of(operand)) in _LATENCY:
            own.append(place if place in "mn" else f"{place} out")
            read_paths.append(place)
            reads += _operand_cells(operand, place, 0)
            if isinstance(operand, isa.Local) and operand.indirect:
                reads += _operand_cells(isa.Register("t"), "t", 0)
    for operand in isa.destinations_of(expression):
        if operand.mask:
            own.append("mask")
            reads.append((_FIRST["omr"], 0))
        if isinstance(operand, isa.Flags):
            own.append("omr in")
            writes.append((_FIRST["omr"], _FAR_LATENCY))
        if (place := isa.place_of(operand)) in _LATENCY:
            own.append(place if place in "mn" else f"{place} in")
            write_paths.append(place)
            writes += _operand_cells(operand, place, _LATENCY[place])
    if isinstance(expression, isa.Immediate):
        own.append("m")
    elif isinstance(expression, isa.Mau):
        mode = expression.precision
        reads += [(_FIRST[expression.plane], 0)] if expression.plane else []
    elif isinstance(expression, isa.MatrixWrite):
        mode = expression.precision
        writes.append((_FIRST[expression.plane], 0))
    elif isinstance(expression, isa.L1Down | isa.L1Up) and expression.address is not None:
        touched = cells("l1bm", expression.address, CYCLES * links.l1_rate(expression, _CHIP))
        if isinstance(expression, isa.L1Down):
            read_paths.append("l1bm>pe")
            reads += [(cell, 0) for cell in touched]
        else:
            write_paths.append("pe>l1bm")
            writes += [(cell, _FAR_LATENCY) for cell in touched]
    return Reservation(_slots(tuple(own), tuple(read_paths), tuple(write_paths), mode), reads, writes)
