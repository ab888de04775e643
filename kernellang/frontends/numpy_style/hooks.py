"""While a function is traced, JAX's tracers take NumPy's functions, and some of them behave as NumPy arrays do.

An operator or a method has NumPy's meaning where it would have had it in an ordinary call: where no operand is a JAX
array. A wrapper around the arguments would not do: `jax.grad` and every `jax.numpy` function make tracers of their own.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from kernellang.callsite import is_ours, refuse
from kernellang.frontends.numpy_style import casts, functions, indexing, methods, ufuncs
from kernellang.frontends.numpy_style.in_place_changes import marked
from kernellang.frontends.numpy_style.stand_ins import ask_numpy, is_rejection, mapped
from kernellang.frontends.numpy_style.tracing import Tracing, active, current, dtype_of, is_tracer
from kernellang.runtime.binding import Launched
from kernellang.targets.arrays import require_plain

_ARITHMETIC: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "divmod": np.divmod,
}  # fmt: skip
_OPERATORS: dict[str, Any] = _ARITHMETIC | {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
_ABSENT = object()
_ASARRAY, _ISSCALAR = jnp.asarray, np.isscalar
_lock = threading.Lock()
_tracing: list[None] = []


def _is_internal(frame: FrameType) -> bool:
    """The source may itself be an operator or a builtin, which the front end then calls with no frame between."""
    module = frame.f_globals.get("__name__", "")
    is_front_end = is_ours(frame.f_code.co_filename) and module != "kernellang.frontends.jax_trace"
    return is_front_end or module.partition(".")[0] in ("jax", "opt_einsum")


def _are_numpys(operands: Any) -> bool:
    """Whether no JAX array is among them."""
    return all(current().dtype(each) is not None for each in jax.tree.leaves(operands) if isinstance(each, jax.Array))


def _as_now(operands: Any) -> Any:
    return mapped(current().snapshots.take, operands)


def _require_plain(operands: Any) -> None:
    for each in jax.tree.leaves(operands):
        require_plain(each, "a constant")


def _jaxs(name: str, tracer: Any) -> Any:
    """JAX's own attribute."""
    original: Any = _ORIGINALS[name]
    return tracer.__getattr__(name) if original is _ABSENT else original.__get__(tracer)


def _either(name: str, as_numpy: Callable[..., Any]) -> Callable[..., Any]:
    """A method of the tracer, with the meaning that its operands call for."""

    def method(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        jaxs, caller = _jaxs(name, tracer), sys._getframe(1)
        if active.get() is None or _is_internal(caller):
            return jaxs(*args, **kwargs)
        _require_plain((args, kwargs))
        if _are_numpys((tracer, args, kwargs)):
            if name == "sort" and _drops_result(caller):
                message = "x.sort() sorts in place, and a compiled function changes no array"
                refuse("unsupported", message, "use np.sort(x)")
            try:
                return as_numpy(tracer, *args, **kwargs)
            except (TypeError, ValueError) as problem:
                if not current().uses_jax or not is_rejection(problem):
                    raise
        result = jaxs(*_as_now(args), **_as_now(kwargs))
        return jnp.copy(result) if result is tracer and current().dtype(tracer) is not None else result

    return method


def _drops_result(frame: FrameType) -> bool:
    """Whether the call that the frame is making is a statement of its own."""
    return next(each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti).opname == "POP_TOP"


def _operator(ufunc: np.ufunc, reflected: bool, *operands: Any) -> Any:
    if any(getattr(each, "__array_ufunc__", True) is None or not _is_numeric(each) for each in operands):
        return NotImplemented
    if ufunc is np.power and not reflected and type(operands[1]) is int and operands[1] == 2:
        return ufuncs.call(np.square, operands[:1], {})  # as NumPy does, which gives a bool another dtype
    return ufuncs.call(ufunc, operands[::-1] if reflected else operands, {})


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | complex | list | tuple | range) or hasattr(value, "__array__")


def _in_place(ufunc: np.ufunc, tracer: Any, other: Any) -> Any:
    """Gives a new array, as in JAX, with marks from which to tell whether NumPy's change would have mattered."""
    if not tracer.ndim or not _is_numeric(other):  # a NumPy scalar never changes
        return _operator(ufunc, False, tracer, other)
    return _into(tracer, ufunc, [tracer, ufuncs.as_operand(other)], {})


def _into(out: Any, ufunc: np.ufunc, operands: list[Any], keywords: dict[str, Any], strict: bool = False) -> Any:
    """What `ufunc(*operands, out=out)` leaves in `out`."""
    ask_numpy(lambda out, *given, **named: ufunc(*given, out=out.copy(), **named), [out, *operands], keywords)
    where = keywords.pop("where", True)
    new = jnp.broadcast_to(casts.cast(ufuncs.call(ufunc, operands, keywords), dtype_of(out)), out.shape)
    new = new if where is True else jnp.where(_as_now(ufuncs.as_operand(where)), new, out)
    if is_tracer(out):
        return current().as_numpy(marked(out, new, strict or not current().uses_jax), dtype_of(out))
    current().snapshots.overwrite(out)
    return current().as_numpy(new, dtype_of(out))


def _require_traced(out: Any, name: str) -> None:
    if current().dtype(out) is None or not current().is_outermost():
        message = f"{name} is given out=, and a compiled function changes no array"
        refuse("unsupported", message, "use the value it returns, and np.where in place of where=")


def _ufunc(tracer: Any, ufunc: Any, method: str, *operands: Any, out: Any = None, **keywords: Any) -> Any:
    caller, name = sys._getframe(1), ufunc.__name__
    _require_plain((operands, out, keywords))
    # `array + tracer` arrives here too. `array += tracer` has out=, and then binds the name to what this gives.
    is_operator = dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("BINARY_OP", "COMPARE_OP")
    if is_operator and (_is_internal(caller) or not _are_numpys(operands)):
        return ufuncs.twin_of(name, jnp)(*_as_now(operands))
    if method == "at":
        functions.refuse_change(f"np.{name}.at")
    if out is not None:
        if not is_operator:
            _require_traced(out[0] if method == "__call__" and len(out) == 1 else None, name)
        return _into(out[0], ufunc, list(map(ufuncs.as_operand, operands)), keywords, strict=not is_operator)
    if method not in ("__call__", "outer"):
        return ufuncs.fold(ufunc, method, operands, keywords)
    if keywords.pop("where", True) is not True:
        refuse(
            "unsupported", f"{name} is given where= with no out=, so NumPy leaves some results unset", "use np.where"
        )
    if method == "outer":
        return ufuncs.outer(ufunc, operands[0], operands[1], keywords)
    return ufuncs.call(ufunc, operands, keywords)


def _function(tracer: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function.__name__ in functions.QUERIES and _is_internal(sys._getframe(1)):
        return function.__wrapped__(*args, **kwargs)  # JAX asks NumPy for shapes and types
    _require_plain((args, kwargs))
    return _call(function, *args, **kwargs)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is np.astype:
        return methods.astype(*args, **kwargs)
    if (out := functions.named_arguments(function, args, kwargs).get("out")) is None:
        return functions.call(function, args, kwargs)
    _require_traced(out if "out" in kwargs else None, function.__name__)
    ask_numpy(lambda *given, out, **named: function(*given, out=out.copy(), **named), args, kwargs)
    new = functions.call(function, args, {key: value for key, value in kwargs.items() if key != "out"})
    if dtype_of(new) != dtype_of(out):
        refuse("unsupported", f"{function.__name__} is given an out= of another dtype", "use dtype= or astype")
    return current().as_numpy(marked(out, new, strict=True), dtype_of(out))


def _rows(tracer: Any) -> Iterator[Any]:
    """Each row is sliced when it is asked for. With a frame of this file above that, it counts as NumPy's view."""
    if not tracer.ndim:
        ask_numpy(iter, [tracer], {})
    return (indexing.item(tracer, row) for row in range(len(tracer)))


def _property(name: str, as_numpy: Callable[[Any], Any]) -> property:
    def get(tracer: Any) -> Any:
        tracing = active.get()
        is_numpy = tracing is not None and tracing.dtype(tracer) is not None and not _is_internal(sys._getframe(1))
        return as_numpy(tracer) if is_numpy else _jaxs(name, tracer)

    return property(get)


@functools.wraps(jnp.asarray)
def _asarray(a: Any, *args: Any, **kwargs: Any) -> Any:
    """`jnp.asarray(x)` would give the tracer itself, and has to give one that stands for a JAX array."""
    result = _ASARRAY(a, *args, **kwargs)
    return result if active.get() is None or current().dtype(result) is None else jnp.copy(result)


def _isscalar(element: Any) -> TypeGuard[Any]:
    if is_tracer(element) and current().dtype(element) is not None and not _is_internal(sys._getframe(1)):
        return not element.ndim
    return _ISSCALAR(element)


def _hooks() -> dict[str, Any]:
    numpys: dict[str, Callable[..., Any]] = {
        **{f"__{name}__": functools.partial(_operator, ufunc, False) for name, ufunc in _OPERATORS.items()},
        **{f"__r{name}__": functools.partial(_operator, ufunc, True) for name, ufunc in _ARITHMETIC.items()},
        **{name: functools.partial(_call, getattr(np, name)) for name in methods.AS_FUNCTIONS},
        **methods.OTHERS,
        "clip": lambda x, min=None, max=None, out=None, **keywords: _call(np.clip, x, min, max, out=out, **keywords),
        "__getitem__": indexing.item,
        "__iter__": _rows,
        "__contains__": lambda tracer, value: bool(_operator(np.equal, False, tracer, value).any()),
        "__reversed__": lambda tracer: _rows(indexing.item(tracer, np.s_[::-1])),
    }
    hooks: dict[str, Any] = {name: _either(name, as_numpy) for name, as_numpy in numpys.items()}
    for name in _ARITHMETIC.keys() - {"divmod"}:
        hooks[f"__i{name}__"] = _either(f"__{name}__", functools.partial(_in_place, _ARITHMETIC[name]))
    hooks |= {name: _property(name, as_numpy) for name, as_numpy in methods.PROPERTIES.items()}
    return hooks | {"__array_ufunc__": _ufunc, "__array_function__": _function}


_HOOKS = _hooks()
_ORIGINALS = {name: getattr(jax.core.Tracer, name, _ABSENT) for name in _HOOKS}


@contextlib.contextmanager
def numpy_takes_tracers(uses_jax: bool = True, launches: Sequence[Launched] = ()) -> Iterator[Tracing]:
    """Gives the record in which to enter the tracers that stand for NumPy arrays."""
    tracing = Tracing(uses_jax, launches)
    token = active.set(tracing)
    with _lock:
        _tracing.append(None)
        jnp.asarray, np.isscalar = _asarray, _isscalar
        for name, hook in _HOOKS.items():
            setattr(jax.core.Tracer, name, hook)
    try:
        yield tracing
    finally:
        active.reset(token)
        with _lock:
            _tracing.pop()
            jnp.asarray, np.isscalar = (_asarray, _isscalar) if _tracing else (_ASARRAY, _ISSCALAR)
            for name, original in () if _tracing else _ORIGINALS.items():
                if original is _ABSENT:
                    delattr(jax.core.Tracer, name)
                else:
                    setattr(jax.core.Tracer, name, original)
