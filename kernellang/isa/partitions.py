"""Where a tile lies among the partitions, and how its elements lie within each."""

from __future__ import annotations

import math

from kernellang.ir.memory import View

QUADRANT = 32  # partitions
GPSIMD_GROUP = 16  # the partitions of one of gpsimd's processors


def row_length(view: View) -> int:
    """The elements in each partition."""
    return math.prod(view.shape[1:])


def first_partition(view: View) -> int:
    storage = view.storage
    return view.offset * view.dtype.itemsize // storage.partition_bytes + (storage.address or (0,))[0]


def first_byte(view: View) -> int:
    """Where the view starts within a partition. A tile that is not placed by hand counts from 0."""
    storage = view.storage
    return view.offset * view.dtype.itemsize % storage.partition_bytes + (storage.address or (0, 0))[1]


def partitions_from(view: View) -> int:
    """How many partitions its storage has from the view's first one on."""
    storage = view.storage
    return storage.shape[0] - view.offset * view.dtype.itemsize // storage.partition_bytes


def start_step(count: int) -> int:
    """An engine's access to that many partitions starts at a multiple of this."""
    return 128 if count > 64 else 64 if count > 32 else 32


def free_axes(view: View) -> list[tuple[int, int]]:
    """The (size, stride) of each free dimension, once those of size 1 are dropped and contiguous ones merged."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(view.shape[1:], view.strides[1:], strict=True):
        if size > 1:
            outer = axes.pop()[0] if axes and axes[-1][1] == size * stride else 1
            axes.append((outer * size, stride))
    return axes
