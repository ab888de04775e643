"""Clocks and sources of random numbers, whose state no snapshot shows."""

from __future__ import annotations

import types
from typing import Any

# What these give can differ from call to call, though nothing within reach has changed.
UNSEEN = ("numpy.random", "random", "_random", "secrets", "time", "datetime", "uuid", "scipy.stats")


def is_unseen(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.startswith(UNSEEN) and value.__name__.partition(".")[0] in ("numpy", "scipy", *UNSEEN)
    is_routine = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
    has_own = is_routine or type(value).__name__ == "cython_function_or_method"
    module = getattr(value if has_own else type(value), "__module__", None)
    return f"{module}.".startswith(tuple(f"{each}." for each in UNSEEN))
