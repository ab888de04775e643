"""While a function is traced, NumPy's functions take JAX's tracers and pass them to their twins in `jax.numpy`.

A wrapper around the arguments would not do: `jax.grad` and every `jax.numpy` function make tracers of their own.
"""

from __future__ import annotations

import contextlib
import dis
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special

from kernellang.callsite import refuse
from kernellang.frontends.in_place_changes import marked
from kernellang.frontends.numpy_constants import Snapshots

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_OPERATORS = {
    name: getattr(jax.core.Tracer, name)
    for name in (f"__{each}__" for each in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "getitem"))
}
_marks: ContextVar[type | None] = ContextVar("kernellang tracers to mark", default=None)
_snapshots: ContextVar[Snapshots | None] = ContextVar("kernellang snapshots", default=None)
_lock = threading.Lock()
_tracing: list[None] = []


def _as_now(operands: Any) -> Any:
    snapshots = _snapshots.get()
    return operands if snapshots is None else jax.tree.map(snapshots.take, operands)


def _operator(name: str, tracer: Any, other: Any) -> Any:
    return _OPERATORS[name](tracer, other if _is_jax(sys._getframe(2)) else _as_now(other))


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
    result = (twin if method == "__call__" else _twin(method, twin))(*_as_now(operands), **_as_now(keywords))
    if out is not None and _marks.get() and (snapshots := _snapshots.get()):
        snapshots.overwrite(out[0])
    return result


def _function(tracer: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if _is_jax(sys._getframe(1)):
        return function.__wrapped__(*args, **kwargs)  # JAX asks NumPy for shapes and types
    if kwargs.get("out") is not None:
        _refuse_out(function.__name__)
    if function.__name__ in ("cumsum", "cumprod") and len(args) < 3 and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": jax.eval_shape(jnp.sum, args[0]).dtype}  # NumPy widens small integers, as in a sum
    module = getattr(jnp, function.__module__.partition(".")[2], jnp)
    return _twin(function.__name__, module)(*_as_now(args), **_as_now(kwargs))


def _refuse_out(name: str) -> None:
    refuse("unsupported", f"{name} is given out=, and a compiled function changes no array", "use the value it returns")


def _in_place(name: str, tracer: Any, other: Any) -> Any:
    """Gives a new array, as in JAX, with marks from which to tell whether NumPy's change would have mattered."""
    new = getattr(operator, f"__{name}__")(tracer, other)
    is_ours = type(tracer) is type(new) is _marks.get() and not _is_jax(sys._getframe(2))
    return marked(tracer, new) if is_ours else new


def _copying(name: str, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy's method gives a copy, even where JAX's gives the array itself."""
    result = tracer.__getattr__(name)(*args, **kwargs)
    is_ours = type(tracer) is _marks.get() and not _is_jax(sys._getframe(2))
    return result.copy() if is_ours and kwargs.get("copy", True) else result


def _method(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(name, *args, **kwargs)


def _is_jax(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("jax", "opt_einsum")


@contextlib.contextmanager
def numpy_takes_tracers(marks: type | None = None) -> Iterator[None]:
    """Tracers of the type `marks` stand for NumPy arrays, and are `marked` where `+=` or the like would change them."""
    hooks: dict[str, Any] = {"__array_ufunc__": _ufunc, "__array_function__": _function}
    hooks |= {f"__i{name}__": _method(_in_place, name) for name in _ARITHMETIC}
    hooks |= {name: _method(_operator, name) for name in _OPERATORS}
    hooks |= {name: _method(_copying, name) for name in ("astype", "flatten")}
    snapshots = Snapshots()
    tokens = _marks.set(marks), _snapshots.set(snapshots)
    with _lock:
        _tracing.append(None)
        for name, hook in hooks.items():
            setattr(jax.core.Tracer, name, hook)
    try:
        yield
        snapshots.warn_of_survivors()
    finally:
        _marks.reset(tokens[0])
        _snapshots.reset(tokens[1])
        with _lock:
            _tracing.pop()
            for name in () if _tracing else hooks:
                if name in _OPERATORS:
                    setattr(jax.core.Tracer, name, _OPERATORS[name])
                else:
                    delattr(jax.core.Tracer, name)
