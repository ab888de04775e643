"""NumPy's ufuncs, and so its operators, with NumPy's promotion and its results at the edges."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax

from kernellang.callsite import refuse
from kernellang.frontends.jaxpr import marks
from kernellang.frontends.numpy_style import casts
from kernellang.frontends.numpy_style.stand_ins import ask_numpy, by_jax, has_tracer
from kernellang.frontends.numpy_style.tracing import NumpyType, current, dtype_of, is_array, is_tracer
from kernellang.runtime.narrowing import TOLERATED, WHOLE

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_STEPWISE = (*_COMPARISONS, "floor_divide", "remainder", "fmod", "divmod")
# One rounding of these is what float16 gives anyway. NumPy computes the others in float32.
_IN_HALF = (*_COMPARISONS, "add", "subtract", "multiply", "maximum", "minimum", "negative", "absolute", "matmul")
_EXPONENTIAL = ("exp", "exp2", "expm1", "sinh", "cosh", "power", "float_power", "ldexp")
_PERIODIC = ("sin", "cos", "tan", "remainder", "fmod", "divmod")
_LAYOUT = ("casting", "order", "subok", "signature", "dtype")  # NumPy's answer has settled these


def twin_of(name: str, *modules: Any) -> Any:
    for module in modules:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(name)(module)
    refuse("unsupported", f"NumPy's {name} cannot be compiled", "use the functions that jax.numpy has too")


def as_operand(value: Any) -> Any:
    """An array, or a Python number, which takes the other operands' type."""
    if is_array(value) or type(value) in (int, float, complex):
        return value
    return jnp.asarray(value) if has_tracer(value) else np.asanyarray(value)


def call(ufunc: np.ufunc, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name, operands = ufunc.__name__, list(map(as_operand, operands))
    twin = twin_of(name, jnp, jax.scipy.special)
    ask_numpy(ufunc, operands, keywords)
    with by_jax(name, lambda: ask_numpy(ufunc, operands, keywords, whole=True)):
        loop = _loop(ufunc, operands, keywords)
        if name in _COMPARISONS and (known := _compare_integers(ufunc, operands)) is not None:
            return casts.as_result(known, loop[-1])
        exact = name in _STEPWISE
        given = [casts.operand(value, dtype, exact) for value, dtype in zip(operands, loop, strict=False)]
        if name not in _IN_HALF:
            given = [each.astype(np.float32) if each.dtype == np.float16 else each for each in given]
        if loop[0].kind in "iu" and name in _ON_INTEGERS:
            twin = functools.partial(_ON_INTEGERS[name], loop[0])
        elif casts.is_float(loop[0]):
            twin = _on_floats(name, operands) or twin
        results = twin(*given, **{key: value for key, value in keywords.items() if key not in _LAYOUT})
        if name in _EXPONENTIAL and loop[-1] == np.float64:
            ordinary = functools.reduce(operator.and_, (jnp.isfinite(each) & (each != 0) for each in given))
            current().watch_range(ordinary & (jnp.isinf(results) | (results == 0)), name)
        if loop[0] == np.float64:
            _forbid_lost_digits(name, given, results)
        if ufunc.nout > 1:
            return tuple(map(casts.as_result, results, loop[ufunc.nin :]))
        # Arithmetic that changes nothing, such as `x ** 1`, gives JAX the array itself, and NumPy a new one.
        return casts.as_result(jnp.copy(results) if any(results is each for each in given) else results, loop[-1])


def _forbid_lost_digits(name: str, given: Sequence[Any], result: Any) -> None:
    """Where only the last digits of a large float64 count, as for a timestamp less an epoch, or its time of day."""
    reason = f"float64 is carried as float32, which lacks the digits that {name} needs; subtract the offset first"
    if name in _PERIODIC and is_tracer(given[0]):
        size, period = abs(given[0]), abs(given[1]) if len(given) > 1 else 1
        marks.forbid(jnp.isfinite(size) & (size > WHOLE) & (size > WHOLE * TOLERATED * period), reason)
    elif name in ("add", "subtract") and result.size:
        for offset in (abs(each) for each in given if not is_tracer(each) and (abs(each) > WHOLE).all()):
            if np.isfinite(offset).all():
                marks.forbid((abs(result) < offset / (WHOLE * TOLERATED)).all(), reason)


def _loop(ufunc: np.ufunc, operands: Sequence[Any], keywords: dict[str, Any]) -> list[NumpyType]:
    """The dtypes of the operands and results in NumPy's inner loop."""
    types = tuple(dtype_of(each) if is_array(each) else type(each) for each in operands)
    chosen = {key: keywords[key] for key in ("casting", "signature") if key in keywords}
    if keywords.get("dtype") is not None:
        chosen["signature"] = (None,) * ufunc.nin + (np.dtype(keywords["dtype"]),) * ufunc.nout
    loop = ufunc.resolve_dtypes(types + (None,) * ufunc.nout, **chosen)
    return [dtype if "signature" in chosen else casts.settled(dtype, operands) for dtype in loop]


def _compare_integers(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    """The comparisons for which NumPy needs more than 32 bits, as in `ids < 2**40`. None for any other."""

    def unequal(larger: Any) -> bool:
        return bool(ufunc(*(int(each is larger) for each in operands)))

    for x, y in (operands, operands[::-1]):
        if is_tracer(x) and x.dtype.kind in "iu" and isinstance(y, int | np.integer):
            limits = np.iinfo(x.dtype)
            if not limits.min <= int(y) <= limits.max:
                return jnp.full_like(x, unequal(x if y < 0 else y), bool)
        if is_array(x) and is_array(y) and x.dtype.kind == "i" and y.dtype.kind == "u" and y.dtype.itemsize >= 4:
            given = [casts.cast(each, dtype_of(each)) for each in operands]
            as_unsigned = getattr(jnp, ufunc.__name__)(*(each.astype(np.uint32) for each in given))
            return jnp.where(given[operands[1] is x] < 0, unequal(y), as_unsigned)
    return None


def _by_zero_is_zero(divide: Callable[[Any, Any], Any]) -> Callable[[NumpyType, Any, Any], Any]:
    def rule(dtype: NumpyType, x: Any, y: Any) -> Any:
        if dtype == np.int64 and divide is jnp.floor_divide and (is_tracer(y) or (y == -1).any()):
            casts.forbid_overflow((x == -(2**31)) & (y == -1), dtype)
        x, y = (marks.wrapping(each) if is_tracer(each) and casts.is_wide(dtype) else each for each in (x, y))
        if not is_tracer(y) and y.all():
            return divide(x, y)
        return jnp.where(y == 0, np.zeros((), x.dtype), divide(x, jnp.where(y == 0, np.ones((), y.dtype), y)))

    return rule


_floor_divide, _remainder = _by_zero_is_zero(jnp.floor_divide), _by_zero_is_zero(jnp.remainder)


def _integer_power(dtype: NumpyType, x: Any, y: Any) -> Any:
    """By squaring. JAX's own reads only the low six bits of the exponent."""
    if not is_tracer(y) and not y.ndim:
        return lax.integer_pow(x, int(y))
    marks.forbid(jnp.asarray(y < 0), "NumPy does not raise integers to negative powers")
    result, square = jnp.ones_like(x), marks.wrapping(x)
    y = marks.wrapping(y) if is_tracer(y) else y
    for place in range(int(np.iinfo(y.dtype).max if is_tracer(y) else y.max(initial=1)).bit_length()):
        result, square = jnp.where((y >> place) & 1 == 1, result * square, result), square * square
    if casts.is_wide(dtype):
        size = abs(x.astype(np.float32)) ** y.astype(np.float32)
        casts.forbid_overflow(size - abs(result.astype(np.float32)) > 0.25 * size, dtype)
        casts.forbid_overflow((result < 0) != ((x < 0) & (y & 1 == 1)), dtype)
        casts.forbid_overflow(size > 1.001 * np.iinfo(x.dtype).max, dtype)
    return result


def _left_shift(dtype: NumpyType, x: Any, places: Any) -> Any:
    result = jnp.left_shift(x, places)
    if casts.is_wide(dtype):
        casts.forbid_overflow((jnp.right_shift(result, places) != x) & (places >= 0) & (places < 64), dtype)
    return result


def _invert(dtype: NumpyType, x: Any) -> Any:
    if dtype == np.uint64:
        refuse("unsupported", "uint64 is carried in 32 bits, and no result of ~ would fit", "convert it to uint32")
    return ~x


def _reciprocal(dtype: NumpyType, x: Any) -> Any:
    marks.forbid(x == 0, "NumPy leaves the reciprocal of the integer 0 to the processor")
    return lax.div(jnp.ones_like(x), x)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _by_zero_is_zero(jnp.fmod),
    "divmod": lambda *given: (_floor_divide(*given), _remainder(*given)),
    "power": _integer_power,
    "left_shift": _left_shift,
    "invert": _invert,
    "reciprocal": _reciprocal,
}


def _float_floor_divide(x: Any, y: Any) -> Any:
    if not is_tracer(y) and y.all():
        return jnp.floor_divide(x, y)
    return jnp.where(y == 0, jnp.divide(x, y), jnp.floor_divide(x, y))


def _on_floats(name: str, operands: Sequence[Any]) -> Callable[..., Any] | None:
    if name == "power" and type(exponent := operands[1]) in (int, float):
        if exponent == 0.5:
            return lambda x, _: jnp.sqrt(x)
        if abs(exponent) <= 64 and exponent == int(exponent) and exponent >= -1:
            return lambda x, _: lax.integer_pow(x, int(exponent))
    if name == "divmod":
        return lambda x, y: (_float_floor_divide(x, y), jnp.remainder(x, y))
    return _float_floor_divide if name == "floor_divide" else None


def outer(ufunc: np.ufunc, x: Any, y: Any, keywords: dict[str, Any]) -> Any:
    x, y = (each if is_tracer(each) else np.asanyarray(each) for each in (x, y))
    column = x.reshape(x.shape + (1,) * y.ndim)
    return call(ufunc, [current().as_numpy(column, dtype_of(x)), y], keywords)


_RUNNING = {"maximum": lax.cummax, "minimum": lax.cummin}


def fold(ufunc: np.ufunc, method: str, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """`reduce`, `accumulate` or `reduceat`."""
    name = f"{ufunc.__name__}.{method}"
    twin, (x, *indices) = twin_of(name, jnp), operands
    if has_tracer(indices):
        refuse("traced-value", f"the indices of {name} depend on the arguments", "pass them as constants")
    expected = ask_numpy(getattr(ufunc, method), operands, keywords, whole=bool(indices))
    with by_jax(name, lambda: ask_numpy(getattr(ufunc, method), operands, keywords, whole=True)):
        dtype = expected.dtype if keywords.get("dtype") else casts.settled(expected.dtype, [x])
        x, keywords = casts.operand(x, dtype), {key: value for key, value in keywords.items() if key != "dtype"}
        x = x.astype(np.float32) if dtype == np.float16 else x
        if keywords.get("initial") is not None:
            keywords["initial"] = casts.cast(keywords["initial"], dtype)
        if method == "accumulate" and ufunc.__name__ in _RUNNING and dtype != np.bool_:
            return casts.as_result(_RUNNING[ufunc.__name__](x, keywords.get("axis", 0) % x.ndim), dtype)
        if keywords.get("where", True) is True:
            keywords.pop("where", None)
        return casts.as_result(twin(x, *map(np.asarray, indices), **keywords), dtype)
