"""Leaves a product's results in the GPR where they are the next product's vectors.

    h = product(w1, x); copies of h to v; y = product(w2, v)    ->    product(w1, x) into the GPR; y = product(w2, GPR)

The results of the whole batch have to fit. They are read back as well only if the host has a use for them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from backends.pim.system import LANES, System
from kernellang.ir.memory import Buffer, is_whole
from kernellang.ir.ops import Loop, Op, walk
from lowering.pim.mapping.gemv import SMALLEST_GPR, GprBatch
from lowering.pim.recover.copy_propagation import AvailableCopies, in_shape
from lowering.pim.recover.dead_code import Pruner
from lowering.pim.recover.products import Product
from lowering.pim.recover.sums import copied_view


def chained(body: Sequence[Op], outputs: Sequence[Buffer], system: System) -> Sequence[Op]:
    linked = _linked(body, system)
    feeders = {op for op in walk(linked) if type(op) is Product and op.kept}
    if not feeders:
        return body
    pruned = Pruner(outputs, feeders).prune(linked)
    read = {view.storage for op in walk(pruned) for view in op.reads()}
    for op in feeders:
        op.returns = op.result.storage in read
    return pruned


def _linked(body: Sequence[Op], system: System) -> list[Op]:
    result: list[Op] = []
    last, origins = None, AvailableCopies()
    for op in body:
        if type(op) is Product:
            op = dataclasses.replace(op)
            if last is not None and _feeds(last, op, origins):
                last.kept = op.fed = _place(last, system)
            last, origins = op, AvailableCopies()
        elif type(op) is Loop:
            op, last = dataclasses.replace(op, body=_linked(op.body, system)), None
        elif last is not None:
            source = copied_view(op)
            origin = None if source is None else origins.origin(source)
            for view in op.writes():
                origins.write(view)
                if origin is not None and origin.storage is last.result.storage:
                    origins.record(in_shape(view, origin.shape), origin)
        result.append(op)
    return result


def _feeds(first: Product, second: Product, origins: AvailableCopies) -> bool:
    """Whether the second's vectors are the first's results, and those lie in order in whole words of one GPR."""
    origin, layout = origins.origin(second.vectors), first.tiling[0].layout
    if origin.storage is not first.result.storage or origin.shape != first.result.shape or not is_whole(origin):
        return False
    in_order = first.extent.matrices == 1 and (layout.splits == 1 or layout.groups == 1)
    devices = [share.device for share in (*first.tiling, *second.tiling)]
    return in_order and first.extent.outputs % LANES == 0 and devices == [0, 0]


def _place(product: Product, system: System) -> GprBatch | None:
    """At the top of the GPR, or else below the product's own vectors."""
    layout, fed = product.tiling[0].layout, product.fed
    stride = layout.groups * layout.channels
    start = system.gpr_words - product.count * stride
    if fed is not None and start < fed.start + product.count * fed.stride:
        start = fed.start - product.count * stride
    return GprBatch(start, stride) if start >= SMALLEST_GPR else None
