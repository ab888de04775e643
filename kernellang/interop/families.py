"""The target of a drop-in, which is tied to one family of machines."""

from __future__ import annotations

from operator import attrgetter

from kernellang.callsite import refuse
from kernellang.targets import selection

_IS_MEMBER = {"pim": attrgetter("computes_in_banks"), "spatial": attrgetter("one_stream")}
"""By the name of a family's first machine, the trait that all of its machines have."""


def family_target(family: str, named: selection.TargetLike | None, user: str) -> selection.Target:
    """The named target, else the current one if it is of the family, else the family's own."""
    chosen = selection.target(named)
    if _IS_MEMBER[family](chosen.traits):
        return chosen
    if named is not None:
        refuse("bad-machine", f"{user} cannot run on {chosen.name}", f"name a {family} machine, or use kl.compile")
    return selection.target(family)
