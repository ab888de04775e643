"""The target of a drop-in, which is tied to one family of machines."""

from __future__ import annotations

from kernellang.callsite import refuse
from kernellang.targets import selection


def family_target(family: str, named: selection.TargetLike | None, user: str) -> selection.Target:
    """The named target, else the current one if it is of the family, else the family's own."""
    chosen = selection.target(named)
    if chosen.base.startswith(family):
        return chosen
    if named is not None:
        refuse("bad-machine", f"{user} cannot run on {chosen.name}", f"name a {family} machine, or use kl.compile")
    return selection.target(family)
