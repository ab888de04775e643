"""The ALU. Each operation maps unsigned lanes to its result and a function that gives its flags."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip
from backends.spatial.execution import conversions, ports
from backends.spatial.execution.bus import Array, Bus, fit, flag_bits, from_lanes, lanes
from backends.spatial.execution.ports import Unit, UnitOutput
from backends.spatial.execution.tree import Tree
from backends.spatial.formats import FORMATS, Format

Lanewise = tuple[Array, Callable[[], Array] | None]

# The five mantissa bits of rsqrt, by the parity of the exponent field and the top four mantissa bits. The manual says
# only "about 5 bits"; third parties read these from PFN's emulator.
_RSQRT = np.array(
    [
        [13, 11, 10, 9, 8, 7, 6, 5, 4, 4, 3, 2, 2, 1, 1, 0],
        [31, 30, 28, 26, 25, 23, 22, 21, 20, 19, 18, 17, 16, 15, 14, 13],
    ],
    np.uint8,
)


def _signed(values: Array) -> Array:
    return values.view(f"int{8 * values.itemsize}")


def _exponent(values: Array, form: Format) -> Array:
    return (values >> form.mantissa_bits) & form.top_exponent


def _add(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    other = first.dtype.type(1) if alu.operation in ("inc", "dec") else second
    adds = alu.operation in ("inc", "add")
    result = first + other if adds else first - other
    if alu.unsigned:
        return result, lambda: result >= first if adds else first >= other
    return result, lambda: _signed(result) >= 0


def _logic(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    result: Array
    if alu.operation == "not":
        result = ~first
    elif alu.operation == "lnot":
        result = (first == 0).astype(first.dtype)
    else:
        result = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}[alu.operation](first, second)
    return result, lambda: result == 0


def _shift(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    bits = 8 * first.itemsize
    # The count is taken modulo twice the width. NumPy, like the chip, shifts everything out from the width on.
    count = second & (2 * bits - 1)
    if alu.operation == "lsl":
        result = first << count
    elif alu.operation == "lsr":
        result = first >> count if alu.unsigned else (_signed(first) >> _signed(count)).view(first.dtype)
    else:
        left = (count if alu.operation == "bsl" else 2 * bits - count) & (bits - 1)
        result = (first << left) | (first >> (bits - left))
    return result, lambda: result == 0


def _order(values: Array, alu: isa.Alu) -> Array:
    """Keys that compare as the values do. All zeros are equal, and infinities compare by their mantissas."""
    if alu.precision not in FORMATS:
        return values if alu.unsigned else _signed(values)
    form = FORMATS[alu.precision]
    magnitude = _signed(values & (form.sign - 1)) * (_exponent(values, form) != 0)
    keys: Array = np.where(_signed(values) < 0, -magnitude, magnitude)
    return keys


def _extreme(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    chosen = (np.greater_equal if alu.operation == "max" else np.less_equal)(_order(first, alu), _order(second, alu))
    return np.where(chosen, first, second), lambda: chosen


def _packbit(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    return (first << 1) | (second >> (8 * first.itemsize - 1)), lambda: _signed(second) >= 0


def _relu(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    sign = FORMATS[alu.precision].sign
    passes = first & (sign >> int(alu.operation.removeprefix("relu") or 0)) == 0
    return np.where(passes, second, sign), lambda: passes


def _leaky_relu(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    form = FORMATS[alu.precision]
    exponent = _signed(_exponent(second, form))
    moved = exponent + {"lrelud": -1, "lreluo": -3, "ilrelud": 1}[alu.operation]
    bounded = moved.clip(0, form.top_exponent)
    mantissa = (second & ((1 << form.mantissa_bits) - 1)) * ((moved > 0) & (moved < form.top_exponent))
    scaled = (second & form.sign) | (bounded.view(second.dtype) << form.mantissa_bits) | mantissa
    passes = _signed(first) >= 0
    return np.where(passes | (exponent == 0) | (exponent == form.top_exponent), second, scaled), lambda: passes


def _rsqrt(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    form = FORMATS[alu.precision]
    exponent = _exponent(first, form)
    mantissa = _RSQRT.take((first >> (form.mantissa_bits - 4)).astype(np.intp) & 31).astype(first.dtype)
    field = form.bias + (form.bias - 1) // 2 - (exponent + 1) // 2
    return (field << form.mantissa_bits) | (mantissa << (form.mantissa_bits - 5)), lambda: _signed(first) >= 0


def _floor(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    form = FORMATS[alu.precision]
    exponent, negative = _exponent(first, form), _signed(first) < 0
    fraction_bits = (form.bias + form.mantissa_bits - _signed(exponent)).clip(0, form.mantissa_bits).view(first.dtype)
    fraction = (first.dtype.type(1) << fraction_bits) - 1
    whole = (first + fraction * negative) & ~fraction
    below_one = negative * first.dtype.type(form.bits(-1.0))
    return np.where(exponent == 0, first, np.where(exponent < form.bias, below_one, whole)), None


def _to_integer(alu: isa.Alu, first: Array, second: Array) -> Lanewise:
    """Toward zero, saturating. The unsigned form converts the magnitude."""
    form = FORMATS[alu.precision]
    power = _signed(_exponent(first, form)) - form.bias
    digits = (first & ((1 << form.mantissa_bits) - 1)) | (1 << form.mantissa_bits)
    shift = power - form.mantissa_bits
    magnitude = (digits << shift.clip(0).view(first.dtype)) >> (-shift).clip(0).view(first.dtype)
    bits = 8 * first.itemsize
    if alu.unsigned:
        return np.where(power >= bits, (1 << bits) - 1, magnitude), None
    negative = _signed(first) < 0
    limit = first.dtype.type(form.sign - 1) + negative
    return np.where(power >= bits - 1, limit, np.where(negative, -magnitude, magnitude)), None


_LANEWISE = {
    name: function
    for names, function in [
        ("inc dec add sub", _add),
        ("not lnot and or xor", _logic),
        ("lsl lsr bsl bsr", _shift),
        ("max min", _extreme),
        ("packbit", _packbit),
        ("relu relu0 relu1 relu2 relu3", _relu),
        ("lrelud lreluo ilrelud", _leaky_relu),
        ("rsqrt", _rsqrt),
        ("floor", _floor),
        ("ftoi", _to_integer),
    ]
    for name in names.split()
}


def _input(operand: isa.Operand, bits: int, chip: Chip) -> ports.Reader:
    read = ports.reader(operand, chip, bits)
    return (lambda tree: conversions.singles_to_halves(fit(read(tree), 4))) if operand.convert else read


def immediate_unit(immediate: isa.Immediate) -> Unit:
    def unit(tree: Tree) -> UnitOutput:
        bus = tree.zeros(4)
        bus[:, :: 2 if immediate.alternate else 1] = immediate.word
        return UnitOutput(bus)

    return unit


def alu_unit(alu: isa.Alu, chip: Chip) -> Unit:
    bits, flagged = isa.BITS[alu.precision], ports.wants_flags(alu)
    inputs = [_input(operand, bits, chip) for operand in alu.sources]

    def passa(tree: Tree) -> UnitOutput:
        bus = inputs[0](tree)
        return UnitOutput(bus, flag_bits(lanes(fit(bus, 2), bits) == 0, bits) if flagged else None)

    def lanewise(tree: Tree) -> UnitOutput:
        buses: list[Bus] = [read(tree) for read in inputs]
        operands = [lanes(fit(bus, 2), bits) for bus in buses]
        result, flags = _LANEWISE[alu.operation](alu, operands[0], operands[-1])
        bus = from_lanes(result)
        if buses[0].shape[1] == 4:
            # The first input's second long word passes through.
            bus = np.concatenate([bus, buses[0][:, 2:]], axis=1)
        return UnitOutput(bus, flag_bits(flags(), bits) if flagged and flags else None)

    match alu.operation:
        case "zero":
            return lambda tree: UnitOutput(tree.zeros(1))
        case "passa":
            return passa
        case "msl" | "msr":
            senders = [3, 0, 1, 2] if alu.operation == "msl" else [1, 2, 3, 0]
            return lambda tree: UnitOutput(fit(inputs[0](tree), 2).take(senders, axis=2))
        case "bfn" | "bfe":
            options = (alu.precision, alu.mantissa_bits, alu.operation == "bfe")
            return lambda tree: UnitOutput(conversions.to_block_float(inputs[0](tree), *options))
    return lanewise
