"""While a function is traced, NumPy's functions take JAX's tracers and pass them to their twins in `jax.numpy`.

A wrapper around the arguments would not do: `jax.grad` and every `jax.numpy` function make tracers of their own.
"""

from __future__ import annotations

import contextlib
import dis
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special

from kernellang.callsite import refuse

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
    if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in ("jax", "opt_einsum"):
        return function.__wrapped__(*args, **kwargs)  # JAX asks NumPy for shapes and types
    if kwargs.get("out") is not None:
        _refuse_out(function.__name__)
    module = getattr(jnp, function.__module__.partition(".")[2], jnp)
    return _twin(function.__name__, module)(*args, **kwargs)


def _refuse_out(name: str) -> None:
    refuse("unsupported", f"{name} is given out=, and a compiled function changes no array", "use the value it returns")


@contextlib.contextmanager
def numpy_takes_tracers() -> Iterator[None]:
    hooks = {"__array_ufunc__": _ufunc, "__array_function__": _function}
    with _lock:
        _tracing.append(None)
        for name, hook in hooks.items():
            setattr(jax.core.Tracer, name, hook)
    try:
        yield
    finally:
        with _lock:
            _tracing.pop()
            for name in () if _tracing else hooks:
                delattr(jax.core.Tracer, name)
