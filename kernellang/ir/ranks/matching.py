"""Matches the ranks' collectives, and puts all that the ranks do into one order. Where there is none, it is a deadlock.

    rank 0: a; all_reduce; b
    rank 1: c; all_reduce; d      ->      a; c; all_reduce of both; b; d

A device loop that holds a collective is matched as a whole with the same loop of the other ranks.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kernellang.errors import Finding, KernelError
from kernellang.ir.memory import ON_CHIP
from kernellang.ir.ops import NOBODY, Barrier, Collective, Loop, Op, walk
from kernellang.ir.program import Program
from kernellang.ir.ranks.messages import Group, groups_by_rank
from kernellang.ir.source import Site

_MOST_UNROLLED = 4096  # passes
SAME_COLLECTIVES = "every rank of a group must reach the same collectives in the same order, with operands of one size"


class Stretch(NamedTuple):
    """Operations that one rank runs on its own."""

    rank: int
    ops: Sequence[Op]


class Meeting(NamedTuple):
    members: dict[int, Collective]
    group: Group


class JointLoop(NamedTuple):
    members: dict[int, Loop]
    body: list[MatchedStep]


MatchedStep = Stretch | Meeting | JointLoop | Barrier
"""Ranks pass their cores' barriers together where they can, so that no rank's barrier parts another's accesses."""
_Item = list[Op] | Op


def has_collectives(program: Program) -> bool:
    return any(type(op) is Collective for op in walk(program.schedule))


def peers_of(rank: int, body: Iterable[Op]) -> set[int]:
    """The ranks that it meets in these operations, itself included if it meets any."""
    groups = {op.groups for op in walk(body) if type(op) is Collective and op.communicates}
    return {peer for each in groups for peer in groups_by_rank(each)[rank]} - {NOBODY}


def match(programs: Mapping[int, Program]) -> list[MatchedStep]:
    sites = {rank: program.site for rank, program in programs.items()}
    return _Matcher({rank: program.schedule for rank, program in programs.items()}, sites, "the kernel").finish()


def meeting_at(rank: int, waits: Mapping[int, object]) -> Meeting | None:
    """The meeting of a rank's group, if each of its members waits at the same collective."""
    op = waits[rank]
    assert type(op) is Collective
    group, signature = groups_by_rank(op.groups)[rank], _signature(op)
    members: dict[int, Collective] = {}
    for peer in (each for each in group if each != NOBODY):
        other = waits.get(peer)
        if type(other) is not Collective:
            return None
        if other is not op and (groups_by_rank(other.groups)[peer] != group or _signature(other) != signature):
            return None
        members[peer] = other
    return Meeting(members, group)


def _signature(op: Collective) -> object:
    """Along the first dimension tensors go as flat runs of elements, and along another their shapes matter."""
    views = (*op.srcs[: len(op.dsts)], *op.dsts)
    sizes = [
        view.shape if op.offset else (view.size, view.storage.space in ON_CHIP and view.shape[0]) for view in views
    ]
    return op.instruction.core, op.kind, op.function, op.offset, op.varies or sizes, [view.dtype for view in views]


class _Matcher:
    """`ending` is what a rank has left when its operations are done, and `ends` says where."""

    def __init__(self, bodies: Mapping[int, list[Op]], ends: Mapping[int, Site], ending: str) -> None:
        distinct = {id(body): body for body in bodies.values()}
        items = {key: _items(body) for key, body in distinct.items()}
        self._left = {rank: collections.deque(items[id(body)]) for rank, body in bodies.items()}
        self._ends, self._ending = ends, ending
        self._steps: list[MatchedStep] = []

    def finish(self) -> list[MatchedStep]:
        while waits := self._run():
            if not (self._meet(waits) or self._pass_barriers(waits) or self._unroll(waits)):
                raise KernelError(deadlock(waits, self._ends, self._ending))
        return self._steps

    def _run(self) -> dict[int, Op]:
        """Gives what each rank waits at afterwards."""
        waits = {}
        for rank, left in self._left.items():
            while left and isinstance(head := left[0], list):
                self._steps.append(Stretch(rank, head))
                left.popleft()
            if left and isinstance(head := left[0], Op):
                waits[rank] = head
        return waits

    def _meet(self, waits: dict[int, Op]) -> bool:
        met: set[int] = set()
        for rank, op in waits.items():
            if rank in met or type(op) is Barrier:
                continue
            if step := self._joint_loop(rank, waits) if type(op) is Loop else meeting_at(rank, waits):
                self._steps.append(step)
                met.update(step.members)
        for rank in met:
            self._left[rank].popleft()
        return bool(met)

    def _joint_loop(self, first: int, waits: dict[int, Op]) -> JointLoop | None:
        loops: dict[int, Loop] = {}
        pending = {first}
        while pending:
            loop = waits.get(rank := pending.pop())
            if type(loop) is not Loop or _form(loop) != _form(loops.get(first, loop)):
                return None
            loops[rank] = loop
            pending |= peers_of(rank, loop.body) - loops.keys()
        loops = dict(sorted(loops.items()))
        bodies = {rank: loop.body for rank, loop in loops.items()}
        ends = {rank: loop.instruction.site for rank, loop in loops.items()}
        ending = "this branch" if loops[first].is_branch else "a pass of this device loop"
        return JointLoop(loops, _Matcher(bodies, ends, ending).finish())

    def _pass_barriers(self, waits: dict[int, Op]) -> bool:
        barriers = {rank: op for rank, op in waits.items() if type(op) is Barrier}
        self._steps += {op.cores: op for op in barriers.values()}.values()
        for rank in barriers:
            self._left[rank].popleft()
        return bool(barriers)

    def _unroll(self, waits: dict[int, Op]) -> bool:
        """A counted loop of one rank may stand against collectives that another has written out."""
        for rank, op in waits.items():
            if type(op) is Loop and op.trips is not None and op.trips <= _MOST_UNROLLED:
                self._left[rank].popleft()
                self._left[rank].extendleft(reversed(_items(op.body) * op.trips))
                return True
        return False


def _form(loop: Loop) -> Hashable:
    return loop.trips, loop.is_branch


def _items(body: Sequence[Op]) -> list[_Item]:
    items: list[_Item] = []
    for op in body:
        if type(op) is Barrier or any(type(each) is Collective and each.communicates for each in walk([op])):
            items.append(op)
        elif items and isinstance(last := items[-1], list):
            last.append(op)
        else:
            items.append([op])
    return items


def deadlock(waits: Mapping[int, Op], ends: Mapping[int, Site], ending: str = "the kernel") -> Finding:
    """No rank can go on. Those that are not in `waits` have come to the end of `ending`."""
    awaited = {peer for rank, op in waits.items() for peer in peers_of(rank, [op])}
    names_cores = any(op.instruction.core for op in waits.values())
    alike: dict[tuple[str, str, int], tuple[Site, list[int]]] = {}
    for rank in [*sorted(waits), *sorted(awaited - waits.keys())]:
        op = waits.get(rank)
        site = ends[rank] if op is None else op.instruction.site
        state = f"at the end of {ending}" if op is None else _state(rank, op, names_cores)
        alike.setdefault((state, site.file, site.line), (site, []))[1].append(rank)
    places = [(ranks_are(ranks), state, site) for (state, _, _), (site, ranks) in alike.items()]
    first, *others = (f"{who} {state}" for who, state, _ in places)
    message = f"{first}, but {' and '.join(others)}" if others else first
    notes = [site.note(f"{who} {state if state.endswith(ending) else 'here'}") for who, state, site in places]
    return places[0][2].finding("deadlock", message, SAME_COLLECTIVES, *notes)


def _state(rank: int, op: Op, names_core: bool) -> str:
    if type(op) is Loop:
        passes = "" if op.trips is None else f" of {op.trips:,} passes"
        return f"entering a {'branch' if op.is_branch else 'device loop'}{passes} that holds a collective"
    assert type(op) is Collective
    sent = ", ".join(f"{view.dtype}{list(view.shape)}" for view in op.srcs[: len(op.dsts)])
    sent += " on chip" * (op.dsts[0].storage.space in ON_CHIP)
    manner = f" by {op.function}" * bool(op.function) + f" along dimension {op.offset}" * bool(op.offset)
    group = [each for each in groups_by_rank(op.groups)[rank] if each != NOBODY]
    core = f" on core {op.instruction.core}" * names_core
    return f"waiting{core} in {op.instruction.name} of {sent}{manner} among ranks {_listed(group)}"


def ranks_are(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]} is" if len(ranks) == 1 else f"ranks {_listed(ranks)} are"


def _listed(ranks: Sequence[int]) -> str:
    is_run = len(ranks) > 4 and list(ranks) == list(range(ranks[0], ranks[-1] + 1))
    return f"[{ranks[0]}, ..., {ranks[-1]}]" if is_run else str(list(ranks))
