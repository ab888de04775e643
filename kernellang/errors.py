"""What a user's mistake looks like: a finding, and the error or warning that carries it."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Severity = Literal["error", "warning"]
LEVELS = ("error", "warn", "off")
Levels = tuple[tuple[str, str], ...]
"""Codes in order, each with one of `LEVELS`."""


class Note(NamedTuple):
    """Another line that takes part in a finding, such as the other side of a race."""

    label: str
    file: str
    line: int


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault. `str()` gives the whole diagnosis, with the source lines.

    `node` is the node of a model at which it arose. `causes` has a finding for each node that cannot be computed.
    `levels` are those that blocks of `kl.options` inside the kernel set for its line.
    """

    code: str
    message: str
    severity: Severity = "error"
    file: str | None = None
    line: int | None = None
    column: int | None = None
    help: str | None = None
    notes: tuple[Note, ...] = ()
    node: str | None = None
    causes: tuple[Finding, ...] = ()
    levels: Levels = field(default=(), repr=False)

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        if self.file is not None:
            lines += excerpt(self.file, self.line, self.column)
        for note in self.notes:
            lines += [f"note: {note.label}", *excerpt(note.file, note.line)]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)


def short_path(file: str) -> str:
    """The path as the user would type it: relative where it lies below the working directory."""
    return file.removeprefix(os.getcwd() + os.sep)


def excerpt(file: str, line: int | None, column: int | None = None) -> list[str]:
    """A position and the text there, as the lines of a diagnosis."""
    position = ":".join(str(part) for part in (short_path(file), line, column) if part is not None)
    linecache.checkcache(file)
    text = linecache.getline(file, line).rstrip() if line else ""
    return [f"  --> {position}", *([f"{line:5} | {text}"] if text else [])]


class _Diagnosis(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__()
        self.carry(finding)

    def carry(self, finding: Finding) -> None:
        self.args = (str(finding),)
        self.finding = finding
        self.code = finding.code
        self.file = finding.file
        self.line = finding.line

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.finding,)


class KernelError(_Diagnosis):
    """A user's mistake. Has `code`, `file` and `line`; its text is the whole diagnosis."""


class KernelTypeError(KernelError, TypeError):
    """A mistake for which NKI documents a `TypeError`."""


class KernelValueError(KernelError, ValueError):
    """A mistake for which NKI documents a `ValueError`."""


class KernelIndexError(KernelError, IndexError):
    """A coordinate outside a grid."""


class KernelAttributeError(KernelError, AttributeError):
    """A grid was asked for what only a tensor has."""


class KernelAssertionError(KernelError, AssertionError):
    """A mistake for which NKI documents an `AssertionError`."""


class KernelWarning(_Diagnosis, UserWarning):
    """Something that runs but is probably not meant. Has the same attributes as `KernelError`."""

    def __init__(self, finding: Finding | str) -> None:
        """pytest-xdist makes a worker's warning anew from its text."""
        if isinstance(finding, str):
            code, _, message = finding.removeprefix("warning[").partition("]: ")
            finding = Finding(code=code, message=message, severity="warning")
        super().__init__(finding)


KernelError.__module__ = KernelWarning.__module__ = "kernellang"


def first_line(problem: BaseException) -> str:
    """What went wrong, short enough to stand inside another message."""
    text = problem.finding.message if isinstance(problem, KernelError) else str(problem)
    return text.strip().partition("\n")[0]
