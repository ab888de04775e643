"""`race`: two cores touch the same shared bytes, one of them writing, and the outcome depends on which goes first.

Each step runs only on what the one before left open: regions of unordered segments, then value numbers, then
fingerprints of single elements. In a program with calls the first two steps use summaries, and all three are then
repeated on a slice with the conflicting accesses. Only a race in that slice has the whole program inlined.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator

import numpy as np

from kernellang.checks.constant_indices import fold_constant_indices
from kernellang.checks.races.agreement import (
    Pair,
    are_twin_calls,
    are_twins,
    disagreements,
    sample,
    stale_bytes,
    touching,
)
from kernellang.checks.races.fingerprints import Fingerprints
from kernellang.checks.races.happens_before import Conflict, HappensBefore, SegmentUse, SharedAccess, sets_of
from kernellang.checks.races.indexed import at_every_index, at_same_indices
from kernellang.checks.races.slicing import Criterion, Slice, SliceTooLarge
from kernellang.checks.races.value_numbering import ValueNumbering
from kernellang.checks.ranges import describe
from kernellang.errors import LEVELS, Finding
from kernellang.ir import regions
from kernellang.ir.analysis.footprints import cover
from kernellang.ir.functions import count_instructions
from kernellang.ir.inline import has_calls, inline
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Instruction, Op
from kernellang.ir.program import Program
from kernellang.ir.regions import Region
from kernellang.ir.source import Site

_OFF = ("race", "off")
_SAMPLED_ACCESSES = 8
_SAMPLED_BUFFERS = 8
_SAMPLE_BUDGET = 20_000  # operations that are inlined for one sample
_IN_LARGE = "The kernel has more than kl.options(max_instructions=...) instructions, so other races may be left out"

Races = list[tuple[Buffer, Finding]]


def find_races(program: Program, executed: list[Op] | None = None, resolved: Container[Instruction] = ()) -> Races:
    """One finding for each pair of lines. `executed` is what a run did, with the indices of `resolved` filled in."""
    if len(program.cores) == 1:
        return []
    if executed is not None:
        program = dataclasses.replace(program, schedule=executed)
    find = functools.partial(_races_in_flat, folds=executed is None, resolved=resolved)
    if not has_calls(program.schedule):
        return find(program, None)
    order = HappensBefore(program.schedule, len(program.cores))
    suspects = _suspects(order, program.arguments)
    if not suspects:
        return []
    stale = (each._replace(region=region) for each in _firsts(suspects) if (region := stale_bytes(each, order)))
    if count_instructions(program.schedule) > program.max_instructions:
        certain = (each for each in stale if _is_first_write(each, order, program.arguments))
        races = _stale_read(program, order, certain) or _races_in_large(program, order, suspects, find)
        return [(buffer, dataclasses.replace(each, help=f"{each.help}. {_IN_LARGE}")) for buffer, each in races]
    if not any(stale) and not find(program, Slice(program, _criterion(order, suspects), math.inf)):
        return []
    # The whole program decides which accesses are named and in what order, and sees values from before a barrier.
    return find(inline(program), None)


def _races_in_flat(program: Program, part: Slice | None, folds: bool, resolved: Container[Instruction]) -> Races:
    """In a program without calls, or in a slice."""
    if part is not None:
        program = dataclasses.replace(program, schedule=part.schedule)

    def conflicts_in(schedule: list[Op]) -> tuple[HappensBefore, list[Conflict]]:
        order = HappensBefore(schedule, len(program.cores))
        return order, list(order.conflicts() if part is None else part.complete_conflicts(order))

    order, conflicts = conflicts_in(program.schedule)
    if folds and (asked := indexed_in(order, conflicts)) and (folded := fold_constant_indices(program, asked)):
        order, conflicts = conflicts_in(folded)
    if not conflicts:
        return []
    found: dict[Hashable, tuple[Buffer, Finding]] = {}
    for pair in _ConflictJudge(order, program.arguments, sliced=part is not None and part.is_cut).races(conflicts):
        sites = (order.ops[access.position].instruction.site for access in pair)
        key = frozenset((id(site.code), site.offset, site.levels) for site in sites)
        if key not in found:
            found[key] = (pair[0].view.storage, _finding(order, *pair, resolved))
    return list(found.values())


def _suspects(order: HappensBefore, arguments: list[Buffer]) -> list[Conflict]:
    """All conflicts on each buffer for which the summaries do not show that the cores agree."""
    conflicts = list(order.conflicts())
    if not conflicts:
        return []
    numbering, buffers = ValueNumbering(order, arguments), set[Buffer]()
    for conflict in conflicts:
        if conflict.buffer not in buffers and not are_twin_calls(conflict, order, numbering):
            buffers.add(conflict.buffer)
    return [conflict for conflict in conflicts if conflict.buffer in buffers]


def _firsts(conflicts: list[Conflict]) -> list[Conflict]:
    """The first on each buffer."""
    return [next(group) for _, group in itertools.groupby(conflicts, operator.attrgetter("buffer"))]


def _criterion(order: HappensBefore, conflicts: list[Conflict]) -> Criterion:
    ops: dict[Buffer, set[Op]] = {}
    clashes: dict[Buffer, Region] = {}
    for buffer, first, second, region in conflicts:
        clashes[buffer] = regions.union(clashes.get(buffer, regions.EMPTY), region)
        for use in (first, second):
            positions = [*(access.position for access in use.accesses), *(position for position, _ in use.calls)]
            ops.setdefault(buffer, set()).update(order.ops[position] for position in positions)
    return Criterion(ops, clashes, whole=bool(indexed_in(order, conflicts)))


def _is_first_write(stale: Conflict, order: HappensBefore, arguments: list[Buffer]) -> bool:
    """Otherwise the writer may store again what the bytes held at the last barrier of all cores."""
    era = stale.first.segment.era
    earlier = (sets_of(use).written.from_row(0) for use in order.uses[stale.buffer] if use.segment.era < era)
    return not era or not (stale.buffer in arguments or any(regions.intersect(each, stale.region) for each in earlier))


def _stale_read(program: Program, order: HappensBefore, stale: Iterable[Conflict]) -> Races:
    """A finding for the first of these certain races. It takes no values, so it only inlines the two accesses."""
    for conflict in stale:
        criterion = _criterion(order, [next(_samples(conflict, False))])
        part = Slice(program, criterion._replace(whole=False, most=_SAMPLED_ACCESSES, values=False), math.inf)
        flat = HappensBefore(part.schedule, len(program.cores))
        for found in part.complete_conflicts(flat):
            sides = (touching(use.accesses, found.region) for use in (found.first, found.second))
            for pair in itertools.product(*sides):
                write, read = sorted(pair, key=lambda access: not access.writes)
                if write.writes and not read.writes and write.view.index is None and read.view.index is None:
                    return [(conflict.buffer, _finding(flat, write, read, ()))]
    return []


def _races_in_large(
    program: Program, order: HappensBefore, suspects: list[Conflict], find: Callable[[Program, Slice], Races]
) -> Races:
    """For a program that cannot be inlined. A race nearly always shows in a sample, which spares the whole slice."""

    def decide(criterion: Criterion, budget: int) -> tuple[Races, bool]:
        """The races, and whether they are only possible: unequal values may come from equal ones before a barrier."""
        part = Slice(program, criterion, budget)
        races = find(program, part)
        if not races or not part.is_cut:
            return races, False
        with contextlib.suppress(SliceTooLarge):
            return find(program, Slice(program, criterion._replace(deep=True), budget)), False
        doubt = "; they may agree through what was stored before an earlier barrier, which was too far back to follow"
        return [
            (buffer, dataclasses.replace(each, message=each.message + doubt, severity="warning"))
            for buffer, each in races
        ], True

    for conflict in _firsts(suspects)[:_SAMPLED_BUFFERS]:
        for sampled in _samples(conflict, bool(indexed_in(order, [conflict]))):
            with contextlib.suppress(SliceTooLarge):
                races, is_open = decide(_criterion(order, [sampled])._replace(most=_SAMPLED_ACCESSES), _SAMPLE_BUDGET)
                if is_open or any(finding.severity == "error" for _, finding in races):
                    return races
    plain = [each for each in map(_plain_part, suspects) if each.region]
    with contextlib.suppress(SliceTooLarge):
        # What hangs on run-time indices is checked in each run too, so it is not worth a long search.
        return decide(_criterion(order, suspects), program.max_instructions if plain else _SAMPLE_BUDGET)[0]
    if plain:
        return [(plain[0].buffer, _undecided(program, plain[0]))]
    table = suspects[0].buffer
    message = f"the cores may meet in {table.label} through run-time indices, and that was not checked for races"
    advice = "a run checks its own indices; to check the trace, use smaller shapes"
    return [(table, table.site.finding("unsupported", message, advice, severity="warning"))]


def _samples(conflict: Conflict, is_indexed: bool) -> Iterator[Conflict]:
    """The conflict, cut to its first byte and to its last. A run-time index may lead anywhere, so it gets all."""
    if is_indexed:
        yield conflict
        return
    columns, rows = min(conflict.region.items(), key=lambda band: band[1] & -band[1])
    yield conflict._replace(region={columns & -columns: rows & -rows})
    columns, rows = max(conflict.region.items(), key=lambda band: band[1].bit_length())
    yield conflict._replace(region={1 << columns.bit_length() - 1: 1 << rows.bit_length() - 1})


def _undecided(program: Program, conflict: Conflict) -> Finding:
    buffer, first, second, region = conflict
    low, high = sorted((first.segment.core, second.segment.core))
    message = (
        f"cores {low} and {high} both use {describe(buffer, region)}, and write it, with no barrier between them; "
        f"finding out whether they agree takes more than {program.max_instructions:,} instructions"
    )
    return buffer.site.finding("race", message, "give each core a part of its own", severity="warning")


def indexed_in(order: HappensBefore, conflicts: list[Conflict]) -> set[Op]:
    """The gathers and scatters that may take part in a conflict, and the invocations that hold some."""
    uses = {use for conflict in conflicts for use in (conflict.first, conflict.second)}
    plain = {position for use in uses for position, view, _ in use.accesses if view.index is not None}
    called = {position for use in uses for position, bound in use.calls if bound.function.reach[bound.param].indexed}
    return {order.ops[position] for position in plain | called}


class _ConflictJudge:
    """In a `sliced` schedule, nothing is known of what shared buffers hold at a barrier of all cores."""

    def __init__(self, order: HappensBefore, arguments: list[Buffer], sliced: bool) -> None:
        self._sliced = sliced
        self._order = order
        self._arguments = arguments
        self._numbering = ValueNumbering(order, arguments)

    def races(self, conflicts: list[Conflict]) -> Iterator[Pair]:
        suspects: list[Conflict] = []
        scatters: list[Pair] = []
        for conflict in conflicts:
            uses = (conflict.first, conflict.second)
            if any(access.view.index is not None for use in uses for access in use.accesses):
                for pair in at_same_indices(conflict, self._numbering):
                    if pair[1].writes:
                        scatters.append(pair)
                    else:
                        yield pair
                own = [self._own_writes.get((conflict.buffer, use.segment.core), regions.EMPTY) for use in uses]
                yield from at_every_index(conflict, self._numbering, own)
                conflict = _plain_part(conflict)
            conflict = self._not_silenced(conflict)
            if conflict.region and not are_twins(conflict, self._numbering):
                suspects.append(conflict)
        if scatters:
            yield from self._differing_scatters(scatters)
        if suspects:
            yield from self._by_element(suspects)

    def _not_silenced(self, conflict: Conflict) -> Conflict:
        """Without the bytes that one side touches only in blocks where the check is off."""
        for use in (conflict.first, conflict.second):
            sites = (self._order.ops[access.position].instruction.site for access in use.accesses)
            views = [each.view for each, site in zip(use.accesses, sites, strict=True) if _OFF not in site.levels]
            if len(views) < len(use.accesses):
                conflict = conflict._replace(region=regions.intersect(conflict.region, cover(views)) if views else {})
        return conflict

    @functools.cached_property
    def _own_writes(self) -> dict[tuple[Buffer, int], Region]:
        views: dict[tuple[Buffer, int], list[View]] = {}
        for segment in dict.fromkeys(self._order.segments):
            for buffer, use in segment.uses.items():
                views.setdefault((buffer, segment.core), []).extend(view for _, view, writes in use.accesses if writes)
        return {key: cover(listed) for key, listed in views.items()}

    def _differing_scatters(self, pairs: list[Pair]) -> Iterator[Pair]:
        ops = self._order.ops
        sources = {
            each: SharedAccess(each.position, ops[each.position].reads()[0], False) for pair in pairs for each in pair
        }
        prints = Fingerprints(self._order, self._arguments, sources.values(), self._sliced).of
        return (pair for pair in pairs if not np.array_equal(prints[sources[pair[0]]], prints[sources[pair[1]]]))

    def _by_element(self, suspects: list[Conflict]) -> Iterator[Pair]:
        """A real race nearly always shows in the first tile of its lines, so that is tried before all the others."""
        sites = [op.instruction.site for op in self._order.ops]
        alike: dict[tuple[Site, frozenset[Site]], list[Conflict]] = {}
        for conflict in suspects:
            accesses = (*conflict.first.accesses, *conflict.second.accesses)
            lines = frozenset(sites[access.position] for access in accesses)
            alike.setdefault((conflict.buffer.site, lines), []).append(conflict)
        samples = [group[0]._replace(region=sample(group[0], sites)) for group in alike.values()]
        undecided: list[Conflict] = []
        for ((_, lines), group), tried, pairs in zip(alike.items(), samples, self._compare(samples), strict=True):
            yield from pairs
            if not pairs or len({dict(site.levels).get("race") for site in lines}) > 1:
                undecided += group[1:] if tried.region == group[0].region else group
        for pairs in self._compare(undecided):
            yield from pairs

    def _compare(self, conflicts: list[Conflict]) -> list[list[Pair]]:
        narrowed = {number: _narrowed(conflict) for number, conflict in enumerate(conflicts)}
        found: list[list[Pair]] = [[] for _ in conflicts]
        for shallow in (True, False) if self._order.segments[-1].era and not self._sliced else (self._sliced,):
            if narrowed:
                wanted = {access for each in narrowed.values() for access in each.first.accesses + each.second.accesses}
                prints = Fingerprints(self._order, self._arguments, wanted, shallow)
                for number, conflict in narrowed.items():
                    found[number] = list(disagreements(conflict, prints))
                narrowed = {number: conflict for number, conflict in narrowed.items() if found[number]}
        return found


def _narrowed(conflict: Conflict) -> Conflict:
    first, second = (
        SegmentUse(use.segment, touching(use.accesses, conflict.region)) for use in (conflict.first, conflict.second)
    )
    return conflict._replace(first=first, second=second)


def _plain_part(conflict: Conflict) -> Conflict:
    first, second = (
        SegmentUse(use.segment, [access for access in use.accesses if access.view.index is None], use.calls)
        for use in (conflict.first, conflict.second)
    )
    ours, theirs = (sets_of(use, indexed=False) for use in (first, second))
    return Conflict(conflict.buffer, first, second, regions.intersect(ours.clash(theirs), conflict.region))


def _finding(
    order: HappensBefore, write: SharedAccess, other: SharedAccess, resolved: Container[Instruction]
) -> Finding:
    writer, second = (order.ops[access.position].instruction for access in (write, other))
    buffer = write.view.storage
    indexed = [access.view.index is not None for access in (write, other)]
    place = buffer.label
    if not any(indexed):
        place = describe(buffer, regions.intersect(regions.footprint(write.view, 1), regions.footprint(other.view, 1)))
    written, touched = (" at a run-time index" if each else "" for each in indexed)
    notes = [writer.site.note(f"core {writer.core} writes it here")]
    if other.writes:
        low, high = sorted((writer.core, second.core))
        message = f"cores {low} and {high} both write {place}{written or touched} with no barrier between them"
        advice = "index the destination by nl.program_id(0), or order the writes with nisa.core_barrier"
    else:
        message = f"core {second.core} reads {place}{touched} and core {writer.core} writes it{written}"
        message += ", with no barrier between them"
        advice = "put nisa.core_barrier between the two, or give each core a part of its own"
    if (writer.site.file, writer.site.line) == (second.site.file, second.site.line):
        notes = []
    steered = [indexed[0] or writer in resolved, indexed[1] or second in resolved]
    # A decoder loads a whole cache while one slot is updated, and masks that slot by values that only a run knows.
    may_be_masked = steered == [True, False] and not other.writes
    # Cores that each clear a table and then scatter into it race only if one lags far behind, and not at all if they
    # go on to scatter the same.
    may_be_repeated = (
        other.writes and sum(steered) == 1 and _scatters(order, (writer, second)[steered[0]].core, buffer, resolved)
    )
    doubtful = may_be_masked or may_be_repeated
    finding = second.site.finding("race", message, advice, *notes, severity="warning" if doubtful else "error")
    # A block around either access counts, and of two blocks the more lenient.
    chosen = {*writer.site.levels, *second.site.levels}
    levels = [("race", level) for level in reversed(LEVELS) if ("race", level) in chosen]
    return dataclasses.replace(finding, levels=tuple(levels[:1]))


def _scatters(order: HappensBefore, core: int, buffer: Buffer, resolved: Container[Instruction]) -> bool:
    written = ((op, view) for op in order.ops if op.instruction.core == core for view in op.writes())
    return any(
        view.storage is buffer and (view.index is not None or op.instruction in resolved) for op, view in written
    )
