"""The variables' arrays at one point of the lowered function, and reading and writing places in them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernellang.errors import KernelError
from kernellang.ir.dtypes import DType, int32
from kernellang.ir.memory import Buffer, Shape
from lowering.jax import addressing, formats, moves
from lowering.jax.addressing import Address
from lowering.jax.derivatives import spread, with_tangent_of
from lowering.jax.formats import FLOAT32, HeldArray, as_type
from lowering.jax.layout import in_units, is_small
from lowering.jax.patterns import BoxPattern
from lowering.jax.structure.rerolling import RolledView
from lowering.jax.structure.variables import Variable
from lowering.jax.tables import RunIndex

_LONGEST_AXIS = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Indices:
    """A place's run-time indices as int32, and which are in range; both have size 1 where they only repeat."""

    values: Array
    valid: Array


@dataclass
class VariableArrays:
    """A variable that has no entry in `arrays` is unwritten. `looping` are those that the innermost loop writes.
    `unchanging` has, for differentiation, variables that nothing here writes, as they were before any load.
    `recomputed` says that reverse mode runs this code again, and keeps none of its values.

    A variable that is viewed as other types is held as unsigned integers of the narrowest of them, its *units*.
    """

    precise: bool
    differentiable: bool
    shapes: dict[Variable, Shape]
    arrays: dict[Variable, HeldArray] = field(default_factory=dict)
    looping: Collection[Variable] = ()
    unchanging: dict[Variable, HeldArray] = field(default_factory=dict)
    recomputed: bool = False

    def keeps_wide(self, variable: Variable) -> bool:
        """Whether its narrow floats are spared rounding."""
        like = variable.like
        return not self.precise and like.dtype.kind == "float" and not like.punned and not variable.external

    def contents(self, variable: Variable) -> HeldArray:
        if variable not in self.arrays:
            like = variable.like
            elements = HeldArray(jnp.broadcast_to(self.unwritten(variable).data, (variable.slots, *like.shape)))
            self.set(variable, to_units(like, like.dtype, elements, self.differentiable))
        return self.arrays[variable]

    def unwritten(self, variable: Variable) -> HeldArray:
        """One element, of the buffer's rank."""
        like = variable.like
        element = np.float32(np.nan) if self.keeps_wide(variable) else formats.unwritten(like.dtype)
        return HeldArray(lax.full((1,) * len(like.shape), element))

    def set(self, variable: Variable, units: HeldArray) -> None:
        """Replaces all of the variable."""
        self.arrays[variable] = units.reshaped(self.shapes[variable])

    def get(self, variable: Variable) -> HeldArray:
        """All of the variable, in the shape that `to_units` gives, with a first axis if there are several slots."""
        like = variable.like
        shape = (*like.shape, like.dtype.itemsize // like.grain) if like.punned else like.shape
        return self.contents(variable).reshaped((variable.slots, *shape) if variable.slots > 1 else shape)

    def indices(self, place: RolledView, run: RunIndex) -> Indices | None:
        index = place.view.index
        if index is None or place.index is None:
            return None
        values = formats.to_user(self.read(place.index, run), index.values.dtype)
        values = as_type(values, np.int32) if values.dtype.itemsize == int32.itemsize else values.astype(np.int32)
        return Indices(values, (values >= 0) & (values < np.int32(index.limit)))

    def read(self, place: RolledView, run: RunIndex, indices: Indices | None = None) -> HeldArray:
        """The view's elements, with size 1 on the axes along which it only repeats."""
        variable, address = place.variable, self._address(place, run, indices, write=False)
        data, shadow = self.contents(variable)
        if not address.is_whole:
            data_left, data = self._load(variable, 0, data, address)
            shadow_left, shadow = (None, None) if shadow is None else self._load(variable, 1, shadow, address)
            self.arrays[variable] = HeldArray(data_left, shadow_left)
        units = HeldArray(address.to_view(data), None if shadow is None else address.to_view(shadow))
        return from_units(variable.like, place.view.dtype, units)

    def _load(self, variable: Variable, plane: int, array: Array, address: Address) -> tuple[Array, Array]:
        linear, early = self._is_linear(array), variable in self.looping
        if variable not in self.unchanging:
            return moves.load(array, address.pattern, address.where, linear, early)
        original: Any = self.unchanging[variable][plane]
        tile = moves.reload(original, address.pattern, address.where)
        if linear:
            array, threaded = moves.load(array, address.pattern, address.where, linear, early)
            tile = with_tangent_of(tile, threaded, once=True)
        return array, tile

    def write(self, place: RolledView, run: RunIndex, held: HeldArray, indices: Indices | None = None) -> None:
        """`held` has the view's type and rank, and its axes of size 1 broadcast."""
        variable, address = place.variable, self._address(place, run, indices, write=True)
        arrays: list[Array | None] = []
        for plane, tile in enumerate(to_units(variable.like, place.view.dtype, held, self.differentiable)):
            if tile is None:
                arrays.append(None)
            elif address.is_whole:
                arrays.append(lax.reshape(address.to_pattern(tile), self.shapes[variable]))
            else:
                array: Any = self.contents(variable)[plane]
                tile = address.to_pattern(tile)
                arrays.append(moves.store(array, address.pattern, address.where, tile, self._is_linear(array)))
        self.arrays[variable] = HeldArray._make(arrays)

    def _address(self, place: RolledView, run: RunIndex, indices: Indices | None, write: bool) -> Address:
        variable, index = place.variable, place.view.index
        (axes, offsets), shape = in_units(place), self.shapes[variable]
        if indices is None or index is None:
            # Under differentiation a read turns into a write.
            may_reshape = is_small(variable) or not (write or self.differentiable or variable in self.looping)
            address = addressing.strided(axes, offsets, shape, may_reshape, run)
            if not address.is_whole:
                _check_reach(
                    place, max(address.pattern.grid) if isinstance(address.pattern, BoxPattern) else math.prod(shape)
                )
            return address
        _check_reach(place, math.prod(shape))
        values, valid = (each[..., None] if variable.like.punned else each for each in (indices.values, indices.valid))
        scale = index.scale * place.view.dtype.itemsize // variable.like.grain
        return addressing.indexed(axes, run.offset(offsets), values, scale, valid, math.prod(shape), write)

    def _is_linear(self, array: Array) -> bool:
        return self.differentiable and array.dtype == FLOAT32


def to_units(like: Buffer, dtype: DType, held: HeldArray, differentiable: bool) -> HeldArray:
    """Elements of the type `dtype` as that buffer's array holds them."""
    data, shadow = held
    if like.punned:
        shadow = None if dtype is not like.dtype else data if data.dtype == FLOAT32 else shadow
        data = formats.split(data, like.grain)
        shadow = None if shadow is None else spread(shadow[..., None], data.shape)
    if not differentiable or like.dtype.kind != "float" or data.dtype == FLOAT32:
        return HeldArray(data)
    return HeldArray(data, lax.full(data.shape, 0, FLOAT32) if shadow is None else shadow)


def from_units(like: Buffer, dtype: DType, held: HeldArray) -> HeldArray:
    """Undoes `to_units`."""
    if not like.punned:
        return held
    data, shadow = formats.join(held.data, formats.carrier(dtype)), held.shadow
    if shadow is None or dtype is not like.dtype:
        return HeldArray(data)
    shadow = shadow[..., 0]
    return HeldArray(with_tangent_of(data, shadow)) if data.dtype == FLOAT32 else HeldArray(data, shadow)


def _check_reach(place: RolledView, length: int) -> None:
    """`length` is that of the longest axis of the addresses. XLA would silently clamp one that wraps."""
    if length > _LONGEST_AXIS:
        storage = place.view.storage
        message = (
            f"JAX addresses at most {_LONGEST_AXIS:,} elements along an axis, and the views of {storage.label}, "
            f"of {storage.dtype}{list(storage.shape)}, need {length:,}"
        )
        advice = "split the tensor, or give it shorter axes and take only plain slices of them"
        raise KernelError(storage.site.finding("capacity", message, advice))
