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
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_OPERATORS = [f"__{name}__" for name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "getitem")]
_ORIGINALS = {name: getattr(jax.core.Tracer, name) for name in (*_OPERATORS, "__iter__", "__pos__")}
# NumPy gives a copy, even where JAX gives the array itself.
_COPYING = ("astype", "flatten", "concatenate", "hstack", "vstack", "dstack", "column_stack", "tile", "repeat", "roll")
_METHODS = (
    *("astype", "flatten", "sort"),
    *("dot", "clip", "take", "choose", "searchsorted"),  # these take arrays
    *("sum", "prod", "mean", "var", "std", "max", "min", "all", "any"),  # and these where=
)
_marks: ContextVar[type | None] = ContextVar("kernellang tracers to mark", default=None)
_snapshots: ContextVar[Snapshots | None] = ContextVar("kernellang snapshots", default=None)
_lock = threading.Lock()
_tracing: list[None] = []


def _as_now(operands: Any) -> Any:
    snapshots = _snapshots.get()
    return operands if snapshots is None else jax.tree.map(snapshots.take, operands)


def _operator(name: str, tracer: Any, other: Any) -> Any:
    if _is_jax(sys._getframe(2)):
        return _ORIGINALS[name](tracer, other)
    result = _ORIGINALS[name](tracer, _as_now(other))
    return result if name == "__getitem__" else _apart(result, tracer)


def _apart(result: Any, tracer: Any) -> Any:
    """Arithmetic that changes nothing, such as `x ** 1`, gives JAX the array itself, and NumPy a new one."""
    return result.copy() if result is tracer and type(tracer) is _marks.get() else result


def _rows(tracer: Any) -> Iterator[Any]:
    """JAX slices each row when it is asked for. With a frame of this file above that, it counts as NumPy's view."""
    return (row for row in _ORIGINALS["__iter__"](tracer))


def _twin(name: str, *modules: Any) -> Any:
    for module in modules:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(name)(module)
    refuse("unsupported", f"NumPy's {name} cannot be compiled", "use the functions that jax.numpy has too")


def _ufunc(tracer: Any, ufunc: Any, method: str, *operands: Any, out: Any = None, **keywords: Any) -> Any:
    caller = sys._getframe(1)
    # `array += tracer` arrives with out=, and then binds the name to what this gives, as it does in JAX.
    if out is not None and dis.opname[caller.f_code.co_code[caller.f_lasti]] != "BINARY_OP":
        _refuse_out(ufunc.__name__)
    twin = _twin(ufunc.__name__, jnp, jax.scipy.special)
    result = (twin if method == "__call__" else _twin(method, twin))(*_as_now(operands), **_as_now(keywords))
    if out is not None and _marks.get() and (snapshots := _snapshots.get()):
        snapshots.overwrite(out[0])
    return _apart(result, tracer)


def _function(tracer: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if _is_jax(sys._getframe(1)):
        return function.__wrapped__(*args, **kwargs)  # JAX asks NumPy for shapes and types
    if kwargs.get("out") is not None:
        _refuse_out(function.__name__)
    if function.__name__ in ("cumsum", "cumprod") and len(args) < 3 and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": jax.eval_shape(jnp.sum, args[0]).dtype}  # NumPy widens small integers, as in a sum
    name = ".".join([*function.__module__.split(".")[1:], function.__name__])  # as in linalg.norm
    result = _twin(name, jnp)(*_as_now(args), **_as_now(kwargs))
    if type(tracer) is not _marks.get():
        return result
    if name == "nan_to_num" and not kwargs.get("copy", args[1] if len(args) > 1 else True):
        return marked(tracer, result)
    return result.copy() if name in _COPYING and kwargs.get("copy", True) else result


def _refuse_out(name: str) -> None:
    refuse("unsupported", f"{name} is given out=, and a compiled function changes no array", "use the value it returns")


def _in_place(name: str, tracer: Any, other: Any) -> Any:
    """Gives a new array, as in JAX, with marks from which to tell whether NumPy's change would have mattered."""
    new = getattr(operator, f"__{name}__")(tracer, other)
    is_ours = type(tracer) is type(new) is _marks.get() and not _is_jax(sys._getframe(2))
    return marked(tracer, new) if is_ours else new


def _array_method(name: str, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    method, caller = tracer.__getattr__(name), sys._getframe(2)
    if _is_jax(caller):
        return method(*args, **kwargs)
    is_numpy = type(tracer) is _marks.get()
    if is_numpy and name == "sort" and _drops_result(caller):
        refuse("unsupported", "x.sort() sorts in place, and a compiled function changes no array", "use np.sort(x)")
    result = method(*_as_now(args), **_as_now(kwargs))
    return result.copy() if is_numpy and name in _COPYING and kwargs.get("copy", True) else result


def _drops_result(frame: FrameType) -> bool:
    """Whether the call that the frame is making is a statement of its own."""
    return next(each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti).opname == "POP_TOP"


def _method(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(name, *args, **kwargs)


def _is_jax(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("jax", "opt_einsum")


@contextlib.contextmanager
def numpy_takes_tracers(marks: type | None = None) -> Iterator[None]:
    """Tracers of the type `marks` stand for NumPy arrays, and are `marked` where `+=` or the like would change them."""
    hooks: dict[str, Any] = {"__array_ufunc__": _ufunc, "__array_function__": _function, "__iter__": _rows}
    hooks["__pos__"] = lambda tracer: _apart(_ORIGINALS["__pos__"](tracer), tracer)
    hooks |= {f"__i{name}__": _method(_in_place, name) for name in _ARITHMETIC}
    hooks |= {name: _method(_operator, name) for name in _OPERATORS}
    hooks |= {name: _method(_array_method, name) for name in _METHODS}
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
                if name in _ORIGINALS:
                    setattr(jax.core.Tracer, name, _ORIGINALS[name])
                else:
                    delattr(jax.core.Tracer, name)
