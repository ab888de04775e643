"""Exact division and 64-bit arithmetic on scalars, built from the IR's wrapping 32-bit maps.

Every target thus gives the same bits, with no operation of its own for them.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir.dtypes import uint32
from kernellang.ir.faults import DIVISOR
from kernellang.ir.memory import Index, View
from kernellang.ir.scalars import Expr, const
from kernellang.tracing.builder import Builder

Word = View | int
WORD_MASK = (1 << 32) - 1


def _shifted(value: Expr, places: int) -> Expr:
    return ("right_shift", value, const(places))


def _low_half(value: Expr) -> Expr:
    return ("bitwise_and", value, const(0xFFFF))


def _computed(builder: Builder, expr: Expr, *operands: Word) -> View:
    return builder.computed((1, 1), expr, *operands, compute=uint32)


def _high_product(builder: Builder, left: Word, right: Word) -> View:
    """The upper word of the unsigned product, from halves of 16 bits."""
    lowest = _shifted(("multiply", _low_half(0), _low_half(1)), 16)
    middle = _computed(builder, ("add", ("multiply", _shifted(0, 16), _low_half(1)), lowest), left, right)
    carried = _shifted(("add", ("multiply", _low_half(0), _shifted(1, 16)), _low_half(2)), 16)
    highest = ("add", ("multiply", _shifted(0, 16), _shifted(1, 16)), _shifted(2, 16))
    return _computed(builder, ("add", highest, carried), left, right, middle)


def wide(builder: Builder, function: str, left: Sequence[Word], right: Sequence[Word]) -> tuple[View, View]:
    """The sum, difference or product of two 64-bit values. Each is its low word and then its high word."""
    low = _computed(builder, (function, 0, 1), left[0], right[0])
    if function == "multiply":
        crossed = ("add", ("multiply", 0, 3), ("multiply", 1, 2))
        return low, _computed(builder, ("add", crossed, 4), *left, *right, _high_product(builder, left[0], right[0]))
    compared = (low, left[0]) if function == "add" else (left[0], right[0])
    return low, _computed(builder, (function, (function, 0, 1), ("less", 2, 3)), left[1], right[1], *compared)


def saturated(builder: Builder, dst: View, low: View, high: View) -> View:
    """A 64-bit value as the nearest int32."""
    fits = ("equal", ("add", 1, _shifted(0, 31)), const(0))
    nearest = ("add", const(WORD_MASK >> 1), _shifted(1, 31))
    return builder.map(dst, ("add", nearest, ("multiply", fits, ("subtract", 0, nearest))), low, high, compute=uint32)


def guarded(builder: Builder, value: View, tested: View, limit: int, name: str) -> View:
    """A copy of `value`, in a run that stops where `tested` is outside `range(limit)`. `name` words the fault."""
    held = builder.scratch(value.shape, value.dtype, name)
    builder.copy(held, value)
    result = builder.scratch(value.shape, value.dtype)
    builder.copy(result, View(held.storage, held.dtype, held.shape, held.strides, 0, Index(tested, 0, limit)))
    return result


def divide(builder: Builder, function: str, dst: View, left: Word, right: Word, signed: bool) -> None:
    """The quotient, rounded towards zero, or for "fmod" the remainder, which has the sign of `left`."""
    (dividend, left_sign), (divisor, right_sign) = (_magnitude(builder, each, signed) for each in (left, right))
    if isinstance(divisor, int):
        quotient = _by_constant(builder, dividend, divisor)
    else:
        is_zero = _computed(builder, ("equal", 0, const(0)), divisor)
        quotient = _long_division(builder, dividend, guarded(builder, divisor, is_zero, 1, DIVISOR))
    sign: Expr = ("bitwise_xor", 1, 2)
    negated = ("subtract", ("bitwise_xor", 0, sign), sign)
    result = negated if function == "divide" else ("subtract", 3, ("multiply", negated, 4))
    operands = (quotient, left_sign, right_sign) + (() if function == "divide" else (left, right))
    builder.map(dst, result, *operands, compute=uint32)


def _magnitude(builder: Builder, value: Word, signed: bool) -> tuple[Word, Word]:
    """The absolute value, and a word of ones where the value is negative."""
    if not signed:
        return value, 0
    if isinstance(value, int):
        return abs(value), WORD_MASK * (value < 0)
    sign = _computed(builder, ("subtract", const(0), _shifted(0, 31)), value)
    return _computed(builder, ("subtract", ("bitwise_xor", 0, 1), 1), value, sign), sign


def _by_constant(builder: Builder, dividend: Word, divisor: int) -> View:
    """Granlund and Montgomery's division by an invariant integer."""
    places = (divisor - 1).bit_length()
    if divisor == 1 << places:
        return _computed(builder, _shifted(0, places), dividend)
    high = _high_product(builder, dividend, ((1 << places) - divisor << 32) // divisor + 1)
    return _computed(builder, _shifted(("add", 1, _shifted(("subtract", 0, 1), 1)), places - 1), dividend, high)


def _long_division(builder: Builder, dividend: Word, divisor: View) -> View:
    left, quotient = _computed(builder, 0, dividend), _computed(builder, 0, 0)
    fits = ("less_equal", 1, ("right_shift", 0, 2))
    for place in reversed(range(32)):
        builder.map(quotient, ("add", ("add", 3, 3), fits), left, divisor, place, quotient, compute=uint32)
        taken = ("left_shift", ("multiply", fits, 1), 2)
        builder.map(left, ("subtract", 0, taken), left, divisor, place, compute=uint32)
    return quotient
