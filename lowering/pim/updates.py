"""Keeps a matrix in the banks equal to an argument that the program writes, such as a KV cache.

    cache[position] = copy k    ->    cache[position] = copy k;  update cache[position]

Only the words that hold a written element are sent, so the cost does not depend on the size of the matrix.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from backends.pim import instructions as isa
from backends.pim.instructions import Array, isr
from backends.pim.system import LANES
from kernellang.checks.settle import indices_of
from kernellang.ir.memory import Buffer, View, extent
from kernellang.ir.ops import Copy, Loop, Op, walk
from lowering.pim.layout import ceil_div
from lowering.pim.products import Lasting, Product
from lowering.pim.sources import Source
from lowering.pim.tiling import Tiling


@dataclass(slots=True, eq=False)
class Update(Op):
    """`written` has just changed, and may overlap those `matrices`. `indices` are its run-time indices."""

    written: View
    indices: View | None
    matrices: list[tuple[Source, Tiling]]

    def reads(self) -> Sequence[View]:
        return () if self.indices is None else (self.indices,)

    def addresses(self, indices: Array | None) -> Array:
        """The elements of the buffer that were written. Without `indices`, a scatter is taken to start at 0."""
        view, index = self.written, self.written.index
        steps = np.indices(view.shape, sparse=True)
        addresses = sum(
            (step * stride for step, stride in zip(steps, view.strides, strict=True)), np.array(view.offset)
        )
        if index is not None and self.indices is not None:
            if indices is None:
                indices = np.arange(self.indices.size).reshape(self.indices.shape) % index.limit
            valid = np.broadcast_to((indices >= 0) & (indices.astype(np.int64) < index.limit), view.shape)
            addresses = (addresses + indices.astype(np.int64) * index.scale)[valid]
        own, stored = view.dtype.itemsize, view.storage.dtype.itemsize
        return (addresses.reshape(-1, 1) * own // stored + np.arange(ceil_div(own, stored))).ravel()


def word_writes(source: Source, tiling: Tiling, addresses: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each device: the ISRs that rewrite the words with those elements, and the addresses of the words' lanes.

    A lane that is padding has the address -1.
    """
    _, outputs, inputs = source.extent
    words = ceil_div(inputs, LANES)
    matrix, output, input_ = source.find(addresses)
    output, word = np.divmod(np.unique((matrix * outputs + output) * words + input_ // LANES), words)
    matrix, output = np.divmod(output, outputs)
    for share in tiling:
        matrices, rows = share.span
        here = (matrix >= matrices.start) & (matrix < matrices.stop) & (output >= rows.start) & (output < rows.stop)
        if here.any():
            place = matrix[here], output[here], word[here]
            channel, bank, row, column = share.layout.locate(place[0] - matrices.start, place[1] - rows.start, place[2])
            order = np.arange(len(row))
            writes = isr(isa.Op.WR_MEM, mask=1 << channel, bank=bank, row=row, column=column, address=order)
            lanes = place[2][:, None] * LANES + np.arange(LANES)
            lane_addresses = np.where(lanes < inputs, source.address(place[0][:, None], place[1][:, None], lanes), -1)
            yield share.device, writes, lane_addresses


def with_updates(body: Sequence[Op]) -> list[Op]:
    changing: dict[Buffer, dict[tuple[Source, Tiling], tuple[int, int]]] = collections.defaultdict(dict)
    for op in walk(body):
        if type(op) is Product and isinstance(op.matrix, Lasting) and op.matrix.buffer.written:
            changing[op.matrix.buffer][op.matrix.source, op.tiling] = op.matrix.source.span

    def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            yield dataclasses.replace(op, body=list(rewrite(op.body))) if type(op) is Loop else op
            for view in op.writes():
                if view.storage in changing:
                    low, high = _span(view)
                    met = [key for key, span in changing[view.storage].items() if span[0] <= high and low <= span[1]]
                    if met:
                        yield Update(
                            op.instruction, view, indices_of(op) if type(op) is Copy and view.index else None, met
                        )

    return list(rewrite(body))


def _span(view: View) -> tuple[int, int]:
    """The lowest and the highest element of the buffer that a view can reach."""
    shape, strides = view.shape, view.strides
    if view.index is not None:
        shape, strides = (*shape, view.index.limit), (*strides, view.index.scale)
    low, high = extent(shape, strides)
    own, stored = view.dtype.itemsize, view.storage.dtype.itemsize
    return (view.offset + low) * own // stored, ((view.offset + high + 1) * own - 1) // stored
