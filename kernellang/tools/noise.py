"""How much of a result's error rounding explains, measured by running again on slightly moved arguments.

A sum's error follows the size of its terms. After `tanh`, the result no longer shows how large those were.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

import numpy as np

from kernellang.errors import KernelError
from kernellang.runtime.arrays import Array
from kernellang.tools.tolerance import is_float

COARSE = 1e-2
"""Noise is measured only for results whose default `rtol` is at least this, as after products in bfloat16."""
_STEP = 2.0**-7  # at most one unit in the last place of bfloat16


def measure_noise(
    run: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    arguments: Mapping[str, Array],
    results: Mapping[str, Array],
) -> dict[str, float]:
    """For each float among the `results` that `run` gave for `arguments`, the furthest that an element moves."""
    random = np.random.default_rng(0)

    def moved(array: Array) -> Array:
        if not is_float(array):
            return array.copy()
        shrunk = array * (1 - _STEP * random.random(array.shape, np.float32))
        return np.asarray(shrunk, array.dtype)

    try:
        with warnings.catch_warnings(action="ignore"):
            again = run({name: moved(array) for name, array in arguments.items()})
    except KernelError:  # a float may have to be exact, as a scale that is compiled in
        return {}
    with np.errstate(invalid="ignore"):
        moves = {
            name: abs(again[name].astype(float) - old.astype(float)) for name, old in results.items() if is_float(old)
        }
    return {name: float(np.max(each, initial=0, where=np.isfinite(each))) for name, each in moves.items()}
