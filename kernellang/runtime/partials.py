"""A `functools.partial` in place of a kernel and some of its arguments."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any


def unbound(
    function: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function inside any partials, and all the arguments that it gets when they are called with these."""
    args, kwargs = tuple(args), dict(kwargs or {})
    while isinstance(function, functools.partial):
        function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
    return function, args, kwargs
