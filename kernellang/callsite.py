"""Finding the user's line on the Python stack."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import NoReturn, ParamSpec, TypeVar

from kernellang.errors import KernelError, Note
from kernellang.ir.source import Site

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_ROOT = os.path.dirname(os.path.dirname(__file__))
_PACKAGES = tuple(os.path.join(_ROOT, package, "") for package in ("kernellang", "lowering", "backends"))
# The kernels of the commands (the demo, the examples of `explain`) count as a user's.
_COMMANDS = os.path.join(_ROOT, "kernellang", "cli", "")


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGES) and not file.startswith(_COMMANDS)


class Sites:
    """One `Site` object for each distinct call stack below the frame `root`, which counts as the site `outer`."""

    def __init__(self) -> None:
        self.root: FrameType | None = None
        self.outer: Site | None = None
        self._known: dict[tuple[int, int, Site | None], Site] = {}

    def at(self, frame: FrameType | None) -> Site | None:
        if frame is self.root or frame is None:
            return self.outer
        parent = frame.f_back
        caller = self.outer if parent is self.root else self.at(parent)
        code = frame.f_code
        key = (id(code), frame.f_lasti, caller)
        site = self._known.get(key)
        if site is None:
            if is_ours(code.co_filename) or "__tracebackhide__" in frame.f_globals:  # as in pytest
                return caller
            site = self._known[key] = Site(code, frame.f_lasti, caller)
        return site


def user_site() -> Site:
    """The innermost call on the stack that is not in our own code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (is_ours(frame.f_code.co_filename) or _is_go_between(frame)):
        frame = frame.f_back
    return Site(frame.f_code, frame.f_lasti)


def _is_go_between(frame: FrameType) -> bool:
    """Whether the frame only passes the user's call on, as `import` and `jax.jit` do."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("importlib", "_frozen_importlib", "contextlib", "jax", "torch")


def refuse(code: str, message: str, help: str | None = None, *notes: Note) -> NoReturn:
    """Raises an error at the user's line. Inside a kernel, use the builder's `fail`, which also names the callers."""
    raise KernelError(user_site().finding(code, message, help, *notes))


def user_facing(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An error leaves the decorated function with none of our frames, and with the caller's line if it had none."""

    @functools.wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except KernelError as error:
            if error.file is None:
                site = user_site()
                error.carry(dataclasses.replace(error.finding, file=site.file, line=site.line))
            _drop_our_frames(error)
            raise  # a bare raise adds no frame

    return guarded


def _drop_our_frames(error: KernelError) -> None:
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if not is_ours(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = trimmed
