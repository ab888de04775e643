"""Which arm of a branch an estimate counts, since only a run decides which is taken."""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir.ops import Instruction, Loop, Op, walk


def with_larger_arms(body: Sequence[Op]) -> Sequence[Op]:
    """The body with each branch replaced by the code of the arm that writes more elements. It enters no loop."""
    arms: dict[Instruction, list[Loop]] = {}
    for op in body:
        if type(op) is Loop and op.is_branch:
            arms.setdefault(op.instruction, []).append(op)
    if not arms:
        return body
    larger = {max(both, key=_elements_written) for both in arms.values()}
    result: list[Op] = []
    for op in body:
        if type(op) is not Loop or not op.is_branch:
            result.append(op)
        elif op in larger:
            result += with_larger_arms(op.body)
    return result


def _elements_written(arm: Loop) -> int:
    return sum(view.size for op in walk(arm.body) for view in op.writes())
