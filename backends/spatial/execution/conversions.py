"""Buses from one precision to another."""

from __future__ import annotations

import numpy as np

from backends.spatial.execution import half_kernels, kernels
from backends.spatial.execution.bus import Bus, fit, join, pack_halves, split
from backends.spatial.formats import DOUBLE, FORMATS, HALF, SINGLE

SINGLE_ONE = SINGLE.bits(1.0)
PSEUDO_SINGLE_BITS = 18


def halves_to_singles(bus: Bus) -> Bus:
    cycles, words, *rest = bus.shape
    return half_kernels.widen(bus.reshape(cycles * words, -1)).reshape(cycles, 2 * words, *rest)


def singles_to_halves(bus: Bus) -> Bus:
    singles = bus.reshape(-1)
    ones, zeros = np.full_like(singles, SINGLE_ONE), np.zeros_like(singles)
    return pack_halves(kernels.multiply_add(singles, ones, zeros, False, *HALF).reshape(bus.shape))


def singles_to_doubles(bus: Bus) -> Bus:
    wide = bus.astype(np.uint64)
    exponent = (wide >> SINGLE.mantissa_bits) & SINGLE.top_exponent
    extra_bits = DOUBLE.mantissa_bits - SINGLE.mantissa_bits
    finite = ((wide & (SINGLE.sign - 1)) << extra_bits) + ((DOUBLE.bias - SINGLE.bias) << DOUBLE.mantissa_bits)
    magnitude = np.where(exponent == SINGLE.top_exponent, DOUBLE.infinity, np.where(exponent == 0, 0, finite))
    return split(magnitude | ((wide & SINGLE.sign) << 32))


def to_block_float(bus: Bus, precision: str, half_bits: int | None, extended: bool) -> Bus:
    """A block lies across the four PEs: one long word of each, or for singles one word of each."""
    form, mabs = FORMATS[precision], bus.shape[-1]
    if half_bits:
        data = fit(bus, max(bus.shape[1], 2))
        converted = half_kernels.to_block_float(data.reshape(-1, 8, mabs), form.mantissa_bits - half_bits, extended)
        return converted.reshape(data.shape)
    elements = join(fit(bus, 2)).view(np.int64) if precision == "d" else fit(bus, 2)
    size, unused = (8, form.mantissa_bits - PSEUDO_SINGLE_BITS) if precision == "g" else (4, 0)
    converted = kernels.to_block_float(elements.reshape(-1, size, mabs), *form, unused).reshape(elements.shape)
    return split(converted.view(np.uint64)) if precision == "d" else converted
