"""What a collective means, in the other operations: each rank packs its part of a message, and unpacks its share.

rank 0: y = all_reduce add x          message[0] = copy x;  message[1] = copy x#1
rank 1: y#1 = all_reduce add x#1  ->  total = reduce add message
                                      y = copy total;  y#1 = copy total
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from kernellang.ir import dtypes
from kernellang.ir.dtypes import DType, float32, int32, uint32
from kernellang.ir.faults import CHUNK_DESTINATION, CHUNK_OVERLAP, CHUNK_SLOT, CHUNK_SOURCE
from kernellang.ir.memory import (
    PRIVATE_HBM,
    Buffer,
    Index,
    Shape,
    View,
    broadcast,
    permuted,
    reshaped,
    restrided,
    row_major,
    sliced,
)
from kernellang.ir.ops import NOBODY, Collective, Copy, Instruction, Iota, Map, Op, Reduce, scratch
from kernellang.ir.scalars import Expr, const

Group = tuple[int, ...]


@functools.lru_cache(maxsize=256)
def groups_by_rank(groups: tuple[Group, ...]) -> dict[int, Group]:
    return {rank: group for group in groups for rank in group if rank != NOBODY}


def ring_positions(op: Collective, rank: int) -> list[Op]:
    """A collective that does not communicate, as that rank runs it."""
    group, (dst,) = groups_by_rank(op.groups)[rank], op.dsts
    if op.kind == "place":
        return [Map(op.instruction, dst, 0, (group.index(rank),), int32)]
    start = group.index(rank) - op.offset
    return [
        Map(op.instruction, sliced(dst, 1, back, 1), 0, (group[(start - back) % len(group)],), int32)
        for back in range(dst.size)
    ]


def performed(members: Mapping[int, Collective], group: Group) -> tuple[list[Op], list[Op]]:
    """The operations that read the sources of a group's collectives, and those that write their destinations."""
    first, count = next(iter(members.values())), len(group)
    instruction, kind = first.instruction, first.kind
    sends: list[Op] = []
    receives: list[Op] = []
    for part, src in enumerate(first.srcs[: len(first.dsts)]):
        shape = packed_shape(list(members.values()), part)
        size, message = math.prod(shape), new_message(instruction, shape, src.dtype, count)
        for place, rank in enumerate(group):
            if rank != NOBODY:
                sends += pack(members[rank], part, _at(message, shape, place * size))
        if kind in ("all_reduce", "reduce_scatter"):
            rows, message = message, new_message(instruction, shape, src.dtype)
            sends += _fold(first, message, rows)
        for place, rank in enumerate(group):
            if rank == NOBODY or (kind == "permute" and group[place - 1] == NOBODY):
                continue
            share = message
            if kind == "permute":
                share = _at(message, shape, (place - 1) % count * size)
            elif kind == "reduce_scatter":
                share = _at(message, (size // count,), place * size // count)
            elif kind in ("all_to_all", "all_to_all_v"):
                share = restrided(message, (count, size // count), (size, 1), place * size // count)
            receives += unpack(members[rank], part, share)
    return sends, receives


def new_message(instruction: Instruction, shape: Shape, dtype: DType, count: int = 1) -> View:
    """Room for `count` arrays of that shape, as one of a dimension more."""
    buffer = Buffer((count * shape[0], *shape[1:]), dtype, PRIVATE_HBM, instruction.site, instruction.core, "message")
    buffer.written = True
    return _at(buffer.whole(), (count, *shape))


def packed_shape(members: Sequence[Collective], part: int) -> Shape:
    """That of what each sends. Chunks of varying length are padded to the longest that one has and another takes."""
    first = members[0]
    if not first.varies:
        return _axis_first(first, first.srcs[part]).shape
    room = max(op.dsts[0].size // (1 if op.has_offsets else op.srcs[3].size) for op in members)
    return first.srcs[1].size, min(room, max(op.srcs[0].size for op in members))


def pack(op: Collective, part: int, packed: View) -> list[Op]:
    """Writes what the rank sends into a contiguous view."""
    instruction, src = op.instruction, op.srcs[part]
    if op.varies:
        counts, starts = op.srcs[1:3]
        ops, chunks = _chunks(instruction, src, starts, counts, packed.shape[1], CHUNK_SOURCE)
        zeros = Map(instruction, packed, 0, (0,), float32 if src.dtype.kind == "float" else int32)
        return [*ops, zeros, Copy(instruction, packed, chunks)]
    if op.kind != "permute" or op.function is None:
        src = _axis_first(op, src)
        return [Copy(instruction, _at(packed, src.shape), src)]
    both = new_message(instruction, packed.shape, src.dtype, 2)
    pair = op.srcs[part :: len(op.dsts)]
    copies = [Copy(instruction, _at(both, each.shape, side * src.size), each) for side, each in enumerate(pair)]
    return [*copies, *_fold(op, _at(packed, (1, *packed.shape)), both)]


def unpack(op: Collective, part: int, share: View) -> list[Op]:
    """Writes what the rank receives to its destination."""
    instruction, dst = op.instruction, op.dsts[part]
    if not op.varies:
        return _moved(instruction, _axis_first(op, dst), share)
    counts, senders = op.srcs[3], op.srcs[3].size
    share = share if share.ndim == 2 else _at(share, (senders, share.size // senders))
    if op.has_offsets:
        starts, ops = op.srcs[4], []
    else:
        starts, slot = scratch(instruction, counts.shape, dtype=uint32), dst.size // senders
        ops = _bounded(instruction, counts, slot, CHUNK_SLOT)
        ops.append(Map(instruction, starts, 0, (Iota((slot, 0), 0),), int32))
    indexing, chunks = _chunks(instruction, dst, starts, counts, share.shape[1], CHUNK_DESTINATION)
    apart = _apart(instruction, starts, counts) if op.has_offsets and senders > 1 else []
    return [*ops, *indexing, *apart, Copy(instruction, chunks, share)]


def _at(message: View, shape: Shape, shift: int = 0) -> View:
    return restrided(message, shape, row_major(shape), shift)


def _axis_first(op: Collective, view: View) -> View:
    axis = op.offset
    return permuted(view, (axis, *range(axis), *range(axis + 1, view.ndim))) if axis else view


def _moved(instruction: Instruction, dst: View, src: View) -> list[Op]:
    """A copy in row-major order between views of any shapes."""
    if (same := reshaped(src, dst.shape)) is not None:
        return [Copy(instruction, dst, same)]
    held = new_message(instruction, dst.shape, dst.dtype)
    return [Copy(instruction, _at(held, src.shape), src), Copy(instruction, dst, _at(held, dst.shape))]


def _fold(op: Collective, total: View, rows: View) -> list[Op]:
    """Floats are folded in float32 and rounded once. Sums of integers wrap."""
    instruction, function, dtype = op.instruction, op.function, rows.dtype
    assert function is not None
    if dtype.kind == "float" or dtype is dtypes.bool_ or (dtype.itemsize < 4 and function != "add"):
        return [Reduce(instruction, total, function, rows, float32)]
    compute = uint32 if dtype is uint32 else int32
    first, *others = (sliced(rows, 0, row, 1) for row in range(rows.shape[0]))
    steps = [Map(instruction, total, (function, 0, 1), (total, row), compute) for row in others]
    return [Copy(instruction, total, first), *steps]


def _chunks(
    instruction: Instruction, flat: View, starts: View, counts: View, width: int, guard: str
) -> tuple[list[Op], View]:
    """A view with a row for each chunk of a flat tensor, which skips what lies past the chunk's end."""
    shape, ops = (counts.size, width), list[Op]()
    ends: Sequence[Expr] = (1, ("add", 0, 1))
    for end in ends:
        reach = scratch(instruction, counts.shape, dtype=uint32)
        ops.append(Map(instruction, reach, ("where", 0, end, const(0)), (counts, starts), uint32))
        ops += _bounded(instruction, reach, flat.size, guard)
    places = scratch(instruction, shape, dtype=int32)
    operands = (Iota((0, 1), 0), broadcast(counts, shape), broadcast(starts, shape))
    ops.append(Map(instruction, places, ("where", ("less", 0, 1), ("add", 0, 2), const(-1)), operands, int32))
    index = Index(places, flat.strides[0], flat.size, skip=True)
    return ops, View(flat.storage, flat.dtype, shape, (0, 0), flat.offset, index)


def _apart(instruction: Instruction, starts: View, counts: View) -> list[Op]:
    """A fault where a chunk that is not empty starts inside another."""
    shape = (counts.size, counts.size)
    own, theirs = ([restrided(each, shape, strides) for each in (starts, counts)] for strides in ((1, 0), (0, 1)))
    inside = ("where", ("less", 0, 2), const(0), ("less", 0, ("add", 2, 3)))
    clashes = scratch(instruction, shape, dtype=int32)
    test = ("where", 4, ("where", 1, inside, const(0)), const(0))
    marking = Map(instruction, clashes, test, (*own, *theirs, Iota((1, -1), 0)), int32)
    return [marking, *_bounded(instruction, clashes, 0, CHUNK_OVERLAP)]


def _bounded(instruction: Instruction, values: View, most: int, guard: str) -> list[Op]:
    """A gather whose only purpose is its fault, where a value is above `most`."""
    table = scratch(instruction, (1, 1), guard, int32)
    probe = View(table.storage, int32, values.shape, (0, 0), 0, Index(values, 0, most + 1))
    unused = scratch(instruction, values.shape, dtype=int32)
    return [Map(instruction, table, 0, (0,), int32), Copy(instruction, unused, probe)]
