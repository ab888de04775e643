"""A profile as a table of text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kernellang.profiling.by_region import RegionCost, costliest
from kernellang.profiling.record import Level, Roofline
from kernellang.profiling.units import aligned, duration, microseconds, millijoules, printable, quantity

if TYPE_CHECKING:
    from kernellang.profiling.profile import Profile

LINES_SHOWN = 12
NODES_SHOWN = 10
REGIONS_SHOWN = 20
_BAR = 20
_SOURCE_WIDTH = 64


def roofline_text(roofline: Roofline) -> str:
    rate = quantity(roofline.operations / roofline.seconds, "op/s")
    intensity = f"{roofline.intensity:,.0f}" if roofline.intensity >= 100 else f"{roofline.intensity:.3g}"
    return f"{intensity} op/B ({roofline.link}) at {rate}: {roofline.share:.0%} of the {roofline.bound} roof"


def level_text(level: Level) -> str:
    bound = quantity(level.bound, level.unit)
    if level.unit == "B":
        return f"at most {quantity(level.values.max(), level.unit)} of {bound}"
    return f"at least {quantity(level.values.min(), level.unit)}, with a {level.bound_name} of {bound}"


def figures(profile: Profile) -> list[tuple[str, str]]:
    """What stands beside the time and the cycles."""
    detail, busy = profile.report.detail, profile.busy
    optional: list[tuple[str, Any, Callable[[Any], str]]] = [
        ("likely on the chip", profile.seconds_range, lambda ends: " to ".join(map(duration, ends))),
        ("outside all measurements", profile.outside_evidence or None, ", ".join),
        ("share of peak" + " in device cycles" * bool(profile.host_seconds), profile.peak_share, "{:.1%}".format),
        ("limited by", profile.limit, lambda name: f"{name}, busy {busy[name]:.0%}" if name in busy else name),
        ("roofline", detail.roofline, roofline_text),
        ("energy", profile.joules, millijoules),
        ("packed by the host", profile.packed_bytes, "{:,} bytes".format),
        ("on the host alone", profile.host_only_seconds, microseconds),
        ("loading, not included", profile.load_seconds, microseconds),
        ("multiply-adds on the device", profile.device_multiply_adds, "{:,}".format),
        ("multiply-adds on the host", profile.host_multiply_adds, "{:,}".format),
        ("written to the banks", profile.written_bytes, "{:,} bytes".format),
        ("additions in the GPR", profile.gpr_additions, "{:,}".format),
        ("share of the banks", profile.memory_share, "{:.2%}".format),
    ]
    rows = [(label, text(value)) for label, value, text in optional if value is not None]
    return rows + [(level.name, level_text(level)) for level in detail.levels]


def slowest_nodes(profile: Profile, most: int) -> list[tuple[str, float]]:
    return sorted(profile.nodes.items(), key=lambda item: -item[1])[:most]


def slowest_regions(profile: Profile, most: int) -> tuple[str, list[RegionCost]]:
    """A title, and the regions."""
    regions = profile.report.regions
    title = "regions" if len(regions) <= most else f"the costliest {most} of {len(regions):,} regions"
    return title, costliest(regions, most)


def _sections(profile: Profile, seconds: float) -> Iterator[list[str]]:
    report, whole = profile.report, seconds or 1
    rows = [("modelled time", microseconds(seconds))]
    rows += [(f"  {name}", microseconds(spent)) for name, spent in profile.times.items()]
    rows += [("device cycles", f"{profile.cycles:,}")] if profile.cycles is not None else []
    rows += [(f"  {name}", f"{cycles:,}") for name, cycles in profile.breakdown.items()]
    yield [printable(f"profile on {profile.target}"), *aligned([*rows, *figures(profile)])]
    if busy := [(f"  {name}", f"{share:.0%}", "#" * round(share * _BAR)) for name, share in profile.busy.items()]:
        yield ["busy", *aligned(busy, [1])]
    if nodes := slowest_nodes(profile, NODES_SHOWN):
        costs = [(f"  {spent / whole:6.1%}", microseconds(spent), node) for node, spent in nodes]
        yield [f"the costliest {len(nodes)} of {len(profile.nodes):,} nodes", *aligned(costs, [1])]
    title, regions = slowest_regions(profile, REGIONS_SHOWN)
    if regions:
        costs = [
            (f"  {each.seconds / whole:6.1%}", duration(each.seconds), "  " * (len(each.labels) - 1) + each.labels[-1])
            for each in regions
        ]
        yield [title, *aligned(costs, [1])]
    lines = [
        (
            f"  {spent / whole:6.1%}",
            duration(spent),
            f"{'  ' * depth}{frame}",
            report.line_text(frame)[:_SOURCE_WIDTH],
        )
        for depth, frame, spent in report.tree(LINES_SHOWN)
    ]
    if lines:
        yield ["the costliest lines, each with what it calls", *aligned(lines, [1])]
    if sentences := [*profile.notes, *report.advice]:
        yield list(map(printable, sentences))


def profile_text(profile: Profile) -> str:
    if profile.seconds is None:
        return f"{profile.target} has no timing model"
    return "\n\n".join(map("\n".join, _sections(profile, profile.seconds)))
