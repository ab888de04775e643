"""A result that overlaps an input comes out as in NumPy: as if every input were read first.

transpose(a, out=a)     ->      transpose(copy(a), out=a)
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeGuard, TypeVar

import kernellang.language as nl
from stdlib_kernels.arguments import Tensor
from stdlib_kernels.blocks import move
from stdlib_kernels.tiling import wait_for_cores

__tracebackhide__ = True  # the wrapper is no line of a diagnosis or a profile

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def reads_first(
    written: str = "out", in_place: str | None = None
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Gives a kernel a copy of each input that shares memory with its argument `written`.

    The kernel reads each element of the argument `in_place` just before it writes that one, so the very view that is
    written needs no copy there.
    """

    def decorate(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(kernel)

        @functools.wraps(kernel)
        def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as problem:
                raise TypeError(f"{kernel.__name__}(): {problem}") from None
            given = bound.arguments.get(written)
            results = [each for each in (given if isinstance(given, tuple | list) else [given]) if _is_plain(each)]
            for name in [name for name in bound.arguments if name != written] if results else ():
                bound.arguments[name] = _apart(bound.arguments[name], results, name == in_place)
            return kernel(*bound.args, **bound.kwargs)

        return guarded

    return decorate


def _is_plain(x: Any) -> TypeGuard[Tensor]:
    """Whether a kernel takes it. What else is given goes on to the kernel, which says what is wrong with it."""
    return isinstance(x, Tensor) and nl.is_hbm(x.buffer) and x.size > 0 and not x.is_indirect()


def _apart(x: Any, results: list[Tensor], in_place: bool) -> Any:
    if type(x) in (tuple, list):
        return type(x)(_apart(each, results, in_place) for each in x)
    if not _is_plain(x) or all((in_place and _is_same(x, out)) or not x.overlaps(out) for out in results):
        return x
    copied = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    move(copied, x)
    wait_for_cores(copied)
    return copied


def _is_same(x: Tensor, out: Tensor) -> bool:
    def axes(view: Tensor) -> list[list[int]]:
        return [[stride, size] for stride, size in view.get_pattern() if size > 1]

    return (x.offset, x.dtype.itemsize, axes(x)) == (out.offset, out.dtype.itemsize, axes(out))
