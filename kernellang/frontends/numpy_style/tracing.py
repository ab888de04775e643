"""What one trace knows beyond JAX: which tracers stand for NumPy arrays, and of which dtype."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from kernellang.callsite import user_site
from kernellang.frontends.jaxpr.marks import forbid
from kernellang.frontends.numpy_style.constants import Snapshots
from kernellang.ir.source import Site
from kernellang.runtime.binding import Launched

NumpyType = np.dtype[Any]


class Tracing:
    """A tracer has at most 32 bits, so the dtype that NumPy would give it is kept here. Any other tracer is JAX's.

    With `uses_jax`, an operator or a method that NumPy rejects for its types or keywords is left to JAX.
    `launches` grows by each kernel that the function calls.
    """

    def __init__(self, uses_jax: bool = True, launches: Sequence[Launched] = ()) -> None:
        self.uses_jax = uses_jax
        self.snapshots = Snapshots(strict=not uses_jax)
        self._dtypes: dict[int, tuple[Any, NumpyType]] = {}
        self._launches, self._followed = launches, 0
        self._outermost = get_opaque_trace_state()
        self._out_of_range: list[tuple[Any, str, Site]] = []

    def as_numpy(self, array: Any, dtype: Any) -> Any:
        if is_tracer(array):
            known = self.dtype(array)
            array = array if known is None or known == dtype else jnp.copy(array)
            self._dtypes[id(array)] = array, np.dtype(dtype)
        return array

    def dtype(self, array: Any) -> NumpyType | None:
        """None unless it stands for a NumPy array."""
        while self._followed < len(self._launches):  # a kernel that is given NumPy arrays returns NumPy arrays
            launch, self._followed = self._launches[self._followed], self._followed + 1
            if all(id(each) in self._dtypes or not isinstance(each, jax.Array) for each in launch.given):
                self._dtypes |= {id(each): (each, each.dtype) for each in launch.results if is_tracer(each)}
        return self._dtypes.get(id(array), (None, None))[1]

    def is_outermost(self) -> bool:
        """Whether the code runs outside `jax.grad`, `jax.jit`, the body of a loop and the like."""
        return bool(get_opaque_trace_state() == self._outermost)

    def watch_range(self, left_range: Any, name: str) -> None:
        """`left_range` says where a float64 result has overflowed or vanished in float32."""
        if self.is_outermost():
            self._out_of_range.append((left_range, name, user_site()))

    def forbid_lost_range(self, results: Sequence[Any]) -> None:
        """An overflow is harmless in `1 / (1 + np.exp(-x))`. It counts if a result is then infinite or NaN."""
        floats = [each for each in results if jnp.issubdtype(each.dtype, jnp.floating)]
        if floats and self._out_of_range:
            spoilt = jnp.stack([~jnp.isfinite(each).all() for each in floats]).any()
            for left_range, name, site in self._out_of_range:
                message = f"float64 is carried as float32, whose range cannot hold a result of {name} at {site}"
                forbid(left_range.any() & spoilt, message)


active: ContextVar[Tracing | None] = ContextVar("kernellang NumPy-style trace", default=None)


def current() -> Tracing:
    """The hooks are there for all threads. One that is not compiling gets a record that nothing reads."""
    return active.get() or Tracing()


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def dtype_of(array: Any) -> NumpyType:
    """The dtype that NumPy would see."""
    known = current().dtype(array)
    return np.dtype(array.dtype if is_array(array) else type(array)) if known is None else known
