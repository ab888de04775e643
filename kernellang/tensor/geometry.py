"""The arithmetic of views: from a tensor and a request to a new shape, strides and offset, or an error."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kernellang.ir.dtypes import DType
from kernellang.ir.memory import ON_CHIP, Shape, View, extent, is_contiguous, reshaped_strides
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tensor.run_time import RunTimeInteger
from kernellang.tracing.builder import current, fail

Pattern = tuple[Shape, Shape, int]


def describe(view: View) -> str:
    return f"{view.storage.label}, of shape {view.shape}"


def resolve_slice(view: View, axis: int, item: slice) -> tuple[int, int, int]:
    """Start, count and step. Unlike Python's, a slice that reaches past either end is an error."""
    size = view.shape[axis]
    step = 1 if item.step is None else as_int(item.step, "a slice's step")
    start = 0 if item.start is None else as_int(item.start, "a slice's start")
    stop = size if item.stop is None else as_int(item.stop, "a slice's end")
    if step < 1:
        fail("illegal-operand", f"a slice's step must be positive, not {step}", "use .ap() with a negative stride")
    first, end = start + size * (start < 0), stop + size * (stop < 0)
    count = max(0, -(-(end - first) // step))
    # With a step, the end may lie past the last element as long as no element of the slice does.
    if not (0 <= first <= size and end >= 0 and first + (count - 1) * step < size):
        fail(
            "out-of-bounds",
            f"the slice {start}:{stop} is outside dimension {axis} of {describe(view)}",
            f"that dimension has {size} elements; at a ragged edge, end the slice at min(end, {size})",
        )
    return first, count, step


def resolve_position(view: View, axis: int, item: Any) -> int:
    size, position = view.shape[axis], as_int(item, "an index")
    if not -size <= position < size:
        message = f"index {position} is outside dimension {axis} of {describe(view)}"
        fail("out-of-bounds", message, f"that dimension has {size} elements, numbered from 0")
    return position % size


def spell_out(view: View, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """The key with an item for every dimension."""
    dots = [place for place, item in enumerate(key) if item is Ellipsis]
    missing = len(view.shape) - len(key) + len(dots)
    if missing < 0 or len(dots) > 1:
        message = f"{len(key)} indices are too many for {describe(view)}"
        fail("out-of-bounds", message, "give at most one index for each dimension, and at most one ...")
    place = dots[0] if dots else len(key)
    return (*key[:place], *[slice(None)] * missing, *key[place + 1 :])


def infer_sizes(sizes: Any, total: int, what: str) -> Shape:
    shape = as_ints(sizes, "a size")
    known = math.prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and known:
        shape = tuple(total // known if size == -1 else size for size in shape)
    if not shape or math.prod(shape) != total or min(shape) < 0:
        fail("illegal-operand", f"{what} has {total} elements and cannot become {sizes}", "keep the element count")
    return shape


def restride(view: View, shape: Shape, first: int) -> Shape:
    """Strides for the view under a new shape, in which the `first` leading dimensions stay as they are."""
    strides = reshaped_strides(view.shape[first:], view.strides[first:], shape[first:])
    if strides is None:
        message = f"{describe(view)} and strides {view.strides}, cannot become {shape} without a copy"
        fail("illegal-operand", message, "copy it into a new tensor first, or reshape before slicing and permuting")
    return view.strides[:first] + strides


def reinterpret(view: View, dtype: DType) -> Pattern:
    old, new = view.dtype.itemsize, dtype.itemsize
    if old == new:
        return view.shape, view.strides, view.offset
    if view.strides[-1] != 1 and view.shape[-1] != 1:
        message = f"the last dimension of {describe(view)}, is not contiguous"
        fail("illegal-operand", message, f"a view as {dtype} changes the element size; copy the tensor first")
    outer = [stride for stride, size in zip(view.strides[:-1], view.shape, strict=False) if size > 1]
    if any(number * old % new for number in (view.shape[-1], view.offset, *outer)):
        message = f"{describe(view)}, does not divide into whole elements of {dtype}"
        fail("illegal-operand", message, f"its last size, strides and offset must be multiples of {new // old}")
    strides = (*(stride * old // new for stride in view.strides[:-1]), 1)
    return (*view.shape[:-1], view.shape[-1] * old // new), strides, view.offset * old // new


def access_pattern(view: View, pattern: Any, offset: Any, dtype: DType, gathers: bool) -> Pattern:
    """The pattern of `.ap()`, which may reach outside the storage. With `gathers`, the first stride is ignored."""
    storage = view.storage
    try:
        strides, shape = zip(*[(stride, count) for stride, count in pattern], strict=True)
    except (TypeError, ValueError):
        fail("illegal-operand", f"{pattern!r} is not an access pattern", "write [[stride, count], ...]")
    strides, shape = as_ints(strides, "a stride"), as_ints(shape, "a count")
    if min(shape) < 0:
        fail("illegal-operand", f"the pattern {pattern} has a negative count", "counts are sizes")
    start, misaligned = divmod(view.offset * view.dtype.itemsize, dtype.itemsize)
    on_chip = storage.space in ON_CHIP
    row, ragged = divmod(storage.partition_bytes if on_chip else storage.nbytes, dtype.itemsize)
    if misaligned or ragged:
        message = f"{describe(view)}, does not divide into whole elements of {dtype}"
        fail("illegal-operand", message, f"its offset and its rows must be multiples of {dtype.itemsize} bytes")
    shift = 0 if offset is None else as_int(offset, "offset")
    if on_chip and strides[0] % row and shape[0] > 1 and _counts_in_own_rows(view, dtype, shape, strides, shift):
        strides, shift = (row, *strides[1:]), shift // strides[0] * row + shift % strides[0]
    start += shift
    if gathers:
        strides = (0, *strides[1:])
    elif on_chip and shape[0] == 1:
        strides = (row, *strides[1:])
    if on_chip and strides[0] % row and 0 not in shape:
        fail(
            "illegal-operand",
            f"the pattern's first stride is {strides[0]}, but {storage.label} has {row} elements in each partition",
            f"on chip the first pair steps over partitions, so write [{row}, {shape[0]}]",
        )
    return shape, strides, start


def _counts_in_own_rows(view: View, dtype: DType, shape: Shape, strides: Shape, shift: int) -> bool:
    """AWS's library gives a slice of a tile's columns the pattern of a whole tile of that shape. Its guides do not."""
    length, (low, high) = math.prod(view.shape[1:]), extent(shape[1:], strides[1:])
    is_dense = dtype is view.dtype and is_contiguous(view.shape[1:], view.strides[1:])
    is_dense = is_dense and view.strides[0] * dtype.itemsize == view.storage.partition_bytes
    if not is_dense or strides[0] != length or not 0 <= shift % length + low <= shift % length + high < length:
        return False
    builder = current(".ap()")
    message = f"the pattern's first stride, {length}, counts in the rows of the view, and NKI's guides count in storage"
    advice = f"write [{view.strides[0]}, {shape[0]}] as the first pair"
    builder.launch.report(builder.site(), "illegal-operand", message, advice, severity="warning")
    return True


def has_run_time_entry(pattern: Any) -> bool:
    try:
        for stride, count in pattern if isinstance(pattern, list | tuple) else ():
            if isinstance(stride, RunTimeInteger) or isinstance(count, RunTimeInteger):
                return all(len(pair) == 2 for pair in pattern)
    except (TypeError, ValueError):  # `access_pattern` says what is wrong with it
        pass
    return False


def run_time_pairs(view: View, pattern: Any, dtype: DType) -> tuple[list[tuple[Any, Any]], list[tuple[int, int]]]:
    """The pairs of a pattern with run-time entries, and the same with one position where a pair has such an entry."""

    def entry(value: Any, what: str) -> Any:
        return value if isinstance(value, RunTimeInteger) else as_int(value, what)

    pairs = [(entry(stride, "a stride"), entry(count, "a count")) for stride, count in pattern]
    if any(type(count) is int and count < 1 for _, count in pairs):
        fail("illegal-operand", f"the pattern {pattern} has a count below 1", "counts are sizes")
    (stride, count), row = pairs[0], view.storage.partition_bytes // dtype.itemsize
    if view.storage.space in ON_CHIP and (type(stride) is not int or (type(count) is not int and stride != row)):
        message = f"on chip the first pair steps over partitions, and its stride is {stride!r}"
        fail("illegal-operand", message, f"write [{row}, count]")
    return pairs, [pair if type(pair[0]) is type(pair[1]) is int else (0, 1) for pair in pairs]


def overreach(view: View) -> str | None:
    """How the view leaves its storage, if it does."""
    storage, shape, strides = view.storage, view.shape, view.strides
    if 0 in shape:
        return None
    if storage.space in ON_CHIP:
        row = storage.partition_bytes // view.dtype.itemsize
        partition, column = divmod(view.offset, row)
        spans = [
            ("partitions", partition, extent(shape[:1], (strides[0] // row,)), storage.shape[0]),
            ("elements of each partition", column, extent(shape[1:], strides[1:]), row),
        ]
    else:
        spans = [("elements", view.offset, extent(shape, strides), storage.nbytes // view.dtype.itemsize)]
    for what, start, (low, high), size in spans:
        if start + low < 0 or start + high >= size:
            return f"the pattern reaches {what} {start + low} to {start + high}, and {storage.label} has {size}"
    return None


def plan_rearrange(
    shape: Shape, source: Sequence[Any], result: Sequence[Any], fixed: Mapping[str, int]
) -> tuple[Shape, Shape, Shape]:
    """An einops pattern as a shape to split into, a permutation, and a shape to merge into."""
    items = [item for side in (source, result) for item in (side if isinstance(side, tuple | list) else [None])]
    if not all(isinstance(item, str | tuple | list) for item in items):
        fail(
            "illegal-operand",
            f"cannot rearrange from {source!r} to {result!r}",
            'write tuples, as in ("p", ("h", "w"))',
        )
    if not isinstance(fixed, Mapping):
        fail("illegal-operand", f"fixed_sizes is {fixed!r}", 'give the sizes by name, as in {"h": 4}')
    groups, wanted = ([(item,) if isinstance(item, str) else tuple(item) for item in side] for side in (source, result))
    names, order = ([name for group in side for name in group] for side in (groups, wanted))
    if len(groups) != len(shape) or sorted(names) != sorted(order) or len(set(names)) != len(names):
        message = f"cannot rearrange shape {shape} from {source} to {result}"
        fail("illegal-operand", message, "name every dimension, and use each name once on each side")
    sizes: dict[str, int] = {}
    for group, size in zip(groups, shape, strict=True):
        given = [fixed.get(name, -1) for name in group]
        if given.count(-1) > 1:
            fail("illegal-operand", f"the sizes of {group} are not known", "give all but one in fixed_sizes")
        sizes |= zip(group, infer_sizes(given, size, f"the dimension {group}"), strict=True)
    merged = tuple(math.prod(sizes[name] for name in group) for group in wanted)
    return tuple(sizes.values()), tuple(map(names.index, order)), merged
