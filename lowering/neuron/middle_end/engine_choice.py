"""Engine assignment: a copy or a scaling whose engine the kernel left open goes to the scalar engine, if that has less
to do than the vector engine.

    vector: copy, reduce, copy, reduce      ->      vector: reduce, reduce;  scalar: copy, copy
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from backends.neuron.description import NeuronCore
from kernellang.ir.ops import Copy, Map
from kernellang.ir.scalars import functions_in
from lowering.neuron.costs import compute_work, cost_class
from lowering.neuron.issues import Issue, TimedStep
from lowering.neuron.middle_end.hoisting import Rewrite

_AFFINE = ("", "multiply", "add", "subtract", "multiply add", "multiply subtract")
"""What the scale and the bias of an activation can compute."""


def choose_engines(steps: Sequence[TimedStep], machine: NeuronCore) -> Rewrite:
    result, moved = list(steps), []
    loads: dict[tuple[int, str], float] = collections.defaultdict(float)
    costs: dict[Hashable, float] = {}

    def load_with(issue: Issue) -> float:
        it = issue.instruction
        layouts = ((view.shape, view.strides, view.dtype, id(view.storage.space)) for view in issue.views)
        key = it.name, it.engine, *map(cost_class, issue.ops), *layouts
        if key not in costs:
            costs[key] = sum(work.nanoseconds for work in compute_work(machine, issue, ()))
        return loads[it.core, it.engine] + costs[key]

    for position, step in enumerate(steps):
        if type(step) is not Issue or step.instruction.engine not in ("vector", "scalar"):
            continue
        chosen, load = step, load_with(step)
        if _is_open(step):
            other = step.changed(engine="scalar")
            if (other_load := load_with(other)) < load:
                result[position] = chosen = other
                load = other_load
                moved.append(step.instruction)
        loads[chosen.instruction.core, chosen.instruction.engine] = load
    return result, moved


def _is_open(issue: Issue) -> bool:
    it, op = issue.instruction, issue.ops[0]
    if it.mode or it.engine != "vector" or it.name not in ("nisa.tensor_copy", "nisa.tensor_scalar", "nl.copy"):
        return False
    is_affine = type(op) is Copy or (type(op) is Map and " ".join(functions_in(op.expr)) in _AFFINE)
    return is_affine and all(view.dtype.kind == "float" and view.index is None for view in issue.views)
