"""Splits the scaling of each bfloat16 operand from its products, which share it as a common subexpression.

    a = load; b = load; c = a.T @ b      ->      a = load; A = scale a; b = load; B = scale b; c = A.T @ B

A stationary operand is scaled early, because its scales have to travel up the tree and back: as soon as it exists, or
just before the next product if that is another's. That one's moving operand goes first, as the search for its largest
elements can run beside the product before.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence

from backends.spatial.chip import PES
from kernellang.ir.dtypes import bfloat16, uint32
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Matmul
from lowering.spatial.layout.lanes import L2B_MABS
from lowering.spatial.layout.layouts import QUAD, Layout, column_layout, pattern_of, serial_layout
from lowering.spatial.layout.tasks import Scale, ScaledMatmul, Task, source_of
from lowering.spatial.limits import precision_of
from lowering.spatial.passes.staging import Stage


def prescale(tasks: Sequence[Task], layouts: dict[Buffer, Layout]) -> list[Task]:
    """Adds the layouts of the tiles that it makes."""
    before: list[list[Task]] = [[] for _ in tasks]
    ready: dict[Buffer, int] = {}
    products: list[int] = []
    known: dict[Buffer, dict[Hashable, Scale]] = defaultdict(dict)

    def early(view: View, position: int) -> int:
        exists = ready.get(view.storage, position)
        following = bisect.bisect_left(products, exists)
        return products[following] if following < len(products) else exists

    def scaled(position: int, view: View, is_stationary: bool) -> tuple[View, View]:
        task = tasks[position]
        key = pattern_of(view), is_stationary, task.cores, source_of(task.op.instruction)
        if key not in known[view.storage]:
            stage = Stage(task, before[early(view, position) if is_stationary else position], layouts)
            bands, columns = -(-view.shape[0] // (PES * QUAD)), -(-view.shape[1] // L2B_MABS)
            count = column_layout((view.shape[1], 1)).rows // 2 if is_stationary else columns
            blocks, scales = stage.tile((1, columns * bands), uint32), stage.tile((1, count), uint32)
            layouts.update({each.storage: serial_layout(each.shape) for each in (blocks, scales)})
            known[view.storage][key] = Scale(task.op.instruction, blocks, scales, view, is_stationary)
            stage.emit(known[view.storage][key])
        return known[view.storage][key].blocks, known[view.storage][key].scales

    result = list(tasks)
    for position, task in enumerate(tasks):
        if type(op := task.op) is Matmul and _needs_scaling(op):
            moving = scaled(position, op.moving, False)
            factors = (*scaled(position, op.stationary, True), *moving)
            result[position] = Task(ScaledMatmul(op.instruction, op.dst, *factors, op.accumulate), task.cores)
            products.append(position)
        for view in op.writes():
            ready[view.storage] = position + 1
            known.pop(view.storage, None)
    return [each for scalings, task in zip(before, result, strict=True) for each in (*scalings, task)]


def _needs_scaling(op: Matmul) -> bool:
    """Every other narrow type fits the chip's half precision as it is."""
    dtypes = op.stationary.dtype, op.moving.dtype
    return precision_of(*dtypes) == "h" and bfloat16 in dtypes
