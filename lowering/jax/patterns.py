"""The two ways to reach elements of a variable's array: a box, which XLA slices in place, and runs, which do all else.

A pattern is static. `where` is the part that is known only when it runs: a box's corner, or the starts of the runs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array, lax

from kernellang.ir.memory import Shape, row_major
from lowering.jax.structure.offsets import Offsets

Axis = tuple[int, int]
"""A size and a stride."""

CHEAP_TO_COPY_BYTES = 1 << 17
"""Up to this size, a copy of an array costs less than avoiding it."""


@dataclass(frozen=True)
class BoxPattern:
    """A block of `shape` in the array, when that is seen as `grid`."""

    grid: Shape
    shape: Shape

    def read(self, array: Array, where: Sequence[Array]) -> Array:
        return lax.dynamic_slice(lax.reshape(array, self.grid), where, self.shape, allow_negative_indices=False)

    def write(self, array: Array, where: Sequence[Array], tile: Array) -> Array:
        updated = lax.dynamic_update_slice(lax.reshape(array, self.grid), tile, where, allow_negative_indices=False)
        return lax.reshape(updated, array.shape)

    def add(self, array: Array, where: Sequence[Array], tile: Array) -> Array:
        return self.write(array, where, lax.add(self.read(array, where), tile))


@dataclass(frozen=True)
class RunsPattern:
    """`shape[0]` stretches of `shape[1]` neighbours. One that starts past the end reads as 0 and is not written."""

    shape: tuple[int, int]

    def read(self, array: Array, where: Sequence[Array]) -> Array:
        numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
        return lax.gather(array.ravel(), where[0], numbers, self.shape[1:], mode="fill", fill_value=0)

    def write(self, array: Array, where: Sequence[Array], tile: Array) -> Array:
        return lax.scatter(array.ravel(), where[0], tile, _SCATTERED_RUNS, mode="drop").reshape(array.shape)

    def add(self, array: Array, where: Sequence[Array], tile: Array) -> Array:
        return lax.scatter_add(array.ravel(), where[0], tile, _SCATTERED_RUNS, mode="drop").reshape(array.shape)


Pattern = BoxPattern | RunsPattern
_SCATTERED_RUNS = lax.ScatterDimensionNumbers((1,), (), (0,))


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same addresses in the same order, with neighbouring axes joined where one stride serves both."""
    result: list[Axis] = []
    for size, stride in axes:
        if result and result[-1][1] == size * stride:
            size *= result.pop()[0]
        result.append((size, stride))
    return result


def grid_of(size: int, strides: set[int]) -> Shape | None:
    """The shape of that size that has exactly those strides, if there is one."""
    steps = list(itertools.pairwise([size, *sorted(strides - {size}, reverse=True)]))
    if any(outer % inner for outer, inner in steps):
        return None
    return tuple(outer // inner for outer, inner in steps) or (1,)


def find_box(
    axes: Sequence[Axis], offsets: Offsets, shape: Shape, may_reshape: bool
) -> tuple[BoxPattern, list[Offsets]] | None:
    """The box that these axes, by falling positive stride, reach from every offset, and its corners by axis."""
    size, strides = math.prod(shape), {1, *(stride for _, stride in axes)}
    reshapes = (grid_of(size, strides | set(row_major(shape))), grid_of(size, strides)) if may_reshape else ()
    for grid in filter(None, (shape, *reshapes)):
        if (sizes := _lay_on_grid(axes, grid)) and (corners := offsets.corners(grid, sizes)):
            return BoxPattern(grid, sizes), corners
    return None


def _lay_on_grid(axes: Sequence[Axis], grid: Shape) -> Shape | None:
    sizes, strides = [1] * len(grid), row_major(grid)
    for size, stride in axes:
        place = strides.index(stride) if stride in strides else -1
        while size > 1:
            if place < 0 or sizes[place] > 1:
                return None
            sizes[place] = min(size, grid[place])
            size, left_over = divmod(size, sizes[place])
            if left_over:
                return None
            place -= 1
    return tuple(sizes)
