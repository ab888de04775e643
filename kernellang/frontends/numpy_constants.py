"""The NumPy arrays that meet traced ones. Left to itself, JAX reads them when the trace is over, and cuts int64."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernellang.callsite import refuse, user_site
from kernellang.frontends.in_place_changes import lost_change
from kernellang.ir.source import Site
from kernellang.runtime import ports
from kernellang.runtime.arrays import Array
from kernellang.runtime.options import current_options
from kernellang.tracing.guards import reachable


class Snapshots:
    """Those that an operator or a NumPy function is given, each as it is at that moment."""

    def __init__(self) -> None:
        self._copies: dict[int, Array] = {}
        self._overwritten: dict[int, tuple[weakref.ref[Any], Site]] = {}

    def take(self, value: Any) -> Any:
        """An array that has not changed since its last use gives the same copy, and so the same weight."""
        if isinstance(value, np.integer):
            ports.narrowed(np.asarray(value), "a constant")
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return value
        owner, site = self._overwritten.get(id(_owner(value)), (None, None))
        if owner and site and owner() is not None:
            del self._overwritten[id(owner())]
            current_options().report(lost_change(site, "goes on to use its old value"))
        narrow, last = ports.narrowed(value, "a constant"), self._copies.get(id(value))
        if last is None or last.dtype != narrow.dtype or not np.array_equal(_bits(last), _bits(narrow)):
            self._copies[id(value)] = narrow.copy() if narrow is value and _owner(value).flags.writeable else narrow
        return self._copies[id(value)]

    def overwrite(self, array: Array) -> None:
        """`array += tracer` has bound the name to a new array, and left this one as it was."""
        self._overwritten[id(_owner(array))] = weakref.ref(_owner(array)), user_site()

    def warn_of_survivors(self) -> None:
        for owner, site in self._overwritten.values():
            if owner() is not None:
                current_options().report(lost_change(site, "leaves it as it is"))


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}") if array.itemsize in (1, 2, 4) else array


def refuse_cut_constants(function: Any, name: str, jaxpr: Any) -> None:
    """`jax.numpy` takes arrays unseen. One was cut if the function can reach it, and a constant has its low bits."""
    constants = [each for each in _constants(jaxpr) if each.dtype in (np.int32, np.uint32)]
    arrays = (each for each in (reachable(function) if constants else ()) if isinstance(each, np.ndarray))
    for array in (each for each in arrays if each.dtype in (np.int64, np.uint64)):
        narrow = array.astype(ports.narrow_name(array.dtype))
        lost = narrow != array
        for constant in constants if lost.any() else ():
            if constant.dtype == narrow.dtype and (found := np.isin(narrow[lost], constant)).any():
                message = f"{name} closes over an array that holds {array[lost][found][0]}, which does not fit"
                refuse("bad-argument", f"{message} in {narrow.dtype}", f"the device carries {array.dtype} as that")


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from (each for each in getattr(jaxpr, "consts", ()) if hasattr(each, "dtype"))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":  # the others hand their constants out
            yield from _constants(equation.params["jaxpr"])
