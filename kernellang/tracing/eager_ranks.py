"""Eager mode on several ranks. Each rank's Python has a thread, and runs until a value that it looks at needs another.

The ranks share one interpreter, in which the last to reach a collective performs it for its whole group.
"""

from __future__ import annotations

import collections
import contextvars
from collections.abc import Callable

from kernellang.errors import KernelError
from kernellang.interpreter.eager import EagerInterpreter
from kernellang.ir.ops import Collective, Op
from kernellang.ir.ranks.matching import deadlock, meeting_at
from kernellang.ir.ranks.messages import performed, ring_positions
from kernellang.ir.source import Site
from kernellang.tracing.turns import Traced, Turns


class EagerRanks:
    def __init__(self, count: int) -> None:
        self.step: EagerInterpreter | None = None
        self._turns = Turns(count)
        self._waits: dict[int, Op] = {}
        self._kernel: Site | None = None

    def trace(self, run: Callable[[int], Traced]) -> list[Traced]:
        """`run(rank)` for each rank."""

        def as_rank(rank: int) -> Traced:
            eager_rank.set((self, rank))
            return run(rank)

        return self._turns.run(as_rank, self._pass_turn)

    def perform(self, rank: int, op: Collective, kernel: Site) -> None:
        """Returns once the collective has taken place."""
        assert self.step is not None
        if not op.communicates:
            self.step(ring_positions(op, rank))
            return
        self._waits[rank], self._kernel = op, kernel
        if (meeting := meeting_at(rank, self._waits)) is None:
            self._pass_turn()
            self._turns.wait_for(rank)
            return
        for half in performed(*meeting):
            self.step(half)
        for member in meeting.members:
            del self._waits[member]

    def _pass_turn(self) -> None:
        if ready := [rank for rank in self._turns.unfinished if rank not in self._waits]:
            self._turns.give(ready[0])
        elif self._waits and (kernel := self._kernel):
            raise KernelError(deadlock(self._waits, collections.defaultdict(lambda: kernel)))


eager_rank: contextvars.ContextVar[tuple[EagerRanks, int] | None] = contextvars.ContextVar(
    "kernellang rank", default=None
)
