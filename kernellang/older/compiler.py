"""`neuronxcc.nki.compiler`: direct allocation, and directives to a compiler that kernellang does not have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from kernellang.older.kernel import as_older_kernel
from kernellang.older.placement import psum, sbuf


def skip_middle_end_transformations(func: Any = None, **kwargs: Any) -> Any:
    """The kernel, timed without the rewrites of the older compiler's middle end. Its values stay the same."""
    return skip_middle_end_transformations if func is None else as_older_kernel(func).changed(has_middle_end=False)


def enable_stack_allocator(func: Any = None, log_level: int = 50, **kwargs: Any) -> Any:
    """The kernel as it is."""
    return enable_stack_allocator if func is None else as_older_kernel(func)


def force_auto_alloc(func: Any = None) -> Any:
    """The kernel, with the addresses that its allocators give ignored."""
    return force_auto_alloc if func is None else as_older_kernel(func).changed(places_tiles=False)


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    """Changes nothing, since kernellang keeps program order."""
    yield


@contextlib.contextmanager
def allocation_scope() -> Iterator[None]:
    """Changes nothing, since a tile lives from its first use to its last."""
    yield


def multi_buffer(factor: int = 2) -> contextlib.AbstractContextManager[None]:
    """For `directives=` of a loop. Changes nothing, since each pass has tiles of its own."""
    return contextlib.nullcontext()


__all__ = [
    "allocation_scope",
    "enable_stack_allocator",
    "force_auto_alloc",
    "multi_buffer",
    "no_reorder",
    "psum",
    "sbuf",
    "skip_middle_end_transformations",
]
