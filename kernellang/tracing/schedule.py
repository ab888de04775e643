"""Merges the cores' operations into one order that respects their barriers, exchanges and device loops.

    core 0: a; barrier; b
    core 1: c; barrier; d      ->      a; c; barrier; b; d

The lowest core that can go on always does, so the order, and with it every result, is deterministic. The cores take
turns at collectives, so that every rank has them in the same order, wherever its barriers stand.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NoReturn

from kernellang.errors import KernelError
from kernellang.ir.analysis.branches import needs_other_cores
from kernellang.ir.functions import buffers_of
from kernellang.ir.memory import SCRATCH, SHARED_HBM, Buffer, View, restrided, row_major
from kernellang.ir.ops import Barrier, Collective, Copy, Exchange, Loop, Op, walk


class Scheduler:
    """The cores' lists may still grow between calls of `advance`."""

    def __init__(self, cores: list[list[Op]]) -> None:
        self.order: list[Op] = []
        self._cores = cores
        self._positions = [0] * len(cores)
        self._awaited: list[list[Exchange]] = [[] for _ in cores]
        self._mail: dict[tuple[int, int, int], collections.deque[tuple[Exchange, View]]] = collections.defaultdict(
            collections.deque
        )

    def advance(self) -> None:
        """Orders all that can be ordered."""
        cores = range(len(self._cores))
        while any(self._run(core) for core in cores) or any(self._meet(core) for core in cores) or self._collect():
            pass

    def overtake(self) -> bool:
        """Pipes progress independently, so where all cores are stuck, one may go past a receive it has no use for."""
        return any(self._run(core, overtaking=True) for core in range(len(self._cores))) or self._collect(True)

    def finish(self) -> list[Op]:
        self.advance()
        while self.overtake():
            self.advance()
        if any(map(self._waits_at, range(len(self._cores)))) or any(self._mail.values()):
            self.raise_stuck()
        return self.order

    def _next(self, core: int) -> Op | None:
        body, position = self._cores[core], self._positions[core]
        return body[position] if position < len(body) else None

    def _waits_at(self, core: int) -> Op | None:
        return self._awaited[core][0] if self._awaited[core] else self._next(core)

    def _run(self, core: int, overtaking: bool = False) -> bool:
        body, awaited, order = self._cores[core], self._awaited[core], self.order
        before = len(order)
        self._receive(core)
        position = self._positions[core]
        while position < len(body):
            op = body[position]
            kind = type(op)
            if kind is Barrier or (kind is Loop and needs_other_cores(op)) or (kind is Collective and op.reads()):
                break
            if awaited and (not overtaking or _touches(op, awaited)):
                break
            position += 1
            if type(op) is Exchange:
                self._send(core, op)
                overtaking = False
            else:
                order.append(op)
        self._positions[core] = position
        return len(order) > before

    def _send(self, core: int, op: Exchange) -> None:
        message = Buffer(op.src.shape, op.src.dtype, SCRATCH, op.instruction.site, None, "message").whole()
        message.storage.written = True
        self.order.append(Copy(op.instruction, message, op.src))
        self._mail[core, op.send_to, op.pipe].append((op, message))
        self._awaited[core].append(op)
        self._receive(core)

    def _receive(self, core: int) -> None:
        for op in list(self._awaited[core]):
            if queue := self._mail[op.receive_from, core, op.pipe]:
                sender, message = queue.popleft()
                if message.size != op.dst.size or message.shape[0] != op.dst.shape[0] or message.dtype != op.dst.dtype:
                    sent, expected = (f"{view.dtype}{list(view.shape)}" for view in (message, op.dst))
                    text = f"core {core} receives into {expected}, but core {op.receive_from} sends {sent}"
                    note = sender.instruction.site.note("it is sent here")
                    advice = "both sides of a sendrecv need the same shape and dtype"
                    raise KernelError(op.instruction.site.finding("illegal-operand", text, advice, note))
                contents = restrided(message, op.dst.shape, row_major(op.dst.shape))
                self.order.append(Copy(op.instruction, op.dst, contents))
                self._awaited[core].remove(op)

    def _meet(self, core: int) -> bool:
        op = self._waits_at(core)
        if type(op) is Barrier:
            group = op.cores
            others = [self._waits_at(member) for member in group]
            if not all(type(other) is Barrier and other.cores == group for other in others):
                return False
        elif type(op) is Loop:
            group = tuple(range(len(self._cores)))
            loops = [other for other in map(self._waits_at, group) if type(other) is Loop and _are_alike(op, other)]
            if len(loops) < len(group):
                return False
            body = Scheduler([loop.body for loop in loops]).finish()
            op = Loop(op.instruction, tuple(loop.conditions[0] for loop in loops), body, op.trips)
        else:
            return False
        self.order.append(op)
        for member in group:
            self._positions[member] += 1
        return True

    def _collect(self, overtaking: bool = False) -> bool:
        """A collective on the same shared tensors is one operation of the rank, however many cores run its line."""
        taken: dict[Hashable, Op] = {}
        for core, awaited in enumerate(self._awaited):
            op = self._next(core)
            if type(op) is Collective and (not awaited or (overtaking and not _touches(op, awaited))):
                taken.setdefault(_identity(op), op)
                self._positions[core] += 1
        self.order += taken.values()
        return bool(taken)

    def raise_stuck(self) -> NoReturn:
        waits = {core: op for core in range(len(self._cores)) if (op := self._waits_at(core))}
        if not waits:
            sender = next(queue[0][0] for queue in self._mail.values() if queue)
            message = f"core {sender.instruction.core} sends to core {sender.send_to}, which never receives it"
            raise KernelError(sender.instruction.site.finding("deadlock", message, _PAIRING))
        in_loop = [core for core, op in waits.items() if type(op) is Loop]
        first = (in_loop or list(waits))[0]
        states = (f"core {core} {_describe(waits.get(core))}" for core in range(len(self._cores)) if core != first)
        message = f"core {first} {_describe(waits[first])}, but {' and '.join(states)}"
        notes = [op.instruction.site.note(f"core {core} is here") for core, op in waits.items() if core != first]
        code, advice = ("divergent-control-flow", _SAME_LOOPS) if in_loop else ("deadlock", _PAIRING)
        raise KernelError(waits[first].instruction.site.finding(code, message, advice, *notes))


_PAIRING = "every core must reach the same barriers and sendrecvs in the same order, whatever nl.program_id is"
_SAME_LOOPS = "every core must run the same device loops with the same bounds; only Python loops may differ"


def _are_alike(first: Loop, second: Loop) -> bool:
    return (first.trips, first.is_branch) == (second.trips, second.is_branch)


def _describe(op: Op | None) -> str:
    match op:
        case Barrier() if op.instruction.name.startswith("ncc."):
            return f"waits for the other cores in {op.instruction.name}, which is on shared_hbm"
        case Barrier():
            return f"waits at a barrier of cores {list(op.cores)}"
        case Exchange():
            return f"waits to receive from core {op.receive_from} on pipe {op.pipe}"
        case Loop() if op.is_branch:
            return "enters a branch that holds a barrier, an exchange or a device loop"
        case Loop():
            return "enters a device loop" + ("" if op.trips is None else f" of {op.trips} trips")
    return "runs to its end without meeting it"


def _identity(op: Collective) -> Hashable:
    views = (*op.dsts, *op.srcs)
    if any(view.storage.space is not SHARED_HBM for view in views):
        return op
    places = [(view.storage, view.dtype, view.shape, view.strides, view.offset) for view in views]
    return op.kind, op.groups, op.function, op.offset, *places


def _touches(op: Op, awaited: list[Exchange]) -> bool:
    pending = [exchange.dst.storage for exchange in awaited]
    return any(buffer in pending for inner in walk((op,)) for buffer in buffers_of(inner))
