"""Data dependences: an access waits for the earlier writes of its bytes, and a write also for the reads of them.

    0: write t[:, 0:4]
    1: write t[:, 4:8]      ->      2 waits for 1; 3 waits for 0, 1 and 2
    2: read  t[:, 6]
    3: write t

Buffers of one shape share a `Geometry`, so two patterns are compared once however many tiles they are used on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from kernellang.ir import regions
from kernellang.ir.memory import ON_CHIP, View, is_whole

_FEW = 4


@dataclass(slots=True, eq=False)
class AccessPattern:
    """Some bytes, as read or as written. `conflicts` are the patterns that overlap it, where one of the two writes.

    `rows` and `columns` bound it, and the bits of `pieces` count from their starts. Patterns with the same `form`
    differ only in their columns or, in HBM, in where they lie.
    """

    rows: range
    columns: range
    pieces: list[tuple[int, int]]
    whole: bool
    form: object
    conflicts: set[AccessPattern] = field(default_factory=set)

    def boxes(self) -> Iterator[tuple[range, range]]:
        """The rows and the columns that bound each piece. One box around a slanting pattern would meet all others."""
        if len(self.pieces) == 1:
            yield self.rows, self.columns
            return
        for rows, columns in self.pieces:
            yield _moved(_span([rows]), self.rows.start), _moved(_span([columns]), self.columns.start)

    def overlaps(self, other: AccessPattern) -> bool:
        down, right = other.rows.start - self.rows.start, other.columns.start - self.columns.start
        if not (-len(other.rows) < down < len(self.rows) and -len(other.columns) < right < len(self.columns)):
            return False
        return any(
            _meet(rows, other_rows, down) and _meet(columns, other_columns, right)
            for rows, columns in self.pieces
            for other_rows, other_columns in other.pieces
        )


def _meet(bits: int, other: int, shift: int) -> bool:
    return bool(bits >> shift & other if shift > 0 else other >> -shift & bits)


def _span(sets: Iterable[int]) -> range:
    bits = 0
    for each in sets:
        bits |= each
    return range(max((bits & -bits).bit_length() - 1, 0), bits.bit_length())


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


class _Grid:
    """Finds the patterns near another. Each size, in powers of two, has cells of that size for its top left corners."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[int, int], dict[tuple[int, int], list[AccessPattern]]] = {}

    def add(self, pattern: AccessPattern) -> None:
        for rows, columns in pattern.boxes():
            tall, wide = (len(rows) - 1).bit_length(), (len(columns) - 1).bit_length()
            cells = self._sizes.setdefault((tall, wide), {})
            cells.setdefault((rows.start >> tall, columns.start >> wide), []).append(pattern)

    def near(self, pattern: AccessPattern) -> set[AccessPattern]:
        found: set[AccessPattern] = set()
        for rows, columns in pattern.boxes() if self._sizes else ():
            for (tall, wide), cells in self._sizes.items():
                down = range(rows.start + 1 - (1 << tall) >> tall, (rows.stop - 1 >> tall) + 1)
                across = range(columns.start + 1 - (1 << wide) >> wide, (columns.stop - 1 >> wide) + 1)
                for cell in cells if len(cells) <= len(down) * len(across) else itertools.product(down, across):
                    found.update(cells.get(cell, ()))
        return found


class Geometry:
    """The patterns in which buffers of one shape and item size are used, or those of all placed tiles of a memory."""

    def __init__(self) -> None:
        self._patterns: dict[Hashable, AccessPattern] = {}
        self._forms: dict[Hashable, object] = {}
        self._read, self._written = _Grid(), _Grid()

    def pattern(self, view: View, writing: bool) -> AccessPattern:
        storage, index = view.storage, view.index
        key: Hashable = (view.shape, view.strides, view.offset, view.dtype.itemsize, writing)
        if index is not None or storage.address is not None:
            key = (
                key,
                index and (index.scale, index.limit, index.values.strides),
                storage.address,
                storage.partition_bytes,
            )
        return self._patterns.get(key) or self._add(key, view, writing)

    def _add(self, key: Hashable, view: View, writing: bool) -> AccessPattern:
        region, address = regions.footprint(view, 1), view.storage.address
        (top, left), rows, columns = address or (0, 0), _span(region.values()), _span(region)
        partition = top + rows.start if view.storage.space in ON_CHIP else 0
        form = (view.shape, view.strides, view.storage.shape, partition, view.index and view.index.values.strides)
        self._patterns[key] = new = AccessPattern(
            _moved(rows, top),
            _moved(columns, left),
            [(down >> rows.start, across >> columns.start) for across, down in region.items()],
            address is None and is_whole(view),
            self._forms.setdefault(form, object()),
        )
        (self._written if writing else self._read).add(new)
        for other in self._written.near(new).union(self._read.near(new) if writing else ()):
            if new.overlaps(other):
                new.conflicts.add(other)
                other.conflicts.add(new)
        return new


Join = Callable[[list[int]], int]
"""Gives one task that stands for several, which keeps the number of dependences in proportion to the program."""


class Accesses:
    """The tasks that used one buffer. Ask what all of a task's operands wait for, and only then note the task."""

    __slots__ = ("_joined", "_readers", "_writers", "geometry")

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self._writers: dict[AccessPattern, int] = {}
        self._readers: dict[AccessPattern, list[int]] = {}
        self._joined: dict[AccessPattern, int] = {}

    def before_read(self, pattern: AccessPattern, join: Join) -> Iterable[int]:
        writers = self._writers
        if len(writers) <= _FEW and pattern.conflicts.issuperset(writers):
            return writers.values()
        if pattern not in self._joined:
            tasks = [writers[other] for other in writers.keys() & pattern.conflicts]
            if len(tasks) <= _FEW:
                return tasks
            self._joined[pattern] = join(tasks)
        return [self._joined[pattern]]

    def before_write(self, pattern: AccessPattern, join: Join) -> list[int]:
        if not self._writers and not self._readers:
            return []
        tasks = [self._writers[other] for other in self._writers.keys() & pattern.conflicts]
        for other in self._readers.keys() & pattern.conflicts:
            readers = self._readers[other]
            if len(readers) > _FEW:
                readers[:] = [join(readers)]
            tasks += readers
        return tasks

    def note_read(self, pattern: AccessPattern, task: int) -> None:
        self._readers.setdefault(pattern, []).append(task)

    def note_write(self, pattern: AccessPattern, task: int) -> None:
        if pattern.whole:
            self._writers.clear()
            self._readers.clear()
        self._joined.clear()
        self._writers[pattern] = task

    def writers(self) -> list[int]:
        return list(self._writers.values())

    def users(self) -> list[int]:
        """Tasks after which nothing uses the buffer."""
        writers, tasks = [*self._writers.values()], []
        for readers in self._readers.values():
            tasks += readers
        return tasks if tasks and len(writers) == 1 and writers[0] <= max(tasks) else tasks + writers
