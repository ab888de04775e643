"""Gathers and scatters. A view with a run-time index gains an axis, along which the index selects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernellang.interpreter.formats import Array
from kernellang.ir.memory import View


class IndexedAccess:
    """`windows` is [index, *shape] and `indices` is [*shape], with size 1 on the axes along which it does not vary.

    `fault` is given the first index that is out of range.
    """

    def __init__(self, view: View, fault: Callable[[int], None] | None) -> None:
        index = view.index
        assert index is not None
        self._fault = fault
        self._limit = index.limit
        self._places: Any = ...  # those that the last gather did not skip
        values = index.values
        self._varying = [axis for axis, size in enumerate(view.shape) if size > 1 and values.strides[axis]] or [0]
        self._order = (*self._varying, *(axis for axis in range(view.ndim) if axis not in self._varying))
        shape, strides = (tuple(each[axis] for axis in self._order) for each in (view.shape, view.strides))
        self.windows = View(view.storage, view.dtype, (index.limit, *shape), (index.scale, *strides), view.offset)
        count = len(self._varying)
        self.indices = View(
            values.storage,
            values.dtype,
            shape[:count],
            tuple(values.strides[axis] for axis in self._varying),
            values.offset,
        )

    def _select(self, indices: Array) -> tuple[tuple[Any, ...], Any]:
        """The key of the valid windows, and the key of the same places in an array of the view's own shape."""
        if indices.min() >= 0 and indices.max() < self._limit:
            return (indices, *np.indices(indices.shape, sparse=True)), ...
        valid = (indices >= 0) & (indices.astype(np.int64) < self._limit)
        if self._fault is not None:
            self._fault(int(indices[~valid][0]))
        places = np.nonzero(valid)
        return (indices[places], *places), places

    def gather(self, out: Array, windows: Array, indices: Array) -> None:
        """What is skipped keeps its value in `out`."""
        key, self._places = self._select(indices)
        out.transpose(self._order)[self._places] = windows[key]

    def keep_gathered(self, out: Array, converted: Array) -> None:
        """After a gather that had to be converted: copies the places that it did not skip."""
        out.transpose(self._order)[self._places] = converted.transpose(self._order)[self._places]

    def scatter(self, windows: Array, indices: Array, values: Array) -> None:
        key, places = self._select(indices.copy())
        windows[key] = values.transpose(self._order)[places].copy()
