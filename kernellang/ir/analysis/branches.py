"""Branches: which of them a core can take alone, and which arm an estimate counts."""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir.functions import CONTROL
from kernellang.ir.ops import Collective, Instruction, Loop, Op, Print, walk


def needs_other_cores(op: Op) -> bool:
    """Whether it is a barrier, a message or a device loop, or an arm that holds one. Cores may differ in other arms."""
    if type(op) is Loop and op.is_branch:
        return any(map(needs_other_cores, op.body))
    if type(op) is Collective:
        return op.communicates
    return isinstance(op, CONTROL) and type(op) is not Print


def with_larger_arms(body: Sequence[Op]) -> Sequence[Op]:
    """The body with each branch replaced by the code of the arm that writes more elements. It enters no loop.

    An arm that is known to make no pass is never chosen.
    """
    arms: dict[Instruction, list[Loop]] = {}
    for op in body:
        if type(op) is Loop and op.is_branch:
            arms.setdefault(op.instruction, []).append(op)
    if not arms:
        return body
    possible = ([arm for arm in both if arm.trips != 0] for both in arms.values())
    larger = {max(both, key=_elements_written) for both in possible if both}
    result: list[Op] = []
    for op in body:
        if type(op) is not Loop or not op.is_branch:
            result.append(op)
        elif op in larger:
            result += with_larger_arms(op.body)
    return result


def _elements_written(arm: Loop) -> int:
    return sum(view.size for op in walk(arm.body) for view in op.writes())
