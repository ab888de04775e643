"""Findings about instructions."""

from __future__ import annotations

from typing import NamedTuple

from backends.spatial.instructions import Instruction
from backends.spatial.printer import format_instruction
from kernellang.errors import Finding, Note


class RuleError(Exception):
    """A broken rule, raised by code that does not know the line. `part` is the operand at fault, if one is."""

    def __init__(self, code: str, message: str, part: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.part = part


class InstructionSite(NamedTuple):
    """An instruction and its position in the program."""

    position: int
    instruction: Instruction

    def __str__(self) -> str:
        origin = self.instruction.origin
        where = f"line {origin.line}" if origin else f"instruction {self.position}"
        return f"`{format_instruction(self.instruction)}` ({where})"


def finding_at(
    site: InstructionSite, code: str, message: str, earlier: InstructionSite | None = None, help: str | None = None
) -> Finding:
    origin = site.instruction.origin
    other = earlier.instruction.origin if earlier else None
    return Finding(
        code=code,
        message=message,
        file=origin.file if origin else None,
        line=origin.line if origin else None,
        help=help,
        notes=(Note("the earlier instruction", other.file, other.line),) if other else (),
    )
