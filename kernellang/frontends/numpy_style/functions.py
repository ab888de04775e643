"""NumPy's functions by their twins in `jax.numpy`, with NumPy's dtypes and keywords."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernellang.callsite import refuse
from kernellang.frontends.numpy_style import casts, indexing, ufuncs
from kernellang.frontends.numpy_style.adapters import ADAPTERS
from kernellang.frontends.numpy_style.in_place_changes import marked
from kernellang.frontends.numpy_style.stand_ins import ask_numpy, by_jax, has_tracer, is_large, mapped
from kernellang.frontends.numpy_style.tracing import NumpyType, current, dtype_of, is_array

# The parameters that hold values to compute with, as opposed to indices, conditions and settings.
_SEQUENCES = {"arrays", "arys", "tup", "args", "xi", "choices", "choicelist", "operands"}
_DATA = _SEQUENCES | {
    *("a", "b", "x", "y", "z", "f", "m", "p", "u", "v", "A", "a1", "a2", "x1", "x2", "arr", "ary", "array", "val"),
    *("values", "element", "test_elements", "default", "fill_value", "initial", "prepend", "append", "to_begin"),
    *("to_end", "min", "max", "weights", "xp", "fp", "start", "stop", "mean", "constant_values", "end_values"),
}
_ARRAY_SETTINGS = {"where", "condition", "q", "repeats", "obj", "sorter", "indices"}
_NOT_DATA = dict.fromkeys(("zeros_like", "ones_like", "full_like", "choose", "packbits", "unpackbits"), "a")
_NOT_DATA |= {"rollaxis": "start", "polyder": "m", "polyint": "m", "linalg.cond": "p", "bincount": "x"}
QUERIES = ("shape", "ndim", "size", "result_type", "can_cast", "common_type", "iscomplexobj", "isrealobj")
_IN_PLACE = ("put", "place", "putmask", "copyto", "put_along_axis", "fill_diagonal")
# Their results are positions or counts, whose dtype says nothing of the operands'.
_POSITIONS = (
    *("argmax", "argmin", "nanargmax", "nanargmin", "argsort", "argpartition", "searchsorted", "digitize"),
    *("count_nonzero", "nonzero", "flatnonzero", "argwhere"),
)
_SPREADS = ("linspace", "logspace", "geomspace")  # their dtype= applies to the result alone
_SUMS = ("sum", "nansum", "cumsum", "nancumsum", "cumulative_sum", "trace")
_PRODUCTS = ("prod", "nanprod", "cumprod", "nancumprod", "cumulative_prod")
# NumPy gives a copy, even where JAX gives the array itself or a reshape of it.
_COPYING = ("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "tile", "repeat", "roll")
# These choose a memory layout or an algorithm, or NumPy's answer has settled them.
_WITHOUT_EFFECT = ("subok", "casting", "kind", "stable", "overwrite_input", "device")
_RENAMED = {"clip": {"a": "arr", "a_min": "min", "a_max": "max"}, "nanstd": {"correction": "ddof"}}
_RENAMED["nanvar"] = _RENAMED["nanstd"]


def name_of(function: Any) -> str:
    return ".".join([*function.__module__.split(".")[1:], function.__name__])  # as in linalg.norm


@functools.cache
def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # before NumPy 2.4, those written in C have none
        return inspect.signature(ufuncs.twin_of(name_of(function), jnp))


def named_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A `*args` has a tuple under its own name."""
    if function is np.einsum:
        return {"operands": tuple(args), **kwargs}
    named = {}
    for place, parameter in enumerate(list(_signature(function).parameters.values())[: len(args)]):
        named[parameter.name] = tuple(args[place:]) if parameter.kind is parameter.VAR_POSITIONAL else args[place]
        if parameter.kind is parameter.VAR_POSITIONAL:
            break
    return named | kwargs


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Any `out=` is the caller's to honour."""
    name = name_of(function)
    if name in QUERIES:
        return ask_numpy(function, args, kwargs, whole=True)
    if name in _IN_PLACE:
        refuse_change(f"np.{name}")
    if name == "trapezoid":
        ask_numpy(function, args, kwargs)
        return _trapezoid(*args, **kwargs)
    twin = jnp.trunc if name == "fix" else ufuncs.twin_of(name, jnp)
    if name == "nan_to_num" and not named_arguments(function, args, kwargs).get("copy", True):
        new = call(function, [], {**named_arguments(function, args, kwargs), "copy": True})
        return current().as_numpy(marked(args[0], new, strict=True), dtype_of(new))
    expected = ask_numpy(function, args, kwargs, whole=name in ("take", "take_along_axis", "delete", "insert"))
    with by_jax(name, lambda: ask_numpy(function, args, kwargs, whole=True)):
        given = _for_twin(name, function, twin, named_arguments(function, args, kwargs))
        data = {key: _as_arrays(key, value) for key, value in given.items() if _is_data(name, key, value)}
        operands = [each for each in jax.tree.leaves(data) if is_array(each) or isinstance(each, int | float)]
        settle = (lambda dtype: dtype) if given.get("dtype") else functools.partial(casts.settled, operands=operands)
        dtype = _common_dtype(name, given, operands, expected)
        dtype = None if dtype is None else settle(dtype)
        converted = _converted(name, given, data, dtype, operands)
        results = _invoke(twin, ADAPTERS[name](converted, dtype) if name in ADAPTERS else converted)
        if name in _PRODUCTS and dtype == np.float64:
            ordinary = (jnp.isfinite(operands[0]) & (operands[0] != 0)).all()
            current().watch_range(ordinary & (jnp.isinf(results) | (results == 0)), name)
        results = _like(results, expected, settle, check_shapes=not is_large((args, kwargs)))
    return current().as_numpy(jnp.copy(results), dtype_of(results)) if name in _COPYING else results


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    """Step by step as NumPy does, which adds neighbours in their own dtype and halves them before the sum."""
    y = ufuncs.as_operand(y)
    if x is not None:
        x = ufuncs.as_operand(x)
        dx = call(np.diff, [x], {"axis": axis if x.ndim > 1 else 0})
        dx = dx if x.ndim > 1 else call(np.reshape, [dx, [-1] + [1] * (y.ndim - 1 - axis % y.ndim)], {})
    later, earlier = (indexing.item(y, (*[slice(None)] * (axis % y.ndim), part)) for part in np.s_[1:, :-1])
    areas = ufuncs.call(np.multiply, [dx, ufuncs.call(np.add, [later, earlier], {})], {})
    return call(np.sum, [ufuncs.call(np.divide, [areas, 2.0], {}), axis], {})


def refuse_change(what: str) -> None:
    message = f"{what} changes an array in place, and a compiled function changes none"
    refuse("traced-value", message, "use np.where, or write x = x.at[i].set(y)")


def _for_twin(name: str, function: Any, twin: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the twin's names, without those that say nothing to it."""
    theirs, ours, kept = _signature(twin).parameters, _signature(function).parameters, {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in theirs.values())
    for key, value in given.items():
        is_default = key in ours and (value is ours[key].default or _is_same(value, ours[key].default))
        is_layout = key == "order" and (name.endswith("_like") or name in ("copy", "einsum", "clip"))
        if is_default or is_layout or key in (*_WITHOUT_EFFECT, "out") or (key == "where" and value is True):
            continue
        if (
            key == "axis" and getattr(given.get("a"), "ndim", None) == 0 and value in (0, -1)
        ):  # NumPy allows it on a scalar
            value = None
        key = _RENAMED.get(name, {}).get(key, key)
        if key not in theirs and key not in ("dtype", "operands") and not takes_any and name != "fix":
            refuse("unsupported", f"NumPy's {name} cannot be compiled with {key}=", "leave that keyword out")
        kept[key] = value
    return kept


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and isinstance(value, str | int | float) and value == default


def _is_data(name: str, key: str, value: Any) -> bool:
    return (key in _DATA or (name, key) == ("digitize", "bins")) and _NOT_DATA.get(name) != key and value is not None


def _as_arrays(key: str, value: Any) -> Any:
    """`jax.numpy` takes no list of numbers for an array."""
    if key == "operands":  # einsum's lists are its subscripts
        return value
    if not isinstance(value, list | tuple | range):
        return value
    if key in _SEQUENCES or has_tracer(value):
        return [_as_arrays("", each) for each in value]
    return np.asarray(value)


def _common_dtype(name: str, given: dict[str, Any], operands: Sequence[Any], expected: Any) -> NumpyType | None:
    """The dtype in which NumPy computes. None if each operand keeps its own."""
    dtypes = {each.dtype for each in jax.tree.leaves(expected) if is_array(each)}
    if len(dtypes) != 1 or not operands or any(map(_is_callback, jax.tree.leaves(given))):
        return None
    (dtype,) = dtypes
    if name in ("isclose", "allclose"):
        return np.result_type(1.0, *(dtype_of(each) if is_array(each) else each for each in operands))
    if (
        name in _POSITIONS
        or (name in _SPREADS and given.get("dtype"))
        or name in ("isin", "array_equal", "array_equiv")
    ):
        return np.result_type(*map(dtype_of, operands))
    return None if name.startswith("is") or dtype.kind == "c" else np.dtype(dtype)


def _is_callback(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _converted(
    name: str, given: dict[str, Any], data: dict[str, Any], dtype: NumpyType | None, operands: Sequence[Any]
) -> dict[str, Any]:
    def as_data(key: str, value: Any) -> Any:
        if not is_array(value) and (not isinstance(value, int | float) or key == "operands"):
            return value
        own = dtype_of(value) if dtype is None else dtype
        if name == "clip" and type(value) is int and own.kind in "iu":
            limits = np.iinfo(casts.carrier(own))
            value = {"min": max(value, limits.min), "max": min(value, limits.max)}.get(key, value)
        if name in _PRODUCTS and own == np.float16:  # the device multiplies parts first, which could vanish in float16
            return casts.cast(value, own).astype(np.float32)
        if name in _SUMS and len(operands) == 1 and _sum_fits(value):
            return casts.cast(value, own)
        return casts.operand(value, own, exact=name in (*_POSITIONS, "isin", "array_equal"))

    def as_setting(value: Any) -> Any:
        if _is_callback(value):
            own = dtype_of(operands[0])
            return lambda x, *args, **kwargs: value(current().as_numpy(x, own), *args, **kwargs)
        return current().snapshots.take(value)

    converted = {
        key: mapped(functools.partial(as_data, key), data[key]) if key in data else mapped(as_setting, value)
        for key, value in given.items()
    }
    for key in _ARRAY_SETTINGS & converted.keys():
        if isinstance(converted[key], list | tuple):
            converted[key] = current().snapshots.take(_as_arrays(key, converted[key]))
    if given.get("dtype") and name in _PRODUCTS:
        del converted["dtype"]  # the operand has it, and `_like` restores it
    elif given.get("dtype"):
        converted["dtype"] = casts.carrier(np.dtype(given["dtype"]))
    return converted


def _sum_fits(x: Any) -> bool:
    """Whether no sum of its elements can overflow 32 bits, as for a mask or an image."""
    dtype = dtype_of(x)
    return dtype.kind in "biu" and int(x.size) << (1 if dtype.kind == "b" else 8 * dtype.itemsize) < 2**31


def _invoke(twin: Any, given: dict[str, Any]) -> Any:
    parameters, args, kwargs = _signature(twin).parameters, [], dict(given)
    if "dtype" not in parameters:
        kwargs.pop("dtype", None)
    if twin is jnp.einsum:
        return twin(*kwargs.pop("operands"), **kwargs)
    for key, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            args += kwargs.pop(key, ())
        elif parameter.kind is parameter.POSITIONAL_ONLY or (key in kwargs and parameter.kind < parameter.KEYWORD_ONLY):
            args.append(kwargs.pop(key, parameter.default))
        else:
            break
    return twin(*args, **kwargs)


def _like(results: Any, expected: Any, settle: Callable[[NumpyType], NumpyType], check_shapes: bool) -> Any:
    """The twin's results in the structure and dtypes of NumPy's."""
    if isinstance(expected, list | tuple) and isinstance(results, list | tuple):
        model = expected if len(expected) == len(results) else [expected[0]] * len(results)
        parts = [_like(*pair, settle, check_shapes) for pair in zip(results, model, strict=True)]
        return getattr(type(expected), "_make", type(expected))(parts)
    if not isinstance(results, jax.Array):
        return results
    expected = np.asarray(expected)
    if check_shapes and results.shape != expected.shape:
        raise ValueError(f"JAX gives the shape {results.shape}, and NumPy {expected.shape}")
    return casts.as_result(results, settle(expected.dtype))
