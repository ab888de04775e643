"""Runs the timing model again, with a change. The graph of tasks does not depend on their times, so it is kept."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

from backends.neuron.description import NeuronCore
from backends.neuron.engines import DMA, LATER_PASSES, Engines, Work
from kernellang.ir.program import Program
from kernellang.targets.machine import Rules
from lowering.neuron.charges import HBM_LABEL, ISSUE_LABEL, LABELS
from lowering.neuron.timeline import simulate


class Replay:
    """A sampled program keeps its sample, and the changed run is extrapolated in the same way."""

    def __init__(self, program: Program, machine: NeuronCore, rules: Rules) -> None:
        self.machine = machine
        self.tasks, self._estimate = simulate(program, machine, rules)

    def seconds(
        self, works: Mapping[int, Work], *, unbound: Collection[int] = (), latencies: Mapping[int, float] | None = None
    ) -> float:
        """With these tasks' work replaced, the `unbound` waiting for no other, and engines' latencies scaled."""
        old, new = self.tasks.engines, Engines(self.machine, 1 + max(self.tasks.engines.cores))
        new.delays = tuple(delay * (latencies or {}).get(engine, 1) for engine, delay in enumerate(new.delays))
        changed, began = list(old.works), {}
        for task, work in works.items():
            changed[task] = work
        loops = {stop: (first, trips) for first, stop, trips in self.tasks.passes}
        for first, followers, awaited in old.batches:
            began[first], stop = new.now, first + len(followers)
            if first < stop and changed[first].purpose == LATER_PASSES:
                start, trips = loops[first]
                changed[first] = dataclasses.replace(changed[first], nanoseconds=(trips - 1) * (new.now - began[start]))
            if unbound:
                followers = [[each for each in listed if first + each not in unbound] for listed in followers]
                awaited = [count * (task not in unbound) for task, count in enumerate(awaited, first)]
            new.run(changed[first:stop], old.cores[first:stop], followers, awaited)
        if self._estimate is None:
            return new.now * 1e-9
        tasks = copy.copy(self.tasks)
        tasks.engines = new
        vars(tasks).pop("rows", None)
        return self._estimate.of(tasks).nanoseconds * 1e-9

    def without(self, resource: str) -> float:
        """An engine that is free has no latency either. Free DMA moves bytes in no time, and must still be issued."""
        engine = LABELS.index(resource) if resource in LABELS else None
        change: Callable[[Work], Work] = functools.cache(functools.partial(_freed, resource=resource))
        works = {task: change(work) for task, work in enumerate(self.tasks.engines.works)}
        return self.seconds(works, latencies={} if engine is None else {engine: 0})


def _freed(work: Work, resource: str) -> Work:
    if resource == ISSUE_LABEL:
        return dataclasses.replace(work, issue_nanoseconds=0.0)
    if resource == HBM_LABEL:
        return dataclasses.replace(work, hbm_bytes=0)
    if work.engine != LABELS.index(resource):
        return work
    return Work(work.engine, 0.0, purpose=work.purpose, issue_nanoseconds=work.issue_nanoseconds * (work.engine == DMA))
