"""Which line of the user's code an equation of a jaxpr comes from."""

from __future__ import annotations

import functools
import itertools
import os
from typing import Any

import jax
import numpy as np
import scipy

from kernellang.callsite import is_ours
from kernellang.ir.source import Site

LIBRARIES = tuple(os.path.join(os.path.dirname(str(module.__file__)), "") for module in (jax, np, scipy))
_STANDARD_LIBRARY = tuple(
    os.path.join(os.path.dirname(os.__file__), name) for name in ("contextlib.py", "functools.py")
)


@functools.cache
def is_users(file: str) -> bool:
    return not is_ours(file) and not file.startswith(LIBRARIES + _STANDARD_LIBRARY)


def origin(equation: Any) -> tuple[Site | None, str]:
    """The user's line, and the file of the function that it calls."""
    frames = zip(*equation.source_info.traceback.raw_frames(), strict=True) if equation.source_info.traceback else ()
    for (inner, _), frame in itertools.pairwise(frames):
        if is_users(frame[0].co_filename):
            return Site(*frame), os.path.basename(inner.co_filename)
    return None, ""
