"""Chooses what reverse mode keeps of a pass of a loop for the way back.

A tiled matmul loads each tile of its arguments many times, and keeping every one of those copies costs more than the
products do. So tiles of unchanged arguments, and their addresses, are made again. What was computed is kept.

A loop whose length varies would keep room for its longest run at every run, and fill it. So its passes are computed
again (rematerialised), where what they start from is smaller than what they compute.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from kernellang.ir.memory import ON_CHIP
from kernellang.ir.ops import Copy, Matmul
from lowering.jax.formats import HeldArray
from lowering.jax.host import Status
from lowering.jax.operations import BodyState, lower_statement
from lowering.jax.structure.rerolling import LoopNode, RolledLoop, Statement, walk
from lowering.jax.structure.variables import Variable
from lowering.jax.tables import RunIndex

_REARRANGING = (
    *("reshape", "transpose", "rev", "broadcast_in_dim"),
    *("convert_element_type", "bitcast_convert_type", "shift_left", "with_tangent_of"),
)


def is_recomputed(loop: RolledLoop, unchanging: Collection[Variable]) -> bool:
    """Each pass then keeps the carried variables that it reads, and each run may keep the tiles that it slices."""
    inside = list(walk(loop.body))
    if not loop.varies or any(isinstance(node, LoopNode) and node.varies for node in inside):
        return False
    if not all(each in unchanging or each.like.space in ON_CHIP for each in loop.sliced):
        return False
    statements = [node for node in inside if isinstance(node, Statement)]
    read = {place.variable for statement in statements for place in statement.sources}
    results = [each.dst for each in statements if each.dst and type(each.runs[0]) is not Copy]
    read.update(each.dst.variable for each in statements if each.dst and _reads_its_destination(each))
    kept = sum(each.slots * each.like.size for each in loop.carried if each in read)
    return kept < sum(place.view.size for place in results)


def _reads_its_destination(statement: Statement) -> bool:
    return type(statement.runs[0]) is Matmul or any(place.index for place in statement.sources)


def lower_statements(frame: BodyState, statements: Sequence[Statement]) -> None:
    """Lowers the statements between two loops."""
    memory = frame.memory
    reloads = any(place.variable in memory.unchanging for statement in statements for place in statement.sources)
    if memory.recomputed or not (reloads and memory.looping):
        for statement in statements:
            lower_statement(frame, statement)
        return
    changed: list[Variable] = []

    def lower() -> tuple[list[HeldArray], Status | None]:
        arrays = dict(memory.arrays)
        run = RunIndex(frame.run.number, frame.run.passes)
        inner = BodyState(dataclasses.replace(memory, arrays=arrays), frame.host, frame.status, run)
        for statement in statements:
            lower_statement(inner, statement)
        changed.extend(variable for variable, held in arrays.items() if held is not memory.arrays.get(variable))
        return [arrays[variable] for variable in changed], inner.status

    contents, frame.status = jax.checkpoint(lower, prevent_cse=False, policy=_is_kept)()
    memory.arrays.update(zip(changed, contents, strict=True))


def _is_kept(primitive: Any, *operands: Any, **params: Any) -> bool:
    if primitive.name in _REARRANGING or params.get("kind") == "reload":
        return False
    return any(operand.dtype != np.int32 for operand in operands)
