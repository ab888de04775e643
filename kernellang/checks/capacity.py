"""`capacity`: whether the tiles that are live together fit in SBUF and in PSUM, and the tensors in HBM.

A tile is live from a write to the last read of what that wrote. Tiles of few partitions can lie above each other, so
room is counted in quadrants of the partitions times bytes (in PSUM, whole banks), and shown as bytes a partition.
A bound from first and last uses clears most programs, and only the others get exact live ranges.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kernellang.errors import Finding
from kernellang.ir import regions
from kernellang.ir.analysis.accesses import per_function
from kernellang.ir.analysis.footprints import cover
from kernellang.ir.analysis.liveness import (
    LiveRange,
    distinct_passes,
    function_ranges,
    lifetimes,
    live_ranges,
    local_lifetimes,
    peak_bytes,
)
from kernellang.ir.functions import Call, Function, Invocation, stored_ops
from kernellang.ir.inline import Inliner, has_calls
from kernellang.ir.memory import HBM, PSUM, SBUF, Buffer, Space, View
from kernellang.ir.ops import Op
from kernellang.ir.program import Program
from kernellang.targets.machine import Rules
from kernellang.targets.options import Options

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


def find_overflows(program: Program, rules: Rules, options: Options) -> list[Finding]:
    found: dict[object, Finding] = {}
    inliner = Inliner()
    demands = [_TileDemand(memory, inliner, options) for memory in capacities(rules)]
    for body in program.cores:
        first, last = lifetimes(body)
        finding = _hbm_overflow(program, rules, first)
        size = _largest_inner_tensor(body) if has_calls(body) else 0
        if size and _lasting_bytes(program) + size > rules.hbm_bytes:
            opened = _opened(body, HBM, inliner, functools.partial(_has_tensor_of, size))
            finding = _hbm_overflow(program, rules, lifetimes(opened)[0])
        if finding:
            found["hbm"] = finding
        for demand in demands:
            memory = demand.memory
            peak, placed = peak_bytes(body, first, last, memory.space, memory.granule)
            if peak and peak + placed > memory.size:
                for finding in demand.overflows(body):
                    found.setdefault((finding.file, finding.line, finding.levels, memory.space), finding)
    return list(found.values())


def _opened(
    body: Iterable[Op], spaces: Sequence[Space], inliner: Inliner, is_wanted: Callable[[Function], bool]
) -> list[Op]:
    """The body with calls in place of repeats, as far as those memories can tell, and the wanted functions inlined."""
    result: list[Op] = []
    for op in body:
        if not isinstance(op, Invocation):
            result.append(op)
            continue
        for call in distinct_passes(op, spaces):
            result += _opened(inliner.body(call), spaces, inliner, is_wanted) if is_wanted(op.function) else [call]
    return result


def _largest_inner_tensor(body: Iterable[Op]) -> int:
    """The bytes of the largest tensor in HBM that is local to a callee."""
    return max([_largest_tensor(op.function) for op in body if isinstance(op, Invocation)], default=0)


@per_function
def _largest_tensor(function: Function) -> int:
    own = (buffer.nbytes for buffer in local_lifetimes(function)[0] if buffer.space in HBM)
    return max([_largest_inner_tensor(function.body), *own])


def _has_tensor_of(size: int, function: Function) -> bool:
    return _largest_tensor(function) == size


def _lasting_bytes(program: Program) -> int:
    return sum(buffer.nbytes for buffer in {*program.arguments, *program.outputs})


def _hbm_overflow(program: Program, rules: Rules, used: Iterable[Buffer]) -> Finding | None:
    lasting = {*program.arguments, *program.outputs}
    others = [buffer for buffer in used if buffer.space in HBM and buffer not in lasting]
    largest = sorted(others, key=operator.attrgetter("nbytes"))[-1:]
    return hbm_overflow([*program.arguments, *program.outputs, *largest], rules)


def hbm_overflow(tensors: Sequence[Buffer], rules: Rules) -> Finding | None:
    size = operator.attrgetter("nbytes")
    if (needed := sum(map(size, set(tensors)))) <= rules.hbm_bytes:
        return None
    largest = max(tensors, key=size)
    message = (
        f"the tensors need {needed / 2**30:,.1f} GiB, and HBM on {rules.name} has {rules.hbm_bytes >> 30}; "
        f"the largest is {largest.label}, of {largest.dtype}{list(largest.shape)}"
    )
    return largest.site.finding("capacity", message, "split the work over several launches")


class _TileDemand:
    """The room that live tiles take in one memory.

    A function's peak is worked out once for each set of its tiles that are live on entry and on exit. A call is
    inlined only if it holds placed tiles, or the operation that a finding is about.
    """

    def __init__(self, memory: Capacity, inliner: Inliner, options: Options) -> None:
        self.memory = memory
        self._strictness = functools.partial(options.strictness, "capacity")
        self._strictest: dict[Function, int] = {}
        self._inliner = inliner
        self._peaks: dict[tuple[Function, frozenset[Buffer], frozenset[Buffer]], int] = {}
        self._detailed: dict[Function, bool] = {}

    def overflows(self, body: Sequence[Op]) -> list[Finding]:
        memory, body = self.memory, self._opened(body)
        while True:
            ops, lives = live_ranges(body, memory.space)
            oversized = {life.tile.site: life.tile for life in lives if self._is_oversized(life.tile)}
            if any(map(self._strictness, oversized)):
                return [_oversized(memory, tile) for tile in oversized.values()]
            lives = [life for life in lives if not self._is_oversized(life.tile)] if oversized else lives
            areas = _crowding(memory, lives, self._inside_calls(ops, lives))
            crowded = {position: rank for position in areas if (rank := self._strictness_of(ops[position]))}
            if not crowded:
                return []
            *_, peak = min((-rank, -areas[position], position) for position, rank in crowded.items())
            if type(call := ops[peak]) is not Call:
                break
            position = body.index(call)
            body[position : position + 1] = self._opened(self._inliner.body(call))
        errors: dict[object, Finding] = {}
        for op in (ops[position] for position in crowded if type(ops[position]) is not Call):
            if op.instruction.site not in errors and (finding := _operands_overflow(memory, op)):
                errors[op.instruction.site] = finding
        live = [life.tile for life in lives if life.first <= peak <= life.last]
        return list(errors.values()) or [_spill(memory, ops[peak], live, areas[peak])]

    def _strictness_of(self, op: Op) -> int:
        if not isinstance(op, Invocation):
            return self._strictness(op.instruction.site)
        if op.function not in self._strictest:
            sites = {each.instruction.site for each in stored_ops([op]) if not isinstance(each, Invocation)}
            self._strictest[op.function] = max(map(self._strictness, sites), default=0)
        return self._strictest[op.function]

    def _opened(self, body: Iterable[Op]) -> list[Op]:
        return _opened(body, (self.memory.space,), self._inliner, self._needs_detail)

    def _is_oversized(self, tile: Buffer) -> bool:
        return tile.address is None and tile.partition_bytes > self.memory.size

    def _needs_detail(self, function: Function) -> bool:
        if function not in self._detailed:
            ops, lives = function_ranges(function, self.memory.space)
            self._detailed[function] = any(
                life.tile.address is not None or self._is_oversized(life.tile) for life in lives
            ) or any(
                self._needs_detail(op.function) if type(op) is Call else _operands_overflow(self.memory, op)
                for op in ops
            )
        return self._detailed[function]

    def _area(self, tile: Buffer) -> int:
        return self.memory.area(tile.shape[0], tile.partition_bytes)

    def _inside_calls(self, ops: list[Op], lives: list[LiveRange]) -> dict[int, int]:
        """For each call's position, what its peak adds to the ranges that `lives` has there. It can be negative."""
        calls = [(position, op) for position, op in enumerate(ops) if type(op) is Call]
        by_tile: dict[Buffer, list[LiveRange]] = {}
        for life in lives if calls else ():
            by_tile.setdefault(life.tile, []).append(life)
        added: dict[int, int] = {}
        for position, call in calls:
            bound: list[tuple[Buffer, LiveRange]] = []
            for param, (tile, _) in zip(call.function.params, call.bindings, strict=True):
                if tile in by_tile and param in call.function.reach:
                    ranges = by_tile[tile]
                    start = bisect.bisect_left(ranges, position, key=operator.attrgetter("last"))
                    bound += [(param, life) for life in ranges[start : start + 2] if life.first <= position]
            entering = frozenset(param for param, life in bound if life.first < position)
            leaving = frozenset(param for param, life in bound if life.last > position)
            counted = sum(self._area(life.tile) for life in {life for _, life in bound})
            added[position] = self._peak(call.function, entering, leaving) - counted
        return added

    def _peak(self, function: Function, entering: frozenset[Buffer], leaving: frozenset[Buffer]) -> int:
        """The most that the function's locals and parameters take together."""
        key = (function, entering, leaving)
        if key not in self._peaks:
            ops, lives = function_ranges(function, self.memory.space)
            lives = [dataclasses.replace(life) for life in lives]
            first, last = ({life.tile: life for life in order} for order in (reversed(lives), lives))
            for param in entering:
                first[param].first = -1
            for param in leaving:
                last[param].last = len(ops)
            changes = [0] * (len(ops) + 2)
            for life in lives:
                changes[max(life.first, 0)] += self._area(life.tile)
                changes[life.last + 1] -= self._area(life.tile)
            added = self._inside_calls(ops, lives)
            levels = enumerate(itertools.accumulate(changes[: len(ops)]))
            self._peaks[key] = max((level + added.get(position, 0) for position, level in levels), default=0)
        return self._peaks[key]


def _crowding(memory: Capacity, lives: list[LiveRange], added: dict[int, int]) -> dict[int, int]:
    """The positions at which the unplaced tiles do not fit beside the placed ones, each with the area needed."""
    changes: dict[int, list[tuple[Buffer, int]]] = collections.defaultdict(list)
    for life in lives:
        changes[life.first].append((life.tile, 1))
        changes[life.last + 1].append((life.tile, -1))
    placed: collections.Counter[_Rectangle] = collections.Counter()
    crowded: dict[int, int] = {}
    unplaced = placed_at_most = 0
    covered: int | None = 0
    for position, following in itertools.pairwise(sorted({*changes, *added, *(each + 1 for each in added)})):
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
        needed = unplaced + added.get(position, 0)
        if needed and needed + placed_at_most > memory.room:
            covered = _covered(placed) if covered is None else covered
            if needed + covered > memory.room:
                crowded.update(dict.fromkeys(range(position, following), needed + covered))
    return crowded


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
