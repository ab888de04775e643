"""The MAU's inputs and outputs, which its vector and matrix modes share."""

from __future__ import annotations

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial.chip import PES, Chip
from backends.spatial.execution import conversions, ports
from backends.spatial.execution.bus import Array, Bus, fit, pack_halves, split
from backends.spatial.execution.ports import UnitOutput
from backends.spatial.execution.tree import Tree
from backends.spatial.formats import DOUBLE, HALF, SINGLE, Format
from backends.spatial.rules.legality import has_addend

_SIGNS = {16: [0x80008000] * 4, 32: [0x80000000] * 4, 64: [0x80000000, 0]}


def mau_input(operand: isa.Operand, bits: int, words: int, chip: Chip) -> ports.Reader:
    """Reads `words` words of floats that are `bits` wide, after the operand's conversion and negation."""
    read = ports.reader(operand, chip)
    signs = np.array(_SIGNS[bits][:words], np.uint32)[:, None, None] if operand.negate else None

    def convert(tree: Tree) -> Bus:
        bus = read(tree)
        if operand.convert == "r":
            bus = conversions.singles_to_halves(fit(bus, 4))
        elif operand.convert == "e":
            widen = conversions.singles_to_doubles if bits == 64 else conversions.halves_to_singles
            bus = widen(fit(bus, words // 2))
        return fit(bus, words) if signs is None else fit(bus, words) ^ signs

    return convert


def addend_input(mau: isa.Mau, chip: Chip) -> ports.Reader:
    words = 4 if mau.precision == "h" else 2
    if has_addend(mau):
        return mau_input(mau.sources[-1], 64 if mau.precision == "d" else 32, words, chip)
    return lambda tree: tree.zeros(words)


def result_format(mau: isa.Mau) -> Format:
    if mau.precision == "d":
        return SINGLE if mau.narrow else DOUBLE
    return HALF if mau.narrow else SINGLE


def multiplying_pes(mau: isa.Mau) -> Array:
    """For double precision: whether each `[PE, 1]` multiplies. The others only pass their addend on."""
    return np.array([not mau.pair or (pe < PES // 2) == (mau.pair == "u") for pe in range(PES)])[:, None]


def mau_output(mau: isa.Mau, results: Array, undefined: Array | None = None) -> UnitOutput:
    """`results` holds one element for each `[cycle, element, PE, MAB]`. A flag says that it is not negative."""
    form = result_format(mau)
    if form == DOUBLE:
        bus = split(results)
    else:
        bus = pack_halves(results) if form == HALF else results.astype(np.uint32, copy=False)
    if not ports.wants_flags(mau):
        return UnitOutput(bus, None, undefined)
    flagged = (results & form.sign == 0) * np.uint32(0xFFFF)
    flags = pack_halves(flagged.repeat(4 // results.shape[1], axis=1))
    if mau.precision == "d" and mau.narrow:
        flags[:, 1] = 0
    return UnitOutput(bus, flags, undefined)
