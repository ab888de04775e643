"""The methods and properties of a NumPy array. Most are the function of the same name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernellang.callsite import refuse
from kernellang.frontends.numpy_style import casts, functions
from kernellang.frontends.numpy_style.stand_ins import ask_numpy, by_jax
from kernellang.frontends.numpy_style.tracing import current, dtype_of

AS_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "cumprod", "cumsum", "diagonal"),
    *("dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "searchsorted", "sort", "squeeze"),
    *("std", "sum", "swapaxes", "take", "trace", "var"),
)


def _copied(x: Any) -> Any:
    return current().as_numpy(jnp.copy(x), dtype_of(x))


def astype(x: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = ask_numpy(np.ndarray.astype, [x, dtype, *args], kwargs).dtype
    if dtype == dtype_of(x) and not kwargs.get("copy", True):
        return x
    return current().as_numpy(jnp.copy(casts.cast(x, dtype)), dtype)


def _view(x: Any, *args: Any, **kwargs: Any) -> Any:
    result = ask_numpy(lambda x: np.empty(x.shape, x.dtype).view(*args, **kwargs), [x], {}, whole=True)
    source, dtype = dtype_of(x), result.dtype
    if type(result) is not np.ndarray or (dtype != source and 8 in (source.itemsize, dtype.itemsize)):
        refuse("unsupported", f"the device cannot view {source} in that way", "use astype, or a dtype of 32 bits")
    with by_jax("view", lambda: None):
        return x if dtype == source else current().as_numpy(x.view(dtype), dtype)


def _one_or_all(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values or None


def _reshape(x: Any, *shape: Any, **kwargs: Any) -> Any:
    return functions.call(np.reshape, [x, _one_or_all(shape)], kwargs)


def _byteswap(x: Any) -> Any:
    if dtype_of(x).itemsize == 8:
        refuse("unsupported", f"{dtype_of(x)} is carried in 32 bits, so its bytes cannot be swapped", "use astype")
    return current().as_numpy(x.byteswap(), dtype_of(x))


OTHERS: dict[str, Callable[..., Any]] = {
    "astype": astype,
    "view": _view,
    "reshape": _reshape,
    "byteswap": _byteswap,
    "transpose": lambda x, *axes: functions.call(np.transpose, [x, _one_or_all(axes)], {}),
    "flatten": lambda x, *args, **kwargs: _copied(functions.call(np.ravel, [x, *args], kwargs)),
    "compress": lambda x, condition, *args, **kwargs: functions.call(np.compress, [condition, x, *args], kwargs),
    **dict.fromkeys(("copy", "conj", "conjugate", "__copy__", "__deepcopy__"), lambda x, *_, **__: _copied(x)),
}

PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: functions.call(np.transpose, [x], {}),
    "mT": lambda x: functions.call(np.matrix_transpose, [x], {}),
    "real": lambda x: functions.call(np.real, [x], {}),
    "imag": lambda x: functions.call(np.imag, [x], {}),
    # A float64 has narrowed, so that np.finfo(x.dtype) suits what the device holds.
    "dtype": lambda x: dtype_of(x) if casts.is_wide(dtype_of(x)) else lax.dtype(x),
    "itemsize": lambda x: dtype_of(x).itemsize,
    "nbytes": lambda x: dtype_of(x).itemsize * x.size,
}
