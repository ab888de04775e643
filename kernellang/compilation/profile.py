"""`kl.profile`: the modelled cost of a call, on one machine or on several side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, overload

from kernellang.callsite import refuse, user_facing
from kernellang.compilation.compile import compile
from kernellang.compilation.compiled import Compiled
from kernellang.errors import KernelError
from kernellang.profiling.profile import Profile
from kernellang.profiling.side_by_side import Profiles
from kernellang.progress import long_work
from kernellang.runtime.kernel import Kernel, unbound
from kernellang.targets.arrays import kind_of
from kernellang.targets.selection import Target, TargetLike, Targets, as_targets, by_label, every_target
from kernellang.tracing.trees import named_arrays

_Keywords = Mapping[str, Any] | None


@overload
def profile(f: Any, *args: Any, target: TargetLike | None = None, kwargs: _Keywords = None) -> Profile: ...
@overload
def profile(f: Any, *args: Any, targets: Targets, kwargs: _Keywords = None) -> Profiles: ...
@user_facing
def profile(
    f: Any, *args: Any, target: TargetLike | None = None, targets: Targets | None = None, kwargs: _Keywords = None
) -> Profile | Profiles:
    """The modelled cost of one call of what `kl.compile` takes or gives. Nothing runs, so shapes will do.

    On PIM, a matrix that is given as a host array is laid out in every call, and one given as a shape is resident.

    targets: several machines, or "all", to get their profiles side by side and by name. A kernel that asks for more
        cores than a machine has is launched on all that it has, and its profile notes that.
    """
    f, args, kwargs = as_given(f, args, kwargs)
    if targets is None:
        with long_work():
            return _profile_on(target, f, args, kwargs)
    if target is not None:
        refuse("bad-machine", "both target and targets are given", "give one of the two")
    if isinstance(targets, str) and targets.strip().lower() == "all":
        targets = [each for each in every_target() if each.traits.has_timing_model]
    with long_work():
        return _side_by_side(as_targets(targets), f, args, kwargs)


def as_given(f: Any, args: Sequence[Any], kwargs: _Keywords) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A partial gives up its arguments, except around a model's source: there they are weights and constants."""
    inner = unbound(f, args, kwargs)
    return inner if isinstance(inner[0], Kernel | Compiled) else (f, tuple(args), dict(kwargs or {}))


def _profile_on(target: TargetLike | None, f: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Profile:
    if isinstance(f, Compiled):
        return f.for_target(target or f.target).profile(*args, **kwargs)
    return profile_of_call(compile(f, *args, target=target, kwargs=kwargs), args, kwargs)


def profile_of_call(compiled: Compiled, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Profile:
    """For a source that was compiled only to be profiled. A launch writes a kernel's device arrays in place."""
    if compiled.plan is None:
        written = [buffer.name for buffer in compiled.trace.program.arguments if buffer.written]
        compiled = dataclasses.replace(compiled, convention=dataclasses.replace(compiled.convention, donated=written))
    kinds = {kind_of(array) for array in named_arrays((args, kwargs), "").values()}
    return compiled.profile(*args, **kwargs) if compiled.target.device and kinds - {"shape"} else compiled.profile()


def _side_by_side(machines: Sequence[Target], f: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Profiles:
    """A machine's refusal is recorded beside the others' profiles. If all refuse, the first refusal is raised."""
    profiles: dict[str, Profile] = {}
    failures: dict[str, KernelError] = {}
    asked = f.cores if isinstance(f, Kernel) else 1  # a model is planned for each machine
    for label, chosen in by_label(machines).items():
        most = chosen.machine.max_cores
        try:
            result = _profile_on(chosen, f.on_cores(most) if asked > most else f, args, kwargs)
        except KernelError as error:
            failures[label] = error
            continue
        note = f"The kernel asks for {asked} cores, and is launched on the {most} that this machine has."
        profiles[label] = dataclasses.replace(result, target=label, notes=[note] * (asked > most) + result.notes)
    if not profiles:
        raise next(iter(failures.values()))
    return Profiles(profiles, failures)
