"""Where the elements of a stack of matrices lie in one device's banks.

The channels form teams of `width`. A team holds one matrix, or one of the `splits` parts of its inputs, and has its own
vector in its global buffers. All teams work in step, on the same rows; more matrices than teams take several rounds.
Within a team, a *group* is one output in each bank, and a *chunk* is as many inputs as the global buffer holds.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from backends.pim.instructions import Array
from backends.pim.system import BANKS, COLUMNS, LANES
from stdlib_kernels.tiling import ceil_div


class Extent(NamedTuple):
    matrices: int
    outputs: int
    inputs: int

    @property
    def size(self) -> int:
        return self.matrices * self.outputs * self.inputs


class Chunk(NamedTuple):
    """The rows that hold one chunk of every round and group. Short chunks share a row, to save activations."""

    first_row: int
    rows: int
    columns: int
    per_row: int


def padded(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole


@dataclass(frozen=True)
class BankLayout:
    """`abreast` matrices make a round. Team `split * abreast + i` has that part of the round's matrix `i`."""

    extent: Extent
    abreast: int
    splits: int
    width: int

    @property
    def teams(self) -> int:
        return self.abreast * self.splits

    @property
    def channels(self) -> int:
        return self.teams * self.width

    @property
    def rounds(self) -> int:
        return ceil_div(self.extent.matrices, self.abreast)

    @property
    def groups(self) -> int:
        return ceil_div(self.extent.outputs, BANKS * self.width)

    @property
    def depth(self) -> int:
        """The words of inputs that a team has."""
        return ceil_div(self.extent.inputs, LANES * self.splits)

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        chunks, row, slots = [], 0, self.rounds * self.groups
        for start in range(0, self.depth, COLUMNS):
            columns = min(COLUMNS, self.depth - start)
            per_row = min(COLUMNS // columns, slots)
            chunks.append(Chunk(row, ceil_div(slots, per_row), columns, per_row))
            row += chunks[-1].rows
        return chunks

    @property
    def rows(self) -> int:
        return self.chunks[-1].first_row + self.chunks[-1].rows

    def cell(self, chunk: int, round_: Any, group: Any) -> tuple[Any, Any]:
        """The row and the first column of a chunk of one group."""
        first_row, _, columns, per_row = self.chunks[chunk]
        row, place = divmod(round_ * self.groups + group, per_row)
        return first_row + row, place * columns

    def locate(self, matrix: Array, output: Array, word: Array) -> tuple[Array, Array, Array, Array]:
        """The channel, bank, row and column of the words that hold inputs `16 * word` and on."""
        (round_, team), (split, word) = np.divmod(matrix, self.abreast), np.divmod(word, self.depth)
        group, lane = np.divmod(output, BANKS * self.width)
        first_row, _, columns, per_row = np.array(self.chunks).T[:, word // COLUMNS]
        row, place = np.divmod(round_ * self.groups + group, per_row)
        channel = (split * self.abreast + team) * self.width + lane // BANKS
        return channel, lane % BANKS, first_row + row, place * columns + word % COLUMNS

    def packed(self, matrices: Array) -> Iterator[Array]:
        """For each chunk, its rows as [rows, banks, channels, values]."""
        shape = (self.rounds * self.abreast, self.groups * self.width * BANKS, self.splits * self.depth * LANES)
        parts = padded(matrices, shape).reshape(
            self.rounds, self.abreast, self.groups, self.width, BANKS, self.splits, -1
        )
        for number, (_, rows, columns, per_row) in enumerate(self.chunks):
            values = parts[..., number * COLUMNS * LANES :][..., : columns * LANES]
            slots = values.transpose(0, 2, 4, 5, 1, 3, 6).reshape(-1, BANKS, self.channels, columns * LANES)
            slots = padded(slots, (rows * per_row, *slots.shape[1:])).reshape(rows, per_row, *slots.shape[1:])
            yield np.ascontiguousarray(slots.transpose(0, 2, 3, 1, 4))
