"""Makes a call in NumPy itself, with an array of zeros or ones for each tracer, to learn its dtype or its error."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from kernellang.callsite import refuse
from kernellang.errors import KernelError, first_line
from kernellang.frontends.numpy_style.tracing import dtype_of, is_array, is_tracer

_LARGEST = 1 << 14  # elements of an operand. A product of whole weights would take minutes.


def stand_in(value: Any, fill: int = 0) -> Any:
    """Takes no memory."""
    return np.broadcast_to(np.array(fill, dtype_of(value)), value.shape) if isinstance(value, jax.Array) else value


def _corner(value: Any) -> Any:
    is_cut = isinstance(value, jax.Array) or (isinstance(value, np.ndarray) and value.size > _LARGEST)
    return stand_in(value, 1)[(*[slice(2)] * value.ndim, ...)] if is_cut else value


def mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `jax.tree.map`, it takes dicts in their own order."""
    if type(value) in (tuple, list):
        return type(value)(mapped(convert, each) for each in value)
    return {key: mapped(convert, each) for key, each in value.items()} if type(value) is dict else convert(value)


def has_tracer(value: Any) -> bool:
    return any(map(is_tracer, jax.tree.leaves(value)))


def is_large(operands: Any) -> bool:
    return any(is_array(each) and math.prod(each.shape) > _LARGEST for each in jax.tree.leaves(operands))


def ask_numpy(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], whole: bool = False) -> Any:
    """Its result has the right dtypes, and the right shapes unless an operand `is_large`.

    Zeros are good indices and ones are good weights, so an error is NumPy's verdict only if both end in one.
    """

    def attempt(convert: Callable[[Any], Any]) -> Any:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return function(*mapped(convert, list(args)), **mapped(convert, kwargs))

    if not whole and is_large((args, kwargs)):
        with contextlib.suppress(Exception):
            return attempt(_corner)
    with contextlib.suppress(Exception):
        return attempt(lambda value: stand_in(value, 1))
    return attempt(stand_in)


@contextlib.contextmanager
def by_jax(name: str, ask_again: Callable[[], Any]) -> Iterator[None]:
    """Refuses a call that NumPy takes and its twin does not. `ask_again` raises what only the whole shapes show."""
    try:
        yield
    except (KernelError, jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        raise
    except Exception as problem:
        ask_again()
        advice = "write it in other terms, or compute it outside the function"
        refuse("unsupported", f"this use of NumPy's {name} cannot be compiled: {first_line(problem)}", advice)


def is_rejection(problem: BaseException) -> bool:
    """Whether NumPy raised it when it was asked."""
    entry = problem.__traceback__
    while entry is not None and entry.tb_frame.f_code is not ask_numpy.__code__:
        entry = entry.tb_next
    return entry is not None and not isinstance(problem, jax.errors.JAXTypeError)
