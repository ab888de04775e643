"""Copy propagation on views: traces a view to the buffer and the addresses that its values were copied from.

a = copy w[128:256, 0:128]
t = copy a.T                    ->    the origin of t[:, 0:64] is w[128:192, 0:128].T
"""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kernellang.ir import regions
from kernellang.ir.memory import HBM, Buffer, Shape, View, is_whole, reshaped
from kernellang.ir.regions import Region

_NEIGHBOURS = 64  # how many copies are tried for an address at which none starts
_SEARCHED = 256  # of more copies than this, a write that overlaps some forgets all


def footprint(view: View) -> Region:
    return regions.footprint(view, view.storage.grain)


def box(view: View, start: Shape, shape: Shape) -> View:
    """The part of a view that has this first element and this shape."""
    offset = view.offset + sum(first * stride for first, stride in zip(start, view.strides, strict=True))
    return View(view.storage, view.dtype, shape, view.strides, offset)


def in_shape(view: View, shape: Shape) -> View:
    """The view under that shape if its strides allow, as they always do where axes are only split."""
    same = reshaped(view, shape)
    return view if same is None else same


def _split(size: int, inner: int) -> Shape:
    return (size // inner, inner) if 1 < inner < size and size % inner == 0 else (size,)


class Touched:
    """A growing set of one buffer's elements. Its region is worked out only when someone asks."""

    __slots__ = ("_region", "_views")

    def __init__(self) -> None:
        self._views: list[View] = []
        self._region = regions.EMPTY

    def add(self, view: View) -> None:
        self._views.append(view)

    def meets(self, view: View) -> bool:
        if is_whole(view):
            return True
        while self._views:
            self._region = regions.union(self._region, footprint(self._views.pop()))
        return bool(regions.intersect(self._region, footprint(view)))


@dataclass(slots=True, eq=False)
class _Copied:
    """`axes` are (stride, size, the source's stride), the widest first."""

    dst: View
    src: View
    epoch: int
    axes: list[tuple[int, int, int]]

    def coordinates(self, address: int) -> list[int] | None:
        left, found = address - self.dst.offset, []
        for stride, size, _ in self.axes:
            position, left = divmod(left, stride)
            if not 0 <= position < size:
                return None
            found.append(position)
        return None if left else found

    def corner(self, view: View, at: list[int]) -> View:
        """The source of as much of `view` as lies in this copy, from its first element on, which is `at`."""
        low, high, shape, strides = list(at), list(at), [], []
        for size, stride in zip(view.shape, view.strides, strict=True):
            count, source_stride = 1 if stride else size, 0
            for axis, (own, limit, other) in enumerate(self.axes if size > 1 and stride else ()):
                if stride % own == 0:
                    step = stride // own
                    count = min(size, 1 + ((limit - 1 - high[axis]) // step if step > 0 else low[axis] // -step))
                    (high if step > 0 else low)[axis] += (count - 1) * step
                    source_stride = step * other
                    break
            shape.append(count)
            strides.append(source_stride if count > 1 else 0)
        offset = self.src.offset + sum(position * axis[2] for position, axis in zip(at, self.axes, strict=True))
        return View(self.src.storage, self.src.dtype, tuple(shape), tuple(strides), offset)


def _axes(dst: View, src: View) -> list[tuple[int, int, int]]:
    merged: list[tuple[int, int, int]] = []
    for stride, size, other in sorted(zip(dst.strides, dst.shape, src.strides, strict=True), reverse=True):
        if size > 1:
            if merged and merged[-1][0] == stride * size and merged[-1][2] == other * size:
                size *= merged.pop()[1]
            merged.append((stride, size, other))
    return merged


class _Contents:
    """The copies whose values one buffer still holds, by their first address. They do not overlap."""

    __slots__ = ("copies", "ever", "starts")

    def __init__(self) -> None:
        self.copies: dict[int, _Copied] = {}
        self.starts: list[int] = []
        self.ever = Touched()

    def add(self, copied: _Copied) -> None:
        self.copies[copied.dst.offset] = copied
        bisect.insort(self.starts, copied.dst.offset)
        self.ever.add(copied.dst)

    def find(self, address: int) -> tuple[_Copied, list[int]] | None:
        after = bisect.bisect_right(self.starts, address)
        for position in range(after - 1, max(after - _NEIGHBOURS, 0) - 1, -1):
            copied = self.copies[self.starts[position]]
            if (at := copied.coordinates(address)) is not None:
                return copied, at
        return None

    def erase(self, view: View) -> None:
        same = self.copies.get(view.offset)
        if same and view.index is None and (same.dst.shape, same.dst.strides) == (view.shape, view.strides):
            lost = [view.offset]
        elif not self.ever.meets(view):
            return
        elif len(self.copies) > _SEARCHED:
            lost = self.starts[::-1]
        else:
            region = footprint(view)
            lost = [start for start, each in self.copies.items() if regions.intersect(region, footprint(each.dst))]
        for start in lost:
            del self.copies[start], self.starts[bisect.bisect_left(self.starts, start)]


class AvailableCopies:
    """A buffer's epoch ends when something overwrites a part of it that was `pinned`.

    So two pinned views with the same addresses and epoch hold the same values.
    """

    def __init__(self) -> None:
        self.epochs: collections.Counter[Buffer] = collections.Counter()
        self._pinned: dict[Buffer, Touched] = {}
        self._pinned_in_hbm: list[Buffer] = []
        self._contents: dict[Buffer, _Contents] = {}

    def pin(self, view: View) -> int:
        storage = view.storage
        if storage.written:
            if storage not in self._pinned:
                self._pinned[storage] = Touched()
                self._pinned_in_hbm += [storage] * (storage.space in HBM)
            self._pinned[storage].add(view)
        return self.epochs[storage]

    def end_epoch(self, buffer: Buffer) -> None:
        self.epochs[buffer] += 1
        self._pinned.pop(buffer, None)

    def end_hbm_epochs(self) -> None:
        """Between kernels, so that one which reuses memory does not end an epoch halfway through its own loads."""
        while self._pinned_in_hbm:
            self.end_epoch(self._pinned_in_hbm.pop())

    def forget(self, buffer: Buffer) -> None:
        self.end_epoch(buffer)
        self._contents.pop(buffer, None)

    def write(self, view: View) -> None:
        storage = view.storage
        assert storage.written, "epochs and pruning follow only the buffers that say they are written"
        if storage in self._pinned and self._pinned[storage].meets(view):
            self.end_epoch(storage)
        if storage in self._contents:
            if view.dtype is not storage.dtype or is_whole(view):
                del self._contents[storage]
            else:
                self._contents[storage].erase(view)

    def record(self, dst: View, src: View) -> None:
        """After `write(dst)`: it now holds the values of `src`, which that write did not change."""
        axes = _axes(dst, src)
        if all(stride > 0 for stride, _, _ in axes):
            if dst.storage not in self._contents:
                self._contents[dst.storage] = _Contents()
            self._contents[dst.storage].add(_Copied(dst, src, self.pin(src), axes))

    def held_by(self, buffer: Buffer) -> list[tuple[View, View]]:
        """The recorded copies that nothing has overwritten, as destination and source."""
        contents = self._contents.get(buffer)
        return [(each.dst, each.src) for each in contents.copies.values()] if contents else []

    def _corner(self, view: View) -> View | None:
        contents = self._contents.get(view.storage)
        found = contents.find(view.offset) if contents else None
        if found is None or found[0].epoch != self.epochs[found[0].src.storage]:
            return None
        return found[0].corner(view, found[1])

    def pieces(self, view: View) -> Iterator[tuple[Shape, View | None]]:
        """Cuts a view into boxes, each as its first element and its source. A source of None ends them."""
        waiting = [((0,) * view.ndim, view.shape)]
        while waiting:
            start, shape = waiting.pop()
            source = self._corner(box(view, start, shape))
            yield start, source
            if source is None:
                return
            for axis, taken in enumerate(source.shape):
                if taken < shape[axis]:
                    further = (*start[:axis], start[axis] + taken, *start[axis + 1 :])
                    waiting.append((further, (*source.shape[:axis], shape[axis] - taken, *shape[axis + 1 :])))

    def origin(self, view: View) -> View:
        """The one view that all of its values were copied from, or else itself.

        Where an axis was gathered from several, the origin has those in its place.
        """
        finer, first = view, self._corner(view)
        while first is not None and first.shape != finer.shape:
            shape = tuple(itertools.chain.from_iterable(map(_split, finer.shape, first.shape)))
            if shape == finer.shape:
                first = self._continued(finer, first)
                break
            finer = in_shape(finer, shape)
            first = self._corner(finer)
        return view if first is None else in_shape(first, view.shape)

    def _continued(self, view: View, first: View) -> View | None:
        """The origin of a view that several copies filled, if their sources go on from `first` in one pattern."""
        strides = list(first.strides)
        for axis, size in enumerate(view.shape):
            if first.shape[axis] == 1 < size:
                second = self._corner(View(view.storage, view.dtype, (), (), view.offset + view.strides[axis]))
                if second is None:
                    return None
                strides[axis] = second.offset - first.offset
        whole = View(first.storage, first.dtype, view.shape, tuple(strides), first.offset)
        for start, source in self.pieces(view):
            if source is None or source.storage is not whole.storage:
                return None
            steps = zip(source.shape, source.strides, strides, strict=True)
            if source.offset != box(whole, start, ()).offset or any(n > 1 and got != want for n, got, want in steps):
                return None
        return whole
