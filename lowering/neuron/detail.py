"""A NeuronCore's timeline as the record that the views draw, with the advice that its figures support."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator

import numpy as np

from backends.neuron.description import NeuronCore
from backends.neuron.engines import (
    DMA,
    GPSIMD,
    INSTRUCTION,
    LATER_PASSES,
    LAUNCH,
    LINKS,
    PURPOSES,
    SCALAR,
    SYNC,
    TENSOR,
    VECTOR,
)
from kernellang.ir.program import Program
from kernellang.profiling import record
from kernellang.profiling.profile import Profile
from kernellang.profiling.record import Activity, Advice, CallStack, Detail, Floats, Level, Roofline, call_of
from kernellang.profiling.survey import Survey, best
from kernellang.profiling.units import duration, quantity
from lowering.neuron.timeline import NeuronTimeline
from lowering.neuron.transfers import TRANSPOSES

LABELS = ("tensor engine", "vector engine", "scalar engine", "gpsimd engine", "DMA", "control", "collectives")
LAUNCH_LABEL = "start-up and tear-down"
_SKIPPED = "extrapolated"
_TRAFFIC = ("DMA", "DMA issue", "HBM")
_POOR = 0.6
"""A unit that gets no more than this of its rate is poorly used."""
_MUCH = 0.25
"""From this share of the time on, start-up or waiting is worth advice."""


class ProfileBuilder:
    """`working` and `waiting` are the nanoseconds charged to each task."""

    def __init__(
        self, timeline: NeuronTimeline, machine: NeuronCore, working: Floats, waiting: Floats, profile: Profile
    ):
        self._timeline, self._machine, self._profile = timeline, machine, profile
        self._charged, self._waiting = (working + waiting) * 1e-9, waiting * 1e-9
        self._seconds, self._launch = timeline.nanoseconds * 1e-9, machine.launch_nanoseconds * 1e-9
        kinds: dict[Activity, int] = {}  # each core has sites of its own, which are one kind
        kind_of = functools.cache(lambda name, site: kinds.setdefault(Activity(name, call_of(site)), len(kinds)))
        numbers = [kind_of(each.name, each.site) for each in timeline.instructions]
        self._kind, self._kinds = np.array(numbers, np.int64), list(kinds)
        self._calls = [kind.call for kind in kinds]

    def detail(self, program: Program) -> Detail:
        survey, timeline = Survey(program), self._timeline
        remarks = ["Each moment is charged to the busiest engine then at work, so what it hides costs nothing."]
        if (timeline.purpose == LATER_PASSES).any():
            remarks.append("A device loop shows its first pass, and then one slice for all the later ones.")
        if timeline.sampling:
            remarks.append(f'A slice "{_SKIPPED}" stands for work that was not simulated.')
        return Detail(
            charges=self._charges(),
            timeline=self._slices(),
            levels=list(self._levels()),
            roofline=self._roofline(survey),
            advice=list(self._advice(survey)),
            remarks=remarks,
            basis=f"The time includes {duration(self._launch)} of start-up and tear-down. "
            "The peak is that of the cores launched.",
        )

    def _sums(self, values: Floats) -> Floats:
        return np.bincount(self._kind, values, len(self._kinds)).astype(np.float64)

    def _by_call(self, values: Floats) -> dict[CallStack, float]:
        sums: dict[CallStack, float] = collections.defaultdict(float)
        for call, value in zip(self._calls, self._sums(values).tolist(), strict=True):
            sums[call] += value
        return dict(sums)

    def _charges(self) -> dict[CallStack, float]:
        """A node that was not simulated has the lines of the nodes that stand for it, in their proportions."""
        charges, sampling = self._by_call(self._charged), self._timeline.sampling
        if not (sampling and sampling.nodes):
            return charges
        costs = sampling.by_node(self._timeline.instructions, self._charged)
        result: dict[CallStack, float] = collections.defaultdict(float)
        for call, seconds in charges.items():
            whole = sum(costs[call.node].values())
            for node, cost in costs[call.node].items() if whole else ():
                result[call._replace(node=node)] += seconds * cost / whole
        return dict(result)

    def _of_core(self, name: str, core: int) -> str:
        return f"core {core}: {name}" if self._timeline.cores > 1 else name

    def _slices(self) -> record.Timeline:
        timeline = self._timeline
        used, activity = np.unique(self._kind * len(PURPOSES) + timeline.purpose, return_inverse=True)
        names = {INSTRUCTION: "", LAUNCH: LAUNCH_LABEL}
        activities = [
            Activity(names.get(purpose, PURPOSES[purpose]) or self._kinds[kind].name, self._calls[kind])
            for kind, purpose in (divmod(each, len(PURPOSES)) for each in used.tolist())
        ]
        labels = LABELS if LINKS in timeline.engine else LABELS[:LINKS]
        track, start, end = timeline.core * len(labels) + timeline.engine, timeline.start.copy(), timeline.end.copy()
        shown, skips = np.ones(len(start), bool), []
        for core, clock in enumerate(timeline.sampling.clocks if timeline.sampling else ()):
            mine = timeline.core == core
            shown[mine], start[mine], end[mine] = clock.spans(start[mine], end[mine])
            skips += [(core * len(labels) + SYNC, len(activities), *span) for span in clock.skipped()]
        rows = np.vstack([np.column_stack([track, activity, start, end])[shown], *skips]).T
        return record.Timeline(
            tracks=[self._of_core(label, core) for core in range(timeline.cores) for label in labels],
            activities=activities + [Activity(_SKIPPED, CallStack("", ()))] * bool(skips),
            track=rows[0].astype(np.int64),
            activity=rows[1].astype(np.int64),
            start=rows[2] * 1e-9,
            end=rows[3] * 1e-9,
        )

    def _levels(self) -> Iterator[Level]:
        sampling = self._timeline.sampling
        for memory, cores in (("SBUF", self._timeline.sbuf), ("PSUM", self._timeline.psum)):
            for core, held in enumerate(cores):
                times, values = held.times, held.bytes.astype(np.float64)
                if sampling:
                    shown, times, _ = sampling.clocks[core].spans(times, times)
                    times, values = times[shown], values[shown]
                if len(times):
                    name = self._of_core(memory, core)
                    yield Level(name=name, unit="B", times=times * 1e-9, values=values, bound=held.bound)

    def _roofline(self, survey: Survey) -> Roofline | None:
        """With no product to set it, the roof is the rate at which the busiest engine does this mix of instructions."""
        timeline, machine, profile = self._timeline, self._machine, self._profile
        unit = LABELS[TENSOR]
        operations, share = 2 * float(timeline.multiply_adds @ timeline.passes), profile.peak_share
        if not operations:
            unit = max(LABELS[:DMA], key=profile.busy.__getitem__)
            operations, share = survey.operations, profile.busy[unit]
        moved = float(timeline.hbm_bytes @ timeline.passes)
        if not (operations and share and moved):
            return None
        engines = timeline.cores * machine.dma_engines * machine.dma_bytes_per_nanosecond
        from_hbm = moved / max(float(timeline.moved_bytes @ (timeline.passes * (timeline.hbm_bytes > 0))), 1)
        # A copy within HBM counts twice there, and passes the engines once.
        bandwidth = min(engines * max(from_hbm, 1), machine.hbm_bytes_per_nanosecond)
        return Roofline(
            operations=operations,
            bytes=moved,
            seconds=self._seconds,
            unit=unit,
            peak=operations / (self._seconds * share),
            link="HBM" if bandwidth == machine.hbm_bytes_per_nanosecond else "DMA",
            bandwidth=bandwidth * 1e9,
        )

    def _slack(self, *relieved: str) -> float:
        """What the call could gain if these took no time, before the next busiest resource would limit it."""
        others = (share for name, share in self._profile.busy.items() if name not in relieved)
        return self._seconds * (1 - max(others, default=0)) - self._launch

    def _advice(self, survey: Survey) -> Iterator[Advice]:
        timeline, own = self._timeline, self._timeline.purpose == INSTRUCTION
        loads = self._by_call(self._charged * (own & (timeline.engine == DMA)))
        yield from survey.repeated_loads(loads, self._slack(*_TRAFFIC))
        yield from best(self._slow_transfers())
        yield from best(self._thin_products(survey))
        yield from best(self._short_instructions())
        yield from best(self._small_collectives())
        yield from self._spills()
        yield from self._waits()
        yield from survey.idle_cores(self._machine.logical_cores, self._slack(*LABELS, "DMA issue"))
        if self._launch >= _MUCH * self._seconds > 0:
            text = f"Start-up and tear-down take {self._launch / self._seconds:.0%} of the time"
            yield Advice(self._launch, f"{text}: give a launch more work, or call this kernel from a larger one.")

    def _on(self, engine: int, *columns: Floats) -> Iterator[tuple[int, CallStack, float, float, list[float]]]:
        """For each kind of instruction on an engine: its call, its charge, its mean nanoseconds, and more means."""
        timeline = self._timeline
        chosen = (timeline.engine == engine) & (timeline.purpose == INSTRUCTION)
        counts, charged = self._sums(timeline.passes * chosen), self._sums(self._charged * chosen)
        sums = [self._sums(each * timeline.passes * chosen) for each in (timeline.end - timeline.start, *columns)]
        for kind in np.flatnonzero(charged).tolist():
            if not self._calls[kind].is_generated:
                length, *means = (float(each[kind] / counts[kind]) for each in sums)
                yield kind, self._calls[kind], float(charged[kind]), length, means

    def _slow_transfers(self) -> Iterator[Advice]:
        timeline, machine = self._timeline, self._machine
        columns = (timeline.moved_bytes.astype(np.float64), timeline.dma_engines.astype(np.float64))
        for kind, call, charged, length, (size, engines) in self._on(DMA, *columns):
            ideal = size / (machine.dma_engines * machine.dma_bytes_per_nanosecond)
            issue = machine.dma_issue_nanoseconds
            reached = ideal / (max(length, issue) or 1)
            if not 0 < reached <= _POOR or self._kinds[kind].name in TRANSPOSES:
                continue
            if length < issue:
                cause = f"each moves {quantity(size, 'B')} and takes {duration(issue * 1e-9)} to issue"
                cure = "move more in each transfer"
            elif engines <= _POOR * machine.dma_engines:
                cause = f"each spans so few partitions that it uses {engines:.0f} of the {machine.dma_engines} engines"
                cure = f"spread the tile over all {machine.partitions} partitions"
            else:
                cause = "their contiguous runs are short"
                cure = f"move {quantity(machine.dma_full_run_bytes, 'B')} or more in a row for each partition"
            text = f"The transfers at {call} reach {reached:.0%} of DMA's rate, as {cause}: {cure}."
            yield Advice(min(charged * (1 - reached), self._slack("DMA", "DMA issue")), text)

    def _thin_products(self, survey: Survey) -> Iterator[Advice]:
        side = self._machine.partitions
        for _, call, charged, length, (peak,) in self._on(TENSOR, self._timeline.peak_nanoseconds):
            shape = survey.thin_product(call, (side, side, round(self._machine.least_cycles)))
            if shape and 0 < peak <= _POOR * length:
                text = (
                    f"The matmul at {call} uses {peak / length:.0%} of the tensor engine, with {shape}: "
                    f"make K and M {side}, and N long."
                )
                yield Advice(min(charged * (1 - peak / length), self._slack(LABELS[TENSOR])), text)

    def _short_instructions(self) -> Iterator[Advice]:
        """The lines of one loop are short together, so they count together."""
        machine = self._machine
        short = [
            (charged, call)
            for engine, clock in ((VECTOR, machine.vector_gigahertz), (SCALAR, machine.scalar_gigahertz))
            for _, call, charged, length, _ in self._on(engine)
            if length * clock < machine.least_cycles + 1
        ]
        if short:
            spent = sum(charged for charged, _ in short)
            text = (
                f"Instructions that do no more than the least of {machine.least_cycles:.0f} cycles take "
                f"{spent / self._seconds:.0%} of the time, most at {max(short)[1]}: use tiles with a longer free axis."
            )
            yield Advice(min(spent, self._slack(*LABELS[VECTOR : GPSIMD + 1])), text)

    def _small_collectives(self) -> Iterator[Advice]:
        start = self._machine.collective_start_nanoseconds
        for _, call, charged, length, _ in self._on(LINKS):
            if charged >= _MUCH * self._seconds and charged * 1e9 > 2 * length and start >= _POOR * length:
                text = (
                    f"The collectives at {call} spend {start / length:.0%} of their time starting: "
                    "send more in each, with a larger tensor or a list of several."
                )
                yield Advice(min(charged * start / length, self._slack(LABELS[LINKS])), text)

    def _spills(self) -> Iterator[Advice]:
        timeline = self._timeline
        spent = float(self._charged @ ((timeline.purpose != INSTRUCTION) & (timeline.engine != SYNC)))
        if spent and timeline.spilled:
            counts = timeline.spills_by_site()
            tile = max(timeline.spilled, key=lambda tile: counts[tile.site] * tile.nbytes)
            text = (
                f"Spills take {spent / self._seconds:.0%} of the time, most for {tile.label} at {call_of(tile.site)}: "
                f"keep fewer tiles alive at once, so that they fit in {str(tile.space).upper()}."
            )
            yield Advice(spent, text)

    def _waits(self) -> Iterator[Advice]:
        """The first load and the last store of any kernel are waited for."""
        waits = self._by_call(self._waiting)
        call, spent = max(waits, key=waits.__getitem__), sum(waits.values())
        avoidable = spent - 2 * self._machine.dma_start_nanoseconds * 1e-9
        if avoidable >= _MUCH * self._seconds > 0 and not call.is_generated and self._profile.limit != "DMA issue":
            text = (
                f"No engine works for {spent / self._seconds:.0%} of the time, mostly while {call} waits to start: "
                "use larger tiles, and a new tile in each pass of a Python loop, so that passes can overlap."
            )
            yield Advice(min(avoidable, self._slack()), text)
