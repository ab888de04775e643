"""Time and energy without simulation, for choosing tilings and for sweeps. critical_path.py has the formula."""

from __future__ import annotations

import numpy as np

from backends.pim.bounds import checked
from backends.pim.controller import alike_channels
from backends.pim.critical_path import TRACK, follow
from backends.pim.dram_commands import ENGINE, PHASES, Command, rules_of
from backends.pim.instructions import END, SLICE, Array, repeat, row_writes, without_end
from backends.pim.system import COLUMNS, System
from backends.pim.timing import Timing, account, traffic

_SETTLED = 32
"""Refresh intervals over which the mean cost of a trip is taken."""
_FILLED = 1024
"""Instructions, likewise: enough for short ones to fill the queues."""
_FEW_ROWS = 64


def estimate(system: System, instructions: Array, device: int = 0, repeats: int = 1) -> Timing:
    """What `simulate` would give for the instructions `repeats` times over, at a cost that does not grow with that."""
    program = without_end(checked(system, instructions, device))
    channels, rules = system.channels_of(device), rules_of(system)
    firsts, sizes = alike_channels(program, channels)
    engine, tracks = np.zeros(1, ENGINE), np.zeros(len(firsts), TRACK)
    tracks["first"], tracks["rows"] = firsts, -1
    tracks["last"] = tracks["opened"] = -(2**40)

    def tally(part: Array, trips: int = 1) -> Array:
        """Follows more trips, and returns the cycles of each phase, the counts and the open cycles so far."""
        whole = part if trips == 1 else repeat(part, trips)
        whole.flags.writeable = False
        for start in range(0, len(whole), SLICE):
            follow(whole[start : start + SLICE], engine, tracks, rules)
        return np.concatenate([engine["phases"][0], sizes @ tracks["counts"], [sizes @ tracks["open_cycles"]]])

    # The first trip starts from closed rows and empty queues, so only later ones show what a further one costs.
    first = tally(program, min(repeats, 1))
    further = np.zeros_like(first)
    if repeats > 1:
        refreshing = _SETTLED * int(rules["refresh"][0]) // max(1, first[: len(PHASES)].sum()) if system.refresh else 0
        trips = min(repeats - 1, 1 + max(refreshing, _FILLED // (len(program) + 1)))
        further = np.rint((tally(program, trips) - first) * ((repeats - 1 - trips) / trips)).astype(np.int64)
    phases, counts, (open_cycles,) = np.split(tally(END) + further, [len(PHASES), -1])
    if system.refresh:
        counts[Command.REFab] = channels * (phases.sum() // rules["refresh"][0])
    link_words, added_words = traffic(program)
    return account(system, channels, phases, counts, open_cycles, link_words * repeats, added_words * repeats)


def estimate_load(system: System, channels: int, rows: int, columns: int = COLUMNS) -> Timing:
    """The cost of `row_writes` on that many channels of one device, from the shape alone."""
    mask = (1 << channels) - 1
    if rows <= _FEW_ROWS:
        return estimate(system, row_writes(mask, 0, rows, columns))
    # A trip is two rows, so that each one finds another row open.
    pairs = estimate(system, row_writes(mask, 0, 2, columns), repeats=rows // 2)
    return pairs + estimate_load(system, channels, 1, columns) if rows % 2 else pairs
