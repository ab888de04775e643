"""The MAU's vector mode."""

from __future__ import annotations

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip
from backends.spatial.execution import conversions, doubles, kernels
from backends.spatial.execution.bus import join
from backends.spatial.execution.mau import addend_input, mau_input, mau_output, multiplying_pes, result_format
from backends.spatial.execution.ports import Unit, UnitOutput
from backends.spatial.execution.tree import Tree
from backends.spatial.formats import DOUBLE


def vector_unit(mau: isa.Mau, chip: Chip) -> Unit:
    count = 2 if mau.operation in ("fma", "mul") else 1
    factors = [mau_input(operand, isa.BITS[mau.precision], 2, chip) for operand in mau.sources[:count]]
    read_addend, form = addend_input(mau, chip), result_format(mau)

    def in_doubles(tree: Tree) -> UnitOutput:
        left = join(factors[0](tree)) * multiplying_pes(mau)
        right = join(factors[1](tree)) if count == 2 else np.array(DOUBLE.bits(1.0), np.uint64)
        return mau_output(mau, doubles.for_each(doubles.multiply_add, [left, right, join(read_addend(tree))], form))

    def in_singles(tree: Tree) -> UnitOutput:
        buses = [read(tree) for read in factors]
        if mau.precision == "h":
            buses = [conversions.halves_to_singles(bus) for bus in buses]
        left = buses[0].reshape(-1)
        right = buses[1].reshape(-1) if count == 2 else np.full_like(left, conversions.SINGLE_ONE)
        results = kernels.multiply_add(left, right, read_addend(tree).reshape(-1), mau.precision == "f", *form)
        return mau_output(mau, results.reshape(buses[0].shape))

    return in_doubles if mau.precision == "d" else in_singles
