"""Finds writes outside an allocator's map: fill memory with a pattern, run, and compare."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from backends.spatial.emulator import Emulator, Executable, Offsets, Run
from backends.spatial.execution.bus import Array
from backends.spatial.faults import finding_at
from backends.spatial.instructions import MEMORY_NAMES
from backends.spatial.memory import LongWords, PagedMemory
from kernellang.errors import KernelError


@dataclass(frozen=True)
class Region:
    """One allocation. Addresses count words in `m`, `n`, `r` and `s`, and long words elsewhere."""

    name: str
    address: int
    length: int
    memory: Literal["dram", "pdm", "l2bm", "l1bm", "m", "n", "r", "s"] = "dram"
    group: int | None = None
    """For DRAM and PDM. None means the same addresses in every group."""
    writable: bool = True


class _Change(NamedTuple):
    memory: str
    group: int | None
    address: int


def _pattern(memory: str, group: int, address: int, length: int) -> LongWords:
    """Differs between any two places, so that a stray copy of the pattern shows too."""
    owner = list(MEMORY_NAMES).index(memory) << 8 | group + 1
    places = np.arange(address, address + length, dtype=np.uint64) + np.uint64(owner << 40)
    return places * np.uint64(0x9E3779B97F4A7C15)


def _in_groups(regions: Sequence[Region], memory: str, groups: int) -> Iterator[tuple[int, Region]]:
    for region in regions:
        if region.memory == memory:
            for group in range(groups) if region.group is None else [region.group]:
                yield group, region


def _patterned_copy(memory: PagedMemory, regions: Sequence[Region]) -> PagedMemory:
    copy = PagedMemory(memory.name, memory.groups, memory.size, functools.partial(_pattern, memory.name.lower()))
    for group, region in _in_groups(regions, memory.name.lower(), memory.groups):
        copy.write(group, region.address, memory.read(group, region.address, region.length))
    return copy


def _by_address(run: Run, memory: str) -> Array:
    """A memory on the chip as a view `[address, copies]`."""
    tree = run.tree
    if memory == "l2bm":
        return tree.l2bm.T
    return (tree.l1bm if memory == "l1bm" else tree.local[memory]).reshape(tree.chip.size(memory), -1)


def _covered(regions: Sequence[Region], start: int, length: int) -> Array:
    covered = np.zeros(length, bool)
    for region in regions:
        covered[max(region.address - start, 0) : max(region.address + region.length - start, 0)] = True
    return covered


class _Trial:
    """A run on patterned copies of the memories."""

    def __init__(self, emulator: Emulator, executable: Executable, regions: Sequence[Region], offsets: Offsets) -> None:
        self._emulator, self._regions = emulator, regions
        scratch = Emulator(emulator.chip)
        scratch.dram, scratch.pdm = _patterned_copy(emulator.dram, regions), _patterned_copy(emulator.pdm, regions)
        on_chip = sorted({region.memory for region in regions} - {"dram", "pdm"})
        if on_chip:
            executable = replace(executable, live_l2bs=list(range(emulator.chip.l2bs)))
        self.run = scratch.start(executable, offsets)
        self._guards: dict[str, tuple[Array, Array]] = {}
        for memory in on_chip:
            contents = _by_address(self.run, memory)
            here = [each for each in regions if each.memory == memory]
            free = np.flatnonzero(~_covered([each for each in here if each.writable], 0, len(contents)))
            words = _pattern(memory, 0, 0, len(contents))[free, None]
            expected = (words if memory == "l2bm" else words >> 32).astype(contents.dtype)
            expected = expected + np.arange(contents.shape[1], dtype=contents.dtype)
            # A read-only region starts as zero, like all that is allocated on the chip.
            expected[_covered(here, 0, len(contents))[free]] = 0
            contents[free] = expected
            self._guards[memory] = free, expected

    def changes(self) -> Iterator[_Change]:
        for name, memory in self.run.tree.outer.items():
            placed = list(_in_groups(self._regions, name, memory.groups))
            for group, start, page in memory.pages():
                end = start + len(page)
                near = [
                    each
                    for at, each in placed
                    if at == group and each.address < end and start < each.address + each.length
                ]
                original = getattr(self._emulator, name).read(group, start, len(page))
                expected = np.where(_covered(near, start, len(page)), original, _pattern(name, group, start, len(page)))
                stray = (page != expected) & ~_covered([each for each in near if each.writable], start, len(page))
                if stray.any():
                    yield _Change(name, group, start + int(stray.argmax()))
        for name, (free, expected) in self._guards.items():
            stray = (_by_address(self.run, name)[free] != expected).any(axis=1)
            if stray.any():
                yield _Change(name, None, int(free[stray.argmax()]))

    def watch(self, change: _Change) -> Callable[[], Array]:
        if change.group is None:
            return functools.partial(np.copy, _by_address(self.run, change.memory)[change.address])
        return functools.partial(self.run.tree.outer[change.memory].read, change.group, change.address, 1)


def _whereabouts(change: _Change, regions: Sequence[Region]) -> str:
    near = [each for each in regions if each.memory == change.memory and each.group in (None, change.group)]
    if not near:
        return "where nothing is allocated"
    nearest = min(
        near, key=lambda each: max(each.address - change.address, change.address - each.address - each.length + 1)
    )
    extent = f"{nearest.name} ({nearest.address} to {nearest.address + nearest.length - 1})"
    inside = nearest.address <= change.address < nearest.address + nearest.length
    return f"inside the read-only {extent}" if inside else f"outside every allocation; the nearest is {extent}"


def run_guarded(
    emulator: Emulator, executable: Executable, regions: Sequence[Region], offsets: Offsets | None = None
) -> list[str]:
    """`emulator.run`, which raises `overwrite` and leaves the emulator as it was if anything outside `regions` changes.

    DRAM and PDM are always guarded, and a memory on the chip if some region lies in it.
    """
    trial = _Trial(emulator, executable, regions, offsets or {})
    for _ in trial.run:
        pass
    change = next(trial.changes(), None)
    if change:
        # Runs are deterministic, so a second one that watches this address finds the instruction.
        again = _Trial(emulator, executable, regions, offsets or {})
        read = again.watch(change)
        before = read()
        site = next(site for site in again.run if not np.array_equal(read(), before))
        owner = "" if change.group is None else f" of group {change.group}"
        place = f"{MEMORY_NAMES[change.memory]} address {change.address}{owner}"
        raise KernelError(finding_at(site, "overwrite", f"{site} writes {place}, {_whereabouts(change, regions)}"))
    for name, copy in trial.run.tree.outer.items():
        for group, region in _in_groups(regions, name, copy.groups):
            getattr(emulator, name).write(group, region.address, copy.read(group, region.address, region.length))
    return trial.run.dumps
