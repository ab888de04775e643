"""`kl.profile(..., targets=...)`: the same subject on each of several machines."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from kernellang.callsite import refuse
from kernellang.errors import KernelError
from kernellang.profiling.side_by_side import Profiles
from kernellang.runtime.plugins import plugin_names
from kernellang.runtime.profile import Profile
from kernellang.runtime.targets import Target, TargetLike, target
from kernellang.tracing.kernel import Kernel


def on_each_machine(
    f: Any, targets: Iterable[TargetLike] | TargetLike, profile: Callable[[Any, Target], Profile]
) -> Profiles:
    """A machine's refusal is recorded beside the others' profiles. If all refuse, the first refusal is raised."""
    profiles: dict[str, Profile] = {}
    failures: dict[str, KernelError] = {}
    for chosen in _machines(targets):
        name, most = chosen.name, chosen.machine.max_cores
        while name in profiles or name in failures:  # machine files of one name, in two folders
            name += "'"
        subject, asked = _clamped(f, most)
        try:
            result = profile(subject, chosen)
        except KernelError as error:
            failures[name] = error
            continue
        note = f"The kernel asks for {asked} cores, and is launched on the {most} that this machine has."
        profiles[name] = dataclasses.replace(result, target=name, notes=[note] * (asked > most) + result.notes)
    if not profiles:
        raise next(iter(failures.values()))
    return Profiles(profiles, failures)


def _machines(targets: Iterable[TargetLike] | TargetLike) -> list[Target]:
    if isinstance(targets, str) and targets.strip().lower() == "all":
        every = map(target, plugin_names("kernellang.targets"))
        return [each for each in every if each.device is not None or hasattr(each.machine, "profile")]
    is_one = isinstance(targets, str | os.PathLike) or not isinstance(targets, Iterable)
    listed: Any = [targets] if is_one else targets
    if chosen := list(dict.fromkeys(map(target, listed))):
        return chosen
    refuse("bad-machine", "targets is empty", 'name at least one, or give "all"')


def _clamped(f: Any, most: int) -> tuple[Any, int]:
    """A kernel on no more than so many cores, and the number that it asked for. A model is planned for each machine."""
    if isinstance(f, functools.partial):
        inner, asked = _clamped(f.func, most)
        return functools.partial(inner, *f.args, **f.keywords) if asked > most else f, asked
    if isinstance(f, Kernel) and f.grid is not None:
        return f[min(f.grid, most)], f.grid
    return f, 1
