"""List scheduling, by discrete events: a free engine takes the earliest task in program order that is ready."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush

from backends.neuron.activation_tables import ANY_SET
from backends.neuron.description import NeuronCore
from backends.neuron.throttle import Throttle

ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma", "sync", "links")
TENSOR, VECTOR, SCALAR, GPSIMD, DMA, SYNC, LINKS = range(len(ENGINES))
NO_ENGINE = -1
PURPOSES = ("instruction", "spill", "reload", "launch", "later passes")
INSTRUCTION, SPILL, RELOAD, LAUNCH, LATER_PASSES = range(len(PURPOSES))
SBUF_PORT, PSUM_PORT, FIRST_DMA_ENGINE = range(3)


@dataclass(frozen=True, slots=True, eq=False)
class Work:
    """What a task takes and does. Tasks that are alike share one.

    `units` are what it holds beside its engine: a memory's shared port, or some of the DMA engines.
    `peak_nanoseconds` is what its multiply-adds would take on a full array, and `rows_share` how much of the array's
    depth it uses. `tables` are the sets of activation tables that will do.
    A transfer holds its queue for `issue_nanoseconds`.
    """

    engine: int
    nanoseconds: float
    units: range = range(0)
    moved_bytes: int = 0
    hbm_bytes: int = 0
    multiply_adds: int = 0
    peak_nanoseconds: float = 0.0
    purpose: int = INSTRUCTION
    rows_share: float = 1.0
    tables: int = 0
    issue_nanoseconds: float = 0.0
    run_bytes: int = 0

    @property
    def dma_engines(self) -> int:
        return len(self.units) if self.engine == DMA else 0


_JOIN = Work(NO_ENGINE, 0.0)


class Engines:
    """The engines of all cores. Tasks are numbered as they are added, and `drain` gives them their times.

    `penalties` are what throttling and table loads add to the tasks that they hit. `batches` keeps the graph of each
    `drain`: its first task, and counted from there each task's followers and how many it waits for.
    """

    def __init__(self, machine: NeuronCore, cores: int) -> None:
        self.works: list[Work] = []
        self.cores: list[int] = []
        self.starts: list[float] = []
        self.ends: list[float] = []
        self.penalties: dict[int, float] = {}
        self.batches: list[tuple[int, list[list[int]], list[int]]] = []
        self.now = 0.0
        self._machine = machine
        self._core_count = cores
        self._first = 0  # the tasks before it have ended
        self._followers: list[list[int]] = []
        self._awaited: list[int] = []
        clocks = (machine.vector_gigahertz, machine.scalar_gigahertz, machine.gpsimd_gigahertz)
        opening = [machine.dependence_cycles / clock for clock in clocks]
        self.delays = (0.0, *opening, machine.dma_start_nanoseconds, 0.0, 0.0, 0.0)  # the last is for NO_ENGINE
        held = min(machine.opening_cycles, machine.dependence_cycles)
        self._openings = {engine: held / clock for engine, clock in zip((VECTOR, SCALAR, GPSIMD), clocks, strict=True)}
        self._throttles = [Throttle(machine) for _ in range(cores)]
        self._tables = [ANY_SET] * cores  # the launch loads the first set

    def add(self, work: Work, core: int, after: Iterable[int]) -> int:
        task, first, followers = len(self.works), self._first, self._followers
        awaited = 0
        for earlier in after:
            if earlier >= first:
                followers[earlier - first].append(task - first)
                awaited += 1
        self.works.append(work)
        self.cores.append(core)
        followers.append([])
        self._awaited.append(awaited)
        return task

    def join(self, tasks: list[int]) -> int:
        """A task that ends when the last of these does."""
        return tasks[0] if len(tasks) == 1 else self.add(_JOIN, 0, tasks)

    def _penalty(self, task: int, start: float) -> float:
        work, core, penalty = self.works[task], self.cores[task], 0.0
        if work.engine == TENSOR:
            penalty = self._throttles[core].stretched(start, work.nanoseconds, work.rows_share) - work.nanoseconds
        elif self._tables[core] & work.tables:  # the compiler picks a set that serves as many in a row as it can
            self._tables[core] &= work.tables
        else:
            self._tables[core], penalty = work.tables, self._machine.table_load_nanoseconds
        if penalty:
            self.penalties[task] = penalty
        return penalty

    def run(self, works: list[Work], cores: list[int], followers: list[list[int]], awaited: list[int]) -> None:
        """Adds one of another's `batches` whole, and drains it."""
        self.works += works
        self.cores += cores
        self._followers, self._awaited = followers, list(awaited)
        self.drain()

    def drain(self) -> None:
        """Runs all that was added since the last call. `now` is then the end of it, and later tasks start there."""
        works, cores = self.works[self._first :], self.cores[self._first :]
        followers, awaited, delays, count = self._followers, self._awaited, self.delays, len(works)
        self.batches.append((self._first, followers, list(awaited)))
        hbm_rate, openings = self._machine.hbm_bytes_per_nanosecond, self._openings
        throttles = self._machine.throttled_share < 1
        now = hbm_free = self.now
        ready, starts, ends = [now] * count, [now] * count, [now] * count
        queues: list[list[int]] = [[] for _ in range(self._core_count * len(ENGINES))]
        occupied = [False] * len(queues)
        units = [[now] * (FIRST_DMA_ENGINE + self._machine.dma_engines) for _ in range(self._core_count)]
        # An event is a task that becomes ready, or `count` plus a queue whose engine falls free. Tasks sort first.
        events = sorted((now + delays[works[task].engine], task) for task in range(count) if not awaited[task])
        while events:
            now, task = heappop(events)
            if task >= count:
                queue = task - count
                if not queues[queue]:
                    occupied[queue] = False
                    continue
                task = heappop(queues[queue])
                work = works[task]
                length = work.nanoseconds and work.nanoseconds + openings.get(work.engine, 0.0)
            else:
                work = works[task]
                length = work.nanoseconds
                if work.engine != NO_ENGINE:
                    queue = cores[task] * len(ENGINES) + work.engine
                    if occupied[queue]:
                        heappush(queues[queue], task)
                        continue
                    occupied[queue] = True
            if length and (work.tables or (throttles and work.engine == TENSOR)):
                length += self._penalty(self._first + task, now)
            start, end = now, now + length
            if held := work.units:
                free = units[cores[task]]
                start = max(now, *free[held.start : held.stop])
                end = start + length
                if work.hbm_bytes:
                    # A transfer that waits for its own engines does not hold HBM meanwhile.
                    hbm_free = max(hbm_free, now) + work.hbm_bytes / hbm_rate
                    end = max(end, hbm_free, start + work.hbm_bytes / hbm_rate)
                free[held.start : held.stop] = [end] * len(held)
            if work.engine != NO_ENGINE:
                # The DMA queue prepares the next transfer while the engines move this one.
                freed = max(start, now + work.issue_nanoseconds) if work.engine == DMA else end
                heappush(events, (freed, count + queue))
            starts[task], ends[task] = start, end
            for follower in followers[task]:
                if end > ready[follower]:
                    ready[follower] = end
                awaited[follower] -= 1
                if not awaited[follower]:
                    heappush(events, (ready[follower] + delays[works[follower].engine], follower))
        self.starts += starts
        self.ends += ends
        self.now = max(ends, default=self.now)
        self._first, self._followers, self._awaited = len(self.works), [], []
