"""`kl.options`: how kernels are traced and checked, set from outside the kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from kernellang.callsite import refuse, user_facing
from kernellang.codes import CODES, ON_REQUEST
from kernellang.errors import Finding, KernelError, KernelWarning
from kernellang.ir.program import MAX_INSTRUCTIONS
from kernellang.releases.spelling import release_named

_LEVELS = ("error", "warn", "off")


class Options(NamedTuple):
    eager: bool = False
    checks: tuple[tuple[str, str], ...] = ()
    max_instructions: int = MAX_INSTRUCTIONS
    max_trips: int = 100_000
    zero_tiles: bool = False
    nki: str | None = None

    def level(self, code: str) -> str | None:
        """What the user chose for a code; None leaves each finding its own severity."""
        return dict(self.checks).get(code, "off" if code in ON_REQUEST else None)

    def judge(self, finding: Finding) -> Finding | None:
        """The finding with the severity that the user chose, or None if they silenced it."""
        level = self.level(finding.code)
        if level is None:
            return finding
        if level == "off":
            return None
        return dataclasses.replace(finding, severity="error" if level == "error" else "warning")

    def report(self, finding: Finding) -> None:
        """Raises, warns or stays silent, as the user chose."""
        if judged := self.judge(finding):
            announce(judged)


def announce(finding: Finding) -> None:
    if finding.severity == "error":
        raise KernelError(finding)
    warnings.warn_explicit(KernelWarning(finding), KernelWarning, finding.file or "<kernel>", finding.line or 0)


_entered: ContextVar[tuple[Options, ...]] = ContextVar("kernellang options", default=(Options(),))


def current_options() -> Options:
    return _entered.get()[-1]


@dataclasses.dataclass(frozen=True)
class _Scope(contextlib.ContextDecorator):
    """Like a target, it can be entered again, and from several threads."""

    changes: dict[str, Any]
    levels: dict[str, str]

    def __enter__(self) -> None:
        outer = current_options()
        checks = tuple(sorted((dict(outer.checks) | self.levels).items()))
        _entered.set((*_entered.get(), outer._replace(checks=checks, **self.changes)))

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


def require_code(code: str) -> None:
    if code not in CODES:
        close = difflib.get_close_matches(str(code), CODES, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "`kernellang explain` lists the codes"
        refuse("bad-option", f"there is no code {code!r}", hint)


@user_facing
def options(
    *,
    eager: bool | None = None,
    nan: bool | None = None,
    checks: Mapping[str, str] | None = None,
    max_instructions: int | None = None,
    max_trips: int | None = None,
    zero_tiles: bool | None = None,
    nki: str | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Changes the options inside a `with` block, for this thread and task. What is left out stays as it was.

    eager: trace on every launch, with real values in `print(tile)`, `np.asarray(tile)` and a debugger.
    nan: stop at the first instruction that makes a NaN or an infinity.
    checks: "error", "warn" or "off" by code. A fault after which the kernel cannot go on stays an error.
    max_instructions: the size of the largest trace, over all cores.
    max_trips: the most passes of a device loop whose length is known only at run time.
    zero_tiles: new tiles start as zeros, for a kernel that relies on never-written data holding no NaN.
    nki: a release of NKI, such as "0.7". What it refuses is an `nki-release` error.
    """
    levels = {} if nan is None else {"nan": "error" if nan else "off"}
    if not isinstance(checks, Mapping | None):
        refuse("bad-option", f"checks is {checks!r}", 'give a level for each code, as in checks={"race": "warn"}')
    for code, level in (checks or {}).items():
        require_code(code)
        if level not in _LEVELS:
            refuse("bad-option", f"checks[{code!r}] is {level!r}", 'choose "error", "warn" or "off"')
        levels[code] = level
    flags, limits = (
        {"eager": eager, "zero_tiles": zero_tiles},
        {"max_instructions": max_instructions, "max_trips": max_trips},
    )
    for name, limit in limits.items():
        if limit is not None and (type(limit) is not int or limit < 1):
            refuse("bad-option", f"{name} is {limit!r}", "give a positive integer")
    changes: dict[str, Any] = {name: bool(flag) for name, flag in flags.items() if flag is not None}
    if nki is not None:
        changes["nki"] = release_named(nki, "nki")
    return _Scope(changes | {name: limit for name, limit in limits.items() if limit is not None}, levels)
