"""While a function is traced, NumPy's functions take JAX's tracers and pass them to their twins in `jax.numpy`.

A wrapper around the arguments would not do: `jax.grad` and every `jax.numpy` function make tracers of their own.
"""

from __future__ import annotations

import contextlib
import dis
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special

from kernellang.callsite import refuse, user_site
from kernellang.ir.source import Site

Superseded = dict[int, tuple[Any, Site]]
_superseded: ContextVar[Superseded | None] = ContextVar("kernellang superseded tracers", default=None)
_lock = threading.Lock()
_tracing: list[None] = []


def _twin(name: str, *modules: Any) -> Any:
    found = next((getattr(module, name) for module in modules if hasattr(module, name)), None)
    if found is None:
        refuse("unsupported", f"NumPy's {name} cannot be compiled", "use the functions that jax.numpy has too")
    return found


def _ufunc(tracer: Any, ufunc: Any, method: str, *operands: Any, out: Any = None, **keywords: Any) -> Any:
    caller = sys._getframe(1)
    # `array += tracer` arrives with out=, and then binds the name to what this gives, as it does in JAX.
    if out is not None and dis.opname[caller.f_code.co_code[caller.f_lasti]] != "BINARY_OP":
        _refuse_out(ufunc.__name__)
    twin = _twin(ufunc.__name__, jnp, jax.scipy.special)
    return (twin if method == "__call__" else _twin(method, twin))(*operands, **keywords)


def _function(tracer: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if _is_jax(sys._getframe(1)):
        return function.__wrapped__(*args, **kwargs)  # JAX asks NumPy for shapes and types
    if kwargs.get("out") is not None:
        _refuse_out(function.__name__)
    module = getattr(jnp, function.__module__.partition(".")[2], jnp)
    return _twin(function.__name__, module)(*args, **kwargs)


def _refuse_out(name: str) -> None:
    refuse("unsupported", f"{name} is given out=, and a compiled function changes no array", "use the value it returns")


def _in_place(tracer: Any, other: Any) -> Any:
    """Only takes note. Python then falls back on the plain operator, as it does for JAX."""
    if (noted := _superseded.get()) is not None and not _is_jax(sys._getframe(1)):
        noted[id(tracer)] = tracer, user_site()
    return NotImplemented


def _is_jax(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("jax", "opt_einsum")


@contextlib.contextmanager
def numpy_takes_tracers() -> Iterator[Superseded]:
    """Gives the tracers that stood to the left of `+=` or the like, which NumPy would have changed."""
    hooks: dict[str, Any] = {"__array_ufunc__": _ufunc, "__array_function__": _function}
    hooks |= {f"__i{name}__": _in_place for name in ("add", "sub", "mul", "truediv", "pow", "matmul")}
    superseded: Superseded = {}
    token = _superseded.set(superseded)
    with _lock:
        _tracing.append(None)
        for name, hook in hooks.items():
            setattr(jax.core.Tracer, name, hook)
    try:
        yield superseded
    finally:
        _superseded.reset(token)
        with _lock:
            _tracing.pop()
            for name in () if _tracing else hooks:
                delattr(jax.core.Tracer, name)
