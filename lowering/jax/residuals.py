"""Chooses what reverse mode keeps of a pass of a loop for the way back.

A tiled matmul loads each tile of its arguments many times, and keeping every one of those copies costs more than the
products do. So tiles of unchanged arguments, and their addresses, are made again. All that was computed is kept.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lowering.jax.formats import HeldArray
from lowering.jax.host import Status
from lowering.jax.operations import BodyState, lower_statement
from lowering.jax.structure.rerolling import Statement
from lowering.jax.structure.variables import Variable
from lowering.jax.tables import RunIndex

_REARRANGING = (
    *("reshape", "transpose", "rev", "broadcast_in_dim"),
    *("convert_element_type", "bitcast_convert_type", "shift_left", "with_tangent_of"),
)


def lower_statements(frame: BodyState, statements: Sequence[Statement]) -> None:
    """Lowers the statements between two loops."""
    memory = frame.memory
    reloads = any(place.variable in memory.unchanging for statement in statements for place in statement.sources)
    if not (reloads and memory.looping):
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
