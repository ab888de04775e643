"""Which tile holds each bank of PSUM, and when.

The timing model counts banks without numbering them. Here a placed tile has the banks of its address, and any other
those that have been free the longest, which is how the model gives out room.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from backends.neuron.description import NeuronCore
from kernellang.checks.capacity import QUADRANTS
from kernellang.ir.memory import Buffer
from lowering.neuron.timeline import HeldBytes


def bank_stays(held: HeldBytes, machine: NeuronCore) -> Iterator[tuple[int, Buffer, float, float]]:
    """The bank, the tile, and the nanoseconds from and until which it is there. Low tiles may share a bank."""
    free_at = [[0.0] * machine.psum_banks for _ in range(QUADRANTS)]
    height = machine.partitions // QUADRANTS
    for stay in np.argsort(held.arrivals, kind="stable").tolist():
        tile, start, end = held.tiles[stay], float(held.arrivals[stay]), float(held.departures[stay])
        top, left = tile.address or (0, 0)
        first, stop = left // machine.psum_bank_bytes, -(-(left + tile.partition_bytes) // machine.psum_bank_bytes)
        quadrants = range(top // height, -(-(top + tile.shape[0]) // height))
        banks = list(range(first, min(stop, machine.psum_banks)))
        if tile.address is None:
            size = len(quadrants) if len(quadrants) <= 2 else QUADRANTS
            choices = (_longest_free(free_at, range(low, low + size), len(banks)) for low in range(0, QUADRANTS, size))
            _, banks, quadrants = min(choices, key=lambda choice: max(choice[0], start))
        for bank in banks:
            for quadrant in quadrants:
                free_at[quadrant][bank] = max(free_at[quadrant][bank], end)
            yield bank, tile, start, end


def _longest_free(free_at: list[list[float]], quadrants: range, count: int) -> tuple[float, list[int], range]:
    """That many banks in those quadrants, after the time from which all of them are free."""
    times = [max(each) for each in zip(*(free_at[quadrant] for quadrant in quadrants), strict=True)]
    banks = sorted(range(len(times)), key=times.__getitem__)[:count]
    return max((times[bank] for bank in banks), default=0.0), banks, quadrants
