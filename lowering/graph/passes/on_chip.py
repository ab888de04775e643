"""Keeps an edge on the chip where each core reads only what it wrote, and there is room.

    y[0:128] = copy a                 barrier
    barrier                  ->       b = copy a[:, 0:64]
    b = copy y[0:128, 0:64]

A load that spans several stored tiles becomes a copy from each.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernellang.ir.analysis.liveness import lifetimes
from kernellang.ir.memory import SBUF, Buffer, View, restrided, row_major
from kernellang.ir.ops import Copy, Loop, Op, walk
from kernellang.ir.program import Program
from kernellang.targets.machine import Rules
from kernellang.tracing.schedule import Scheduler

Integers = np.ndarray[Any, np.dtype[np.int32]]

_MOST_PIECES = 16  # of one load, beyond which the copies cost more than the load did


class _Stays(Exception):
    """Why an edge stays in DRAM."""


@dataclass
class _Uses:
    """An edge's stores and loads, each with its position on its core."""

    stores: list[tuple[int, Copy]] = field(default_factory=list)
    loads: list[tuple[int, Copy]] = field(default_factory=list)
    obstacle: str = ""


def keep_on_chip(program: Program, edges: Sequence[Buffer], rules: Rules) -> dict[Buffer, str]:
    """Changes the program, trying the edges in that order. Gives those that stay in DRAM, each with the reason."""
    keeper = _Keeper(program, set(edges), rules)
    reasons = {}
    for edge in edges:
        try:
            keeper.keep(edge)
        except _Stays as reason:
            reasons[edge] = str(reason)
    if keeper.replaced:
        program.cores = [[new for op in body for new in keeper.replaced.get(op, (op,))] for body in program.cores]
        program.schedule = Scheduler(program.cores).finish()
    return reasons


class _Keeper:
    def __init__(self, program: Program, edges: Collection[Buffer], rules: Rules) -> None:
        self.replaced: dict[Op, list[Op]] = {}
        self._rules = rules
        self._uses: dict[Buffer, _Uses] = collections.defaultdict(_Uses)
        self._last_write: dict[Buffer, int] = {}
        self._last_use: dict[Buffer, int] = {}
        self._held: list[np.ndarray[Any, Any]] = []  # bytes a partition, at each position of each core
        for body in program.cores:
            self._survey(body, edges)

    def _survey(self, body: Sequence[Op], edges: Collection[Buffer]) -> None:
        for position, outer in enumerate(body):
            for op in walk([outer]) if type(outer) is Loop else (outer,):
                written = op.writes()
                self._last_write.update((view.storage, position) for view in written)
                for view in (*written, *op.reads()):
                    if view.storage in edges:
                        self._note(self._uses[view.storage], position, op, view, op is outer)
        first, last = lifetimes(body)
        self._last_use.update(last)
        changes = np.zeros(len(body) + 1, np.int64)
        for tile, position in first.items():
            if tile.space is SBUF:
                changes[position] += tile.partition_bytes
                changes[last[tile] + 1] -= tile.partition_bytes
        self._held.append(np.cumsum(changes))

    def _note(self, uses: _Uses, position: int, op: Op, view: View, is_outermost: bool) -> None:
        if type(op) is not Copy or not is_outermost or op.src.index is not None or op.dst.index is not None:
            uses.obstacle = "it is reached by a run-time index, or in a device loop"
        elif view.storage.punned or (op.src if view is op.dst else op.dst).storage.space is not SBUF:
            uses.obstacle = "it is not moved through tiles of its own type"
        else:
            (uses.stores if view is op.dst else uses.loads).append((position, op))

    def keep(self, edge: Buffer) -> None:
        uses = self._uses[edge]
        if uses.obstacle:
            raise _Stays(uses.obstacle)
        if edge.nbytes > len(self._held) * self._rules.partitions * self._rules.sbuf_usable_bytes:
            raise _Stays("it is larger than the chip")
        stores, replaced = [op for _, op in uses.stores], dict[Op, list[Op]]()
        tiles = [self._tile(position, op, replaced) for position, op in uses.stores]
        sources = _Sources(edge, stores, tiles)
        needed = [position for position, _ in uses.stores]
        for position, load in uses.loads:
            replaced[load] = []
            for number, copy in sources.pieces(load):
                replaced[load].append(copy)
                needed[number] = max(needed[number], position)
        self._reserve(uses.stores, tiles, needed)
        self.replaced.update(replaced)

    def _tile(self, position: int, store: Copy, replaced: dict[Op, list[Op]]) -> View:
        """Where the stored elements wait: in the tile that they came from, if that keeps them as they are stored."""
        source, edge = store.src, store.dst.storage
        tile = source.storage
        is_own = tile.address is None and not tile.punned and 2 * source.size > tile.size
        if is_own and source.dtype is edge.dtype and self._last_write.get(tile, -1) < position:
            replaced[store] = []
            return source
        height = len(np.unique(_addresses(source) // (tile.size // tile.shape[0])))
        height = height if source.size % height == 0 else 1
        kept = Buffer((height, source.size // height), edge.dtype, SBUF, tile.site, tile.core, edge.name)
        kept.written = True
        view = restrided(kept.whole(), source.shape, row_major(source.shape))
        replaced[store] = [Copy(store.instruction, view, source)]
        return view

    def _reserve(self, stores: Sequence[tuple[int, Copy]], tiles: Sequence[View], needed: Sequence[int]) -> None:
        spans = []
        for (position, store), tile, end in zip(stores, tiles, needed, strict=True):
            start = self._last_use.get(tile.storage, position - 1) + 1
            spans.append((self._held[store.instruction.core][start : end + 1], tile.storage.partition_bytes))
        for held, size in spans:
            held += size
        if any(held.max(initial=0) > self._rules.sbuf_usable_bytes for held, _ in spans):
            for held, size in spans:
                held -= size
            raise _Stays("the chip has no room for it")
        for tile, end in zip(tiles, needed, strict=True):
            self._last_use[tile.storage] = max(end, self._last_use.get(tile.storage, 0))


class _Sources:
    """For each element of an edge, the store that wrote it and its address in that store's tile."""

    def __init__(self, edge: Buffer, stores: Sequence[Copy], tiles: Sequence[View]) -> None:
        self._stores, self._tiles = stores, tiles
        self._writers, self._addresses = np.full(edge.size, -1, np.int32), np.empty(edge.size, np.int32)
        for number, (store, tile) in enumerate(zip(stores, tiles, strict=True)):
            writers = _window(self._writers, store.dst)
            if writers.max() >= 0:
                raise _Stays("it is written more than once")
            writers[...] = number
            _window(self._addresses, store.dst)[...] = _addresses(tile)

    def pieces(self, load: Copy) -> Iterator[tuple[int, Copy]]:
        writers, addresses = _window(self._writers, load.src), _window(self._addresses, load.src)
        for box in _boxes(writers):
            number = int(writers[box].flat[0])
            if number < 0 or self._stores[number].instruction.core != load.instruction.core:
                raise _Stays("a core reads what another wrote")
            source = _as_view(self._tiles[number], addresses[box])
            if source is None or (writers[box] != number).any() or not _is_legal(source, load):
                raise _Stays("it is loaded in tiles that lie across those that were stored")
            shift = sum(cut.start * stride for cut, stride in zip(box, load.dst.strides, strict=True))
            yield number, Copy(load.instruction, restrided(load.dst, source.shape, load.dst.strides, shift), source)


def _window(table: Integers, view: View) -> Integers:
    size = table.itemsize
    return np.ndarray(view.shape, table.dtype, table, view.offset * size, [stride * size for stride in view.strides])


def _addresses(view: View) -> Integers:
    steps = (np.arange(size, dtype=np.int32) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    return np.asarray(sum(np.ix_(*steps), np.int32(view.offset)))


def _boxes(writers: Integers) -> list[tuple[slice, ...]]:
    """Cuts each axis where the writer changes along the edges that start at the first element."""
    cuts = []
    for axis, size in enumerate(writers.shape):
        line = writers[tuple(slice(None) if other == axis else 0 for other in range(writers.ndim))]
        cuts.append(
            [slice(*pair) for pair in itertools.pairwise([0, *(np.flatnonzero(np.diff(line)) + 1).tolist(), size])]
        )
    if np.prod(list(map(len, cuts))) > _MOST_PIECES:
        raise _Stays("it is loaded in tiles that lie across those that were stored")
    return list(itertools.product(*cuts))


def _as_view(tile: View, addresses: Integers) -> View | None:
    start = int(addresses.flat[0])
    strides = tuple(
        int(addresses[tuple(int(other == axis and size > 1) for other in range(addresses.ndim))]) - start
        for axis, size in enumerate(addresses.shape)
    )
    view = View(tile.storage, tile.dtype, addresses.shape, strides, start)
    return view if np.array_equal(_addresses(view), addresses) else None


def _is_legal(source: View, load: Copy) -> bool:
    """A DMA from SBUF takes the partitions in order, ahead of the free axes unless it transposes."""
    row = source.storage.size // source.storage.shape[0]
    axes = [(size, stride) for size, stride in zip(source.shape, source.strides, strict=True) if size > 1]
    across = [stride > 0 and stride % row == 0 for _, stride in axes]
    reaches = [stride * (size - 1) for (size, stride), crosses in zip(axes, across, strict=True) if not crosses]
    lowest, highest = (source.offset % row + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    in_order = across == sorted(across, reverse=True) or load.instruction.name == "nisa.dma_transpose"
    return lowest >= 0 and highest < row and in_order
