"""Which recordings hear of a launch: those of its thread and task, and those that were open when its thread began."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from kernellang.callsite import Parameters, Result, refuse, user_site

if TYPE_CHECKING:
    from kernellang.recording.recording import Recording


class _Opening(NamedTuple):
    """`older` are the threads that were running already. With `is_everywhere`, it hears them too."""

    thread: threading.Thread
    older: frozenset[threading.Thread]
    is_everywhere: bool


class Listeners(NamedTuple):
    """The recordings in `missing` are open in other threads, and note that they did not hear of this launch."""

    hearing: list[Recording]
    missing: list[Recording]


_open: dict[Recording, _Opening] = {}
_entered: ContextVar[tuple[Recording, ...]] = ContextVar("kernellang recordings", default=())
_tool: ContextVar[tuple[str, str] | None] = ContextVar("kernellang tool", default=None)


def enter(recording: Recording, is_everywhere: bool = False) -> None:
    if recording in _open:
        refuse("bad-option", "this recording is open already", "call kl.record() again for one inside it")
    _open[recording] = _Opening(threading.current_thread(), frozenset(threading.enumerate()), is_everywhere)
    if not is_everywhere:
        _entered.set((*_entered.get(), recording))


def leave(recording: Recording) -> None:
    _open.pop(recording, None)
    _entered.set(tuple(each for each in _entered.get() if each in _open))


def is_anyone_recording() -> bool:
    return bool(_open)


def listeners() -> Listeners:
    """Python does not say who started a thread, so one that has a recording of its own is taken for the main one's."""
    thread, own, found = threading.current_thread(), _entered.get(), Listeners([], [])
    for recording, opening in _open.copy().items():
        if opening.is_everywhere or recording in own:
            found.hearing.append(recording)
        elif thread not in opening.older:
            if not own or opening.thread is threading.main_thread():
                found.hearing.append(recording)
        elif not own and thread is not opening.thread:
            found.missing.append(recording)
    return found


def own_launches(tool: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """The launches of the decorated function are a tool's trials, and no part of the user's run."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def as_tool(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            token = _tool.set((_tool.get() or (tool, str(user_site()))) if _open else None)
            try:
                return function(*args, **kwargs)
            finally:
                _tool.reset(token)

        return as_tool

    return decorate


def current_tool() -> tuple[str, str] | None:
    """The outermost one, and the user's line that called it."""
    return _tool.get()
