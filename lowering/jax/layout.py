"""Chooses the shape of each variable's array.

XLA updates an array in place only if nothing reshapes it on its way round a loop. So a large variable gets one shape
in which every view of it is a box, and where there is none it is flat, and its views are runs.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from kernellang.ir.memory import Shape, row_major
from lowering.jax.addressing import forward_axes
from lowering.jax.patterns import CHEAP_TO_COPY_BYTES, Axis, find_box, grid_of
from lowering.jax.structure.offsets import Offsets
from lowering.jax.structure.rerolling import Rolled, RolledView, places_in
from lowering.jax.structure.variables import Variable


def choose_shapes(rolled: Rolled) -> dict[Variable, Shape]:
    uses = collections.defaultdict(list)
    for place in places_in(rolled.body):
        uses[place.variable].append(place)
    variables = dict.fromkeys(slot.variable for slot in rolled.slots.values())
    return {variable: _shape(variable, uses[variable]) for variable in variables}


def is_small(variable: Variable) -> bool:
    return variable.slots * variable.like.nbytes <= CHEAP_TO_COPY_BYTES


def in_units(place: RolledView) -> tuple[list[Axis], Offsets]:
    """The place's axes and offsets in its variable. Reinterpreted elements get one more axis, over their units."""
    view, like = place.view, place.variable.like
    span = view.dtype.itemsize // like.grain
    axes = [(size, stride * span) for size, stride in zip(view.shape, view.strides, strict=True)]
    offsets = place.offsets.scaled(span, place.slots * (like.nbytes // like.grain))
    return [*axes, (span, 1)] if like.punned else axes, offsets


def _shape(variable: Variable, places: Sequence[RolledView]) -> Shape:
    like = variable.like
    *outer, last = (variable.slots, *like.shape)
    natural = tuple(size for size in (*outer, last * like.dtype.itemsize // like.grain) if size != 1) or (1,)
    if is_small(variable):
        return natural
    size = math.prod(natural)
    if all(place.index is None for place in places):
        views = [forward_axes(*in_units(place)) for place in places]
        strides = {1, *(stride for axes, _ in views for _, stride in axes)}
        for grid in (grid_of(size, strides | set(row_major(natural))), grid_of(size, strides)):
            if grid and all(find_box(axes, offsets, grid, may_reshape=False) for axes, offsets in views):
                return grid
    return (size,)
