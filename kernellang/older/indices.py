"""Index grids, as `nl.arange` and `nl.mgrid` make them, and the masks that comparing them gives."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from kernellang.ir.memory import Shape
from kernellang.tracing.builder import fail

Table = np.ndarray[Any, Any]
_NOT_AFFINE = "a grid takes + and - of grids and ints, and *, // and % by an int; nisa.iota makes a tile of it"


def _whole(value: Any) -> int | None:
    if type(value) is int:
        return value
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float | np.floating) and value.is_integer())
    return int(value) if is_whole else None


def _refuse_python(what: str) -> Callable[..., NoReturn]:
    def method(self: object, *others: Any) -> NoReturn:
        advice = "give the comparison as mask=, join masks with & rather than `and`, and make a tile with nisa.iota"
        fail("traced-value", f"Python cannot {what} an index grid or a mask: it stands for many positions", advice)

    return method


class GridIndex:
    """At position `i` of `shape` it is `start + dot(steps, i)`. After `//` or `%`, `table[i]` may be added."""

    __slots__ = ("shape", "start", "steps", "table")
    __array_ufunc__ = None  # so that a NumPy integer on the left leaves the operator to this class

    def __init__(self, shape: Shape, start: int, steps: Shape, table: Table | None = None) -> None:
        self.shape = shape
        self.start = start
        self.steps = steps
        self.table = table

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def varying(self) -> list[int]:
        """The axes along which it changes."""
        tabled = (1,) * len(self.shape) if self.table is None else self.table.shape
        return [axis for axis, size in enumerate(self.shape) if size > 1 and (self.steps[axis] or tabled[axis] > 1)]

    def values(self) -> Table:
        """An array with size 1 on each axis along which it does not change."""
        total = np.full((1,) * len(self.shape), self.start, np.int64)
        for axis, (size, step) in enumerate(zip(self.shape, self.steps, strict=True)):
            if step:
                total = total + step * np.arange(size).reshape((-1,) + (1,) * (len(self.shape) - 1 - axis))
        return total if self.table is None else total + self.table

    def extremes(self) -> tuple[int, int]:
        if self.table is not None:
            values = self.values()
            return int(values.min()), int(values.max())
        low = high = self.start
        for size, step in zip(self.shape, self.steps, strict=True):
            if step > 0:
                high += step * (size - 1)
            elif step:
                low += step * (size - 1)
        return low, high

    def moved(self, axes: Sequence[int | None], shape: Shape) -> GridIndex:
        """Over `shape`, where its axis k has become `axes[k]`. An axis that goes to None stays at position 0."""
        steps = [0] * len(shape)
        for step, axis in zip(self.steps, axes, strict=True):
            if axis is not None and shape[axis] > 1:
                steps[axis] = step
        table = self.table
        if table is not None:
            kept = [axis for axis in axes if axis is not None]
            table = table[tuple(0 if axis is None else slice(shape[axis]) for axis in axes)]
            sizes = dict(zip(kept, np.shape(table), strict=True))
            table = np.transpose(table, np.argsort(kept)).reshape([sizes.get(axis, 1) for axis in range(len(shape))])
        return GridIndex(shape, self.start, tuple(steps), table)

    def reshaped(self, shape: Shape) -> GridIndex:
        """The same values in the same order."""
        if shape == self.shape:
            return self
        if self.varying() in ([], [0]) and (shape[0] == self.shape[0] or not self.varying()):
            return self.moved([0 if axis in self.varying() else None for axis in range(len(self.shape))], shape)
        return tabulated(shape, np.broadcast_to(self.values(), self.shape).reshape(shape))

    def within(self, box: Sequence[tuple[int, int]]) -> GridIndex:
        """The part from each start to each stop."""
        start = self.start + sum(step * low for step, (low, _) in zip(self.steps, box, strict=True))
        table = self.table
        if table is not None:
            table = table[
                tuple(slice(*span) if size > 1 else slice(1) for span, size in zip(box, table.shape, strict=True))
            ]
        return GridIndex(tuple([high - low for low, high in box]), start, self.steps, table)

    def __getitem__(self, key: Any) -> GridIndex:
        key = key if type(key) is tuple else (key,)
        given = sum(item is not None and item is not ... for item in key)
        rest = (slice(None),) * (len(self.shape) - given)
        place = next((place for place, item in enumerate(key) if item is ...), len(key))
        key = (*key[:place], *rest, *key[place + 1 :])
        if given > len(self.shape) or not all(
            item is None or isinstance(item, slice | numbers.Integral) for item in key
        ):
            fail("illegal-operand", f"cannot index a grid of shape {self.shape} so", "write [:, None] or [None, :]")
        shape, steps, start, old = [], [], self.start, iter(zip(self.shape, self.steps, strict=True))
        for item in key:
            size, step = (1, 0) if item is None else next(old)
            if item is None or isinstance(item, slice):
                picked = range(size)[item or slice(None)]
                shape.append(len(picked))
                steps.append(step * picked.step)
                start += step * picked.start
            elif -size <= item < size:
                start += step * (int(item) % size)
            else:
                fail("out-of-bounds", f"a grid of shape {self.shape} has no position {item}", "count from 0")
        if self.table is not None:
            return tabulated(tuple(shape), np.broadcast_to(self.values(), self.shape)[key])
        return GridIndex(tuple(shape), start, tuple(steps))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        fail("illegal-operand", "an index grid cannot be assigned to", "make a tile of it first, with nisa.iota")

    def __add__(self, other: Any) -> Any:
        if type(other) is not GridIndex:
            if (whole := _whole(other)) is None:
                return self._refuse(other)
            return GridIndex(self.shape, self.start + whole, self.steps, self.table)
        left, right = (self, other) if self.shape == other.shape else together([self, other])
        total = GridIndex(left.shape, left.start + right.start, tuple(map(operator.add, left.steps, right.steps)))
        if left.table is None and right.table is None:
            return total
        return tabulated(total.shape, left.values() + right.values())

    def __mul__(self, other: Any) -> Any:
        if (factor := _whole(other)) is None:
            return self._refuse(other)
        steps = tuple([step * factor for step in self.steps])
        return GridIndex(self.shape, self.start * factor, steps, None if self.table is None else self.table * factor)

    def __neg__(self) -> GridIndex:
        return self * -1  # type: ignore[no-any-return]

    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) is GridIndex or _whole(other) is not None else self._refuse(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return tabulated(self.shape, self.values() // divisor) if (divisor := _whole(other)) else self._refuse(other)

    def __mod__(self, other: Any) -> Any:
        return tabulated(self.shape, self.values() % divisor) if (divisor := _whole(other)) else self._refuse(other)

    def _refuse(self, other: Any) -> Any:
        if hasattr(other, "declaration"):  # a tile, which knows what it makes of a grid
            return NotImplemented
        fail("illegal-operand", f"an index grid cannot be combined so with {other!r}", _NOT_AFFINE)

    __radd__, __rmul__ = __add__, __mul__
    __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __pow__ = __and__ = __or__ = __rand__ = __ror__ = _refuse
    __xor__ = __lshift__ = __rshift__ = _refuse

    def _difference(self, other: Any) -> GridIndex:
        if type(other) is not GridIndex and _whole(other) is None:
            advice = "a mask is known while tracing; to select by data use nl.where, with a tile from nisa.iota"
            fail("illegal-operand", f"a mask compares grids and ints, not {type(other).__name__}", advice)
        return self - other  # type: ignore[no-any-return]

    def __ge__(self, other: Any) -> GridMask:
        return GridMask((self._difference(other),))

    def __gt__(self, other: Any) -> GridMask:
        return GridMask((self._difference(other) - 1,))

    def __le__(self, other: Any) -> GridMask:
        return GridMask((-self._difference(other),))

    def __lt__(self, other: Any) -> GridMask:
        return GridMask((-1 - self._difference(other),))

    def __eq__(self, other: Any) -> GridMask:  # type: ignore[override]
        difference = self._difference(other)
        return GridMask((difference, -difference), (difference, True))

    def __ne__(self, other: Any) -> GridMask:  # type: ignore[override]
        return ~self.__eq__(other)

    __hash__ = object.__hash__
    __bool__ = _refuse_python("test")
    __index__ = __int__ = __float__ = _refuse_python("make a number of")
    __iter__ = _refuse_python("loop over")

    def __repr__(self) -> str:
        return f"<index grid of shape {self.shape}>"


def tabulated(shape: Shape, values: Table) -> GridIndex:
    """The index with those values, which broadcast to `shape`: an affine one where they allow it."""
    if not values.size:
        return GridIndex(shape, 0, (0,) * len(shape))
    start = int(values.flat[0])
    steps = tuple(
        int(values.take(1, axis).flat[0]) - start if size > 1 else 0 for axis, size in enumerate(values.shape)
    )
    affine = GridIndex(shape, start, steps)
    return affine if (affine.values() == values).all() else GridIndex(shape, 0, (0,) * len(shape), values)


def together(indices: Sequence[GridIndex]) -> list[GridIndex]:
    """The indices over their common shape. They broadcast as in NumPy, except that a column stays on axis 0."""
    rank = max(len(index.shape) for index in indices)
    shape, places = [1] * rank, {}
    for index in sorted(indices, key=lambda index: -len(index.shape)):
        own = index.shape
        axes = list(range(rank - len(own), rank))
        if 1 < len(own) < rank and own[0] > 1 and (shape[0] == 1 or shape[axes[0]] not in (1, own[0])):
            axes[0] = 0
        for size, axis in zip(own, axes, strict=True):
            if size != 1 and shape[axis] not in (1, size):
                shapes = " and ".join(dict.fromkeys(str(each.shape) for each in indices))
                advice = "place each arange on its own axis, with [:, None] and [None, :]"
                fail("illegal-operand", f"index grids of shapes {shapes} do not broadcast", advice)
            if size != 1:
                shape[axis] = size
        places[id(index)] = [None if size == 1 else axis for size, axis in zip(own, axes, strict=True)]
    return [index.moved(places[id(index)], tuple(shape)) for index in indices]


class GridMask:
    """True where none of `conditions` is negative. If it came from `==` or `!=`, `equality` has the index that is
    compared with zero, and whether it has to be zero."""

    __slots__ = ("conditions", "equality")
    __array_ufunc__ = None

    def __init__(self, conditions: tuple[GridIndex, ...], equality: tuple[GridIndex, bool] | None = None) -> None:
        self.conditions = conditions
        self.equality = equality

    @property
    def shape(self) -> Shape:
        return together(self.conditions)[0].shape

    def __and__(self, other: Any) -> GridMask:
        if type(other) is GridMask:
            return GridMask(self.conditions + other.conditions)
        return self if other is None or truth(other) else GridMask((self.conditions[0] * 0 - 1,))

    def __invert__(self) -> GridMask:
        equality = self.equality and (self.equality[0], not self.equality[1])
        if len(self.conditions) == 1:
            return GridMask((-1 - self.conditions[0],), equality)
        conditions = together(self.conditions)
        least = np.minimum.reduce(np.broadcast_arrays(*(condition.values() for condition in conditions)))
        return GridMask((tabulated(conditions[0].shape, -1 - least),), equality)

    def __or__(self, other: Any) -> GridMask:
        return ~(~self & (~other if type(other) is GridMask else not truth(other)))

    __rand__, __ror__ = __and__, __or__
    __bool__ = _refuse_python("test")
    __setitem__ = GridIndex.__setitem__

    def _refuse(self, other: Any) -> NoReturn:
        fail("illegal-operand", "a mask has no arithmetic", "join masks with & or |, or select with nisa.affine_select")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __xor__ = __rxor__ = _refuse

    def __eq__(self, other: object) -> bool:
        if isinstance(other, GridMask | numbers.Number):
            self._refuse(other)
        return NotImplemented

    def __getitem__(self, key: Any) -> GridMask:
        conditions = tuple(condition[key] for condition in together(self.conditions))
        return GridMask(conditions, self.equality and (self.equality[0][key], self.equality[1]))

    __hash__ = object.__hash__
    __iter__ = _refuse_python("loop over")

    def __repr__(self) -> str:
        return f"<mask of shape {self.shape}>"


def truth(mask: Any) -> bool:
    """A mask with no grid in it. Loop indices are ints, so `~(i < n)` is -1 or -2, and the lowest bit decides."""
    if isinstance(mask, np.bool_ | numbers.Integral) and -2 <= int(mask) <= 1:
        return bool(int(mask) & 1)
    given = "a tile" if hasattr(mask, "declaration") else repr(mask)
    advice = "compare index grids, loop indices and ints, as in mask=(i < n); to select by data use nl.where"
    fail("illegal-operand", f"{given} is not a mask", advice)


def _span(start: Any, stop: Any, step: Any) -> range:
    bounds = [_whole(bound) for bound in (start, stop, step)]
    if None in bounds or not bounds[2]:
        advice = "the bounds and the step of a grid are ints that are known while tracing"
        fail("illegal-operand", f"there is no grid from {start!r} to {stop!r} in steps of {step!r}", advice)
    return range(*bounds)  # type: ignore[arg-type]


def arange(start: Any, stop: Any = None, step: Any = 1) -> GridIndex:
    """An index, not data. `[:, None]` places it on the partitions, and `[None, :]` on the free axis."""
    span = _span(0, start, step) if stop is None else _span(start, stop, step)
    return GridIndex((len(span),), span.start, (span.step,))


class IndexGrids(tuple[GridIndex, ...]):
    """What `nl.mgrid` gives: an index for each axis, by unpacking or as `.p`, `.x`, `.y` and `.z`."""

    def __getattr__(self, name: str) -> GridIndex:
        if name not in ("p", "x", "y", "z")[: len(self)]:
            raise AttributeError(f"a grid of {len(self)} axes has no {name!r}")
        return self["pxyz".index(name)]


class _GridMaker:
    """`nl.mgrid[0:128, 0:512]`. Each of its indices has the whole shape."""

    def __getitem__(self, key: Any) -> Any:
        items = key if type(key) is tuple else (key,)
        if not all(type(item) is slice for item in items):
            fail("illegal-operand", "nl.mgrid takes slices", "write nl.mgrid[0:128, 0:512]")
        spans = [_span(item.start or 0, item.stop, 1 if item.step is None else item.step) for item in items]
        shape = tuple(map(len, spans))
        grids = IndexGrids(
            GridIndex(shape, span.start, (0,) * axis + (span.step,) + (0,) * (len(spans) - 1 - axis))
            for axis, span in enumerate(spans)
        )
        return grids if type(key) is tuple else grids[0]


mgrid = _GridMaker()
