"""Access patterns whose strides or counts are known only at run time, as a gather and a scatter.

    dst.ap([[8, 4], [1, n]]) = src.ap([[s, 4], [1, n]])

    ->  held[i, j] = src[i * s + j if j < n else 0];  dst[8 * i + j] = held[i, j], skipped where j >= n

A run-time count takes the most positions that both tensors have room for.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from kernellang.ir.dtypes import int32
from kernellang.ir.faults import PATTERN_ADDRESS, PATTERN_COUNT, PATTERN_COUNTS
from kernellang.ir.memory import ON_CHIP, Index, Shape, View, broadcast, extent
from kernellang.ir.ops import Iota, Operand
from kernellang.ir.scalars import Expr, const
from kernellang.isa.integers import guarded
from kernellang.isa.operands import DMA_REACH, read, usable, write
from kernellang.releases import Spelling
from kernellang.tensor.tensor import NkiTensor, RunTimePattern
from kernellang.tracing.builder import Builder

_RUN_TIME_PATTERN = Spelling(
    what="a run-time stride or count in .ap()",
    instead="move a fixed size, or loop with nl.fori_loop",
    source="Release notes of NKI 0.8.0",
    since="0.8",
)
_MOST_ELEMENTS = 1 << 26


class _Axis(NamedTuple):
    """`partitions` says that it lies across those."""

    stride: View | int
    length: View | int
    partitions: bool


def _fixed_part(tensor: NkiTensor | RunTimePattern) -> NkiTensor:
    return tensor.fixed if isinstance(tensor, RunTimePattern) else tensor


def first_element(builder: Builder, role: str, tensor: NkiTensor | RunTimePattern) -> NkiTensor:
    """What the operand rules of a copy can judge, since they know no run-time sizes."""
    fixed = usable(builder, role, _fixed_part(tensor))
    if fixed.dynamic is not None and fixed.dynamic.kind != "scalar":
        builder.fail("unsupported", "a vector offset cannot go with a run-time pattern", "go through a tile")
    return fixed[(slice(0, 1),) * fixed.ndim]


def indexed_sides(builder: Builder, dst: Any, src: Any, skips: bool) -> tuple[View, View]:
    """The two sides of a copy, of which at least one is a run-time pattern."""
    builder.uses(_RUN_TIME_PATTERN)
    if skips:
        builder.fail("unsupported", "oob_mode.skip cannot go with a run-time pattern", "shorten the count instead")
    target, source = (
        use(builder, role, _fixed_part(tensor), DMA_REACH, True)
        for use, role, tensor in ((write, "dst", dst), (read, "src", src))
    )
    theirs, ours = _axes(builder, dst, target), _axes(builder, src, source)
    if all(isinstance(axis.length, int) for axis in (*theirs, *ours)):
        target, source = (
            _indexed(builder, view, axes, tuple(_room(view, axis) for axis in axes), {})
            for view, axes in ((target, theirs), (source, ours))
        )
        if target.size != source.size:
            message = f"dst has {target.size} elements and src has {source.size}"
            builder.fail("illegal-operand", message, "a DMA needs equal element counts")
        return target, source
    pairs = [(first.length, second.length) for first, second in zip(theirs, ours, strict=False)]
    if len(theirs) != len(ours) or any(
        type(first) is type(second) is int and first != second for first, second in pairs
    ):
        advice = "with a run-time count, give both sides the same counts in the same order"
        builder.fail("unsupported", "the patterns of dst and src have other counts", advice)
    shape = tuple(min(_room(target, first), _room(source, second)) for first, second in zip(theirs, ours, strict=True))
    if math.prod(shape) > _MOST_ELEMENTS:
        message = f"the run-time counts could reach {shape}, which is more than {_MOST_ELEMENTS:,} elements"
        builder.fail("unsupported", message, "go through a tile, whose size bounds them")
    counts = {
        axis: _agreed(builder, *pair, shape[axis])
        for axis, pair in enumerate(pairs)
        if any(isinstance(count, View) for count in pair)
    }
    return _indexed(builder, target, theirs, shape, counts, True), _indexed(builder, source, ours, shape, counts)


def _axes(builder: Builder, tensor: Any, view: View) -> list[_Axis]:
    """Without those of one position."""
    pairs = tensor.pairs if isinstance(tensor, RunTimePattern) else zip(view.strides, view.shape, strict=True)
    axes = []
    for place, pair in enumerate(pairs):
        stride, count = (
            each if isinstance(each, int) else each.contents(builder, "a pattern's entry") for each in pair
        )
        if isinstance(count, View) or count != 1:
            axes.append(_Axis(stride, count, not place and view.storage.space in ON_CHIP))
    return axes


def _span(view: View) -> int:
    """The elements within which a free dimension has to stay."""
    storage = view.storage
    return (storage.partition_bytes if storage.space in ON_CHIP else storage.nbytes) // view.dtype.itemsize


def _room(view: View, axis: _Axis) -> int:
    """The most positions that the axis can have. One that stands still is bounded by the other side alone."""
    if isinstance(axis.length, int):
        return axis.length
    if isinstance(axis.stride, View):
        return _span(view)
    if not axis.stride:
        return _MOST_ELEMENTS + 1
    left = view.storage.nbytes // view.dtype.itemsize - view.offset if axis.partitions else _span(view)
    return (left - 1) // abs(axis.stride) + 1


def _agreed(builder: Builder, first: View | int, second: View | int, most: int) -> View:
    count = builder.computed((1, 1), 0, first, compute=int32)
    if first is not second:
        differ = builder.computed((1, 1), ("not_equal", 0, 1), first, second, compute=int32)
        count = guarded(builder, count, differ, 1, PATTERN_COUNTS)
    return guarded(builder, count, count, most + 1, PATTERN_COUNT)


def _indexed(
    builder: Builder, view: View, axes: list[_Axis], shape: Shape, counts: dict[int, View], skips: bool = False
) -> View:
    """A view whose index holds all that a run decides. Past a count it gives any element, or with `skips` none."""
    varying = [place for place, axis in enumerate(axes) if place in counts or isinstance(axis.stride, View)]
    if not varying:
        return view
    strides = tuple(
        0 if place in varying or isinstance(axis.stride, View) else axis.stride for place, axis in enumerate(axes)
    )
    low, high = extent(
        shape, tuple(0 if axis.partitions else stride for axis, stride in zip(axes, strides, strict=True))
    )
    small = tuple(size if place in varying else 1 for place, size in enumerate(shape))
    operands: list[Operand] = []

    def use(operand: Operand) -> Expr:
        operands.append(_spread(operand, small) if isinstance(operand, View) else operand)
        return len(operands) - 1

    span, start = _span(view), view.offset % _span(view)
    column: Expr = use(start + low)
    if view.index is not None:
        column = ("add", column, ("multiply", use(view.index.values), use(view.index.scale)))
    rows: Expr = const(0)
    positions = {place: use(Iota(tuple(int(each == place) for each in range(len(small))), 0)) for place in varying}
    for place in varying:
        step = ("multiply", positions[place], use(axes[place].stride))
        column, rows = (column, step) if axes[place].partitions else (("add", column, step), rows)
    tests: list[Expr] = [("less", positions[place], use(count)) for place, count in counts.items()]
    inside = functools.reduce(lambda left, right: ("multiply", left, right), tests, const(1))
    columns = builder.computed(small, ("multiply", inside, column), *operands, compute=int32)
    columns = guarded(builder, columns, columns, span - (high - low), PATTERN_ADDRESS)
    outside: Expr = ("subtract", inside, const(1)) if skips else const(0)
    address = ("add", ("multiply", inside, ("add", use(columns), rows)), outside)
    values = builder.computed(small, address, *operands, compute=int32)
    offset = view.offset - start - low
    limit = view.storage.nbytes // view.dtype.itemsize - offset - extent(shape, strides)[1]
    return View(view.storage, view.dtype, shape, strides, offset, Index(broadcast(values, shape), 1, limit, skips))


def _spread(view: View, shape: Shape) -> View:
    """The view as it is if it has that shape, and else its one value in every place."""
    return view if view.shape == shape else View(view.storage, view.dtype, shape, (0,) * len(shape), view.offset)
