"""Tells the open recordings of a launch. A launch that cannot be profiled still runs, and they note why."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence

from kernellang.callsite import user_site
from kernellang.errors import KernelError
from kernellang.ir.functions import stored_ops
from kernellang.ir.ops import BRANCH
from kernellang.ir.program import Program
from kernellang.recording import scope
from kernellang.recording.recording import UNROLLED, Omission, ProfiledCall, Recording
from kernellang.runtime.timing.calls import CallTimer, RankCall
from kernellang.targets import arrays
from kernellang.targets.selection import Target

_CONTROL = frozenset({BRANCH, "nl.fori_loop", "nl.while_loop", "nl.dynamic_range"})


@contextlib.contextmanager
def recorded(
    name: str, target: Target, calls: Sequence[RankCall], key: Hashable, timer: Callable[[], CallTimer]
) -> Iterator[None]:
    """Around a run. The profile is made first, since the run may overwrite what steers it. Equal keys share a timer."""
    (hearing, missing), place = scope.listeners(), str(user_site())
    if tool := scope.current_tool():
        for recording in hearing:
            if (
                omission := Omission(*tool, "the launches that it makes are its own trials")
            ) not in recording.omissions:
                recording.omit(omission)
        yield
        return
    for recording in missing:
        recording.omit(Omission(name, place, "it ran in a thread that is older than the recording"))
    outcome = _outcome(hearing[0], name, target, calls, key, timer) if hearing else ""
    try:
        yield
    except BaseException as error:
        outcome = (
            f"it stopped with {f'error[{error.code}]' if isinstance(error, KernelError) else type(error).__name__}"
        )
        raise
    finally:
        for recording in hearing:
            if isinstance(outcome, str):
                recording.omit(Omission(name, place, outcome))
            else:
                recording.add(outcome, place)


def _outcome(
    memory: Recording,
    name: str,
    target: Target,
    calls: Sequence[RankCall],
    key: Hashable,
    make_timer: Callable[[], CallTimer],
) -> ProfiledCall | str:
    """The profile, or why there is none."""
    if any(arrays.kind_of(array) == "tracer" for call in calls for array in call.given):
        return "under jax.jit, grad or vmap it runs later, as JAX code"
    if not target.traits.has_timing_model:
        return f"{target.name} has no timing model"
    timer = memory.remembered((key, target.name), make_timer)
    try:
        cost, make = timer.plan(calls)
    except KernelError as error:
        return _refusal(error)

    def profiled() -> ProfiledCall | str:
        try:
            profile = make()
        except KernelError as error:
            return _refusal(error)
        if timer.is_eager and any(op.instruction.name in _CONTROL for op in stored_ops(timer.programs[0].schedule)):
            profile = dataclasses.replace(profile, notes=[*profile.notes, UNROLLED])
        return ProfiledCall(_label(name, timer.programs), _arguments(timer.programs[0], calls[0]), profile)

    return profiled() if cost is None else memory.remembered((timer, cost), profiled)


def _refusal(error: KernelError) -> str:
    return f"its profile fails with error[{error.code}]: {error.finding.message}"


def _label(name: str, programs: Sequence[Program]) -> str:
    cores, ranks = len(programs[0].cores), len(programs)
    return name + f"[{cores}]" * (cores > 1) + f" on {ranks} ranks" * (ranks > 1)


def _arguments(program: Program, call: RankCall) -> str:
    given = (buffer for buffer, array in zip(program.arguments, call.given, strict=True) if array is not None)
    return ", ".join(f"{buffer.dtype}[{'x'.join(map(str, buffer.user_shape))}]" for buffer in given)
