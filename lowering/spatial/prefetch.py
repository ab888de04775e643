"""Starts each run of loads one stage early, so that the links have work while the tiles before them are in use.

    load a; b = f(a); store b; load c; d = f(c); store d      ->      load a; load c; b = f(a); store b; d = f(c); ...

Transfers on one link run in order, so a load behind a store would wait until that store's data exists.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Copy
from lowering.spatial.lanes import LANES
from lowering.spatial.moves import LM_WORDS
from lowering.spatial.tasks import Task, is_in_dram

_AHEAD = LM_WORDS // 4 * LANES
"""Elements that may be loaded ahead of their turn: an eighth of local memory."""


def prefetch(tasks: Sequence[Task]) -> list[Task]:
    result: list[Task] = []
    stage: list[Task] = []
    needed: dict[Buffer, int] = {}
    """For each buffer, how many tasks of the stage must come before a load that touches it."""
    done = ahead = 0
    for task in tasks:
        op = task.op
        read = [form.storage for view in op.reads() for form in task.of_each_core(view)]
        written = [form.storage for view in op.writes() for form in task.of_each_core(view)]
        if type(op) is Copy and is_in_dram(op.src.storage):
            ahead += op.dst.size
            reach = len(stage) if ahead > _AHEAD else max(done, *(needed.get(each, 0) for each in read + written))
            result += [*stage[done:reach], task]
            done = reach
            continue
        if ahead:
            result += stage[done:]
            stage, needed, done, ahead = [], {}, 0, 0
        stage.append(task)
        needed.update(dict.fromkeys(read + written, len(stage)))
    return result + stage[done:]
