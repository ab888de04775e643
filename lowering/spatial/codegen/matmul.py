"""One matrix product of tiles in column layout.

Each MAB keeps its own columns of the moving operand and of the result. The stationary operand goes up to L2BM as block
floats and is broadcast, 16 rows at a time, into the matrix registers; one plane fills while the other multiplies.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, PES, real_chip
from lowering.spatial.codegen.moves import FORWARD_ONLY, FROM_MAU, Four, Mover, batches, in_memory, passa
from lowering.spatial.codegen.scaling import Scaled, to_halves
from lowering.spatial.layout.lanes import LANES, UNIT, UNIT_ROWS, Array, round_up
from lowering.spatial.layout.layouts import QUAD
from lowering.spatial.limits import VECTOR_WORDS, Precision

_BAND = PES * QUAD
"""Rows of the result that one quad of every PE holds."""
_COLUMN_WORDS = 32
"""A long word for each column of the widest product."""
REGISTERS = VECTOR_WORDS + _COLUMN_WORDS
"""A product works in the words below this, and the next is prepared in those above."""
_STEP_WORDS = CYCLES * QUAD
_SUMS = _COLUMN_WORDS // 2 * QUAD + _STEP_WORDS
"""Results that lie in both local memories can take one step more."""
_GAP = 4
_PLANES: tuple[isa.Plane, isa.Plane] = ("x", "y")


def multiply(mover: Mover, precision: Precision, stationary: Array, moving: Array, result: Array, adds: bool) -> None:
    """The operands are addresses of quads: `stationary[band]`, `moving[column, band]` and `result[column, band]`."""
    if precision == "g":
        stationary, moving = (as_long_words(quads) for quads in (stationary, moving))
    units = round_up(len(stationary), CYCLES) // CYCLES
    first = mover.registers.take(units * UNIT_ROWS)
    _convert(mover, precision, stationary.tolist(), first)
    staged = _stage(mover, [isa.local("s", first + unit * UNIT_ROWS) for unit in range(units)])
    _convert(mover, precision, moving.reshape(-1).tolist(), 0)
    product = _HalfProduct(mover) if precision == "h" else _SingleProduct(mover)
    _stream(mover, product, staged, len(stationary), result, adds)


def multiply_scaled(mover: Mover, stationary: Scaled, moving: Scaled, result: Array, adds: bool) -> None:
    """The blocks of each operand are consecutive."""
    staged = _stage(mover, [in_memory(four) for (four,) in batches(stationary.blocks[0].tolist())])
    for four, into in batches(moving.blocks.reshape(-1)[::2].tolist(), range(0, 2 * moving.blocks.size, QUAD)):
        mover.issue(passa(in_memory(four, QUAD), isa.Local("s", into, QUAD)))
    for four, positions in batches(stationary.scales, range(len(stationary.scales))):
        mover.issue(passa(in_memory(four), _held_scales("r", positions)))
    for four, columns in batches(moving.scales, range(len(moving.scales))):
        mover.issue(passa(in_memory(four), _held_scales("s", columns)))
    _stream(mover, _ScaledProduct(mover, adds), staged, moving.blocks.shape[1], result, adds)


def _stream(
    mover: Mover, product: _HalfProduct | _SingleProduct, staged: int, depth: int, result: Array, adds: bool
) -> None:
    for band in range(result.shape[1]):
        # Only the results' memory decides how columns are grouped, since no register's address reaches LM1's.
        results, groups = zip(*batches(result[:, band].tolist(), range(len(result))), strict=True)
        for block in range(depth):
            rows = mover.l1_matrices.take(_BAND * PES)
            mover.issue(isa.L2Down("b", (staged + block * LANES + band * _BAND * PES) % real_chip().l2bm_size, rows))
            vectors = [isa.Local("s", tuple(2 * (depth * column + block) for column in group)) for group in groups]
            start = "add" if block else "read" if adds else "zero"
            product.run(rows, vectors, results, start, block == depth - 1)
        product.finish(band, results, groups)
        if not band:
            product.leave_gap()


def as_long_words(quads: Array) -> Array:
    long_words = quads.repeat(2, axis=-1)
    long_words[..., 1::2] += 2
    return long_words


def _convert(mover: Mover, precision: Precision, sources: list[int], first: int) -> None:
    """To block floats in GRF1, a long word for each source."""
    for four, into in batches(sources, range(first, first + 2 * len(sources), 2)):
        if precision == "h":
            to_halves(mover, in_memory(four, QUAD), isa.Local("s", into))
        else:
            mover.issue(isa.Alu("bfn", "g", (in_memory(four),), (isa.Local("s", into),)))


def _stage(mover: Mover, units: Sequence[isa.Local]) -> int:
    """Leaves the stationary operand in L2BM as [block, row, PE]."""
    staged = mover.l2.take(len(units) * UNIT)
    for position, blocks in enumerate(units):
        mover.collect(blocks, staged + position * UNIT)
    return staged


class _ProductWriter:
    """Sums stay in GRF0 between the first block and the last, because a local memory cannot be read so soon."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._planes = itertools.cycle(_PLANES)
        self._earliest = self._latest = 0

    def leave_gap(self) -> None:
        """The broadcast keeps L1BM busy, and the next product's stationary operand needs a few steps to go up."""
        self._earliest = self._latest + _GAP

    def finish(self, band: int, results: Sequence[Four], columns: Sequence[Four]) -> None:
        """After the last block of a band."""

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


class _HalfProduct(_ProductWriter):
    _sums = 0

    def run(self, rows: int, vectors: list[isa.Local], results: Sequence[Four], start: str, last: bool) -> None:
        plane = next(self._planes)
        for row in range(0, _BAND, 2 * CYCLES):
            down = isa.L1Down("m", rows + row * PES, FORWARD_ONLY, wide=True)
            self._broadcast(down, isa.MatrixWrite("h", isa.Register("lbf"), plane, row, wide=True))
        for group, (vector, result) in enumerate(zip(vectors, results, strict=True)):
            running = isa.local("r", self._sums + group * _STEP_WORDS, QUAD)
            self._accumulate("h", plane, vector, (running, in_memory(result, QUAD)), start, last)


class _ScaledProduct(_HalfProduct):
    """Sums start at zero, and are scaled back on their way to the result while the next band's grow beside them."""

    def __init__(self, mover: Mover, adds: bool) -> None:
        super().__init__(mover)
        self._adds = adds

    def run(self, rows: int, vectors: list[isa.Local], results: Sequence[Four], start: str, last: bool) -> None:
        super().run(rows, vectors, results, "zero" if start == "read" else start, False)

    def finish(self, band: int, results: Sequence[Four], columns: Sequence[Four]) -> None:
        long_words = {
            address + 2 * half: (self._sums + group * _STEP_WORDS + cycle * QUAD + 2 * half, 2 * band + half, column)
            for group, fours in enumerate(zip(results, columns, strict=True))
            for cycle, (address, column) in enumerate(zip(*fours, strict=True))
            for half in range(2)
        }
        for into, sums, of_rows, of_columns in batches(list(long_words), *zip(*long_words.values(), strict=True)):
            scales, target = (_held_scales("r", of_rows), _held_scales("s", of_columns)), in_memory(into)
            sources: tuple[isa.Operand, ...] = (isa.Local("r", sums), FROM_MAU, *[target] * self._adds)
            self._mover.issue(
                isa.Mau("mul", "f", scales, FORWARD_ONLY),
                isa.Mau("fma" if self._adds else "mul", "f", sources, (target,)),
            )
        self._sums = _SUMS - self._sums


def _held_scales(file: isa.LocalMemory, positions: Four) -> isa.Local:
    """GRF0 has those of the result's rows, and GRF1 those of its columns."""
    return isa.Local(file, tuple(VECTOR_WORDS + 2 * position for position in positions))


class _SingleProduct(_ProductWriter):
    """A plane holds 8 rows and gives each PE two results, so each plane takes two rows of every quad."""

    def __init__(self, mover: Mover) -> None:
        super().__init__(mover)
        self._buffers = itertools.cycle(range(VECTOR_WORDS // 2, VECTOR_WORDS, 2 * _BAND))

    def run(self, rows: int, vectors: list[isa.Local], results: Sequence[Four], start: str, last: bool) -> None:
        held = next(self._buffers)
        for row in range(0, _BAND, 2 * CYCLES):
            self._broadcast(isa.L1Down("m", rows + row * PES, (isa.local("r", held + 2 * row, QUAD),), wide=True))
        for half, plane in enumerate(_PLANES):
            wanted = [held + 2 * (QUAD * pe + 2 * half + word) for pe in range(PES) for word in range(2)]
            for row in (0, CYCLES):
                self._mover.issue(isa.MatrixWrite("g", isa.Local("r", tuple(wanted[row : row + CYCLES])), plane, row))
            for group, (vector, result) in enumerate(zip(vectors, results, strict=True)):
                running = isa.local("r", (2 * group + half) * UNIT_ROWS)
                target = in_memory(tuple(address + 2 * half for address in result))
                self._accumulate("g", plane, vector, (running, target), start, last)
