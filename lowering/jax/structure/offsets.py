"""The offsets that one operand of a re-rolled statement takes: a table over its runs, plus induction variables."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from kernellang.ir.memory import Shape
from lowering.jax.structure.tandem_repeats import Integers


@dataclass(frozen=True, eq=False)
class Offsets:
    """`first[run] + dot(steps[:, run], passes)`, where `passes[level]` goes from 0 to `last[level, run]`.

    A level is one of the loops around the statement that hold repeats, outermost first.
    """

    first: Integers
    steps: Integers
    last: Integers

    def scaled(self, factor: int, shift: Integers | int) -> Offsets:
        return Offsets(self.first * factor + shift, self.steps * factor, self.last)

    def corners(self, grid: Shape, sizes: Shape) -> list[Offsets] | None:
        """As coordinates in the grid, if each moves by constant steps and leaves room for a box of those sizes."""
        corners = []
        firsts, seconds = np.unravel_index(self.first, grid), self.first + self.steps
        moved = np.unravel_index(seconds.ravel(), grid)
        for first, second, size, room in zip(firsts, moved, sizes, grid, strict=True):
            steps = second.reshape(seconds.shape) - first
            travel = steps * self.last
            if (first + travel.clip(max=0).sum(0)).min() < 0 or (first + travel.clip(0).sum(0)).max() + size > room:
                return None
            corners.append(dataclasses.replace(self, first=first, steps=steps))
        return corners
