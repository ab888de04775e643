"""The whole program's time from the simulation of its reduced program, with an estimate of the error.

A core's *front* is the time by which all of its work so far has ended, and a segment costs what it adds to that. So
overlap with its neighbours is counted, where the times of isolated calls would miss it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from backends.neuron.description import NeuronCore
from backends.neuron.engines import DMA, LINKS
from kernellang.ir.ops import Barrier
from kernellang.profiling.record import Floats, Integers
from lowering.neuron.sampling.contexts import Mask, reach
from lowering.neuron.sampling.reduction import ReducedSchedule, SamplePlan, Strand
from lowering.neuron.sampling.segments import Segments
from lowering.neuron.tasks import Tasks

_FAR = 2
"""A task that starts this many reaches early breaks the locality that sampling rests on."""
_ASKEW = 0.01
"""Up to this share of an interval, the cores' misalignment is ignored when its time is divided among the lines."""
_MOMENTS = 100_000


class Moments(NamedTuple):
    """They replace the simulated time `start:stop`. Each lasts `length` in the launch, and has a time for each core."""

    start: float
    stop: float
    simulated: Floats
    length: float


class Clock(NamedTuple):
    """Maps one core's simulated time to the launch's, piece by piece. A piece that `skips` stands for work left out."""

    simulated: Floats
    actual: Floats
    skips: Mask

    def spans(self, starts: Floats, ends: Floats) -> tuple[Mask, Floats, Floats]:
        """Which of these start outside the skips, and their times in the launch. None reaches into a skip."""
        pieces = np.searchsorted(self.simulated, starts, "right") - 1
        skips = np.append(np.flatnonzero(self.skips), len(self.skips) - 1)
        limits = self.actual[skips[np.searchsorted(skips, pieces)]]
        first, last = (np.interp(each, self.simulated, self.actual) for each in (starts, ends))
        return ~self.skips[pieces], first, np.minimum(np.minimum(last, first + (ends - starts)), limits)

    def skipped(self) -> list[tuple[float, float]]:
        return [(self.actual[piece], self.actual[piece + 1]) for piece in np.flatnonzero(self.skips).tolist()]


class Extrapolation:
    """Its arrays have an entry for each of `tasks.origins`: `weights` is how many tasks of the program each stands for.

    `doubts` estimates the error in nanoseconds, by the kind of interval whose sample causes it, or None for the sample
    of intervals.
    """

    def __init__(self, plan: SamplePlan, schedule: ReducedSchedule, tasks: Tasks, machine: NeuronCore) -> None:
        self.plan, self._schedule, self.tasks, self._machine = plan, schedule, tasks, machine
        self._strands = [strand for strands in plan.strands for strand in strands]
        self._rows = tasks.rows
        self._weight, self._interval = np.ones(plan.count), np.arange(plan.count)
        for strand in self._strands:
            self._weight[strand.numbers], self._interval[strand.numbers] = strand.sample.weights, strand.interval
        self._weight *= plan.sample.weights[self._interval]
        own = np.array([schedule.segment_of.get(each, 0) for each in tasks.origins.values()])
        self.weights, self.intervals = self._weight[own], self._interval[own]
        self._position = self._positions(own)
        self._fronts, self._ends = self._find_fronts()
        self._durations = np.diff(self._ends)
        for number, strands in enumerate(plan.strands):
            simulated = self._ends[number] if strands else self._ends[number + 1]
            last = [self._fronts[strand][-1] + self._extra(strand)[-1] for strand in strands]
            self._durations[number] = max([simulated, *last]) - self._ends[number]
        self.nanoseconds = float(self._durations @ plan.sample.weights)
        self.doubts: dict[int | None, float] = collections.defaultdict(float)
        for kind, doubt in itertools.chain(self._of_intervals(), self._of_early_tasks(), self._of_spills()):
            self.doubts[kind] += doubt

    def of(self, tasks: Tasks) -> Extrapolation:
        """From the same tasks with other times."""
        return Extrapolation(self.plan, self._schedule, tasks, self._machine)

    def _positions(self, own: Integers) -> Integers:
        """The segment in which each task stands. A load has moved down from its own, to its tile's first use."""
        rows, positions = self._rows, own.copy()
        order = np.argsort(rows.task)
        for core in range(self.plan.outline.cores):
            mine = order[((rows.core == core) & (own >= len(self.plan.intervals)))[order]]
            positions[mine] = np.maximum.accumulate(own[mine])
        return positions

    def _find_fronts(self) -> tuple[dict[Strand, Floats], Floats]:
        """Each strand's front, and that of all cores: at the start, and after each segment or interval."""
        ends = np.zeros(self.plan.count)
        np.maximum.at(ends, self._position, self._rows.end)
        fronts, latest, overall = {}, np.zeros(self.plan.outline.cores), [0.0]
        for number, (interval, strands) in enumerate(zip(self.plan.intervals, self.plan.strands, strict=True)):
            if type(interval.opening) is not Barrier:  # the launch or a device loop, which all cores wait for
                latest = np.maximum(latest, ends[number])
            for strand in strands:
                fronts[strand] = np.maximum.accumulate(np.append(latest[strand.core], ends[strand.numbers]))
                latest[strand.core] = fronts[strand][-1]
            overall.append(max(overall[-1], latest.max()))
        overall[-1] = self.tasks.engines.now
        return fronts, np.array(overall)

    def _extra(self, strand: Strand) -> Floats:
        """What the segments that are left out add to each of the strand's fronts."""
        return np.append(0, (np.diff(self._fronts[strand]) * (strand.sample.weights - 1)).cumsum())

    def _of_intervals(self) -> Iterator[tuple[int | None, float]]:
        plan, rows, machine = self.plan, self._rows, self._machine
        transfers = rows.engine == DMA
        loads = [(rows.end - rows.start) * (rows.engine == engine) for engine in (*range(DMA), LINKS)]
        loads += (
            rows.issue_nanoseconds,
            rows.nanoseconds * rows.dma_engines / machine.dma_engines,
        )
        busy = np.stack([np.bincount(self._position, load, plan.count) for load in loads])
        delays = np.bincount(self._position, (rows.end - rows.start - rows.nanoseconds) * transfers, plan.count)
        # A load is timed where its tile is first used. If that is far away, the wrong number of loads may be timed.
        lengths = (rows.nanoseconds + max(machine.dma_start_nanoseconds, machine.dma_issue_nanoseconds)) * transfers
        moved = np.bincount(
            self.intervals, lengths * (self._weight[self._position] - self.weights), len(plan.intervals)
        )
        shared = np.zeros(plan.count, bool)
        shared[self._position[np.isin(rows.task, self.tasks.shared_users)]] = True
        yield None, abs(float(self._durations @ plan.sample.contrasts))
        for number, (interval, strands) in enumerate(zip(plan.intervals, plan.strands, strict=True)):
            yield self._kind_to_doubt(number), abs(moved[number])
            if not any(strand.is_sampled for strand in strands):
                continue
            drift = max(abs(np.diff(self._fronts[strand]) @ strand.sample.contrasts) for strand in strands)
            # An engine that is given more work than time is catching up with a lead, which cannot last.
            overload = max(
                (busy[:, strand.numbers] @ (strand.sample.weights - 1)).max() - self._extra(strand)[-1]
                for strand in strands
            )
            doubt = drift + max(overload, 0) + max(map(self._aftermath, strands))
            if len(strands) > 1:
                delayed = max(delays[strand.numbers].sum() for strand in strands)
                contention = delayed / (self._ends[number + 1] - self._ends[number] or 1)
                doubt += self._misalignment(strands) * (1 if interval.exchanges else min(contention, 1))
            if not self._is_closed(number, shared):
                extras = [self._extra(strand)[-1] for strand in strands]
                doubt += np.ptp(extras + [0] * (plan.outline.cores - len(strands)))
            yield interval.kind, doubt * plan.sample.weights[number]

    def _reach(self, segments: Segments, effort: float | Floats) -> tuple[Integers, Integers]:
        back, ahead = reach(segments, self.plan.outline.room, effort)
        return np.maximum(back, 0), np.minimum(ahead, len(back) - 1)

    def _aftermath(self, strand: Strand) -> float:
        """How far the segments that follow samples are from their means, as when a phase has effects past its reach."""
        sample, costs = strand.sample, np.diff(self._fronts[strand])
        back = self._reach(strand.kept, strand.effort)[0]
        follows = (sample.weights == 0) & (sample.kept - sample.kept[back] == np.arange(len(back)) - back)
        return abs(float((costs - sample.extended(costs)[sample.kept]) @ follows))

    def _misalignment(self, strands: Sequence[Strand]) -> float:
        """How much more time one core has skipped than another: for so long, the wrong work ran side by side."""
        most = 0.0
        for ahead, behind in itertools.permutations(strands, 2):
            fronts = self._fronts[ahead]
            soon = fronts[1:][self._reach(ahead.kept, ahead.effort)[1]]
            skipped = np.interp(soon, self._fronts[behind], np.maximum.accumulate(self._extra(behind)))
            most = max(most, ((self._extra(ahead)[1:] - skipped) * (fronts[1:] <= self._fronts[behind][-1])).max())
        return most

    def _is_closed(self, number: int, shared: Mask) -> bool:
        """Whether the cores start the next interval together. A barrier holds up only the users of shared tensors."""
        plan = self.plan
        following = plan.intervals[number + 1].opening if number + 1 < len(plan.intervals) else None
        if type(following) is not Barrier:
            return True
        before, after = plan.strands[number : number + 2]
        tails = (shared[each.numbers][self._reach(each.kept, 1)[0][-1] :] for each in before)
        heads = (shared[each.numbers][: self._reach(each.kept, 1)[1][0] + 1] for each in after)
        return len(following.cores) == plan.outline.cores and all(map(np.any, itertools.chain(tails, heads)))

    def _of_early_tasks(self) -> Iterator[tuple[int | None, float]]:
        """Work that runs far ahead, beside a sample, would also have run beside all that the sample stands for."""
        plan, rows = self.plan, self._rows
        # In a chain of dependent tasks, each takes its latency too.
        spans = rows.end - rows.start + np.array(self.tasks.engines.delays)[rows.engine]
        for core in range(plan.outline.cores):
            if not (strands := [strand for strand in self._strands if strand.core == core]):
                continue
            numbers = np.concatenate([np.arange(each.numbers.start, each.numbers.stop) for each in strands])
            efforts = np.concatenate([np.full(len(each.sample.kept), _FAR * each.effort, float) for each in strands])
            horizons = numbers[self._reach(Segments.joined(each.kept for each in strands), efforts)[1]]
            fronts = np.concatenate([self._fronts[each][1:] for each in strands])
            mine = np.flatnonzero(np.isin(self._position, numbers))
            beside = np.minimum(np.searchsorted(fronts, rows.start[mine]), len(fronts) - 1)
            is_early = self._position[mine] > horizons[beside]
            early, hosts = mine[is_early], numbers[beside[is_early]]
            surplus = spans[early] * (self._weight[hosts] - self._weight[self._position[early]])
            for number, most in enumerate(np.bincount(self._interval[hosts], surplus).tolist()):
                yield self._kind_to_doubt(number), max(most, 0)

    def _kind_to_doubt(self, number: int) -> int | None:
        is_sampled = any(strand.is_sampled for strand in self.plan.strands[number])
        return self.plan.intervals[number].kind if is_sampled else None

    def _of_spills(self) -> Iterator[tuple[int | None, float]]:
        """Which tile spills depends on uses that may be left out, unless the tile lives in one segment."""
        plan, rows, moves = self.plan, self._rows, self.tasks.moves
        spent = ((rows.end - rows.start) * self.weights).tolist()
        for row, (_, _, tile) in enumerate(moves, len(spent) - len(moves)):
            number = self.intervals[row]
            if tile in self._schedule.outer_tiles and any(strand.is_sampled for strand in plan.strands[number]):
                yield plan.intervals[number].kind, spent[row]
            elif tile in plan.outline.lasting and plan.sample.leaves_out:
                yield None, spent[row]

    def side_by_side(self) -> Iterator[Moments]:
        """Moments for the intervals whose cores were cut so unequally that the wrong work ran side by side."""
        for number, strands in enumerate(self.plan.strands):
            weight, stop = self.plan.sample.weights[number], self._ends[number] + self._durations[number]
            if not weight or len(strands) < 2 or self._misalignment(strands) <= _ASKEW * self._durations[number]:
                continue
            start = max(self._ends[number], *(self._fronts[strand][0] for strand in strands))
            total = weight * (stop - start)
            count = int(_MOMENTS * total / self.nanoseconds) + 1
            times = start + (stop - start) * (np.arange(count) + np.random.default_rng(0).random(count)) / count
            simulated = np.full((self.plan.outline.cores, count), -1.0)
            for strand in strands:
                simulated[strand.core] = self._standing_for(strand, times)
            yield Moments(start, self._ends[number + 1], simulated, total / count)

    def _standing_for(self, strand: Strand, times: Floats) -> Floats:
        """For each time in a segment, the same point of itself or of a sample of its stratum. After the last, -1."""
        fronts, sample = self._fronts[strand], strand.sample
        costs, measured = np.diff(fronts), np.flatnonzero(sample.weights)
        actual = fronts[0] + np.append(0, sample.extended(costs).cumsum())
        places = np.minimum(np.searchsorted(actual, times, "right") - 1, len(actual) - 2)
        shares = np.clip((times - actual[places]) / np.maximum(np.diff(actual)[places], 1e-9), 0, 1)
        strata = sample.contexts[sample.kept[measured]]
        order, totals = measured[np.argsort(strata, kind="stable")], np.bincount(strata, costs[measured])
        wanted = sample.contexts[places]
        drawn = totals.cumsum()[wanted] - totals[wanted] * np.random.default_rng(1).random(len(times))
        chosen = order[np.minimum(np.searchsorted(costs[order].cumsum(), drawn, "right"), len(order) - 1)]
        own = np.full(len(sample.contexts), -1)
        own[sample.kept[measured]] = measured
        chosen = np.where(own[places] < 0, chosen, own[places])
        return np.where(times < actual[-1], fronts[chosen] + shares * costs[chosen], -1)

    def clock(self, core: int) -> Clock:
        plan = self.plan
        actual = np.append(0, plan.sample.extended(self._durations).cumsum())
        knots: list[tuple[float, float, bool]] = []  # each says whether a skip ends at it
        following = 0
        for number in np.flatnonzero(plan.sample.weights).tolist():
            place = int(plan.sample.kept[number])
            knots.append((self._ends[number], actual[place], place > following))
            for strand in plan.strands[number]:
                if strand.core == core:
                    knots += self._knots(strand, actual[place] - self._ends[number])
            knots.append((self._ends[number + 1], actual[place + 1], False))
            following = place + 1
        simulated, times, ends_skip = np.array(knots).T
        return Clock(np.maximum.accumulate(simulated), np.maximum.accumulate(times), np.roll(ends_skip > 0, -1))

    def _knots(self, strand: Strand, shift: float) -> Iterator[tuple[float, float, bool]]:
        fronts, sample = self._fronts[strand], strand.sample
        actual = fronts[0] + shift + np.append(0, sample.extended(np.diff(fronts)).cumsum())
        measured = np.flatnonzero(sample.weights)
        places = sample.kept[measured]
        for gap in np.flatnonzero(np.diff(places) > 1).tolist():
            yield fronts[measured[gap] + 1], actual[places[gap] + 1], False
            yield fronts[measured[gap + 1]], actual[places[gap + 1]], True
        yield fronts[-1], actual[-1], False

    def stand_ins(self) -> dict[tuple[int, str], dict[str, float]]:
        """For a node in a kept interval, the nodes that it stands for, with the share of its cost that each takes."""
        plan, sample = self.plan, self.plan.sample
        measured = {int(sample.kept[number]): number for number in np.flatnonzero(sample.weights).tolist()}
        strata = collections.defaultdict(list)
        for place, number in measured.items():
            strata[sample.contexts[place]].append(number)
        shares: dict[tuple[int, str], dict[str, float]] = collections.defaultdict(
            lambda: collections.defaultdict(float)
        )
        for place, interval in enumerate(plan.outline.intervals):
            numbers = [measured[place]] if place in measured else strata[sample.contexts[place]]
            for number in numbers if any(interval.nodes) else ():
                for simulated, node in zip(plan.intervals[number].nodes, interval.nodes, strict=True):
                    shares[number, simulated][node] += 1 / (len(numbers) * sample.weights[number])
        return shares
