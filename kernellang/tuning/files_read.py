"""The files that a point of a sweep reads for itself, so that its row is not kept once one of them has changed."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from kernellang.callsite import is_ours

FilesRead = dict[str, list[int] | None]
"""By path, the size and the date of each when it was first opened, or None if it did not exist."""

_recording: contextvars.ContextVar[FilesRead | None] = contextvars.ContextVar("files_read", default=None)
_INSTALLED = ("/proc/", "/sys/", "/dev/", sysconfig.get_path("stdlib"), *site.getsitepackages())
_CODE = (".py", ".pyc", ".nbi", ".nbc")  # the fingerprint covers code, and the others are its caches


@contextlib.contextmanager
def recording_reads() -> Iterator[FilesRead]:
    _listen()
    files: FilesRead = {}
    token = _recording.set(files)
    try:
        yield files
    finally:
        _recording.reset(token)


def are_unchanged(files: FilesRead) -> bool:
    return all(_state(path) == state for path, state in files.items())


@functools.cache
def _listen() -> None:
    """Once for a process, since an audit hook cannot be removed."""
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (files := _recording.get()) is not None:
        name, _, flags = arguments
        if not isinstance(name, int) and not flags & (os.O_WRONLY | os.O_CREAT):
            path = os.path.abspath(os.fsdecode(name))
            if path not in files and _is_data(path):
                files[path] = _state(path)


def _is_data(path: str) -> bool:
    is_code = path.endswith(_CODE) or is_ours(path) or path in map(os.path.abspath, sys.path)
    return not (is_code or path.startswith(_INSTALLED) or os.path.isdir(path))


def _state(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
