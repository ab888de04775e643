"""Loops, slices, and an instance's place in the launch grid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from kernellang.language import control
from kernellang.older.instance import LoopPass, current_instance
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tracing.builder import fail


def static_range(start: int, stop: int | None = None, step: int = 1, **kwargs: Any) -> range:
    """Python's `range`."""
    return control.static_range(start, stop, step)


class ScopedRange:
    """What `nl.affine_range` and `nl.sequential_range` give. Every pass runs in order, with an int for its index."""

    def __init__(self, passes: range, is_independent: bool) -> None:
        self.passes = passes
        self.is_independent = is_independent

    def __len__(self) -> int:
        return len(self.passes)

    def __reversed__(self) -> ScopedRange:
        return ScopedRange(self.passes[::-1], self.is_independent)

    def __iter__(self) -> Iterator[int]:
        instance = current_instance("this loop")
        passes, loop, place = instance.passes, object(), instance.place(instance.site())
        for index in self.passes:
            passes.append(this := LoopPass(loop, self.passes.start, self.is_independent, place))
            try:
                yield index
            finally:
                this.open = False
                passes.remove(this)


def affine_range(*args: int, **kwargs: Any) -> ScopedRange:
    """A loop whose passes are independent, sums aside. A tensor that is made in a pass ends with it."""
    return ScopedRange(static_range(*args, **kwargs), is_independent=True)


def sequential_range(*args: int, **kwargs: Any) -> ScopedRange:
    """A loop whose passes may depend on each other. A tensor that is made in a pass ends with it."""
    return ScopedRange(static_range(*args, **kwargs), is_independent=False)


def ds(start: Any, size: int) -> slice:
    """The slice `start : start + size`."""
    first = as_int(start, "start")
    return slice(first, first + as_int(size, "size"))


def program_ndim() -> int:
    """The rank of the launch grid, and 0 without one."""
    return len(current_instance("nl.program_ndim").grid)


def _axis(name: str, axis: Any) -> int:
    rank = len(current_instance(name).grid)
    if not 0 <= as_int(axis, "axis") < rank:
        message = f"{name}: the launch grid has {rank} axes, and so no axis {axis}"
        fail("out-of-bounds", message, "launch it as kernel[a, b](...), or test nl.program_ndim()")
    return as_int(axis, "axis")


def program_id(axis: int) -> int:
    """This instance's position along an axis of the launch grid."""
    instance = current_instance("nl.program_id")
    instance.knows_its_position = True
    return instance.position[_axis("nl.program_id", axis)]


def num_programs(axes: Any = None) -> int:
    """The number of instances along those axes of the launch grid, or in all of it."""
    grid = current_instance("nl.num_programs").grid
    if axes is None or (not grid and axes == 0):
        return math.prod(grid)
    return math.prod(grid[_axis("nl.num_programs", axis)] for axis in as_ints(axes, "an axis"))
