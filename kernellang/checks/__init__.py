"""The static checks of a finished trace: races, definedness and capacity."""

from __future__ import annotations

from kernellang.checks.capacity import find_overflows
from kernellang.checks.definedness.propagation import follow
from kernellang.checks.definedness.unwritten import find_unwritten
from kernellang.checks.races.detection import find_races
from kernellang.errors import Finding
from kernellang.ir.program import Program
from kernellang.targets.machine import Rules
from kernellang.targets.options import Options


def find_faults(program: Program, rules: Rules, options: Options) -> list[Finding]:
    """What the checks find, each with its own severity. A check whose codes are all off is not run."""
    races = find_races(program) if options.wants(program, "race") else []
    races = [(buffer, finding) for buffer, finding in races if options.judge(finding)]
    findings = [finding for _, finding in races]
    if options.wants(program, "uninitialized-read", "unwritten-output"):
        flow = follow(program, options)
        findings += find_unwritten(program, {buffer for buffer, finding in races if finding.code == "race"}, flow)
        findings += flow.skipped
    if options.wants(program, "capacity"):
        findings += find_overflows(program, rules, options)
    return findings
