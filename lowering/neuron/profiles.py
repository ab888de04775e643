"""What `kl.profile` shows of a timeline.

Engines work side by side, so to divide the time each moment is charged to one task: that of the busiest engine which
is at work then or, if none is, the task that starts next. Work that is hidden behind a busier engine's costs nothing.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from backends.neuron.description import NeuronCore
from backends.neuron.engines import DMA, ENGINES, INSTRUCTION, LATER_PASSES, LAUNCH, RELOAD, SCALAR, SPILL, SYNC, TENSOR
from kernellang.ir.ops import BRANCH, Instruction
from kernellang.profiling.profile import LineCost, Profile
from kernellang.profiling.record import Floats, Integers
from kernellang.targets import environment
from lowering.neuron.detail import LABELS, LAUNCH_LABEL, ProfileBuilder
from lowering.neuron.evidence import outside_evidence, seconds_range
from lowering.neuron.timeline import NeuronTimeline
from lowering.neuron.transfers import TRANSPOSES

_TILES_NAMED = 3
_WORTH_A_NOTE = 0.05

Key = TypeVar("Key", bound=Hashable)
_Track = tuple[int, Integers, Floats]  # an engine of one core, its tasks by start, and when it is done with each


def _tracks(timeline: NeuronTimeline) -> list[_Track]:
    tracks = []
    for core in range(timeline.cores):
        for engine in range(len(ENGINES)):
            rows = np.flatnonzero((timeline.core == core) & (timeline.engine == engine))
            rows = rows[np.argsort(timeline.start[rows], kind="stable")]
            if len(rows):
                tracks.append((engine, rows, np.maximum.accumulate(timeline.end[rows])))
    return tracks


def _busy_nanoseconds(timeline: NeuronTimeline, track: _Track) -> float:
    engine, rows, done = track
    began = np.maximum(timeline.start[rows], np.concatenate([[0], done[:-1]]))
    return 0.0 if engine == SYNC else float((done - began) @ timeline.passes[rows])


def _busy_shares(timeline: NeuronTimeline, machine: NeuronCore) -> dict[str, float]:
    """Of the whole time, on the core where each is busiest. DMA is busy while any of its engines is."""
    busy = dict.fromkeys(LABELS[:SYNC], 0.0)
    for track in _tracks(timeline):
        if track[0] != SYNC:
            busy[LABELS[track[0]]] = max(busy.get(LABELS[track[0]], 0), _busy_nanoseconds(timeline, track))
    if machine.dma_issue_nanoseconds:
        busy["DMA issue"] = float(np.bincount(timeline.core, timeline.passes * timeline.issue_nanoseconds).max())
    busy["HBM"] = float(timeline.hbm_bytes @ timeline.passes) / machine.hbm_bytes_per_nanosecond
    return {name: min(time / (timeline.nanoseconds or 1), 1.0) for name, time in busy.items()}


def _charges(timeline: NeuronTimeline) -> tuple[Floats, Floats]:
    """The nanoseconds charged to each task while it runs, and while all wait for it. They add up to the whole."""
    edges = np.unique(np.concatenate([timeline.start, timeline.end]))
    weights = timeline.passes * (timeline.purpose != LATER_PASSES)
    moments, lengths = np.tile(edges[:-1], (timeline.cores, 1)), np.diff(edges)
    drawn = timeline.sampling.moments if timeline.sampling else []
    for each in drawn:
        lengths[(each.start <= edges[:-1]) & (edges[:-1] < each.stop)] = 0
    moments = np.hstack([moments, *(each.simulated for each in drawn)])
    by_start = np.argsort(timeline.start, kind="stable")
    following = np.searchsorted(timeline.start[by_start], moments.max(axis=0), "right")
    owner, running = by_start[np.minimum(following, len(by_start) - 1)], np.zeros(len(following), bool)
    for _, rows, done in sorted(_tracks(timeline), key=lambda track: _busy_nanoseconds(timeline, track)):
        times = moments[timeline.core[rows[0]]]
        oldest = np.minimum(np.searchsorted(done, times, "right"), len(rows) - 1)
        at_work = (timeline.start[rows[oldest]] <= times) & (times < done[oldest])
        owner[at_work] = rows[oldest[at_work]]
        running |= at_work
    lengths = lengths * weights[owner[: len(lengths)]]
    lengths = np.concatenate([lengths, *(np.full(each.simulated.shape[1], each.length) for each in drawn)])
    working, waiting = (np.bincount(owner, lengths * part, len(weights)) for part in (running, ~running))
    scale = timeline.nanoseconds / (working.sum() + waiting.sum() or 1) if timeline.sampling else 1
    return np.asarray(working * scale, float), np.asarray(waiting * scale, float)


def _in_cycles(nanoseconds: Mapping[Key, float], total: int) -> dict[Key, int]:
    """Whole numbers in the same proportions that add up to `total`."""
    sums = np.cumsum([0.0, *nanoseconds.values()])
    marks = [round(float(share) * total) for share in sums[:-1] / (sums[-1] or 1)]
    return {key: stop - start for key, start, stop in zip(nanoseconds, marks, [*marks[1:], total], strict=True)}


def _assumption(instruction: Instruction, machine: NeuronCore) -> str:
    """How an instruction was counted whose work only a run decides."""
    place = instruction.site
    if instruction.name == BRANCH:
        return f"The branch at {place} is counted as if its larger arm always ran."
    if instruction.engine == "dma":
        return f"The DMA at {place} has a run-time pattern, and is counted as a gather of its largest size."
    return (
        f"The device loop at {place} has run-time bounds, and is counted as {machine.run_time_trips:,} pass(es): "
        "give real arrays, or set kl.target(..., run_time_trips=N)."
    )


def _notes(timeline: NeuronTimeline, machine: NeuronCore) -> list[str]:
    notes = list(dict.fromkeys(_assumption(each, machine) for each in dict.fromkeys(timeline.unbounded)))
    if sampling := timeline.sampling:
        count = sampling.instructions
        notes.append(
            f"{sampling.simulated:,} of the {count:,} instructions were simulated, and the rest is extrapolated from "
            f"their steady state. To simulate all, set kl.target(..., exact_instructions={count:_})."
        )
    if moved := (timeline.moved_bytes * np.isin(timeline.purpose, (SPILL, RELOAD))) @ timeline.passes:
        examples = {tile.site: tile for tile in timeline.spilled}
        most = collections.Counter(timeline.spills_by_site()).most_common(_TILES_NAMED)
        names = ", ".join(f"{examples[site].label} ({site})" for site, _ in most)
        notes.append(f"The tiles do not fit on chip: spills and reloads move {moved:,.0f} bytes, most often {names}.")
    if environment.transposes_on_tensor_engine() and any(each.name in TRANSPOSES for each in timeline.instructions):
        notes.append(f"{environment.TRANSPOSE_ON_TENSOR_ENGINE} is set, yet each dma_transpose is timed as a DMA.")
    return [*notes, *_mechanism_notes(timeline, machine)]


def _mechanism_notes(timeline: NeuronTimeline, machine: NeuronCore) -> Iterator[str]:
    """What the model did that the kernel does not say."""
    for name, instructions in timeline.rewrites.items():
        places = list(dict.fromkeys(map(str, dict.fromkeys(each.site for each in instructions))))
        where = ", ".join(places[:_TILES_NAMED]) + ", ..." * (len(places) > _TILES_NAMED)
        yield f"The older compiler is modelled as {name}: {len(instructions):,} instruction(s) at {where}."
    lost = timeline.penalties * timeline.passes / (timeline.cores * timeline.nanoseconds or 1)
    if (share := lost[timeline.engine == TENSOR].sum()) >= _WORTH_A_NOTE:
        yield (
            f"Throttling holds the tensor engine for {share:.0%} of the time: it runs at {machine.throttled_share:.0%} "
            "of its rate after a pause, and while matmuls use few of its rows."
        )
    if (share := lost[timeline.engine == SCALAR].sum()) >= _WORTH_A_NOTE:
        yield (
            f"Loading activation tables holds the scalar engine for {share:.0%} of the time: "
            "the kernel alternates between functions of different sets."
        )


def _by_activity(timeline: NeuronTimeline, working: Floats, waiting: Floats) -> dict[str, float]:
    """Nanoseconds, the most first."""
    spent = {
        label: working[(timeline.engine == engine) & (timeline.purpose == INSTRUCTION)].sum()
        for engine, label in enumerate(LABELS)
    }
    spent["spills"] = working[np.isin(timeline.purpose, (SPILL, RELOAD))].sum()
    spent["waiting for DMA to start"] = waiting[timeline.engine == DMA].sum()
    spent["waiting for a result"] = waiting[timeline.engine != DMA].sum()
    spent[LAUNCH_LABEL] = working[timeline.purpose == LAUNCH].sum()
    return dict(sorted(((label, time) for label, time in spent.items() if time), key=lambda item: -item[1]))


def _by_source(timeline: NeuronTimeline, charged: Floats) -> tuple[dict[tuple[str, int], float], dict[str, float]]:
    """The nanoseconds of each line, and the seconds of each node."""
    sites = dict.fromkeys((instruction.site for instruction in timeline.instructions), 0.0)
    for instruction, nanoseconds in zip(timeline.instructions, charged.tolist(), strict=True):
        sites[instruction.site] += nanoseconds
    lines: dict[tuple[str, int], float] = collections.defaultdict(float)
    nodes: dict[str, float] = collections.defaultdict(float)
    for site, nanoseconds in sites.items():
        lines[site.file, site.line] += nanoseconds
        nodes[site.node or LAUNCH_LABEL] += nanoseconds * 1e-9
    if timeline.sampling and timeline.sampling.nodes:
        nodes = collections.defaultdict(float, dict.fromkeys([*nodes][:1] + timeline.sampling.nodes, 0.0))
        for costs in timeline.sampling.by_node(timeline.instructions, charged).values():
            for node, nanoseconds in costs.items():
                nodes[node or LAUNCH_LABEL] += nanoseconds * 1e-9
    return lines, nodes


def profile(timeline: NeuronTimeline, machine: NeuronCore) -> Profile:
    working, waiting = _charges(timeline)
    cycles = round(timeline.nanoseconds * machine.tensor_gigahertz)
    ranked = _by_activity(timeline, working, waiting)
    lines, nodes = _by_source(timeline, working + waiting)
    busy = _busy_shares(timeline, machine)
    limit = max(busy, key=busy.__getitem__) if any(busy.values()) else None
    totals = Profile(
        target=machine.base,
        seconds=timeline.nanoseconds * 1e-9,
        cycles=cycles,
        breakdown=_in_cycles(ranked, cycles) if ranked else {},
        lines=[LineCost(file=file, line=line, cycles=n) for (file, line), n in _in_cycles(lines, cycles).items()],
        busy=busy,
        limit=limit,
        seconds_range=seconds_range(timeline.nanoseconds * 1e-9, limit),
        outside_evidence=outside_evidence(timeline, machine, limit),
        peak_share=float(timeline.peak_nanoseconds @ timeline.passes) / (timeline.cores * timeline.nanoseconds or 1),
        nodes=dict(nodes) if len(nodes) > 1 else {},
        notes=_notes(timeline, machine),
    )
    return dataclasses.replace(
        totals, detail=lambda program: ProfileBuilder(timeline, machine, working, waiting, totals).detail(program)
    )
