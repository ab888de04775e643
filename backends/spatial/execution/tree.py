"""Everything that one run of a program holds on the chip."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from backends.spatial.chip import CYCLES, PES, Chip
from backends.spatial.execution.bus import Array, Blocks, Bus, join, split
from backends.spatial.instructions import FIXED_MASKS
from backends.spatial.links import STAGED_LONG_WORDS
from backends.spatial.memory import LongWords, PagedMemory

MATRIX_REGISTER_ROWS = 16
TURNAROUND_PITCH = 64
"""Long words that the turnaround register holds for each cycle."""


class Tree:
    """The state of the L2Bs in `live`; the others are never observed, and so are not computed.

    The last axis of a PE's arrays runs over `[MAB, live L2B, L1B]`, and that of an L1BM over `[live L2B, L1B]`.
    Memories are changed in place. Registers are replaced, so a value that was read stays as it was.
    """

    def __init__(self, chip: Chip, live: Sequence[int], dram: PagedMemory, pdm: PagedMemory) -> None:
        self.chip = chip
        self.live = list(live)
        self.outer = {"dram": dram, "pdm": pdm}
        self.l1bs = len(live) * chip.l1bs_per_l2b
        self.mabs = self.l1bs * chip.mabs_per_l1b
        self.local: dict[str, Bus] = {name: np.zeros((chip.size(name), PES, self.mabs), np.uint32) for name in "mnrs"}
        self.t = self.zeros(4)
        self.bases: dict[str, Array] = {}
        """The base address registers that were written, `[PE, MAB]`."""
        self.forwards: dict[str, Bus] = {}
        self.spoiled: set[str] = set()
        """The forwarded values that are partly undefined."""
        self.masks: list[Bus] = [_fixed_mask(0b1111)] + [_fixed_mask(0)] * (FIXED_MASKS - 1)
        self.masks += map(_fixed_mask, range(FIXED_MASKS))
        self.planes = {name: np.zeros((MATRIX_REGISTER_ROWS, 2, PES, self.mabs), np.uint32) for name in "xy"}
        self.unpacked: dict[str, dict[str, Blocks]] = {"x": {}, "y": {}}
        """Each plane by precision as the multiplier wants it, until the plane is next written."""
        self.l1bm = np.zeros((2 * chip.l1bm_size, self.l1bs), np.uint32)
        self.turnaround = np.zeros((2 * CYCLES * TURNAROUND_PITCH, self.l1bs), np.uint32)
        self.l2bm = np.zeros((chip.l2bs, chip.l2bm_size), np.uint64)
        self.address_table = np.zeros((chip.groups, chip.dar_size), np.int64)
        self.staged = np.zeros((chip.groups, 2 * STAGED_LONG_WORDS), np.int64)
        self.next_staged = 0
        self.next_entry = 0

    def zeros(self, words: int) -> Bus:
        return np.zeros((CYCLES, words, PES, self.mabs), np.uint32)

    @property
    def mab_shape(self) -> tuple[int, int, int]:
        return self.chip.mabs_per_l1b, len(self.live), self.chip.l1bs_per_l2b

    def position(self, name: str) -> Array:
        """`$l2bid` and its kin, as an array that broadcasts to `[PE, MAB]`."""
        mab, l2b, l1b = np.unravel_index(np.arange(self.mabs), self.mab_shape)
        pe = np.arange(PES)[:, None]
        l2bid = np.array(self.live)[l2b]
        return {"l2bid": l2bid, "l1bid": l1b, "mabid": mab, "peid": PES * mab + pe, "subpeid": pe}[name]

    def _l1bm_words(self) -> Bus:
        return self.l1bm.reshape(self.chip.l1bm_size, 2, len(self.live), self.chip.l1bs_per_l2b)

    def read_l1bm(self, address: int, length: int) -> LongWords:
        """`[address, live L2B, L1B]`."""
        return join(self._l1bm_words()[run(address, length, self.chip.l1bm_size)])[:, 0]

    def write_l1bm(self, address: int, values: LongWords, l1bs: list[int] | slice) -> None:
        """`values` broadcasts to `[address, live L2B, l1bs]`."""
        words, rows = self._l1bm_words(), run(address, len(values), self.chip.l1bm_size)
        block = words[rows]
        block[..., l1bs] = split(values[:, None])
        if not isinstance(rows, slice):
            words[rows] = block


Commit = Callable[[], None]
Operation = Callable[[Tree], Commit]
"""A decoded expression. Every read of a step sees the state before it, so an operation reads and returns its write."""


def run(address: int, length: int, size: int) -> slice | Array:
    """The index of consecutive addresses, which wrap."""
    return slice(address, address + length) if address + length <= size else np.arange(address, address + length) % size


def _fixed_mask(pattern: int) -> Bus:
    cycles = [0xFFFFFFFF if pattern & (0b1000 >> cycle) else 0 for cycle in range(CYCLES)]
    return np.array(cycles, np.uint32).repeat(2).reshape(CYCLES, 2, 1, 1)
