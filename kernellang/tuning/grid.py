"""A dict of candidates, and the points that it spans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kernellang.callsite import refuse
from kernellang.errors import KernelError, first_line

MOST_POINTS = 100_000


def points_of(grid: Any, name: str) -> list[dict[str, Any]]:
    """Every combination, with the last key changing fastest."""
    example = 'write it as {"tile": [128, 256]}'
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(key, str) for key in grid):
        refuse("bad-option", f"{name} must map names to their candidates, not be {grid!r}", example)
    axes = {}
    for key, values in grid.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            refuse("bad-option", f"{name}[{key!r}] is {values!r}, not a list of candidates", example)
        listed = itertools.islice(values, MOST_POINTS + 1)
        axes[key] = [each.item() if isinstance(each, np.generic) else each for each in listed]
        if not axes[key]:
            refuse("bad-option", f"{name}[{key!r}] has no candidates", example)
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        refuse("bad-option", f"{name} has more than {MOST_POINTS:,} points", "search a coarser one first")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def failure_text(problem: BaseException) -> str:
    """One line for a table."""
    kind = f"error[{problem.code}]" if isinstance(problem, KernelError) else type(problem).__name__
    return f"{kind}: {first_line(problem)}".removesuffix(": ")
