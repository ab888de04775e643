"""Specialises a program to the path that a run took, so that a timing model finds nothing left to assume.

    while n: (if c: a else: b)      ->      3 times: a;  5 times: b

The engines drain after each pass of a device loop, so the order of its passes does not change its time.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import cast

from kernellang.ir.functions import buffers_of
from kernellang.ir.inline import Callers, Substitution
from kernellang.ir.memory import HBM, Buffer
from kernellang.ir.ops import Instruction, Loop, Op, walk
from kernellang.ir.program import Program
from kernellang.recording.decisions import (
    BodyPart,
    DecidedLoop,
    Decision,
    IndexedTransfer,
    Moved,
    Passes,
    RunPath,
    decisions_in,
    instruction_of,
)

_MOST_OPERATIONS = 20_000
"""In the copies of one loop's body. Passes that differ in more ways than that allows are timed in groups."""
_FEWEST_GROUPS = 4
_ELEMENTS_PER_INSTRUCTION = 16_384
"""About what a DMA moves in the fixed time of an instruction. It serves only to tell which passes are alike."""
_MOST_NOTES = 6


def as_run(program: Program, parts: Sequence[BodyPart], path: RunPath) -> tuple[Program, list[str]]:
    """The program, which may be timed but not run, and the notes of its profile. `parts` are those of its schedule."""
    writer = _PathWriter(program)
    schedule = list(writer.body(parts, path, _MOST_OPERATIONS))
    notes = _notes(parts, path) + [
        f"The passes of the device loop at {place} differ in too many ways to time each: similar ones count as one."
        for place in writer.grouped
    ]
    if all(_is_whole(decision, outcome) for decision, outcome in zip(decisions_in(parts), path, strict=True)):
        schedule = program.schedule  # which still has its calls, and so can be sampled
    return dataclasses.replace(program, schedule=schedule, is_as_run=True), notes


def _is_whole(decision: Decision, outcome: Moved | Passes) -> bool:
    return not isinstance(decision, DecidedLoop) and outcome == Moved(decision.shape)


class _PathWriter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.grouped: dict[str, None] = {}
        self._locals: dict[Loop, set[Buffer]] = {}

    @functools.cached_property
    def _uses(self) -> collections.Counter[Buffer]:
        return _uses_in(self._program.schedule)

    def body(self, parts: Sequence[BodyPart], path: RunPath, room: int) -> Iterator[Op]:
        outcomes = iter(path)
        for part in parts:
            if isinstance(part, list):
                yield from part
            elif isinstance(part, DecidedLoop):
                yield from self._loops(part, cast(Passes, next(outcomes)), room)
            else:
                yield from part.as_run(cast(Moved, next(outcomes)))

    def _loops(self, decided: DecidedLoop, passes: Passes, room: int) -> Iterator[Op]:
        loop = decided.loop
        if not passes:
            yield dataclasses.replace(loop, trips=0)
            return
        most = max(room // sum(1 for _ in walk(loop.body)), _FEWEST_GROUPS)
        if len(passes) > most:
            passes = _in_groups(decided.body, passes, most)
            self.grouped[str(loop.instruction.site)] = None
        for number, (path, trips) in enumerate(passes):
            body = list(self.body(decided.body, path, room // len(passes)))
            copy = dataclasses.replace(loop, body=body, trips=trips)
            yield _LoopCopier(self._uses, self._locals_of(loop)).op(copy) if number else copy

    def _locals_of(self, loop: Loop) -> set[Buffer]:
        if loop not in self._locals:
            inside = _uses_in(loop.body).items()
            self._locals[loop] = {each for each, uses in inside if uses >= self._uses[each] and each.space not in HBM}
        return self._locals[loop]


def _uses_in(body: Sequence[Op]) -> collections.Counter[Buffer]:
    return collections.Counter(buffer for op in walk(body) for buffer in buffers_of(op))


class _LoopCopier(Substitution):
    """Gives a copy of a loop tiles of its own, since a tile that two loops shared would hold its room between them."""

    def __init__(self, known: collections.Counter[Buffer], local: set[Buffer]) -> None:
        super().__init__({}, 0, Callers(None, None, {}))
        self._known, self._local = known, local

    def buffer(self, old: Buffer) -> tuple[Buffer, int]:
        if old not in self.bound:
            is_local = old in self._local or old not in self._known
            self.bound[old] = old.alike(old.site, old.core) if is_local else old, 0
        return self.bound[old]

    def op(self, op: Op) -> Op:
        self.core = op.instruction.core
        return super().op(op)


def _work(parts: Sequence[BodyPart], path: RunPath) -> int:
    """A rough measure of one pass, in elements."""
    total, outcomes = 0, iter(path)
    for part in parts:
        if isinstance(part, list):
            total += _ELEMENTS_PER_INSTRUCTION + max((view.size for op in part for view in op.writes()), default=0)
        elif isinstance(part, DecidedLoop):
            total += sum(trips * _work(part.body, inner) for inner, trips in cast(Passes, next(outcomes)))
        else:
            total += _ELEMENTS_PER_INSTRUCTION + math.prod(cast(Moved, next(outcomes)).shape)
    return total


def _in_groups(parts: Sequence[BodyPart], passes: Passes, most: int) -> Passes:
    """Divides the range of the passes' work into equal ratios. The path nearest to a group's mean stands for it."""
    works = {path: _work(parts, path) for path, _ in passes}
    least = min(works.values())
    width = math.log(max(works.values()) / least) / most or 1
    groups: dict[int, dict[RunPath, int]] = collections.defaultdict(dict)
    for path, trips in passes:
        groups[min(int(math.log(works[path] / least) / width), most - 1)][path] = trips
    result = []
    for group in groups.values():
        total = sum(group.values())
        mean = sum(works[path] * trips for path, trips in group.items()) / total
        distances = {path: abs(works[path] - mean) for path in group}
        result.append((min(distances, key=distances.__getitem__), total))
    return tuple(result)


def _tallies(parts: Sequence[BodyPart], path: RunPath, times: int) -> Iterator[tuple[Decision, int, int]]:
    """Each decision with what it did, of how much: passes in so many entries, or elements moved of so many."""
    seen: set[Instruction] = set()
    for decision, outcome in zip(decisions_in(parts), path, strict=True):
        if not isinstance(decision, DecidedLoop):
            yield decision, times * math.prod(cast(Moved, outcome).shape), times * math.prod(decision.shape)
            continue
        passes = cast(Passes, outcome)
        if decision.loop.trips is None and decision.loop.instruction not in seen:  # a branch's second arm is implied
            seen.add(decision.loop.instruction)
            yield decision, times * sum(trips for _, trips in passes), times
        for inner, trips in passes:
            yield from _tallies(decision.body, inner, times * trips)


def _notes(parts: Sequence[BodyPart], path: RunPath) -> list[str]:
    totals: dict[Decision, tuple[int, int]] = {}
    for decision, done, of in _tallies(parts, path, 1):
        before = totals.get(decision, (0, 0))
        totals[decision] = before[0] + done, before[1] + of
    lines: dict[tuple[str, str], tuple[int, int]] = {}
    for decision, (done, of) in totals.items():
        kind = "transfer" + " with a run-time pattern" * (type(decision) is IndexedTransfer and decision.is_pattern)
        if isinstance(decision, DecidedLoop):
            kind = "branch" if decision.loop.is_branch else "device loop"
        before = lines.get(key := (kind, str(instruction_of(decision).site)), (0, 0))
        lines[key] = before[0] + done, before[1] + of
    notes = [
        f"The {kind} at {place} is counted as it ran: {_told(kind, *sums)}." for (kind, place), sums in lines.items()
    ]
    more = len(notes) - _MOST_NOTES
    return (
        notes if more < 2 else [*notes[:_MOST_NOTES], f"So are the loops, branches and transfers of {more} more lines."]
    )


def _told(kind: str, done: int, of: int) -> str:
    if kind == "branch":
        return f"its condition held {done:,} of {of:,} time{'s' * (of != 1)}"
    if kind == "device loop":
        return f"{done:,} pass{'es' * (done != 1)}" + f" in its {of:,} runs" * (of > 1)
    return f"it moved {done:,} of at most {of:,} elements"
