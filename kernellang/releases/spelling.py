"""The releases, and a way of writing that only some of them take."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kernellang.callsite import refuse

RELEASES = ("0.2", "0.3", "0.4", "0.5", "0.6", "0.7", "0.8")

_BOTH_FRONT_ENDS = "0.7"
_VERSION = re.compile(r"(?:nki[ =-]*)?v?(\d+\.\d+)(?:\.\d+(?:[a-z+.-][\w+.-]*)?)?")


def release_named(name: object, given_as: str) -> str:
    """The release that a user means by "0.7", "0.7.0" or a version as pip prints it."""
    match = _VERSION.fullmatch(str(name).strip().lower())
    if match is None or match[1] not in RELEASES:
        advice = f'give a release of NKI, not of the Neuron SDK: "{RELEASES[0]}" to "{RELEASES[-1]}"'
        refuse("bad-option", f"{given_as} is {name!r}", advice)
    return match[1]


def parses(release: str, parser_chosen: bool = False) -> bool:
    """Whether the release reads a kernel with its parser of a Python subset. In 0.7 the user can choose that."""
    return RELEASES.index(release) < RELEASES.index(_BOTH_FRONT_ENDS) + parser_chosen


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """A name, keyword or form that the releases from `since` to `until`, both included, take. With no `since`, none do.

    `what` is a noun phrase, such as "dma_copy with dst_rmw_op=". `instead` tells the user what to write for the other
    releases. `source` names the page that says so. A spelling is `contested` where AWS's own kernels or pages go
    against that source. It then counts only when a release is chosen. `front_end` names the only one that has it.
    """

    what: str
    instead: str
    source: str
    since: str | None = RELEASES[0]
    until: str | None = None
    contested: bool = False
    front_end: Literal["parser", "tracer"] | None = None

    def releases(self, parser_chosen: bool = False) -> tuple[str, ...]:
        if self.since is None:
            return ()
        taking = set(RELEASES[RELEASES.index(self.since) : RELEASES.index(self.until or RELEASES[-1]) + 1])
        if parser_chosen and self.front_end:
            taking = taking | {_BOTH_FRONT_ENDS} if self.front_end == "parser" else taking - {_BOTH_FRONT_ENDS}
        return tuple(release for release in RELEASES if release in taking)


def span(releases: Sequence[str]) -> str:
    """Consecutive releases in words, such as "0.3 to 0.6"."""
    if len(releases) < 2:
        return f"{releases[0]} only" if releases else "no release"
    return f"{releases[0]} and later" if releases[-1] == RELEASES[-1] else f"{releases[0]} to {releases[-1]}"
