"""How the device's and the controller's loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable

from kernellang.native import Function, njit

widened = cast(Callable[[Any], int], np.int64)
"""An instruction's field as a signed 64-bit integer. In compiled code, `int` would leave it narrow and unsigned."""


def compiled(function: Function) -> Function:
    """Compiles a loop that allocates nothing: counting references to its arrays would take longer than its work."""
    return njit(error_model="numpy", _nrt=False)(function)


def inner(function: Function) -> Function:
    """A part of a compiled loop. It gets no entry from Python and no cache of its own, which are slow to build."""
    return cast(Function, register_jitable(error_model="numpy", _nrt=False)(function))
