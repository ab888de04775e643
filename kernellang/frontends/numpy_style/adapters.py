"""The functions whose twins go on where NumPy raises an error, or read an argument in another way.

Each adapter takes the converted arguments by name and the dtype that NumPy computes in, and gives the twin's arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from kernellang.frontends.jaxpr import marks
from kernellang.frontends.numpy_style import casts, indexing
from kernellang.frontends.numpy_style.stand_ins import has_tracer
from kernellang.frontends.numpy_style.tracing import NumpyType, is_tracer
from kernellang.runtime.narrowing import WHOLE


def _take(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    x, axis = given["a"], given.get("axis")
    size, indices = x.size if axis is None else x.shape[axis], given["indices"]
    if given.get("mode") in ("wrap", "clip"):
        return {**given, "indices": casts.cast(indices, np.dtype(int))}
    return {**given, "indices": indexing.checked(indices, size, "the array" if axis is None else f"axis {axis}")}


def _take_along_axis(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    x, axis = given["arr"], given.get("axis", -1)
    size = x.size if axis is None else x.shape[axis]
    return {**given, "axis": axis, "indices": indexing.checked(given["indices"], size, f"axis {axis}")}


def _choose(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    if "mode" in given:
        return {**given, "a": casts.cast(given["a"], np.dtype(int))}
    return {**given, "mode": "clip", "a": indexing.checked(given["a"], len(given["choices"]), "choices", wraps=False)}


def _unravel_index(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    size = math.prod(np.atleast_1d(given["shape"]).tolist())
    return {**given, "indices": indexing.checked(given["indices"], size, "the shape", wraps=False)}


def _insert(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    if has_tracer(given["obj"]):
        raise ValueError("its positions depend on the arguments")
    return given


def _nan_to_num(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    for key, infinity in (("posinf", np.inf), ("neginf", -np.inf)):
        if dtype == np.float64 and key not in given:
            marks.forbid(given["x"] == infinity, f"float32 cannot hold float64's largest number; give {key}=")
    return given


def _nan_position(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    if is_tracer(given["a"]) and casts.is_float(given["a"].dtype):
        marks.forbid(jnp.isnan(given["a"]).all(given.get("axis")), "all the values of a slice are NaN")
    return given


def _average(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    if is_tracer(weights := given.get("weights", ())):
        axis = given.get("axis") if weights.shape == given["a"].shape else None
        marks.forbid(weights.sum(axis) == 0, "the weights of an average sum to zero")
    return given


def _convolve(given: dict[str, Any], dtype: NumpyType | None) -> dict[str, Any]:
    if dtype is not None and dtype.kind in "iu":
        first, second = (abs(jnp.asarray(given[key], np.float32)) for key in ("a", "v"))
        message = "integers are convolved in float32, which would round these"
        marks.forbid(jnp.minimum(first.sum() * second.max(), first.max() * second.sum()) >= WHOLE, message)
    elif given.get("mode") != "valid":
        for window in (given[key] for key in ("a", "v") if given[key].size <= min(given["a"].size, given["v"].size)):
            marks.forbid(~jnp.isfinite(window), "the window is not finite, and would meet the zeros of the padding")
    return given


ADAPTERS: dict[str, Callable[[dict[str, Any], NumpyType | None], dict[str, Any]]] = {
    "take": _take,
    "take_along_axis": _take_along_axis,
    "choose": _choose,
    "unravel_index": _unravel_index,
    "insert": _insert,
    "delete": _insert,
    "nan_to_num": _nan_to_num,
    "nanargmax": _nan_position,
    "nanargmin": _nan_position,
    "average": _average,
    "convolve": _convolve,
    "correlate": _convolve,
}
