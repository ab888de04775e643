"""Current and supply voltage. The constants are assumed: PFN publishes none.

The regulator feeds the die through a resistance and an inductance, and decoupling capacitance holds the die's voltage:

    L di/dt = supply - R i - v        C dv/dt = i - load

A load that rises faster than the inductor's current can follow drains the capacitance, and the voltage droops.
"""

from __future__ import annotations

import cmath
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, Chip


def _size(chip: Chip) -> float:
    return chip.mabs / chip.rated_mabs


def idle_amps(chip: Chip) -> float:
    return _size(chip) * (chip.leakage_amps + chip.clock_amps * chip.clock_mhz / chip.rated_mhz)


def transfer_amps(long_words_per_cycle: float, chip: Chip) -> float:
    return long_words_per_cycle * chip.transfer_amps * chip.clock_mhz / chip.rated_mhz


def unit_amps(chip: Chip) -> dict[str, float]:
    """What each `activity` adds to a step's current. Every PE runs an expression, whatever the masks say."""
    rated = {
        "alu": chip.alu_amps,
        "mau vector": chip.vector_amps,
        "mau matrix": chip.matrix_amps,
        "matrix write": chip.matrix_register_amps,
        "matrix read": chip.matrix_register_amps,
        "l1bm": chip.l1bm_amps,
        "turnaround": chip.l1bm_amps,
        "l2bm": chip.l2bm_amps,
        "l2bmdarw": 0.0,
    }
    return {name: amps * _size(chip) * chip.clock_mhz / chip.rated_mhz for name, amps in rated.items()}


def activity(expression: isa.Expression) -> str:
    """The unit that an expression keeps busy, with the MAU's two modes apart."""
    if isinstance(expression, isa.Mau):
        return "mau matrix" if expression.plane else "mau vector"
    return isa.unit_of(expression)


class SupplyState(NamedTuple):
    amps: float
    """Through the inductor."""
    volts: float
    """At the die."""


class Supply:
    """The circuit's exact response to a load that is constant within each step."""

    def __init__(self, chip: Chip) -> None:
        self._supply_volts = chip.supply_volts
        self._ohms = chip.resistance_milliohms * 1e-3
        henries, farads = chip.inductance_picohenries * 1e-12, chip.capacitance_microfarads * 1e-6
        seconds = 1e-6 / chip.clock_mhz
        damping = self._ohms / (2 * henries)
        spread = cmath.sqrt(damping**2 - 1 / (henries * farads))
        slow, fast = cmath.exp((spread - damping) * seconds), cmath.exp((-spread - damping) * seconds)
        even = ((slow + fast) / 2).real
        odd = ((slow - fast) / (2 * spread)).real if abs(spread) * seconds > 1e-6 else even * seconds
        # The matrix exponential that takes the deviation from the settled state through one cycle.
        self._cycle = (even - damping * odd, -odd / henries, odd / farads, even + damping * odd)

    def settled(self, load: float) -> SupplyState:
        return SupplyState(load, self._supply_volts - self._ohms * load)

    def step(self, state: SupplyState, load: float) -> tuple[SupplyState, float]:
        """The state one step later, and the lowest voltage at the end of any of its cycles."""
        amps_by_amps, amps_by_volts, volts_by_amps, volts_by_volts = self._cycle
        settled_volts = self._supply_volts - self._ohms * load
        amps, volts = state.amps - load, state.volts - settled_volts
        lowest = float("inf")
        for _ in range(CYCLES):
            amps, volts = amps_by_amps * amps + amps_by_volts * volts, volts_by_amps * amps + volts_by_volts * volts
            lowest = min(lowest, volts)
        return SupplyState(amps + load, volts + settled_volts), lowest + settled_volts
