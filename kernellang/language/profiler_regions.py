"""Labels for runs of instructions, by which a profile divides its time."""

from __future__ import annotations

from kernellang.errors import KernelTypeError, KernelValueError
from kernellang.ir.source import ProfilerRegion
from kernellang.tracing.builder import current, fail

_RESERVED = ",@#|"


def profiler_region_open(label: str, color: str = "") -> None:
    """Starts a region of the profile, inside any that are open. It emits no instruction. `color` is a CSS colour."""
    builder = current("nl.profiler_region_open")
    if not isinstance(label, str) or not isinstance(color, str):
        message = f"a profiler region's label and color are strings, not {label!r} and {color!r}"
        fail("illegal-operand", message, 'write, for example, ("load", color="#4caf50")', error=KernelTypeError)
    if not label or any(character in label for character in _RESERVED):
        advice = f"give a name without any of {' '.join(_RESERVED)}"
        fail("illegal-operand", f"{label!r} cannot label a profiler region", advice, error=KernelValueError)
    sites = builder.sites
    sites.set_regions((*sites.regions, ProfilerRegion(label, color)), (*sites.openings, builder.site()))


def profiler_region_close() -> None:
    """Ends the region that was opened last."""
    sites = current("nl.profiler_region_close").sites
    if not sites.regions:
        fail("illegal-operand", "no profiler region is open", "pair each close with an earlier nl.profiler_region_open")
    sites.set_regions(sites.regions[:-1], sites.openings[:-1])
