"""A quick test of one run's indices: whether a gather or a scatter meets an access of another core at all."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from kernellang.ir.analysis.footprints import Array, strided
from kernellang.ir.functions import Invocation
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Barrier, Op

_LOAD, _STORE, _GATHER, _SCATTER = 1, 2, 4, 8
# What each kind of access must not meet. Two plain accesses were compared when the kernel was traced.
_RIVALS = {_LOAD: _SCATTER, _STORE: _GATHER | _SCATTER, _GATHER: _STORE | _SCATTER, _SCATTER: 15}


def cores_overlap(
    steps: Iterable[tuple[Op, Array | None]], buffers: Container[Buffer], masked: Container[Buffer], cores: int
) -> bool:
    """`steps` are the operations as they ran, each with its indices. Only a barrier of all cores counts as order.

    No call may use the `buffers`. In the `masked` buffers, a plain load may meet a scatter.
    """
    marks: dict[Buffer, dict[int, Array]] = {}
    for op, indices in steps:
        if isinstance(op, Invocation):
            continue
        if type(op) is Barrier and len(op.cores) == cores:
            marks.clear()
        for kind, views in ((_LOAD, op.reads()), (_STORE, op.writes())):
            for view in views:
                if view.storage not in buffers or (view.storage in masked and view.index is None and kind == _LOAD):
                    continue
                by_core, core = marks.setdefault(view.storage, {}), op.instruction.core
                if core not in by_core:
                    by_core[core] = np.zeros(view.storage.nbytes // view.storage.grain, np.uint8)
                mark = kind if view.index is None else kind * _GATHER
                key = ... if view.index is None else _key(view, indices)
                for other, cells in by_core.items():
                    window = _window(cells, view)
                    if other == core:
                        window[key] |= mark
                    elif np.bitwise_or.reduce(window[key], axis=None) & _RIVALS[mark]:
                        return True
    return False


def _window(cells: Array, view: View) -> Array:
    """The view's cells. A run-time index selects along a first axis of its own."""
    span, index = view.dtype.itemsize // view.storage.grain, view.index
    if index is None:
        return strided(cells, view.shape, view.strides, view.offset * span, span)
    return strided(cells, (index.limit, *view.shape), (index.scale, *view.strides), view.offset * span, span)


def _key(view: View, indices: Array | None) -> tuple[Any, ...]:
    assert view.index is not None and indices is not None
    places = np.nonzero((indices >= 0) & (indices.astype(np.int64) < view.index.limit))
    return indices[places], *(at if size > 1 else slice(None) for at, size in zip(places, indices.shape, strict=True))
