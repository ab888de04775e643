"""The modelled cost of one call. No figure here is wall time."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernellang.callsite import refuse
from kernellang.errors import short_path
from kernellang.runtime.files import write_atomically

_LINES_SHOWN = 10


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f} us"


@dataclass(frozen=True, kw_only=True)
class LineCost:
    file: str
    line: int
    cycles: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile:
    """One call with its arguments already on the device. What the target does not model is None.

    `seconds` is device and host together, and `cycles` the device alone. `breakdown` divides those cycles by what
    they were spent on, and `lines` by source line. `busy` is each unit's and link's busy share of them, and `limit`
    names the busiest. `peak_share` is of the matrix units' peak. `load_seconds` and `packed_bytes` are the uploads
    and what the host reorders for them, and `host_only_seconds` the same work on the host: neither is in `seconds`.
    `nodes` divides `seconds` by the nodes of a model.

    On a machine that shares the work with a host, `times` divides `seconds` by what they were spent on. `written_bytes`
    go into the banks in every call, and `gpr_additions` counts the values that the GPR adds. `memory_share` is what the
    resident matrices take of the fullest device. `notes` are in words.
    """

    target: str
    seconds: float | None = None
    cycles: int | None = None
    host_seconds: float | None = None
    joules: float | None = None
    breakdown: dict[str, int] = field(default_factory=dict)
    lines: list[LineCost] = field(default_factory=list)
    busy: dict[str, float] = field(default_factory=dict)
    limit: str | None = None
    peak_share: float | None = None
    load_seconds: float | None = None
    packed_bytes: int | None = None
    host_only_seconds: float | None = None
    nodes: dict[str, float] = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)
    device_multiply_adds: int | None = None
    host_multiply_adds: int | None = None
    written_bytes: int | None = None
    gpr_additions: int | None = None
    memory_share: float | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict()` to a `.json` file."""
        if Path(path).suffix.lower() != ".json":
            refuse("unsupported", f"a profile cannot be saved as {path}", "give a name that ends in .json")
        write_atomically(path, json.dumps(self.to_dict(), indent=2).encode())

    def __str__(self) -> str:
        if self.seconds is None or self.cycles is None:
            return f"{self.target} has no timing model"
        rows = [("modelled time", _microseconds(self.seconds))]
        rows += [(f"  {name}", _microseconds(seconds)) for name, seconds in self.times.items()]
        rows.append(("device cycles", f"{self.cycles:,}"))
        rows += [(f"  {name}", f"{cycles:,}") for name, cycles in self.breakdown.items()]
        if self.peak_share is not None:
            rows.append(("share of peak", f"{self.peak_share:.1%}"))
        if self.limit is not None:
            rows.append(("limited by", f"{self.limit}, busy {self.busy[self.limit]:.0%}"))
        if self.joules is not None:
            rows.append(("energy", f"{self.joules * 1e3:,.3f} mJ"))
        if self.packed_bytes is not None:
            rows.append(("packed by the host", f"{self.packed_bytes:,} bytes"))
        optional: list[tuple[str, Any, Callable[[Any], str]]] = [
            ("on the host alone", self.host_only_seconds, _microseconds),
            ("loading, not included", self.load_seconds, _microseconds),
            ("multiply-adds on the device", self.device_multiply_adds, "{:,}".format),
            ("multiply-adds on the host", self.host_multiply_adds, "{:,}".format),
            ("written to the banks", self.written_bytes, "{:,} bytes".format),
            ("additions in the GPR", self.gpr_additions, "{:,}".format),
            ("share of the banks", self.memory_share, "{:.2%}".format),
        ]
        rows += [(label, text(value)) for label, value, text in optional if value is not None]
        slowest = sorted(self.nodes, key=self.nodes.__getitem__, reverse=True)[:_LINES_SHOWN]
        rows += [(node, _microseconds(self.nodes[node])) for node in slowest]
        costliest = sorted(self.lines, key=lambda cost: -cost.cycles)[:_LINES_SHOWN]
        rows += [(f"{short_path(cost.file)}:{cost.line}", f"{cost.cycles:,} cycles") for cost in costliest]
        width = max(len(label) for label, _ in rows)
        table = (f"{label:{width}}  {value}" for label, value in rows)
        return "\n".join([f"profile on {self.target}", *table, *self.notes])

    __repr__ = __str__
