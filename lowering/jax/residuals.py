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

from lowering.jax.formats import Held
from lowering.jax.host import Status
from lowering.jax.operations import Frame, lower_step
from lowering.jax.structure.rerolling import Step
from lowering.jax.structure.variables import Variable
from lowering.jax.tables import Run

_REARRANGING = (
    *("reshape", "transpose", "rev", "broadcast_in_dim"),
    *("convert_element_type", "bitcast_convert_type", "shift_left", "with_tangent_of"),
)


def lower_steps(frame: Frame, steps: Sequence[Step]) -> None:
    """Lowers the steps between two loops."""
    memory = frame.memory
    reloads = any(place.variable in memory.unchanging for step in steps for place in step.sources)
    if not (reloads and memory.looping):
        for step in steps:
            lower_step(frame, step)
        return
    changed: list[Variable] = []

    def lower() -> tuple[list[Held], Status]:
        arrays = dict(memory.arrays)
        inner = Frame(dataclasses.replace(memory, arrays=arrays), frame.host, frame.status, Run(frame.run.number))
        for step in steps:
            lower_step(inner, step)
        changed.extend(variable for variable, held in arrays.items() if held is not memory.arrays.get(variable))
        return [arrays[variable] for variable in changed], inner.status

    contents, frame.status = jax.checkpoint(lower, prevent_cse=False, policy=_is_kept)()
    memory.arrays.update(zip(changed, contents, strict=True))


def _is_kept(primitive: Any, *operands: Any, **params: Any) -> bool:
    if primitive.name in _REARRANGING or params.get("kind") == "reload":
        return False
    return any(operand.dtype != np.int32 for operand in operands)
