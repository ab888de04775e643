"""Load sinking: moves each load down to the first use of its tile.

    a = load x[0]; b = load x[1]; use a; use b      ->      a = load x[0]; use a; b = load x[1]; use b

A transfer starts as soon as its tile has room, wherever it stands. So this delays nothing: it makes the order in which
room is given out the order in which it is needed, as a compiler's scheduler does.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir.memory import HBM, SBUF, Buffer
from kernellang.ir.ops import BRANCH
from lowering.neuron.issues import Issue, TimedStep


def sink_loads(steps: Sequence[TimedStep]) -> list[TimedStep]:
    """Only the loads of a new, unplaced tile from a tensor that nothing writes move, and not past control flow."""
    result: list[TimedStep] = []
    waiting: dict[Buffer, list[Issue]] = {}
    used: set[Buffer] = set()
    for step in steps:
        if type(step) is not Issue or step.instruction.name == BRANCH:
            result += [load for loads in waiting.values() for load in loads]
            used.update(waiting)
            waiting.clear()
        elif is_load(step) and step.writes[0].storage not in used:
            waiting.setdefault(step.writes[0].storage, []).append(step)
            continue
        else:
            for view in step.views:
                if view.storage not in used:
                    used.add(view.storage)
                    result += waiting.pop(view.storage, ())
        result.append(step)
    return result + [load for loads in waiting.values() for load in loads]


def is_load(issue: Issue) -> bool:
    if len(issue.reads) != 1 or len(issue.writes) != 1:
        return False
    source, tile = issue.reads[0].storage, issue.writes[0].storage
    return source.space in HBM and not source.written and tile.space is SBUF and tile.address is None
