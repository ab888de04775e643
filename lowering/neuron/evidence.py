"""How far the chip may be from a modelled time, by the errors on measured kernels. docs/neuron-timing.md has them."""

from __future__ import annotations

import functools

from backends.neuron.description import FILES, NeuronCore
from backends.neuron.engines import GPSIMD, LATER_PASSES, LINKS
from kernellang.targets.machine_file import describe
from lowering.neuron.timeline import NeuronTimeline

ANY_LIMIT = "any limit"
RATIOS = {
    "tensor engine": (0.82, 1.4),
    "vector engine": (0.94, 1.22),
    "DMA": (0.8, 1.45),
    ANY_LIMIT: (0.77, 1.37),
}
"""Measured over modelled time, from the 5th percentile to the 95th, for the limits that ten or more kernels have.

`python -m benchmarks.neuron_calibration` prints them. Each kernel was modelled without fitting to its problem.
"""
MEASURED_LIMITS = ("tensor engine", "vector engine", "DMA", "DMA issue")
_UNTIMED_KEYS = {"precise", "bit_exact", "hbm_gibibytes", "run_time_trips", "exact_instructions"}


def seconds_range(seconds: float, limit: str | None) -> tuple[float, float]:
    low, high = RATIOS.get(limit or ANY_LIMIT, RATIOS[ANY_LIMIT])
    return low * seconds, high * seconds


def outside_evidence(timeline: NeuronTimeline, machine: NeuronCore, limit: str | None) -> list[str]:
    """What the call has that no measured kernel had."""
    shipped = _shipped(machine.base)
    changed = [key for key, value in machine if key not in _UNTIMED_KEYS and value != getattr(shipped, key)]
    products = timeline.multiply_adds > 0
    lanes = timeline.multiply_adds[products] / timeline.peak_nanoseconds[products] / machine.tensor_gigahertz
    traits = {
        "trn3": machine.generation == 4,
        "two cores" if timeline.cores == 2 else f"{timeline.cores} cores": timeline.cores > 1,
        "collectives": (timeline.engine == LINKS).any(),
        "device loops": bool(timeline.unbounded) or (timeline.purpose == LATER_PASSES).any(),
        "double_row or MX matmuls": (lanes > 1.5 * machine.partitions**2).any(),
        "descriptors from gpsimd": any(
            timeline.instructions[row].engine == "dma" for row in (timeline.engine == GPSIMD).nonzero()[0]
        ),
        f"{limit} as the limit": limit is not None and limit not in MEASURED_LIMITS,
        f"a changed machine ({', '.join(changed)})": bool(changed),
    }
    return [name for name, applies in traits.items() if applies]


@functools.cache
def _shipped(name: str) -> NeuronCore:
    return describe(NeuronCore, FILES / f"{name}.toml", {})
