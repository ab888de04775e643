"""Finding the largest values, given values, nonzero values and segments along a row."""

from __future__ import annotations

import math
from collections.abc import Iterable

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import View, broadcast, permuted, sliced
from kernellang.ir.scalars import const
from kernellang.isa.gather import picked
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    as_rows,
    as_signed,
    down_columns,
    judged,
    number,
    usable,
    word,
)
from kernellang.isa.partitions import GPSIMD_GROUP, row_length
from kernellang.isa.reductions import running
from kernellang.tensor.arguments import as_int
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_ABSENT = float(1 << 32)  # larger than any position, and saturates to all ones in either position type


def _largest(builder: Builder, rows: View, count: int) -> View:
    positions = builder.scratch((rows.shape[0], count), dtypes.uint32)
    builder.emit(ops.Sort(builder.instruction, positions, rows), positions)
    return positions


def max8(dst: NkiTensor, src: NkiTensor, name: str | None = None) -> NkiInstruction:
    """The eight largest values of each row, in descending order."""
    builder = begin("nisa.max8", "vector")
    target, source = judged(builder, "max8", {"dst": dst, "src": src})
    rows = as_rows(builder, source)
    builder.map(target, 0, picked(rows, _largest(builder, rows, 8)))
    return ISSUED


def _match(builder: Builder, rows: View, vals: View, order: Iterable[int]) -> tuple[View, View]:
    """Gives each value, in that order, the first position that holds it and is not taken.

    Returns those positions, and every position of `rows` with the taken ones set to `_ABSENT`.
    """
    values = as_rows(builder, vals)
    shape, found = rows.shape, builder.scratch(values.shape)
    free = builder.computed(shape, 0, ops.Iota((0, 1), 0))
    absent_unless_equal = ("where", ("equal", 0, 1), 2, const(_ABSENT))
    for slot in order:
        matches = builder.computed(shape, absent_unless_equal, rows, broadcast(sliced(values, 1, slot, 1), shape), free)
        first = builder.reduce(sliced(found, 1, slot, 1), "minimum", matches, (1,))
        builder.map(free, ("where", ("equal", 0, 1), const(_ABSENT), 0), free, broadcast(first, shape))
    return found, free


def nc_find_index8(dst: NkiTensor, data: NkiTensor, vals: NkiTensor, name: str | None = None) -> NkiInstruction:
    """The first positions of eight values in each row. A repeated value takes the next; a miss gives all ones."""
    builder = begin("nisa.nc_find_index8", "vector")
    target, source, values = judged(builder, "nc_find_index8", {"dst": dst, "data": data, "vals": vals})
    builder.copy(target, _match(builder, as_rows(builder, source), values, range(8))[0])
    return ISSUED


def nc_match_replace8(
    dst: NkiTensor,
    data: NkiTensor,
    vals: NkiTensor,
    imm: float,
    dst_idx: NkiTensor | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Copies `data` with one match of each of eight values replaced by `imm`. Values are taken last to first."""
    builder = begin("nisa.nc_match_replace8", "vector")
    tensors = {"dst": dst, "data": data, "vals": vals} | ({} if dst_idx is None else {"dst_idx": dst_idx})
    target, source, values, *positions = judged(builder, "nc_match_replace8", tensors)
    rows = as_rows(builder, source)
    found, free = _match(builder, rows, values, reversed(range(8)))
    builder.map(target, ("where", ("equal", 0, const(_ABSENT)), 1, 2), free, number(builder, "imm", imm), rows)
    if positions:
        builder.copy(positions[0], found)
    return ISSUED


def topk(
    val_dst: NkiTensor, idx_dst: NkiTensor, src: NkiTensor, n: int, sorted: bool = False, name: str | None = None
) -> NkiInstruction:
    """The K largest of `n` values and their positions: unordered, or descending if `sorted`. K is `val_dst`'s width.

    Each 16 partitions hold one list. Its value j, and its result j, lie at partition `j % 16` and column `j // 16`.
    The rest of the results' last column is junk, and later columns are not written.
    """
    builder = begin("nisa.topk", "gpsimd")
    if isinstance(sorted, str | NkiTensor):
        builder.fail("illegal-operand", f"sorted is {sorted!r}", "give True or False, and a name as name=")
    count, length = row_length(usable(builder, "val_dst", val_dst)), as_int(n, "n")
    tensors = {"val_dst": val_dst, "idx_dst": idx_dst, "src": src}
    values, positions, source = judged(builder, "topk", tensors, k=count, n=length, sorted=bool(sorted))
    groups = source.shape[0] // GPSIMD_GROUP
    lists = down_columns(builder, "src", source, groups, length, (groups, length))
    chosen = _largest(builder, lists, count)
    if not sorted:
        chosen = _out_of_order(builder, chosen)
    # The junk outranks every result and indexes nothing, so that a kernel which uses it goes visibly wrong.
    _store_down_columns(builder, values, builder.source(picked(lists, chosen), chosen.shape), math.inf)
    _store_down_columns(builder, positions, chosen, _ABSENT)
    return ISSUED


def _out_of_order(builder: Builder, ranked: View) -> View:
    """The odd ranks and then the even ones, so that a kernel which counts on an order fails here as on the device."""
    count, mixed = ranked.shape[1], builder.scratch(ranked.shape, ranked.dtype)
    odd = count // 2
    if odd:
        builder.copy(sliced(mixed, 1, 0, odd), sliced(ranked, 1, 1, odd, 2))
    builder.copy(sliced(mixed, 1, odd, count - odd), sliced(ranked, 1, 0, count - odd, 2))
    return mixed


def _store_down_columns(builder: Builder, dst: View, lists: View, junk: float) -> None:
    """Writes each list down the first columns of its 16 partitions, and fills the last of them up with `junk`."""
    groups, count = lists.shape
    columns = math.ceil(count / GPSIMD_GROUP)
    padded = builder.scratch((groups, columns * GPSIMD_GROUP), dst.dtype)
    builder.copy(sliced(padded, 1, 0, count), lists)
    if count < padded.shape[1]:
        builder.map(sliced(padded, 1, count, padded.shape[1] - count), 0, junk)
    snake = permuted(builder.source(padded, (groups, columns, GPSIMD_GROUP)), (0, 2, 1))
    _store_first(builder, dst, builder.source(snake, (dst.shape[0], columns)))


def _store_first(builder: Builder, dst: View, rows: View) -> None:
    """Writes the first elements of each partition of `dst`, which may have several free dimensions."""
    axis = next((axis for axis in range(1, dst.ndim) if dst.shape[axis] > 1), 1)
    step = math.prod(dst.shape[axis + 1 :])
    whole, rest = divmod(rows.shape[1], step)
    if whole:
        builder.copy(sliced(dst, axis, 0, whole), sliced(rows, 1, 0, whole * step))
    if rest:
        _store_first(builder, sliced(dst, axis, whole, 1), sliced(rows, 1, whole * step, rest))


def nonzero_with_count(
    dst: NkiTensor, src: NkiTensor, index_offset: int = 0, padding_val: int = -1, name: str | None = None
) -> NkiInstruction:
    """In partitions 0, 16, ..., 112: the positions of nonzero elements, then padding, then their count (trn2 on)."""
    builder = begin("nisa.nonzero_with_count", "gpsimd")
    target, source = judged(builder, "nonzero_with_count", {"dst": dst, "src": src})
    length, used = row_length(source), math.ceil(source.shape[0] / GPSIMD_GROUP)
    shape = (used, length)
    rows = sliced(as_rows(builder, source), 0, 0, used, GPSIMD_GROUP)
    flags = builder.computed(shape, ("not_equal", 0, const(0)), rows)
    result = builder.scratch((used, length + 1), dtypes.int32)
    count = builder.reduce(sliced(result, 1, length, 1), "add", flags, (1,))
    builder.map(
        sliced(result, 1, 0, length),
        ("where", ("less", 0, 1), ("add", 2, 3), 4),
        ops.Iota((0, 1), 0),
        broadcast(count, shape),
        _largest(builder, flags, length),
        as_signed(word(builder, "index_offset", index_offset)),
        as_signed(word(builder, "padding_val", padding_val)),
        compute=dtypes.int32,
    )
    builder.copy(sliced(target, 0, 0, used, GPSIMD_GROUP), result)
    return ISSUED


def sequence_bounds(dst: NkiTensor, segment_ids: NkiTensor, name: str | None = None) -> NkiInstruction:
    """For each of n ids, where its run of equal ids starts and ends, as (1, 2, n). Id 0, padding, gives (n, -1)."""
    builder = begin("nisa.sequence_bounds", "gpsimd")
    target, source = judged(builder, "sequence_bounds", {"dst": dst, "segment_ids": segment_ids})
    length = row_length(source)
    ids, bounds = as_rows(builder, source), builder.scratch((2, length))
    compute = dtypes.int32 if ids.dtype is dtypes.int32 else dtypes.float32
    # An end is a start seen from the other side: n less the start in the reversed row.
    for row, (ordered, bound, padding) in enumerate(
        ((ids, 1, length), (sliced(ids, 1, length - 1, length, -1), ("subtract", const(length), 1), -1))
    ):
        starts = builder.computed((1, length), 0, 0, compute=compute)
        if length > 1:
            later, earlier = sliced(ordered, 1, 1, length - 1), sliced(ordered, 1, 0, length - 1)
            where_new = ("where", ("equal", 0, 1), const(0), 2)
            builder.map(
                sliced(starts, 1, 1, length - 1), where_new, later, earlier, ops.Iota((0, 1), 1), compute=compute
            )
        latest = running(builder, "maximum", starts, sliced(starts, 1, 0, 1))
        out = sliced(bounds, 0, row, 1)
        out = sliced(out, 1, length - 1, length, -1) if row else out
        builder.map(out, ("where", 0, bound, const(padding)), ordered, latest)
    builder.copy(target, bounds)
    return ISSUED
