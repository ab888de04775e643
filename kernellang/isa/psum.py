"""Sums in PSUM. With `accumulate=None`, the first matmul to an element overwrites it and later ones add.

The trace knows which matmul is the first, except where a device loop or a branch decides it. There a scratch buffer
marks the elements whose sum is yet to start:

    loop:                          unstarted = 1
        total = matmul      ->     loop:
                                       total = where(unstarted, 0, total); unstarted = 0
                                       total += matmul
"""

from __future__ import annotations

from kernellang.ir import ops, regions
from kernellang.ir.memory import Buffer, View, is_whole, retyped
from kernellang.ir.scalars import const
from kernellang.isa.operands import judged
from kernellang.isa.psum_writes import restart_sum
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder


def multiply(
    builder: Builder, tile: NkiTensor, dst: View, left: View, right: View, accumulate: bool | None, lanes: int = 1
) -> None:
    """Emits the product, with `accumulate=None` settled for each element of `dst`."""
    storage, depth = dst.storage, tile.scope.depth
    fresh, in_later_loop = _note_summed(dst), builder.scope.depth > depth
    implicit, overwritten = accumulate is None, restart_sum(dst)
    if (overwritten and (implicit or accumulate)) or (accumulate and fresh != {} and storage.written):
        judged(builder, "@sum", {}, onto_other_data=True)
    if implicit:
        accumulate = fresh is not None or in_later_loop
        if accumulate and fresh != {}:
            if _may_be_skipped(builder, depth) or (in_later_loop and (storage.written or storage.address)):
                _mark_unstarted(builder, dst, fresh, depth)
            else:
                with builder.hoisted(depth):
                    for view in _parts(dst, fresh):
                        builder.map(view, 0, 0.0)
    elif fresh != {} and _may_be_skipped(builder, depth):
        _mark_unstarted(builder, dst, fresh, depth)
    if storage in builder.unstarted:
        marks = _marks(builder.unstarted[storage], dst)
        if implicit:
            builder.map(dst, ("where", 0, const(0), 1), marks, dst)
        builder.map(marks, 0, 0.0)
    out = builder.destination(dst, (left.shape[1], right.shape[1]))
    if accumulate and out.storage is not storage:
        builder.copy(out, dst)
    left, right = builder.source(left, left.shape), builder.source(right, right.shape)
    builder.emit(ops.Matmul(builder.instruction, out, left, right, bool(accumulate), lanes), out)
    builder.deliver(dst, out)


def note_transposed(builder: Builder, tile: NkiTensor, dst: View) -> None:
    """A transpose on the tensor engine is a matmul, and so starts a sum."""
    if (fresh := _note_summed(dst)) != {} and _may_be_skipped(builder, tile.scope.depth):
        _mark_unstarted(builder, dst, fresh, tile.scope.depth)
    restart_sum(dst)
    if dst.storage in builder.unstarted:
        builder.map(_marks(builder.unstarted[dst.storage], dst), 0, 0.0)


def _may_be_skipped(builder: Builder, depth: int) -> bool:
    """Whether the instruction is in a branch, or a loop that may make no pass, which was opened after that depth."""
    return bool(builder.open_loops) and not all(loop.trips for loop in builder.open_loops[depth:])


def _note_summed(dst: View) -> regions.Region | None:
    """Records a matmul's write. Gives the bytes of `dst` that no matmul wrote before, or None if that is all."""
    storage = dst.storage
    before = storage.summed
    if before is None:
        return regions.EMPTY
    if not before and is_whole(dst):
        storage.summed = None
        return None
    touched = regions.footprint(dst, 1)
    fresh = regions.subtract(touched, before)
    storage.summed = regions.union(before, touched)
    return None if fresh == touched and dst.index is None else fresh


def _parts(dst: View, fresh: regions.Region | None) -> list[View]:
    blocks = regions.blocks(regions.footprint(dst, 1) if fresh is None else fresh)
    return [regions.block_view(dst.storage, dst.dtype, block) for block in blocks]


def _mark_unstarted(builder: Builder, dst: View, fresh: regions.Region | None, depth: int) -> None:
    storage = dst.storage
    with builder.hoisted(depth):
        if storage not in builder.unstarted:
            shape = (storage.shape[0], -(-storage.partition_bytes // dst.dtype.itemsize))
            builder.unstarted[storage] = builder.map(builder.scratch(shape, dst.dtype), 0, 0.0).storage
        for view in _parts(dst, fresh):
            builder.map(_marks(builder.unstarted[storage], view), 0, 1.0)


def _marks(marks: Buffer, view: View) -> View:
    """The marks of the view's elements. They are laid out as its tile is."""
    theirs = retyped(marks, view.dtype, view.shape, view.strides, view.offset)
    theirs.index = view.index
    return theirs
