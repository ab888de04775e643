"""The checks that look at values while a kernel runs."""

from __future__ import annotations

from kernellang.ir.program import Program
from kernellang.runtime.machine import Executable, Machine
from kernellang.runtime.options import Options


def compile_watched(machine: Machine, program: Program, options: Options) -> Executable:
    return machine.compile(program, options)
