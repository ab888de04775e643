"""The matrix registers, and the MAU's matrix mode.

A plane has 16 physical rows, each one long word of every PE. A single's rows take every second, a double's every
fourth. Row `i` of a product goes to PE `i // k` as its element `i % k`, where a PE gets `k` results.
"""

from __future__ import annotations

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, PES, Chip
from backends.spatial.execution import doubles, half_kernels, kernels
from backends.spatial.execution.bus import Array, Blocks, Bus, join, pack_halves
from backends.spatial.execution.conversions import PSEUDO_SINGLE_BITS
from backends.spatial.execution.mau import addend_input, mau_input, mau_output, multiplying_pes, result_format
from backends.spatial.execution.ports import Unit, UnitOutput
from backends.spatial.execution.tree import MATRIX_REGISTER_ROWS, Commit, Operation, Tree
from backends.spatial.formats import DOUBLE, FORMATS, MATRIX_ROWS, SINGLE

_LOW_BITS = SINGLE.mantissa_bits - PSEUDO_SINGLE_BITS
"""Pseudo-singles ignore these mantissa bits, and singles skip their product with each other."""
# The adder's lowest digit, in units of a product of two mantissa fields. For halves none is known: the sum is exact.
_LOWEST_DIGIT = {"f": _LOW_BITS, "g": 2 * _LOW_BITS, "h": -400}


def _rows(tree: Tree, plane: str, precision: str) -> Bus:
    return tree.planes[plane][:: MATRIX_REGISTER_ROWS // MATRIX_ROWS[precision]]


def write_operation(write: isa.MatrixWrite, chip: Chip) -> Operation:
    read = mau_input(write.source, isa.BITS[write.precision], 4 if write.wide else 2, chip)
    rows = (write.row + np.arange(CYCLES * (2 if write.wide else 1))) % MATRIX_ROWS[write.precision]

    def operation(tree: Tree) -> Commit:
        bus = read(tree)

        def commit() -> None:
            _rows(tree, write.plane, write.precision)[rows] = bus.reshape(len(rows), 2, PES, tree.mabs)
            tree.unpacked[write.plane].clear()

        return commit

    return operation


def read_unit(read: isa.MatrixRead) -> Unit:
    size = MATRIX_ROWS[read.precision]
    per_pe = size // PES
    columns = (read.column + np.arange(CYCLES * (2 if read.precision == "h" else 1))) % size
    holder, element = np.divmod(columns, per_pe)

    def unit(tree: Tree) -> UnitOutput:
        rows = _rows(tree, read.plane, read.precision)
        if read.precision == "d":
            return UnitOutput(np.ascontiguousarray(rows[:, :, holder].transpose(2, 1, 0, 3)))
        if read.precision == "h":
            picked = (rows[:, element // 2, holder] >> (16 - 16 * (element % 2)).astype(np.uint32)[:, None]) & 0xFFFF
        else:
            picked = rows[:, element, holder]
        elements = picked.reshape(PES, per_pe, len(columns), tree.mabs).transpose(2, 1, 0, 3)
        bus = pack_halves(elements) if read.precision == "h" else elements
        return UnitOutput(np.ascontiguousarray(bus).reshape(CYCLES, -1, PES, tree.mabs))

    return unit


def _unpack(words: Bus, precision: str) -> Blocks:
    """`words` is `[block, word, PE, MAB]`. Single precision uses each PE's first word only: the even columns."""
    used = np.ascontiguousarray(words[:, :1] if precision == "f" else words)
    blocks = used.reshape(len(words), -1, words.shape[-1])
    if precision == "h":
        digits, highest, lowest, extended = half_kernels.read_block_float(blocks)
        return Blocks(digits, highest, lowest < highest, extended)
    digits, highest, lowest = kernels.read_block_float(blocks, _LOW_BITS if precision == "g" else 0)
    return Blocks(digits, highest, lowest < highest, False)


def _unpacked_plane(tree: Tree, plane: str, precision: str) -> Blocks:
    """The rows in the order of the bus: by element, then by PE."""
    if precision not in tree.unpacked[plane]:
        order = np.arange(MATRIX_ROWS[precision]).reshape(PES, -1).T.reshape(-1)
        tree.unpacked[plane][precision] = _unpack(_rows(tree, plane, precision)[order], precision)
    return tree.unpacked[plane][precision]


def _dots(matrix: Blocks, vectors: Blocks, precision: str) -> Array:
    """The sums, which float64 holds exactly."""
    mabs = matrix.exponents.shape[-1]
    left, right = (np.ascontiguousarray(each.digits[..., :mabs], np.float64) for each in (matrix, vectors))
    if precision == "f":
        # Further terms take out each product of low bits, and put the multiplier's constant in its place.
        left_low, right_low = (each - np.trunc(each / 2**_LOW_BITS) * 2**_LOW_BITS for each in (left, right))
        left = np.concatenate([left, -left_low, np.sign(left_low) * 2 ** (2 * _LOW_BITS - 2)], axis=1)
        right = np.concatenate([right, right_low, np.sign(right_low)], axis=1)
    return kernels.dot_products(left, right)


def _undefined(invalid_rows: Array, invalid_vectors: Array) -> Array | None:
    if not invalid_rows.any() and not invalid_vectors.any():
        return None
    undefined: Array = (invalid_rows.any(axis=0) | invalid_vectors)[:, None, None]
    return undefined


def _disagree(blocks: Array) -> Array:
    """For doubles `[block, PE, MAB]`: whether the exponents within each block differ."""
    exponents = blocks & DOUBLE.infinity
    differs: Array = (exponents != exponents[:, :1]).any(axis=1)
    return differs


def product_unit(mau: isa.Mau, plane: str, chip: Chip) -> Unit:
    read_vectors = mau_input(mau.sources[0], isa.BITS[mau.precision], 2, chip)
    read_addend, form, operands = addend_input(mau, chip), result_format(mau), FORMATS[mau.precision]
    # With no hidden bit, the top bit of the mantissa field has the weight of the exponent.
    scale = -2 * (operands.bias + operands.mantissa_bits - 1)

    def in_doubles(tree: Tree) -> UnitOutput:
        rows = join(_rows(tree, plane, "d"))[:, 0] * multiplying_pes(mau)[:, None]
        vectors = join(read_vectors(tree))
        inputs = [rows[:, term] for term in range(PES)] + [vectors[:, :, term : term + 1] for term in range(PES)]
        results = doubles.for_each(doubles.dot_add, [*inputs, join(read_addend(tree))], form)
        return mau_output(mau, results, _undefined(_disagree(rows), _disagree(vectors[:, 0])))

    def in_singles(tree: Tree) -> UnitOutput:
        matrix, vectors = _unpacked_plane(tree, plane, mau.precision), _unpack(read_vectors(tree), mau.precision)
        addend = read_addend(tree)
        by_row = addend.reshape(CYCLES, -1, tree.mabs)
        if mau.precision == "h" and not (mau.narrow or matrix.extended or vectors.extended):
            results = half_kernels.product_in_singles(
                matrix.digits, matrix.exponents, vectors.digits, vectors.exponents, by_row
            )
        else:
            dots = _dots(matrix, vectors, mau.precision)
            adder = (operands.top_exponent, scale, _LOWEST_DIGIT[mau.precision], *form)
            results = kernels.accumulate(dots, matrix.exponents, vectors.exponents, by_row, *adder)
        return mau_output(mau, results.reshape(addend.shape), _undefined(matrix.invalid, vectors.invalid))

    return in_doubles if mau.precision == "d" else in_singles
