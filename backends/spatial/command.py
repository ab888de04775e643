"""What `kernellang emulate` does with a `.vsm` file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.spatial.assembly.parser import parse_file
from backends.spatial.chip import load_chip
from backends.spatial.emulator import Emulator, Executable, load
from backends.spatial.faults import InstructionSite, finding_at
from kernellang.errors import Finding, KernelError


def _undervoltage(executable: Executable) -> list[Finding]:
    timing = executable.timing
    if not timing.undervolted:
        return []
    site = InstructionSite(timing.undervolted[0], executable.program[timing.undervolted[0]])
    message = (
        f"the modelled supply falls below its minimum of {executable.chip.minimum_volts} V at {site}, and reaches "
        f"{timing.lowest_volts:.3f} V (instructions affected: {len(timing.undervolted)})"
    )
    advice = "ramp the load up with idle or lighter steps, or lower clock_mhz; the power constants are assumed"
    return [replace(finding_at(site, "undervoltage", message, help=advice), severity="warning")]


def emulate(
    path: Path, target: str | None, overrides: Mapping[str, Any], lenient: bool
) -> tuple[list[str], dict[str, Any], list[Finding]]:
    """The dump lines, the report for `--json`, and the warnings."""
    chip = load_chip(target or "spatial", **overrides)
    program = parse_file(path, chip)
    if not program:
        raise KernelError(Finding(code="bad-file", message="the file holds no instruction", file=str(path)))
    executable = load(program, chip, lenient)
    dumps = Emulator(chip).run(executable)
    report = executable.timing.summary()
    origins = (executable.program[position].origin for position in report.pop("undervolted"))
    report["undervolted_lines"] = [origin.line for origin in origins if origin]
    return dumps, {**report, "dumps": dumps}, executable.warnings + _undervoltage(executable)
