"""`kl.options`: how kernels are traced and checked, for a whole launch or for a block of a kernel's lines."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from kernellang.callsite import Parameters, Result, Sites, refuse, user_facing
from kernellang.codes import CODES, OF_A_WHOLE_RUN, ON_REQUEST
from kernellang.errors import LEVELS, Finding, KernelError, KernelWarning, Levels
from kernellang.ir.functions import stored_ops
from kernellang.ir.program import MAX_INSTRUCTIONS, Program
from kernellang.ir.source import Site
from kernellang.releases.spelling import release_named

RELEASE_VARIABLE = "KERNELLANG_NKI"
OPTIONS_VARIABLE = "KERNELLANG_OPTIONS"


class Options(NamedTuple):
    """`muted` is for the runs that a check makes: these levels count as "off", whoever set them."""

    eager: bool = False
    checks: Levels = ()
    max_instructions: int = MAX_INSTRUCTIONS
    max_trips: int = 100_000
    zero_tiles: bool = False
    nki: str | None = None
    muted: tuple[str | None, ...] = ()

    def level(self, code: str, at: Site | Finding | None = None) -> str | None:
        """What the user chose for a code, at that line if one is given. None leaves each finding its own severity."""
        chosen = dict(self.checks if at is None else self.checks + at.levels)
        level = chosen.get(code, "off" if code in ON_REQUEST else None)
        return "off" if level in self.muted else level

    def strictness(self, code: str, at: Site | Finding) -> int:
        """From 0 for "off" to 3 for "error". A check that has to choose among faults takes the strictest."""
        return ("off", "warn", None, "error").index(self.level(code, at))

    def wants(self, program: Program, *codes: str) -> bool:
        """Whether one of these checks is on anywhere in the program."""
        if any(self.level(code) != "off" for code in codes):
            return True
        return any(self.level(code, site) != "off" for site in sites_in_blocks(program) for code in codes)

    def judge(self, finding: Finding) -> Finding | None:
        """The finding with the severity that the user chose, or None if they silenced it."""
        level = self.level(finding.code, finding)
        if level is None:
            return finding
        if level == "off":
            return None
        return dataclasses.replace(finding, severity="error" if level == "error" else "warning")

    def report(self, finding: Finding) -> None:
        """Raises, warns or stays silent, as the user chose."""
        if judged := self.judge(finding):
            announce(judged)


def sites_in_blocks(program: Program) -> set[Site]:
    """Those of its instructions and results that stand in a block of `kl.options`."""
    sites = {op.instruction.site for op in stored_ops(program.schedule)} | {each.site for each in program.outputs}
    return {site for site in sites if site.levels}


def announce(finding: Finding) -> None:
    if finding.severity == "error":
        raise KernelError(finding)
    warnings.warn_explicit(KernelWarning(finding), KernelWarning, finding.file or "<kernel>", finding.line or 0)


_entered: ContextVar[tuple[Options, ...]] = ContextVar("kernellang options", default=())


def current_options() -> Options:
    if entered := _entered.get():
        return entered[-1]
    return _defaults(os.environ.get(RELEASE_VARIABLE), os.environ.get(OPTIONS_VARIABLE, ""))


@functools.cache
def _defaults(release: str | None, listed: str) -> Options:
    """`listed` is such as "eager,nan=error,race=warn". Of two levels for one code, the later holds."""
    words = [word.strip() for word in listed.split(",") if word.strip()]
    levels = dict(_code_and_level(word, OPTIONS_VARIABLE) for word in words if word != "eager")
    chosen = release_named(release, RELEASE_VARIABLE) if release else None
    return Options(eager="eager" in words, checks=_merged((), levels), nki=chosen)


def _code_and_level(text: str, source: str) -> tuple[str, str]:
    code, _, level = (part.strip() for part in text.partition("="))
    if level not in LEVELS:
        refuse("bad-option", f"{source} has {text!r}", "give CODE=LEVEL, where the level is error, warn or off")
    require_code(code)
    return code, level


def follow_flags(checks: Iterable[str], nan: bool, eager: bool, flag: str) -> None:
    """As `follow_release`, for other options. Each of `checks` is a CODE=LEVEL that came with `flag`."""
    levels = ["=".join(_code_and_level(each, flag)) for text in checks for each in text.split(",")]
    if words := ["eager"] * eager + ["nan=error"] * nan + levels:
        os.environ[OPTIONS_VARIABLE] = ",".join(filter(None, [os.environ.get(OPTIONS_VARIABLE), *words]))


def follow_release(name: str, flag: str) -> None:
    """Chooses a release for every thread of this process, and for the processes that it starts."""
    os.environ[RELEASE_VARIABLE] = release_named(name, flag)


_traced: ContextVar[tuple[Sites, Options] | None] = ContextVar("kernellang traced lines", default=None)


@contextlib.contextmanager
def blocks_on(sites: Sites, launched_with: Options) -> Iterator[None]:
    """While a kernel's Python runs, `kl.options` marks its sites."""
    token = _traced.set((sites, launched_with))
    try:
        yield
    finally:
        _traced.reset(token)


def _merged(outer: Levels, levels: dict[str, str]) -> Levels:
    return tuple(sorted((dict(outer) | levels).items()))


@dataclasses.dataclass(frozen=True)
class _OptionsBlock:
    """Like a target, it can be entered again, and from several threads. It also decorates a function."""

    changes: dict[str, Any]
    levels: dict[str, str]

    @user_facing
    def __enter__(self) -> None:
        if (traced := _traced.get()) is None:
            outer = current_options()
            _entered.set((*_entered.get(), outer._replace(checks=_merged(outer.checks, self.levels), **self.changes)))
            return
        sites, launched_with = traced
        for_launch = [name for name, value in self.changes.items() if getattr(launched_with, name) != value]
        for_launch += [f"the check {code!r}" for code in self.levels if code in OF_A_WHOLE_RUN]
        if for_launch:
            advice = "put this kl.options around the call of the kernel; inside, it takes checks= and nan="
            refuse("bad-option", f"{for_launch[0]} holds for a whole launch, and cannot change inside a kernel", advice)
        sites.enter_block(_merged(sites.levels, self.levels))

    def __exit__(self, *exception: object) -> None:
        if (traced := _traced.get()) is None:
            _entered.set(_entered.get()[:-1])
        else:
            traced[0].leave_block()

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def in_block(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with self:
                return function(*args, **kwargs)

        return in_block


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
) -> _OptionsBlock:
    """Changes the options inside a `with` block, for this thread and task. What is left out stays as it was.

    Inside a kernel, or as the decorator of a helper, it takes `checks` and `nan`, which then hold for those lines.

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
        if level not in LEVELS:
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
    return _OptionsBlock(changes | {name: limit for name, limit in limits.items() if limit is not None}, levels)
