"""Moves between an L1BM and its PEs."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial import links
from backends.spatial.chip import CYCLES, PES, Chip
from backends.spatial.execution import conversions, ports
from backends.spatial.execution.bus import Array, Bus, fit, from_lanes, lanes, pack_halves
from backends.spatial.execution.ports import Unit, UnitOutput
from backends.spatial.execution.reductions import add_floats, reduce_lanes
from backends.spatial.execution.tree import TURNAROUND_PITCH, Commit, Operation, Tree, run
from backends.spatial.formats import HALF, SINGLE

_FAN = 4
"""MABs that one stage of the reduction network joins."""


@functools.cache
def _layout(broadcast: bool, slots: int, wide: bool, pitch: int, rotate: int) -> Array:
    """The L1BM word of each `[cycle, word, PE, slot]`, from address 0. A slot serves one MAB, four or all."""
    cycle, word, pe, slot = np.ix_(range(CYCLES), range(4 if wide else 2), range(PES), range(slots))
    within = 0 * (pe + slot) if broadcast else (slot + rotate) % slots * PES * (2 if wide else 1) + pe
    # A PE's two long words lie four apart.
    rows: Array = 2 * (cycle * pitch + within + word // 2 * PES) + word % 2
    return rows


@functools.cache
def _address_order(slots: int, wide: bool, rate: int, rotate: int) -> Array:
    """A move up fills a contiguous run of L1BM: the words that it sends, in the order in which they land."""
    return np.argsort(_layout(False, slots, wide, rate, rotate), axis=None)


def _slots(move: isa.L1Down | isa.L1Up, rate: int) -> int:
    return max(rate // (PES * (2 if move.wide else 1)), 1)


def down_unit(move: isa.L1Down, chip: Chip) -> Unit:
    rate = links.l1_rate(move, chip)
    pitch = TURNAROUND_PITCH if move.address is None else rate
    rows = _layout(move.mode == "p", _slots(move, rate), move.wide, pitch, -move.rotate)
    copies = chip.mabs_per_l1b // rows.shape[-1]

    def unit(tree: Tree) -> UnitOutput:
        memory = tree.turnaround if move.address is None else tree.l1bm
        slots = memory.take(rows + 2 * (move.address or 0), axis=0, mode="wrap")
        return UnitOutput((slots.repeat(copies, axis=3) if copies > 1 else slots).reshape(CYCLES, -1, PES, tree.mabs))

    return unit


def _reduced(bus: Bus, move: isa.L1Up, reduction: isa.Reduction, chip: Chip) -> Bus:
    """`bus` is `[cycle, word, PE, MAB, L1B]`. Sixteen MABs reduce as two stages of four."""
    # Halves go through the circuit for singles, and are rounded once at its end.
    narrow = move.narrow or reduction.precision == "h"
    if move.source.convert or reduction.precision == "h":
        bus = conversions.halves_to_singles(fit(bus, 2))
        reduction = replace(reduction, precision="f")
    else:
        bus = fit(bus, 4 if move.wide or narrow else 2)
    elements = lanes(bus, isa.BITS[reduction.precision])
    stages = [_FAN] if move.mode == "r4" or chip.mabs_per_l1b == _FAN else [_FAN, chip.mabs_per_l1b // _FAN]
    for stage, fan in enumerate(stages, 1):
        terms = np.moveaxis(elements.reshape(*elements.shape[:3], -1, fan, elements.shape[-1]), 4, 0)
        if narrow and reduction.operation == "fadd" and stage == len(stages):
            return pack_halves(add_floats(terms, SINGLE, HALF))
        elements = reduce_lanes(terms, reduction)
    return conversions.singles_to_halves(from_lanes(elements)) if narrow else from_lanes(elements)


def up_operation(move: isa.L1Up, chip: Chip, forwards: bool) -> Operation:
    read, rate = ports.reader(move.source, chip), links.l1_rate(move, chip)
    # The turnaround register takes the data unrotated; the move back down rotates it.
    unrotated, rotated = (_address_order(_slots(move, rate), move.wide, rate, rotate) for rotate in (0, move.rotate))
    target = None if move.address is None else run(2 * move.address, len(rotated), 2 * chip.l1bm_size)

    def operation(tree: Tree) -> Commit:
        bus = read(tree).reshape(CYCLES, -1, PES, chip.mabs_per_l1b, tree.l1bs)
        if move.reduction:
            sent = _reduced(bus, move, move.reduction, chip)
        else:
            senders = slice(move.mab, None, {"d": 1, "m4": _FAN, "m": chip.mabs_per_l1b}[move.mode])
            sent = fit(bus[:, :, :, senders], 4 if move.wide else 2)

        def commit() -> None:
            words = sent.reshape(-1, tree.l1bs)
            ordered = words.take(unrotated, axis=0)
            if forwards:
                by_cycle = ordered.reshape(CYCLES, -1, tree.l1bs)
                tree.turnaround.reshape(CYCLES, -1, tree.l1bs)[:, : by_cycle.shape[1]] = by_cycle
            if target is not None:
                tree.l1bm[target] = words.take(rotated, axis=0) if move.rotate else ordered

        return commit

    return operation
