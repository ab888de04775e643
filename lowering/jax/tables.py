"""Looks up the numbers in which the runs of a re-rolled node differ."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax import Array, lax

from lowering.jax.structure.offsets import Offsets

Column = np.ndarray[Any, Any]


class RunIndex:
    """One run of a body. `number` is a JAX scalar, or 0 outside all loops.

    `passes` has the number of the current pass for each level of the `Offsets`.
    """

    def __init__(self, number: Any, passes: tuple[Any, ...] = ()) -> None:
        self.number, self.passes = number, passes
        self._seen: dict[Hashable, Any] = {}

    def offset(self, offsets: Offsets) -> Any:
        """As an int32, which wraps."""
        key = (offsets.first.tobytes(), offsets.steps.tobytes())
        if key not in self._seen:
            total = self.integer(offsets.first)
            for steps, last, passes in zip(offsets.steps, offsets.last, self.passes, strict=True):
                if steps.any():
                    # A run that makes one pass may have any step, and a uniform one needs no table.
                    step = self.integer(np.where(last, steps, steps[last.argmax()]))
                    total = lax.add(total, lax.mul(passes, step))
            self._seen[key] = total
        return self._seen[key]

    def integer(self, column: Column) -> Any:
        """This run's entry, as an int32. It is a NumPy scalar where all runs agree."""
        column = column.astype(np.int32)
        steps = np.diff(column)
        if not steps.any():
            return column[0]
        key = (column.dtype, column.tobytes())
        if key not in self._seen:
            if (steps == steps[0]).all():
                self._seen[key] = lax.add(lax.mul(self.number, steps[0]), column[0])
            else:
                self._seen[key] = _entry(column, self.number)
        return self._seen[key]

    def real(self, column: Column) -> Array:
        """This run's entry of a float32 column.

        XLA does not get to see it even where all runs agree. It would rewrite arithmetic on a constant, and a result
        would then depend on how the trace folded.
        """
        bits = column.view(np.uint32)
        uniform = bool((bits == bits[0]).all())
        key = (column.dtype, (column[:1] if uniform else column).tobytes())
        if key not in self._seen:
            # A table of equal entries would still become a constant, so it gets a second entry that differs.
            table = lax.optimization_barrier(np.array([bits[0], ~bits[0]]).view(np.float32)) if uniform else column
            self._seen[key] = _entry(table, np.int32(0) if uniform else self.number)
        return self._seen[key]  # type: ignore[no-any-return]


def _entry(column: Any, number: Any) -> Array:
    return lax.reshape(lax.dynamic_slice(column, (number,), (1,), allow_negative_indices=False), ())
