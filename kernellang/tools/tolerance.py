"""How far two results may differ by default, and which of their elements differ by more."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kernellang.ir import dtypes
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Copy, Loop, Map, Matmul, Op
from kernellang.ir.program import Program
from kernellang.runtime.arrays import Array, dtype_of
from kernellang.runtime.targets import Target

# A few units in the last place for the narrow types; for float32, room for long sums in another order.
_RELATIVE = {
    dtypes.float32: 1e-4,
    dtypes.tfloat32: 4e-3,
    dtypes.float16: 4e-3,
    dtypes.bfloat16: 2e-2,
    dtypes.float8_e4m3: 0.13,
    dtypes.float8_e4m3fn: 0.13,
    dtypes.float8_e5m2: 0.26,
}
_SMALLEST_FILL = 1000.0
_MOST_NOISE = 16


class Tolerance(NamedTuple):
    rtol: float
    atol: float


def relative_errors(program: Program, target: Target) -> dict[Buffer, float]:
    """For each buffer, the default `rtol` of the coarsest rounding on the way to it. A mere move costs no accuracy."""
    errors: dict[Buffer, float] = collections.defaultdict(float)

    def own(op: Op, dst: View) -> float:
        moves = type(op) is Copy and op.src.dtype is dst.dtype
        rounding = relative([dst.dtype], target) if target.machine.precise and not moves else 0.0
        # A machine with arithmetic of its own may round the operands of a product as well.
        factors: tuple[View, ...] = (op.stationary, op.moving) if type(op) is Matmul else ()
        if type(op) is Map and dst.dtype is dtypes.bfloat16:  # in-memory arithmetic takes these as well
            factors = (dst,)
        return max([rounding, *(target.tolerance.get(view.dtype, 0.0) for view in factors)])

    def follow(body: Sequence[Op]) -> bool:
        grew = False
        for op in body:
            while type(op) is Loop and follow(op.body):
                grew = True
            for view in op.writes():
                error = max([own(op, view), *(errors[read.storage] for read in op.reads())])
                if error > errors[view.storage]:
                    errors[view.storage], grew = error, True
        return grew

    follow(program.schedule)
    return errors


def relative(types: Iterable[DType | None], target: Target) -> float:
    """The default `rtol`: that of the coarsest of these types on that target, where no product is involved."""
    only_products = getattr(target.machine, "tolerance_is_for_products", False)
    tables = (_RELATIVE,) if only_products else (_RELATIVE, target.tolerance)
    return max((table.get(dtype, 0.0) for dtype in types if dtype is not None for table in tables), default=0.0)


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or getattr(dtype_of(array.dtype), "kind", "") == "float"


def choose(expected: Array, rtol: float, atol: float | None = None, of_largest: float = 0.0) -> Tolerance:
    """The default `atol` is `rtol` times the size of a typical expected value, or `of_largest` times the largest."""
    if atol is None:
        sizes = _sizes(expected)
        atol = max(rtol * float(np.quantile(sizes, 0.75)), of_largest * float(sizes.max())) if sizes.size else 0.0
    return Tolerance(rtol, atol)


def close_as_a_whole(got: Array, expected: Array, rtol: float) -> bool:
    """Whether the errors' norm is within `rtol` of the values'. Only then may single elements stray further."""
    counted = np.abs(expected) <= _sizes(expected).max(initial=0)
    return not np.linalg.norm(got[counted] - expected[counted]) > rtol * np.linalg.norm(expected[counted])


def with_noise(allowed: Tolerance, noise: float, got: Array, expected: Array) -> Tolerance:
    """`atol` rises to twice the measured noise, within a limit: a step in the function moves a result by any amount."""
    if not close_as_a_whole(got, expected, allowed.rtol):
        return allowed
    return allowed._replace(atol=min(max(allowed.atol, 2 * noise), _MOST_NOISE * allowed.atol))


def _sizes(values: Array) -> Array:
    """The magnitudes, without zeros, and without huge values near the largest: a mask's fill."""
    sizes: Array = np.abs(values[np.isfinite(values) & (values != 0)])
    unmasked: Array = sizes[sizes < max(_SMALLEST_FILL, 0.9 * sizes.max(initial=0))]
    return unmasked if unmasked.size else sizes


def excess(got: Array, expected: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Each element's error, and where that is too much. A NaN or an infinity matches only its like."""
    with np.errstate(invalid="ignore"):
        alike = (got == expected) | (np.isnan(got) & np.isnan(expected))
        errors = np.where(alike, 0, np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf))
        return errors, np.isinf(errors) | (errors > tolerance.atol + tolerance.rtol * np.abs(expected))


def worst(errors: Array, wrong: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, errors, -1)), wrong.shape)))
