"""Findings over a finished trace."""

from __future__ import annotations

from collections.abc import Callable

from kernellang.errors import Finding
from kernellang.ir.program import Program
from kernellang.runtime.machine import Rules
from kernellang.runtime.options import Options

_CHECKS: tuple[Callable[[Program, Rules, Options], list[Finding]], ...] = ()


def find_faults(program: Program, rules: Rules, options: Options) -> list[Finding]:
    """What the checks find, each with its own severity. A check whose codes are all off is not run."""
    return [finding for check in _CHECKS for finding in check(program, rules, options)]
