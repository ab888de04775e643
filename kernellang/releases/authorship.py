"""Whose spelling a call is. Only the user's counts: not that of kernellang's own functions, nor of its library."""

from __future__ import annotations

import functools
import sys
from types import FrameType

from kernellang.callsite import is_library, is_ours

PUBLIC_CODE: set[int] = set()
"""The ids of the code of the language's public functions and methods."""


@functools.cache
def is_judged(file: str) -> bool:
    return not (is_ours(file) or is_library(file))


def is_inner_call(root: FrameType | None) -> bool:
    """Whether the running function of the language was called by another one, or by the library."""
    frame: FrameType | None = sys._getframe(1)
    public = 0
    while frame is not None and frame is not root:
        if not is_ours(file := frame.f_code.co_filename):
            return public > 1 or not is_judged(file)
        public += id(frame.f_code) in PUBLIC_CODE
        frame = frame.f_back
    return False
