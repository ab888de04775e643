"""Indices with NumPy's meaning: one that is out of range is an error, where JAX would clamp it."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernellang.callsite import refuse
from kernellang.frontends.jaxpr.marks import forbid
from kernellang.frontends.numpy_style.stand_ins import ask_numpy, by_jax, has_tracer
from kernellang.frontends.numpy_style.tracing import current, dtype_of, is_array, is_tracer


def checked(index: Any, size: int, what: str, wraps: bool = True) -> Any:
    """As int32, in which JAX can add the size to a negative one. NumPy has seen the constants already."""
    if not is_tracer(index):
        return np.array(index, np.int32)
    lowest = -size if wraps and index.dtype.kind == "i" else 0
    index = index.astype(np.int32)
    forbid((index < lowest) | (index >= size), f"an index is out of range for {what} with size {size}")
    return index


def _as_part(part: Any) -> Any:
    if isinstance(part, slice) and has_tracer((part.start, part.stop, part.step)):
        message = "the bounds of a slice depend on the arguments, and a shape may not"
        refuse("traced-value", message, "index by start + np.arange(size)")
    if not isinstance(part, list | tuple | range):
        return part
    return jnp.asarray(part) if has_tracer(part) else np.asarray(part, None if len(part) else np.intp)


def _axes(part: Any) -> int:
    """How many axes of the array it takes."""
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return int(part.ndim) if is_array(part) and part.dtype == bool else 1


def item(x: Any, key: Any) -> Any:
    parts = list(map(_as_part, key if isinstance(key, tuple) else [key]))
    ask_numpy(operator.getitem, [np.empty(x.shape, "V0"), tuple(parts)], {}, whole=True)
    axis, left_out = 0, x.ndim - sum(map(_axes, parts))
    for place, part in enumerate(parts):
        if isinstance(part, jax.Array | np.ndarray):
            is_mask = part.dtype == bool
            parts[place] = current().snapshots.take(part) if is_mask else checked(part, x.shape[axis], f"axis {axis}")
        elif isinstance(part, np.integer):
            parts[place] = int(part)
        axis += left_out if part is Ellipsis else _axes(part)
    with by_jax("indexing", lambda: None):
        return current().as_numpy(x[tuple(parts)], dtype_of(x))
