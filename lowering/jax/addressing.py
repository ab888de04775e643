"""Turns a view into a pattern over its variable's array, and arranges tiles between the two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernellang.ir.dtypes import int32
from kernellang.ir.memory import Shape
from lowering.jax.derivatives import spread
from lowering.jax.patterns import Axis, BoxPattern, Pattern, RunsPattern, find_box, merged
from lowering.jax.scalars import numbers
from lowering.jax.structure.offsets import Offsets
from lowering.jax.tables import RunIndex


@dataclass(frozen=True)
class Address:
    """`shape` is the view's, with size 1 where it only repeats. The pattern has its axes in `order`, some `flipped`."""

    pattern: Pattern
    where: tuple[Any, ...]
    shape: Shape
    order: Shape
    flipped: Shape = ()

    @property
    def is_whole(self) -> bool:
        return isinstance(self.pattern, BoxPattern) and self.pattern.grid == self.pattern.shape

    def to_view(self, tile: Array) -> Array:
        tile = lax.reshape(tile, tuple(self.shape[axis] for axis in self.order))
        tile = lax.transpose(tile, tuple(self.order.index(axis) for axis in range(len(self.order))))
        return lax.rev(tile, self.flipped) if self.flipped else tile

    def to_pattern(self, tile: Array) -> Array:
        tile = spread(tile, self.shape)
        tile = lax.rev(tile, self.flipped) if self.flipped else tile
        return lax.reshape(lax.transpose(tile, self.order), self.pattern.shape)


def forward_axes(axes: list[Axis], offsets: Offsets) -> tuple[list[Axis], Offsets]:
    """The same addresses, each once and from the lowest, by falling positive stride."""
    lowest = offsets.scaled(1, sum((size - 1) * stride for size, stride in axes if stride < 0))
    moving = [(size, abs(stride)) for size, stride in axes if size > 1 and stride]
    return merged(sorted(moving, key=lambda axis: -axis[1])), lowest


def strided(axes: list[Axis], offsets: Offsets, array_shape: Shape, may_reshape: bool, run: RunIndex) -> Address:
    shape = tuple(size if stride else 1 for size, stride in axes)
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    flipped = tuple(axis for axis in moving if axes[axis][1] < 0)
    falling = iter(sorted(moving, key=lambda axis: -abs(axes[axis][1])))
    order = tuple(next(falling) if axis in moving else axis for axis in range(len(axes)))
    forward, offsets = forward_axes(axes, offsets)
    if found := find_box(forward, offsets, array_shape, may_reshape):
        return Address(found[0], tuple(map(run.offset, found[1])), shape, order, flipped)
    length = forward.pop()[0] if forward and forward[-1][1] == 1 else 1
    starts = iota(forward, run.offset(offsets)).reshape(-1, 1)
    return Address(RunsPattern((len(starts), length)), (starts,), shape, order, flipped)


def indexed(axes: list[Axis], offset: Any, indices: Array, scale: int, valid: Array, size: int, write: bool) -> Address:
    """`indices` and `valid` have size 1 on the axes along which they do not vary. `size` is the array's."""
    shape = tuple(count if stride or indices.shape[axis] > 1 else 1 for axis, (count, stride) in enumerate(axes))
    axes = [(count, stride) for count, (_, stride) in zip(shape, axes, strict=True)]
    may_collide = write and indices.size > 1
    outer, length = len(axes), 1
    while outer and indices.shape[outer - 1] == 1 and (shape[outer - 1] == 1 or axes[outer - 1][1] == length):
        longer = length * shape[outer - 1]
        spacing = math.gcd(scale, *(stride for count, stride in axes[: outer - 1] if count > 1))
        if may_collide and 0 < spacing < longer:
            break  # runs could overlap in part, and only whole runs can be ranked
        outer, length = outer - 1, longer
    varying = indices.shape[:outer]
    starts = iota(axes[:outer], offset) + indices.reshape(varying) * np.int32(scale)
    starts = jnp.where(valid.reshape(varying), starts, np.int32(size)).ravel()
    if may_collide:
        starts = _last_of_each(starts, size)
    return Address(RunsPattern((len(starts), length)), (starts.reshape(-1, 1),), shape, tuple(range(len(axes))))


def iota(axes: Sequence[Axis], offset: Any) -> Array:
    """`offset + dot(strides, i)` in int32, which wraps. It has size 1 on the axes along which it does not vary."""
    values = lax.full((1,) * len(axes), offset, np.int32)
    for axis, (size, stride) in enumerate(axes):
        if size > 1 and stride:
            along = tuple(size if other == axis else 1 for other in range(len(axes)))
            values += lax.broadcasted_iota(np.int32, along, axis) * numbers([stride], int32)[0]
    return values


def _last_of_each(starts: Array, nowhere: int) -> Array:
    """Drops all but the last write to an address. XLA promises no order, and the others must get no gradient."""
    ordered, origins = lax.sort((starts, lax.iota(np.int32, len(starts))), num_keys=1, is_stable=True)
    overwritten = jnp.append(ordered[:-1] == ordered[1:], False)
    return starts.at[origins].set(jnp.where(overwritten, np.int32(nowhere), ordered), unique_indices=True)
