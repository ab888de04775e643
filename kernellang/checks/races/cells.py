"""Storage for what the race check knows of single elements. In a large tensor, only the touched pages exist."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kernellang.ir.analysis.footprints import Array, affine, strided
from kernellang.ir.memory import View

_MOST_DENSE = 1 << 17
_PAGE = 256


class Cells:
    """An integer for each of `count` cells. `initial` gives the first values of the cells with those numbers.

    An element of a view takes `span` cells, which are the last axis of its values.
    """

    def __init__(self, count: int, initial: Callable[[Array], Array] = np.zeros_like) -> None:
        self._initial = initial
        self._slots: dict[int, int] | None = None if count <= _MOST_DENSE else {}
        self._pool = initial(np.arange(count if self._slots is None else 0))

    def read(self, view: View, span: int) -> Array:
        pool, places = self._locate(view, span)
        return np.array(pool[places])

    def write(self, view: View, span: int, values: Array) -> None:
        pool, places = self._locate(view, span)
        pool[places] = values

    def _locate(self, view: View, span: int) -> tuple[Array, Array | slice]:
        slots = self._slots
        if slots is None:
            return strided(self._pool, view.shape, view.strides, view.offset * span, span), slice(None)
        numbers = affine(view.shape, view.strides, view.offset)[..., None] * span + np.arange(span)
        pages, within = np.divmod(numbers.reshape(-1), _PAGE)
        starts = np.flatnonzero(np.diff(pages, prepend=-1))
        visited = pages[starts].tolist()
        if new := [page for page in dict.fromkeys(visited) if page not in slots]:
            used, needed = len(slots) * _PAGE, (len(slots) + len(new)) * _PAGE
            if needed > len(self._pool):
                self._pool = np.resize(self._pool, 2 * needed)
            self._pool[used:needed] = self._initial((np.array(new)[:, None] * _PAGE + np.arange(_PAGE)).reshape(-1))
            slots.update({page: slot for slot, page in enumerate(new, len(slots))})
        bases = np.repeat(np.array([slots[page] for page in visited], np.int64), np.diff(starts, append=len(pages)))
        return self._pool, (bases * _PAGE + within).reshape(numbers.shape)
