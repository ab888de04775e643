"""Moving elements within and between partitions by index."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from kernellang.ir.memory import Index, View, broadcast, restrided, sliced
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    as_rows,
    judged,
    run_time_integers,
    shared_indices,
    usable,
)
from kernellang.isa.partitions import GPSIMD_GROUP, QUADRANT, partitions_from, row_length
from kernellang.isa.rules.selection import KEEP
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin


def picked(rows: View, indices: View, run: int = 1) -> View:
    """From each row of a two-dimensional view, `run` elements at each of that row's `indices`."""
    shape = (*indices.shape, run)
    view = restrided(rows, shape, (rows.strides[0], 0, rows.strides[1]))
    view.index = Index(broadcast(indices, shape), rows.strides[1], rows.shape[1] - run + 1)
    return view


def nc_n_gather(dst: NkiTensor, data: NkiTensor, indices: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst[p, i] = data[p, indices[p, i]]`, with the free dimensions flattened."""
    gather_rows(begin("nisa.nc_n_gather", "gpsimd"), dst, data, indices)
    return ISSUED


def gather_rows(builder: Builder, dst: View, src: View, indices: Any) -> None:
    dst, src, _ = judged(builder, "nc_n_gather", {"dst": dst, "data": src, "indices": indices}, packed=True)
    values = as_rows(builder, run_time_integers(builder, "indices", indices))
    builder.copy(dst, picked(as_rows(builder, src), values))


def local_gather(
    dst: NkiTensor,
    src_buffer: NkiTensor,
    index: NkiTensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Gathers runs along the rows. Each 16 partitions share one list of offsets: their rows of `index`, by column."""
    builder = begin("nisa.local_gather", "gpsimd")
    run, held = as_int(num_elem_per_idx, "num_elem_per_idx"), GPSIMD_GROUP * row_length(usable(builder, "index", index))
    count = held if num_valid_indices is None else as_int(num_valid_indices, "num_valid_indices")
    tensors = {"dst": dst, "src_buffer": src_buffer, "index": index}
    target, source, _ = judged(builder, "local_gather", tensors, run=run, count=count, packed=True)
    values, partitions = run_time_integers(builder, "index", index), source.shape[0]
    rows = as_rows(builder, source)
    builder.copy(target, picked(rows, shared_indices(builder, "dst", values, GPSIMD_GROUP, (partitions, count)), run))
    return ISSUED


def nc_stream_shuffle(
    dst: NkiTensor, src: NkiTensor, shuffle_mask: Sequence[int], name: str | None = None
) -> NkiInstruction:
    """Within each 32 partitions, partition i of `dst` takes partition `shuffle_mask[i]` of `src`; 255 leaves it."""
    builder = begin("nisa.nc_stream_shuffle", "vector")
    mask = as_ints(shuffle_mask, "an entry of shuffle_mask")
    target, source = judged(builder, "nc_stream_shuffle", {"dst": dst, "src": src}, mask=mask, packed=True)
    moves = [
        (row, row - row % QUADRANT + mask[row % QUADRANT])
        for row in range(target.shape[0])
        if mask[row % QUADRANT] != KEEP
    ]
    if not moves:
        return ISSUED
    source = _with_rows(builder, source, max(origin for _, origin in moves) + 1, _may_overlap(source, target))
    for row, origin, count, step in _runs(moves):
        builder.copy(sliced(target, 0, row, count), sliced(source, 0, origin, count, step))
    return ISSUED


def _may_overlap(left: View, right: View) -> bool:
    return left.storage is right.storage or None not in (left.storage.address, right.storage.address)


def _with_rows(builder: Builder, src: View, needed: int, as_copy: bool) -> View:
    """The engine reads whole quadrants: rows past the view come from its storage, and past that hold nothing."""
    storage = src.storage
    present = min(needed, partitions_from(src))
    rows = restrided(src, (present, *src.shape[1:]), (storage.partition_bytes // src.dtype.itemsize, *src.strides[1:]))
    if present == needed and not as_copy:
        return rows
    held = builder.scratch((needed, *src.shape[1:]), src.dtype, f"the partitions past {storage.label}")
    builder.copy(sliced(held, 0, 0, present), rows)
    return held


def _runs(moves: list[tuple[int, int]]) -> list[tuple[int, int, int, int]]:
    """Moves as (first row, first origin, count, step between origins)."""
    runs = [(*moves[0], 1, 0)]
    for (last_row, last_origin), (row, origin) in itertools.pairwise(moves):
        start, first, count, step = runs[-1]
        if row == last_row + 1 and (count == 1 or origin - last_origin == step):
            runs[-1] = (start, first, count + 1, origin - last_origin)
        else:
            runs.append((row, origin, 1, 0))
    return runs
