"""Models SBUF and PSUM allocation: a FIFO free list, and furthest-next-use (Belady) spilling.

A new tile takes the room that has been free longest, and waits for the last users of it: so tiles that are allocated in
a loop are buffered as deeply as the memory allows. Room is given out in program order, and counted as the `capacity`
check counts it, with no fragmentation.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Hashable
from heapq import heappop, heappush

from backends.neuron.description import NeuronCore
from backends.neuron.engines import RELOAD, SPILL, VECTOR, Engines, Work
from kernellang.checks.capacity import Capacity
from kernellang.ir.analysis.dependences import Accesses
from kernellang.ir.memory import PSUM, Buffer, Space
from kernellang.ir.ops import Instruction
from lowering.neuron.costs import engine_work
from lowering.neuron.transfers import spill_work

NOTHING = -1

Move = tuple[int, Instruction, Buffer]
"""The task of a spill or a reload, the instruction that needed the room, and the tile."""


class Tracked:
    """A buffer whose accesses are followed. On chip it is a tile of a `memory`.

    `uses` are the steps that use it, of which `done` are past.
    `gate` is the task after which it has its room, and `saved` the task that spilled its present contents.
    `holder` and `last` are the first and the latest task of its present stay. `place` is where instructions find it.
    """

    __slots__ = ("accesses", "area", "buffer", "done", "gate", "holder", "last", "memory", "place", "saved", "uses")

    def __init__(self, buffer: Buffer, accesses: Accesses, memory: TileAllocator | None, area: int) -> None:
        self.buffer = buffer
        self.accesses = accesses
        self.memory = memory
        self.area = area
        self.place: Hashable = memory
        self.uses: list[int] = []
        self.done = 0
        self.gate = self.saved = self.holder = self.last = NOTHING


class TileAllocator:
    """One core's SBUF or PSUM. `stays` has, for each stay of a tile, its first task, its last, and its area.

    `overwrites` are the uses, as tile and step, that need nothing of the tile's old contents.
    """

    def __init__(self, machine: NeuronCore, capacity: Capacity, core: int, engines: Engines, moves: list[Move]) -> None:
        self.capacity = capacity
        self.resident: dict[Tracked, None] = {}
        self.overwrites: set[tuple[Tracked, int]] = set()
        self.stays: list[tuple[int, int, int]] = []
        self.tenants: list[Buffer] = []  # of each stay
        self._machine, self._core, self._engines, self._moves = machine, core, engines, moves
        self._size = self._room = capacity.room
        self._slack = 0
        self._free = collections.deque([(self._room, NOTHING)])  # areas, each with the task that frees it
        self._victims: list[tuple[float, int, int, Tracked]] | None = None  # kept from the first spill on
        self._ties = itertools.count()
        self._move = functools.cache(functools.partial(_move_work, machine, capacity.space))

    def admit(self, tile: Tracked, step: int, instruction: Instruction) -> None:
        """Makes room for a tile that is not resident, and brings back what was spilled of it."""
        if self._room < tile.area + self._slack:
            self._make_room(tile.area, step, instruction)
        self._room -= tile.area
        self.resident[tile] = None
        if tile.buffer.address is not None:
            return
        tile.gate = self._take(tile.area)
        if tile.saved != NOTHING and (tile, step) not in self.overwrites:
            tile.gate = tile.holder = self._moved(tile, RELOAD, [tile.gate, tile.saved], instruction)

    def _take(self, area: int) -> int:
        """Takes free room, and gives the task after which it is free."""
        free = self._free
        previous: list[int] = []
        if len(free) > 1 and free[0][0] < area == free[1][0]:  # a scrap is left for a tile that has no exact fit
            free[0], free[1] = free[1], free[0]
        while area > 0 and free:
            size, task = free.popleft()
            if size == area and not previous:
                return task
            previous.append(task)
            if size > area:
                free.appendleft((size - area, task))
            area -= size
        return self._engines.join(previous) if previous else NOTHING

    def passed(self, tile: Tracked) -> None:
        """Call after each of a tile's uses."""
        tile.done += 1
        if tile.done == len(tile.uses):
            self._release(tile)
            if 2 * self._room > self._size:
                self._slack = 0
        elif self._victims is not None:
            self._offer(tile)

    def _make_room(self, area: int, step: int, instruction: Instruction) -> None:
        """While tiles spill, some room is kept free, or each transfer would wait for the one before it."""
        if self._room < area:
            self._slack = int(self._size * self._machine.spill_slack_share)
        while self._room < area + self._slack and (victim := self._victim(step)):
            self._evict(victim, instruction)

    def _offer(self, tile: Tracked) -> None:
        assert self._victims is not None
        if tile.buffer.address is None:
            following = tile.uses[tile.done]
            distance = math.inf if (tile, following) in self.overwrites else following
            heappush(self._victims, (-distance, next(self._ties), tile.done, tile))

    def _victim(self, step: int) -> Tracked | None:
        if self._victims is None:
            self._victims = []
            for tile in self.resident:
                self._offer(tile)
        while self._victims:
            _, _, done, tile = heappop(self._victims)
            if done == tile.done and tile in self.resident and tile.uses[done] != step:
                return tile
        return None

    def _evict(self, tile: Tracked, instruction: Instruction) -> None:
        if tile.saved == NOTHING and (tile, tile.uses[tile.done]) not in self.overwrites:
            tile.saved = self._moved(tile, SPILL, [tile.gate, *tile.accesses.writers()], instruction)
        self._release(tile)

    def _release(self, tile: Tracked) -> None:
        if tile not in self.resident:
            return
        del self.resident[tile]
        self._room += tile.area
        if tile.buffer.address is not None:
            last = tile.last
        else:
            users = tile.accesses.users() or [tile.gate]
            last = self._engines.join(users if tile.saved == NOTHING else [*users, tile.saved])
            self._free.append((tile.area, last))
            if tile.done < len(tile.uses):
                tile.accesses = Accesses(tile.accesses.geometry)
        if tile.holder != NOTHING:
            self.stays.append((tile.holder, last, tile.area))
            self.tenants.append(tile.buffer)
        tile.holder = NOTHING

    def _moved(self, tile: Tracked, purpose: int, after: list[int], instruction: Instruction) -> int:
        buffer = tile.buffer
        work = self._move(buffer.shape[0], buffer.partition_bytes, buffer.dtype.itemsize, purpose)
        task = self._engines.add(work, self._core, after)
        self._moves.append((task, instruction, buffer))
        return task


def _move_work(machine: NeuronCore, space: Space, partitions: int, length: int, itemsize: int, purpose: int) -> Work:
    """SBUF spills to HBM by DMA, and PSUM to SBUF through the vector engine."""
    if space is not PSUM:
        return spill_work(machine, partitions, length, purpose)
    cycles = max(length // itemsize, machine.least_cycles)
    return engine_work(machine, VECTOR, cycles, True, True, moved_bytes=partitions * length, purpose=purpose)
