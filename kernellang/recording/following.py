"""Finds the path of a run: the interpreter runs the operations that its decisions depend on, and no others."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernellang.checks.rewriting import (
    TooLargeToInline,
    backward_slice,
    calls_to,
    inlined_where,
    interpreted,
    without_prints,
)
from kernellang.collector import collector_paused
from kernellang.errors import KernelError
from kernellang.ir.functions import stored_ops
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Loop, Op, Print
from kernellang.ir.program import Program
from kernellang.ir.ranks.linking import link
from kernellang.ir.ranks.matching import has_collectives
from kernellang.recording.decisions import (
    BodyPart,
    DecidedLoop,
    Moved,
    Passes,
    RunPath,
    SizedByRun,
    decisions_in,
    is_sized_by_run,
    parts_of,
)
from kernellang.targets.arrays import Array
from kernellang.targets.machine import Exactness, Executable
from kernellang.targets.options import Options
from kernellang.targets.selection import Target

Values = Callable[[Buffer], Array | None]
"""Gives an argument of one rank as an `Executable` takes it, or None if only its shape is known."""


class Unfollowed(NamedTuple):
    """`reason` says why the run could not be followed, unless it was only that values were missing."""

    reason: str = ""


class _PathBuilder:
    """The sinks of one rank's probes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.paths: list[list[Moved | Passes]] = [[]]
        self._loops: list[collections.Counter[RunPath]] = []

    def moved(self, decision: SizedByRun, values: Sequence[Array]) -> None:
        self.paths[-1].append(decision.outcome(values))

    def enter(self, _: Sequence[Array]) -> None:
        self._loops.append(collections.Counter())
        self.paths.append([])

    def end_pass(self, _: Sequence[Array]) -> None:
        self._loops[-1][tuple(self.paths[-1])] += 1
        self.paths[-1].clear()

    def leave(self, _: Sequence[Array]) -> None:
        self.paths.pop()
        self.paths[-1].append(tuple(self._loops.pop().items()))

    def probed(self, parts: Sequence[BodyPart]) -> Iterator[Op]:
        for part in parts:
            if isinstance(part, list):
                yield from part
            elif isinstance(part, DecidedLoop):
                probe = functools.partial(Print, part.loop.instruction, part.loop.conditions[:1])
                yield probe(self.enter)
                body = [*self.probed(part.body), probe(self.end_pass)]
                yield dataclasses.replace(part.loop, body=body)
                yield probe(self.leave)
            else:
                yield from part.ops
                yield Print(part.ops[-1].instruction, part.watched, functools.partial(self.moved, part))


class RunFollower:
    """For the programs of the ranks of one launch. It is false if no run can change their time on that target.

    `world` is the number of ranks in all, of which the others may be in other processes.
    """

    def __init__(self, programs: Sequence[Program], target: Target, options: Options, world: int = 1) -> None:
        self._programs, self._options, self._exactness = programs, options, Exactness.of(target.machine)
        self._is_everyone, self._lock = len(programs) >= world, threading.Lock()
        self._builders = [_PathBuilder() for _ in programs]
        self._with_transfers = not target.traits.has_device  # a device's instructions move every row
        ops = (op for program in dict.fromkeys(programs) for op in stored_ops(program.schedule))
        self.undecided = [] if target.traits.one_stream else list(filter(self._is_undecided, ops))

    def _is_undecided(self, op: Op) -> bool:
        return op.trips is None if type(op) is Loop else self._with_transfers and is_sized_by_run(op)

    def __bool__(self) -> bool:
        return bool(self.undecided)

    @functools.cached_property
    def parts(self) -> dict[Program, list[BodyPart]]:
        """Of each program, with the calls that hold a decision inlined."""
        with collector_paused():
            flat = {
                each: inlined_where(each, calls_to(each.schedule, self._is_undecided)) for each in set(self._programs)
            }
            return {each: parts_of(without_prints(flat[each]).schedule, self._with_transfers) for each in flat}

    @functools.cached_property
    def _slices(self) -> list[tuple[Program, list[tuple[int, Buffer]]]]:
        """What has to run, with the rank and the buffer of each argument. Ranks are linked only if they must be."""
        probed = [
            dataclasses.replace(program, schedule=list(builder.probed(self.parts[program])))
            for program, builder in zip(self._programs, self._builders, strict=True)
        ]
        alone = [backward_slice(program, []) for program in probed]
        if not any(map(has_collectives, alone)):
            return [(each, [(rank, buffer) for buffer in each.arguments]) for rank, each in enumerate(alone)]
        if not self._is_everyone:
            return []
        linked = link(dict(enumerate(probed))).program
        given = ((rank, buffer) for rank, program in enumerate(probed) for buffer in program.arguments)
        owners, joint = dict(zip(linked.arguments, given, strict=True)), backward_slice(linked, [])
        return [(joint, [owners[buffer] for buffer in joint.arguments])]

    @functools.cached_property
    def _executables(self) -> list[Executable]:
        with collector_paused():
            return [interpreted(program, self._options, self._exactness) for program, _ in self._slices]

    def follow(self, values: Sequence[Values]) -> tuple[RunPath, ...] | Unfollowed:
        """The path of each rank. It changes no argument, and prints nothing."""
        with self._lock:
            try:
                if not any(any(decisions_in(each)) for each in self.parts.values()):
                    return Unfollowed()
                if not self._slices:
                    return Unfollowed("it depends on the ranks of other processes")
                given = [[values[rank](buffer) for rank, buffer in arguments] for _, arguments in self._slices]
                if any(array is None for arrays in given for array in arrays):
                    return Unfollowed()
                for builder in self._builders:
                    builder.reset()
                for executable, arrays in zip(self._executables, given, strict=True):
                    executable(arrays)
            except TooLargeToInline:
                return Unfollowed("that takes more instructions than max_instructions allows")
            except KernelError as error:
                return Unfollowed(f"it stops at {error.file}:{error.line} with error[{error.code}]")
            return tuple(tuple(builder.paths[0]) for builder in self._builders)
