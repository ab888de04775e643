"""Where a buffer's elements are held while a plan runs, and the NumPy views of them."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang.interpreter import formats
from kernellang.interpreter.formats import Array
from kernellang.ir import dtypes
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import HBM, Buffer, Shape, View
from kernellang.targets.machine import UNWRITTEN_INTEGER

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_REMEMBERED_VIEWS = 4096  # for each parameter

ArgumentPlace = tuple[list[Any], int]
"""The arguments of a step, and the place of a view among them."""


@functools.cache
def held_as(dtype: DType, raw: bool, wide: np.dtype[Any] = FLOAT32) -> np.dtype[Any]:
    """A float is held as a value of the type `wide` or, if `raw`, as its own bits."""
    if dtype.kind == "float" and not raw:
        return wide
    return dtypes.UNSIGNED[dtype.itemsize].numpy if formats.is_narrow(dtype) else dtype.numpy


def has_two_forms(dtype: DType) -> bool:
    """Whether steps differ between a buffer of that type that is raw and one that is not."""
    return dtype.kind == "float" and dtype is not dtypes.float32


class Slot:
    """The memory of one buffer at a time. A `late` slot gets its array only when a run starts.

    `start` and `loads` serve a `Parameter`, and stand here so that any slot can be bound to one.
    """

    __slots__ = ("array", "late", "loads", "raw", "start", "views", "wide")

    def __init__(self, array: Array | None, raw: bool, wide: np.dtype[Any] = FLOAT32) -> None:
        self.array = array
        self.wide = wide
        self.late = array is None
        self.raw = raw
        self.views: dict[tuple[Any, ...], Any] = {}
        self.start = 0
        self.loads: dict[Hashable, Slot] | None = None

    def view(self, view: View, held: np.dtype[Any]) -> Any:
        """An array of `held`, a type of the size in which the view's elements are held; or a `LateView`."""
        if self.late:
            return LateView(self, view.shape, held, view.offset * held.itemsize, _in_bytes(view.strides, held.itemsize))
        key = (view.offset, view.shape, view.strides, held)
        array = self.views.get(key)
        if array is None:
            strides = _in_bytes(view.strides, held.itemsize)
            array = self.views[key] = np.ndarray(view.shape, held, self.array, view.offset * held.itemsize, strides)
        return array

    def type_of(self, dtype: DType) -> np.dtype[Any]:
        """The NumPy type under which its elements of that type read as numbers."""
        return self.wide if dtype.kind == "float" and not self.raw else dtype.numpy

    def read(self, span: slice, out: Array) -> None:
        out[...] = self.array[span]  # type: ignore[index]

    def write(self, span: slice, values: Array) -> None:
        self.array[span] = values  # type: ignore[index]


@functools.lru_cache(maxsize=4096)
def _in_bytes(strides: Shape, itemsize: int) -> Shape:
    return tuple(stride * itemsize for stride in strides)


class LateView:
    __slots__ = ("dtype", "offset", "shape", "slot", "strides")

    def __init__(self, slot: Slot, shape: Shape, dtype: np.dtype[Any], offset: int, strides: Shape) -> None:
        self.slot = slot
        self.shape = shape
        self.dtype = dtype
        self.offset = offset
        self.strides = strides

    def bind(self) -> Array:
        return np.ndarray(self.shape, self.dtype, self.slot.array, self.offset, self.strides)


class Parameter(Slot):
    """A slot that stands for another one, from its byte `start` on. `bind` puts new views into the steps that use it.

    `is_followed` says that more than those steps look at where it is bound: a callee, an iota or a repeated load.
    `feeds_tiles` says that a repeated load reads it, and `loads` has the tiles that are kept of those.
    """

    __slots__ = ("_patches", "feeds_tiles", "in_hbm", "is_followed", "scale", "uses")

    def __init__(self, buffer: Buffer, raw: bool) -> None:
        super().__init__(None, raw)
        self.late = self.is_followed = self.feeds_tiles = False
        self.in_hbm = buffer.space in HBM
        self.scale = held_as(buffer.dtype, raw).itemsize // buffer.dtype.itemsize
        self.uses: dict[ParameterView, list[ArgumentPlace]] = {}
        self._patches: dict[tuple[int, int], list[tuple[list[Any], int, Array]]] = {}

    def view(self, view: View, held: np.dtype[Any]) -> ParameterView:
        return self.view_of(view.shape, held, view.offset * held.itemsize, _in_bytes(view.strides, held.itemsize))

    def view_of(self, *key: Any) -> ParameterView:
        view: ParameterView | None = self.views.get(key)
        if view is None:
            view = self.views[key] = ParameterView(self, *key)
        return view

    def bind(self, slot: Slot, offset: int) -> None:
        """Tiles keep their arrays from run to run, so their views are made once."""
        array, start = slot.array, slot.start + offset
        if self.in_hbm:
            self.array, self.start, self.loads = array, start, slot.loads
            for view, uses in self.uses.items():
                bound = np.ndarray(view.shape, view.dtype, array, start + view.offset, view.strides)
                for arguments, place in uses:
                    arguments[place] = bound
        elif array is not self.array or start != self.start:
            self.array = None  # until all are in place, since a run can be interrupted
            for arguments, place, bound in self._patches.get((id(array), start)) or self._new_patches(array, start):
                arguments[place] = bound
            self.array, self.start = array, start

    def _new_patches(self, array: Array | None, start: int) -> list[tuple[list[Any], int, Array]]:
        if len(self._patches) * len(self.uses) > _REMEMBERED_VIEWS:
            self._patches.clear()
        bound = ((view.at(array, start), uses) for view, uses in self.uses.items())
        patches = self._patches[id(array), start] = [(*use, view) for view, uses in bound for use in uses]
        return patches

    def release(self) -> None:
        """Lets go of the array, which may then be freed."""
        self.array = self.loads = None
        for uses in self.uses.values():
            for arguments, place in uses:
                arguments[place] = None


@dataclass(slots=True, eq=False)
class ParameterView:
    """Stands in a step for a view of whatever the parameter is bound to. `offset` and `strides` count bytes."""

    parameter: Parameter
    shape: Shape
    dtype: np.dtype[Any]
    offset: int
    strides: Shape

    @property
    def T(self) -> ParameterView:
        return self.parameter.view_of(self.shape[::-1], self.dtype, self.offset, self.strides[::-1])

    def at(self, array: Array | None, start: int) -> Array:
        return np.ndarray(self.shape, self.dtype, array, start + self.offset, self.strides)

    def stepped(self, array: Array | None, start: int, step: int, count: int) -> Iterator[Array]:
        if not self.shape:  # NumPy would give numbers
            return (self.at(array, start + step * number) for number in range(count))
        return iter(np.ndarray((count, *self.shape), self.dtype, array, start + self.offset, (step, *self.strides)))


def unwritten(buffer: Buffer, raw: bool) -> Any:
    """What the buffer holds where nothing has written it."""
    if buffer.dtype.kind != "float":
        return UNWRITTEN_INTEGER
    return np.array(np.nan, buffer.dtype.numpy).view(held_as(buffer.dtype, raw)) if raw else np.nan


def flat_bits(array: Array, dtype: DType) -> Array:
    return array.reshape(-1).view(held_as(dtype, True))


class Pool:
    """Slots for buffers whose lives do not overlap. The last one freed is reused first, as it is still in the cache."""

    def __init__(self, wide: np.dtype[Any] = FLOAT32) -> None:
        self.wide = wide
        self._free: dict[tuple[int, np.dtype[Any], bool], list[Slot]] = collections.defaultdict(list)
        self._temporaries: dict[tuple[int, Shape, np.dtype[Any]], Array] = {}
        self._blocks: dict[tuple[int, int], Array] = {}

    def take(self, buffer: Buffer, raw: bool) -> Slot:
        held = held_as(buffer.dtype, raw, self.wide)
        free = self._free[buffer.size, held, raw]
        return free.pop() if free else Slot(np.empty(buffer.size, held), raw, self.wide)

    def give_back(self, slot: Slot) -> None:
        if slot.array is not None:
            self._free[slot.array.size, slot.array.dtype, slot.raw].append(slot)

    def temporary(self, number: int, shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Array:
        """Working space within one operation. Temporaries of different numbers do not overlap."""
        key = (number, shape, dtype)
        array = self._temporaries.get(key)
        if array is None:
            words = max(dtype.itemsize // 4, 1) << (math.prod(shape) - 1).bit_length()
            if (number, words) not in self._blocks:
                self._blocks[number, words] = np.empty(words, np.uint32)
            array = self._temporaries[key] = np.ndarray(shape, dtype, self._blocks[number, words])
        return array
