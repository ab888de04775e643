"""Pauses Python's garbage collector while a trace is made or lowered."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A trace makes millions of objects and no garbage, and the collector would walk them again and again."""
    enabled = gc.isenabled()
    if enabled:  # else another thread may just have turned it back on, and nothing would do so again
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
