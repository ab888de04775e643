"""Views of HBM tensors. Nothing here moves data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stdlib_kernels.arguments import Shape, Tensor, refuse


def strided(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Any view of the storage of `x`, starting `offset` elements after its first."""
    return x.ap([[stride, size] for stride, size in zip(strides, shape, strict=True)] or [[1, 1]], offset)


def broadcast(x: Tensor, shape: Sequence[int], name: str = "a tensor") -> Tensor:
    """As `np.broadcast_to`."""
    added = len(shape) - x.ndim
    if added < 0 or any(old not in (1, new) for old, new in zip(x.shape, shape[added:], strict=True)):
        message = f"{name} has shape {x.shape}, which does not broadcast to {tuple(shape)}"
        refuse(message, "counted from the last, its sizes must be equal to those or 1")
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    return strided(x, shape, [0] * added + strides)


def move_axis(x: Tensor, axis: int, place: int = -1) -> Tensor:
    """As `np.moveaxis`."""
    order = list(range(x.ndim))
    order.insert(place % x.ndim, order.pop(axis))
    return x.permute(order)


def stepped(x: Tensor, axis: int, positions: range) -> Tensor:
    """Those positions of one axis. Unlike a slice, they may run backwards."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = len(positions), strides[axis] * positions.step
    return strided(x, shape, strides, positions.start * x.strides[axis])


def fastest_axis(shape: Shape, strides: Shape) -> int | None:
    """The axis whose neighbours lie closest in memory. None if the view is one element, however often repeated."""
    moving = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1 and strides[axis]]
    return min(moving, key=lambda axis: abs(strides[axis]), default=None)


def memory_order(x: Tensor, axes: Sequence[int]) -> list[int]:
    """Those axes from the slowest to the fastest, with the broadcast ones first."""
    return sorted(axes, key=lambda axis: -(abs(x.strides[axis]) or math.inf))


def merged_sizes(views: Sequence[Tensor], axes: Sequence[int]) -> Shape:
    """The sizes of those axes, once neighbours are merged wherever every view allows it. Sizes of 1 are dropped."""
    sizes: list[int] = []
    outer = None
    for axis in axes:
        size = views[0].shape[axis]
        if size == 1:
            continue
        if outer is not None and all(view.strides[outer] == size * view.strides[axis] for view in views):
            sizes[-1] *= size
        else:
            sizes.append(size)
        outer = axis
    return tuple(sizes) or (1,)
