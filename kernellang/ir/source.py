"""Positions in the user's source. They are kept as code object and offset, and become lines only on demand."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from kernellang.errors import Finding, Note, Severity, short_path


@dataclass(slots=True, eq=False)
class Site:
    """A call in the user's code. `caller` leads out through helper functions to the kernel's own body."""

    code: CodeType
    offset: int
    caller: Site | None = None

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return next(lines, None) or self.code.co_firstlineno

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"

    def stack(self) -> Iterator[Site]:
        """This site, then its callers."""
        site: Site | None = self
        while site is not None:
            yield site
            site = site.caller

    def variable(self) -> str | None:
        """The variable that the call's result is assigned to, followed out through `return`."""
        for site in self.stack():
            later = (step for step in dis.get_instructions(site.code) if step.offset > site.offset)
            # In Python 3.11 a call can be under way at its PRECALL, one step before the CALL itself.
            following = next(itertools.dropwhile(lambda step: step.opname in ("CALL", "EXTENDED_ARG"), later), None)
            if following and following.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_NAME")):
                return str(following.argval[0] if isinstance(following.argval, tuple) else following.argval)
            if following is None or following.opname != "RETURN_VALUE":
                break
        return None

    def note(self, label: str) -> Note:
        return Note(label, self.file, self.line)

    def finding(
        self, code: str, message: str, help: str | None = None, *notes: Note, severity: Severity = "error"
    ) -> Finding:
        """A finding at this site. Its notes end with the calls that led here."""
        callers = (site.note(f"called from {site.code.co_name}") for site in itertools.islice(self.stack(), 1, None))
        return Finding(
            code=code,
            message=message,
            severity=severity,
            file=self.file,
            line=self.line,
            help=help,
            notes=(*notes, *dict.fromkeys(callers)),
        )
