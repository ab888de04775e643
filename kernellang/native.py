"""How the machines' loops are compiled: with numba, and through its cache on disk wherever that can be written."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """A cache only saves time, so a full disk or another user's files must not stop a run."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, code: Any) -> None:
        try:
            super().save_overload(signature, code)
        except OSError:
            # numba writes the index first, which may now name a file that holds an older version's code.
            with contextlib.suppress(OSError):
                self.flush()


def njit(signature: Any = None, **options: Any) -> Callable[[Function], Function]:
    """Like `numba.njit` with `cache=True`, which fails in a read-only install and on a full disk."""

    def decorate(function: Function) -> Function:
        dispatcher = numba.njit(**options)(function)
        with contextlib.suppress(RuntimeError):  # numba found no folder that it can write
            dispatcher._cache = _OptionalCache(function)
        if signature is not None and not numba.config.DISABLE_JIT:
            dispatcher.compile(signature)
            dispatcher.disable_compile()
        return cast(Function, dispatcher)

    return decorate
