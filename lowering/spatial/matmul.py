"""One matrix product of tiles in column layout.

Each MAB keeps its own columns of the moving operand and of the result. The stationary operand goes up to L2BM as block
floats and is broadcast, 16 rows at a time, into the matrix registers; one plane fills while the other multiplies.
"""

from __future__ import annotations

import itertools
from typing import Literal

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, PES, real_chip
from backends.spatial.formats import HALF, MATRIX_ROWS
from kernellang.ir.dtypes import DType
from lowering.spatial.lanes import L1BS, LANES, MABS, UNIT, UNIT_ROWS, Array, round_up
from lowering.spatial.layouts import QUAD
from lowering.spatial.moves import FORWARD_ONLY, Four, Mover, batches, in_memory

MAX_DEPTH = MAX_ROWS = L1BS * MABS
_BAND = PES * QUAD
"""Rows of the result that one quad of every PE holds."""
_VECTOR_WORDS = real_chip().size("s") // 2
"""The part of GRF1 that holds the moving operand."""
_GAP = 4
_PLANES: tuple[isa.Plane, isa.Plane] = ("x", "y")

Precision = Literal["h", "g"]


def precision_of(stationary: DType, moving: DType) -> Precision:
    return "h" if max(stationary.itemsize, moving.itemsize) < 4 else "g"


def widest(stationary: DType, moving: DType) -> int:
    """The most columns whose block floats fit the register file."""
    vectors = MAX_DEPTH // MATRIX_ROWS[precision_of(stationary, moving)]
    return _VECTOR_WORDS // 2 // vectors * L1BS * MABS


def multiply(mover: Mover, precision: Precision, stationary: Array, moving: Array, result: Array, adds: bool) -> None:
    """The operands are addresses of quads: `stationary[band]`, `moving[column, band]` and `result[column, band]`."""
    if precision == "g":
        stationary, moving = (_as_long_words(quads) for quads in (stationary, moving))
    depth = len(stationary)
    staged = _stage(mover, precision, stationary.tolist())
    first = mover.registers.take(_VECTOR_WORDS)
    _convert(mover, precision, moving.reshape(-1).tolist(), first)
    columns = [first + 2 * depth * column for column in range(len(moving))]
    product = _HalfProduct(mover, first) if precision == "h" else _SingleProduct(mover, first)
    for band in range(result.shape[1]):
        # Only the results' memory decides how columns are grouped, since no register's address reaches LM1's.
        groups = list(batches(result[:, band].tolist(), columns))
        for block in range(depth):
            rows = mover.l1_matrices.take(_BAND * PES)
            mover.issue(isa.L2Down("b", (staged + block * LANES + band * _BAND * PES) % real_chip().l2bm_size, rows))
            vectors = [isa.Local("s", tuple(each + 2 * block for each in group[1])) for group in groups]
            start = "add" if block else "read" if adds else "zero"
            product.run(rows, vectors, [group[0] for group in groups], start, block == depth - 1)
        if not band:
            product.leave_gap()


def _as_long_words(quads: Array) -> Array:
    long_words = quads.repeat(2, axis=-1)
    long_words[..., 1::2] += 2
    return long_words


def _convert(mover: Mover, precision: Precision, sources: list[int], first: int) -> None:
    """To block floats in GRF1, a long word for each source."""
    for four, into in batches(sources, range(first, first + 2 * len(sources), 2)):
        target = (isa.Local("s", into),)
        if precision == "h":
            singles = in_memory(four, QUAD)
            rounded = isa.Local(singles.memory, singles.addresses, QUAD, convert="r")
            mover.issue(isa.Alu("bfn", "h", (rounded,), target, mantissa_bits=HALF.mantissa_bits))
        else:
            mover.issue(isa.Alu("bfn", "g", (in_memory(four),), target))


def _stage(mover: Mover, precision: Precision, sources: list[int]) -> int:
    """Leaves the stationary operand in L2BM as [block, row, PE]."""
    units = round_up(len(sources), CYCLES) // CYCLES
    first, staged = mover.registers.take(units * UNIT_ROWS), mover.l2.take(units * UNIT)
    _convert(mover, precision, sources, first)
    for unit in range(units):
        mover.collect(isa.local("s", first + unit * UNIT_ROWS), staged + unit * UNIT)
    return staged


class _Product:
    """Sums stay in GRF0 between the first block and the last, because a local memory cannot be read so soon."""

    def __init__(self, mover: Mover, first: int) -> None:
        self._mover, self._first = mover, first
        self._planes = itertools.cycle(_PLANES)
        self._earliest = self._latest = 0

    def leave_gap(self) -> None:
        """The broadcast keeps L1BM busy, and the next product's stationary operand needs a few steps to go up."""
        self._earliest = self._latest + _GAP

    def _broadcast(self, *chain: isa.Expression) -> None:
        self._latest = self._mover.issue(*chain, earliest=self._earliest)

    def _accumulate(
        self,
        precision: Precision,
        plane: isa.Plane,
        vector: isa.Local,
        ends: tuple[isa.Local, isa.Local],
        start: str,
        last: bool,
    ) -> None:
        running, result = ends
        addend = {"zero": (), "read": (result,), "add": (running,)}[start]
        operation: Literal["fma", "mul"] = "fma" if addend else "mul"
        self._mover.issue(isa.Mau(operation, precision, (vector, *addend), (result if last else running,), plane))


class _HalfProduct(_Product):
    def run(self, rows: int, vectors: list[isa.Local], results: list[Four], start: str, last: bool) -> None:
        plane = next(self._planes)
        for row in range(0, _BAND, 2 * CYCLES):
            down = isa.L1Down("m", rows + row * PES, FORWARD_ONLY, wide=True)
            self._broadcast(down, isa.MatrixWrite("h", isa.Register("lbf"), plane, row, wide=True))
        for group, (vector, result) in enumerate(zip(vectors, results, strict=True)):
            running = isa.local("r", self._first + group * CYCLES * QUAD, QUAD)
            self._accumulate("h", plane, vector, (running, in_memory(result, QUAD)), start, last)


class _SingleProduct(_Product):
    """A plane holds 8 rows and gives each PE two results, so each plane takes two rows of every quad."""

    def __init__(self, mover: Mover, first: int) -> None:
        super().__init__(mover, first)
        self._buffers = itertools.cycle(range(first + _VECTOR_WORDS // 2, first + _VECTOR_WORDS, 2 * _BAND))

    def run(self, rows: int, vectors: list[isa.Local], results: list[Four], start: str, last: bool) -> None:
        held = next(self._buffers)
        for row in range(0, _BAND, 2 * CYCLES):
            self._broadcast(isa.L1Down("m", rows + row * PES, (isa.local("r", held + 2 * row, QUAD),), wide=True))
        for half, plane in enumerate(_PLANES):
            wanted = [held + 2 * (QUAD * pe + 2 * half + word) for pe in range(PES) for word in range(2)]
            for row in (0, CYCLES):
                self._mover.issue(isa.MatrixWrite("g", isa.Local("r", tuple(wanted[row : row + CYCLES])), plane, row))
            for group, (vector, result) in enumerate(zip(vectors, results, strict=True)):
                running = isa.local("r", self._first + (2 * group + half) * UNIT_ROWS)
                target = in_memory(tuple(address + 2 * half for address in result))
                self._accumulate("g", plane, vector, (running, target), start, last)
