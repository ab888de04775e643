"""The releases, and a way of writing that only some of them take."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kernellang.callsite import refuse

RELEASES = ("0.2", "0.3", "0.4", "0.5", "0.6", "0.7", "0.8")

_VERSION = re.compile(r"(?:nki[ =-]*)?v?(\d+\.\d+)(?:\.\d+(?:[a-z+.-][\w+.-]*)?)?")


def release_named(name: object, given_as: str) -> str:
    """The release that a user means by "0.7", "0.7.0" or a version as pip prints it."""
    match = _VERSION.fullmatch(str(name).strip().lower())
    if match is None or match[1] not in RELEASES:
        advice = f'give a release of NKI, not of the Neuron SDK: "{RELEASES[0]}" to "{RELEASES[-1]}"'
        refuse("bad-option", f"{given_as} is {name!r}", advice)
    return match[1]


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """A name, keyword or form that the releases from `since` to `until`, both included, take.

    `what` is a noun phrase, such as "dma_copy with dst_rmw_op=". `instead` tells the user what to write for the other
    releases. `source` names the page that says so. A spelling is `contested` where AWS's own kernels or pages go
    against that source. It then counts only when a release is chosen.
    """

    what: str
    instead: str
    source: str
    since: str = RELEASES[0]
    until: str | None = None
    contested: bool = False

    @property
    def releases(self) -> tuple[str, ...]:
        return RELEASES[RELEASES.index(self.since) : RELEASES.index(self.until or RELEASES[-1]) + 1]
