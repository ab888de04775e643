"""Prefetching: starts each run of loads one stage early, so that the links work while earlier tiles are in use.

    load a; b = f(a); store b; load c; d = f(c); store d      ->      load a; load c; b = f(a); store b; d = f(c); ...

Transfers on one link run in order, so a load behind a store would wait until that store's data exists. Loads
that the kernel wrote long before their use are first moved down to it, so that the work before does not wait for them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Copy
from lowering.spatial.layout.lanes import LANES, LM_WORDS
from lowering.spatial.layout.tasks import Task, is_in_dram

_AHEAD = LM_WORDS // 4 * LANES
"""Elements that may be loaded ahead of their turn: an eighth of local memory."""


def _touched(task: Task) -> tuple[list[Buffer], list[Buffer]]:
    """What it reads, and what it writes."""
    return [view.storage for view in task.reads()], [view.storage for view in task.writes()]


def _is_load(task: Task) -> bool:
    return type(task.op) is Copy and is_in_dram(task.op.src.storage)


def _just_in_time(tasks: Sequence[Task]) -> Iterator[Task]:
    """Holds back each load until its tile is used or its tensor is written. Loads into one tile keep their order."""
    waiting: dict[Buffer, list[Task]] = defaultdict(list)
    tiles_of: dict[Buffer, list[Buffer]] = defaultdict(list)
    for task in tasks:
        read, written = _touched(task)
        if _is_load(task):
            waiting[written[0]].append(task)
            for tensor in dict.fromkeys(read):
                tiles_of[tensor].append(written[0])
            continue
        for tile in [*read, *written, *(tile for tensor in written for tile in tiles_of.pop(tensor, ()))]:
            yield from waiting.pop(tile, ())
        yield task


def prefetch(tasks: Sequence[Task]) -> list[Task]:
    result: list[Task] = []
    stage: list[Task] = []
    needed: dict[Buffer, int] = {}
    """For each buffer, how many tasks of the stage must come before a load that touches it."""
    done = ahead = 0
    for task in _just_in_time(tasks):
        read, written = _touched(task)
        if _is_load(task):
            ahead += task.op.writes()[0].size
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
