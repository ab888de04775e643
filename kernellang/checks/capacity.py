"""`capacity`: whether the tiles that are live together fit in SBUF and in PSUM, and the tensors in HBM.

A tile is live from a write to the last read of what that wrote. Tiles of few partitions can lie above each other, so
room is counted in quadrants of the partitions times bytes (in PSUM, whole banks), and shown as bytes a partition.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernellang.errors import Finding
from kernellang.ir import regions
from kernellang.ir.analysis.footprints import cover
from kernellang.ir.analysis.liveness import LiveRange, lifetimes, live_ranges, peak_bytes
from kernellang.ir.memory import HBM, PSUM, SBUF, Buffer, Space, View
from kernellang.ir.ops import Op
from kernellang.ir.program import Program
from kernellang.targets.machine import Rules

QUADRANTS = 4
_NAMED = 4

_Rectangle = tuple[range, int, int]  # quadrants, first byte, bytes


@dataclass(frozen=True)
class Capacity:
    """SBUF or PSUM. A partition has `size` bytes, which are given out in multiples of `granule`."""

    space: Space
    size: int
    granule: int
    rules: Rules

    @property
    def room(self) -> int:
        return QUADRANTS * self.size

    def area(self, partitions: int, length: int) -> int:
        quadrants = -(-partitions * QUADRANTS // self.rules.partitions)
        return (quadrants if quadrants <= 2 else QUADRANTS) * -(-length // self.granule) * self.granule

    def rectangle(self, tile: Buffer) -> _Rectangle:
        assert tile.address is not None
        (top, left), height = tile.address, self.rules.partitions // QUADRANTS
        length = -(-tile.partition_bytes // self.granule) * self.granule
        return range(top // height, -(-(top + tile.shape[0]) // height)), left, length

    def amount(self, area: int) -> str:
        if self.space is PSUM:
            banks = area / QUADRANTS / self.granule
            return f"{banks:g} bank{'' if banks == 1 else 's'}"
        return f"{-(-area // QUADRANTS):,} bytes a partition"

    def limit(self) -> str:
        usable = self.rules.psum_banks if self.space is PSUM else self.size
        return f"{self.space.name.upper()} on {self.rules.name} has {usable:,}"


def capacities(rules: Rules) -> list[Capacity]:
    return [
        Capacity(SBUF, rules.sbuf_usable_bytes, 1, rules),
        Capacity(PSUM, rules.psum_bytes, rules.psum_bank_bytes, rules),
    ]


def find_overflows(program: Program, rules: Rules) -> list[Finding]:
    found: dict[object, Finding] = {}
    for body in program.cores:
        first, last = lifetimes(body)
        if finding := _hbm_overflow(program, rules, first):
            found["hbm"] = finding
        for memory in capacities(rules):
            peak, placed = peak_bytes(body, first, last, memory.space, memory.granule)
            if peak and peak + placed > memory.size:
                for finding in _overflows(memory, body):
                    found.setdefault((finding.file, finding.line, memory.space), finding)
    return list(found.values())


def _hbm_overflow(program: Program, rules: Rules, used: Iterable[Buffer]) -> Finding | None:
    lasting = {*program.arguments, *program.outputs}
    others = [buffer for buffer in used if buffer.space in HBM and buffer not in lasting]
    size = operator.attrgetter("nbytes")
    tensors = [*program.arguments, *program.outputs, *sorted(others, key=size)[-1:]]
    if (needed := sum(map(size, set(tensors)))) <= rules.hbm_bytes:
        return None
    largest = max(tensors, key=size)
    message = (
        f"the tensors need {needed / 2**30:,.1f} GiB, and HBM on {rules.name} has {rules.hbm_bytes >> 30}; "
        f"the largest is {largest.label}, of {largest.dtype}{list(largest.shape)}"
    )
    return largest.site.finding("capacity", message, "split the work over several launches")


def _overflows(memory: Capacity, body: Sequence[Op]) -> list[Finding]:
    ops, lives = live_ranges(body, memory.space)
    unplaced = (life.tile for life in lives if life.tile.address is None)
    oversized = {tile.site: tile for tile in unplaced if tile.partition_bytes > memory.size}
    if oversized:
        return [_oversized(memory, tile) for tile in oversized.values()]
    crowded, peak, area = _pressure(memory, lives)
    if not crowded:
        return []
    errors: dict[object, Finding] = {}
    for op in (ops[position] for position in crowded):
        if op.instruction.site not in errors and (finding := _operands_overflow(memory, op)):
            errors[op.instruction.site] = finding
    live = [life.tile for life in lives if life.first <= peak <= life.last]
    return list(errors.values()) or [_spill(memory, ops[peak], live, area)]


def _pressure(memory: Capacity, lives: list[LiveRange]) -> tuple[list[int], int, int]:
    """The positions at which the unplaced tiles do not fit beside the placed ones, and the worst with its area."""
    changes: dict[int, list[tuple[Buffer, int]]] = collections.defaultdict(list)
    for life in lives:
        changes[life.first].append((life.tile, 1))
        changes[life.last + 1].append((life.tile, -1))
    placed: collections.Counter[_Rectangle] = collections.Counter()
    crowded: list[int] = []
    unplaced = placed_at_most = peak = worst = 0
    covered: int | None = 0
    for position, following in itertools.pairwise(sorted(changes)):
        for tile, sign in changes[position]:
            if tile.address is None:
                unplaced += sign * memory.area(tile.shape[0], tile.partition_bytes)
                continue
            rectangle = memory.rectangle(tile)
            placed[rectangle] += sign
            placed_at_most += sign * len(rectangle[0]) * rectangle[2]
            covered = None
            if not placed[rectangle]:
                del placed[rectangle]
        if unplaced and unplaced + placed_at_most > memory.room:
            covered = _covered(placed) if covered is None else covered
            if unplaced + covered > memory.room:
                crowded += range(position, following)
                if unplaced + covered > worst:
                    peak, worst = position, unplaced + covered
    return crowded, peak, worst


def _covered(rectangles: Iterable[_Rectangle]) -> int:
    area = 0
    ends: dict[int, int] = collections.defaultdict(int)
    for quadrants, left, length in sorted(rectangles, key=lambda rectangle: rectangle[1]):
        for quadrant in quadrants:
            area += max(0, left + length - max(left, ends[quadrant]))
            ends[quadrant] = max(ends[quadrant], left + length)
    return area


def _oversized(memory: Capacity, tile: Buffer) -> Finding:
    needed = memory.amount(memory.area(memory.rules.partitions, tile.partition_bytes))
    message = f"{tile.label}, of {tile.dtype}{list(tile.shape)}, needs {needed}, and {memory.limit()}"
    return tile.site.finding("capacity", message, "loop over its free dimensions in smaller tiles")


def _operands_overflow(memory: Capacity, op: Op) -> Finding | None:
    """Counts only the parts that the operation touches, since the rest of a tile can be spilled."""
    views: dict[Buffer, list[View]] = {}
    for view in (*op.reads(), *op.writes()):
        if view.storage.space is memory.space and view.storage.address is None:
            views.setdefault(view.storage, []).append(view)
    if sum(tile.partition_bytes + memory.granule for tile in views) <= memory.size:
        return None
    areas = {}
    for tile, listed in views.items():
        touched = cover(listed)
        partitions = sum(rows.bit_count() for rows in touched.values())
        areas[tile] = memory.area(partitions, regions.count(touched) // partitions)
    if sum(areas.values()) <= memory.room:
        return None
    return op.instruction.site.finding(
        "capacity",
        f"the operands of {op.instruction.name} need {memory.amount(sum(areas.values()))}, and {memory.limit()}",
        "work on smaller tiles",
        *(tile.site.note(f"{tile.label} takes {memory.amount(area)}") for tile, area in areas.items()),
    )


def _spill(memory: Capacity, op: Op, live: list[Buffer], area: int) -> Finding:
    alike: dict[object, list[Buffer]] = {}
    for tile in live:
        alike.setdefault(tile.site, []).append(tile)
    areas = [
        (sum(memory.area(tile.shape[0], tile.partition_bytes) for tile in tiles), tiles) for tiles in alike.values()
    ]
    largest = sorted(areas, key=lambda entry: -entry[0])[:_NAMED]
    names = [tiles[0].label + (f" ({len(tiles)} tiles)" if len(tiles) > 1 else "") for _, tiles in largest]
    return op.instruction.site.finding(
        "capacity",
        f"the tiles that are live here on core {op.instruction.core} need {memory.amount(area)}, and {memory.limit()}, "
        f"so some would spill; the largest: {', '.join(names)}",
        "use smaller tiles, or finish with some before making the next",
        *(
            tiles[0].site.note(f"{name} takes {memory.amount(taken)}")
            for name, (taken, tiles) in zip(names, largest, strict=True)
        ),
        severity="warning",
    )
