"""Tiles placed at overlapping addresses are the same memory. In the IR they are separate buffers, joined by copies.

    a = ndarray(..., address=(0, 0))          a = ...
    b = ndarray(..., address=(0, 0))    ->    b = copy a      # inserted: the bytes that b is about to read
    write a; read b                           ... = b

Where the two types or their alignment differ, the copy goes through views of bytes.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from kernellang.ir import ops, regions
from kernellang.ir.dtypes import uint8
from kernellang.ir.memory import Buffer, View
from kernellang.ir.regions import EMPTY, Region
from kernellang.ir.source import Site
from kernellang.tracing.builder import Builder

_READERS_KEPT = 8


@dataclass(slots=True, eq=False)
class _Tile:
    """`valid`: the bytes for which this buffer holds the memory's present contents. `lost`: its own data that was
    written over through another tile, last by `overwriter`."""

    buffer: Buffer
    top: int
    bottom: int
    left: int
    right: int
    valid: Region = field(default_factory=dict)
    own: Region = field(default_factory=dict)
    lost: Region = field(default_factory=dict)
    was_read: bool = False  # since it was last written
    overwriter: tuple[Buffer, Site] | None = None
    neighbours: dict[_Tile, None] = field(default_factory=dict)

    def overlaps(self, other: _Tile) -> bool:
        across = self.left < other.right and other.left < self.right
        return (
            across and self.top < other.bottom and other.top < self.bottom and self.buffer.space is other.buffer.space
        )

    def region_in(self, other: _Tile, region: Region) -> Region:
        return regions.shifted(region, self.top - other.top, self.left - other.left)


@dataclass(slots=True)
class _Body:
    """What was valid as a device loop began, what its body has written so far, and what it read before writing."""

    entry: dict[_Tile, Region]
    written: dict[_Tile, Region] = field(default_factory=dict)
    exposed: dict[_Tile, Region] = field(default_factory=dict)
    read_directly: set[_Tile] = field(default_factory=set)  # by an instruction, not only as the source of a copy


class PlacedTiles:
    """Follows one core's accesses to placed tiles. It forgets a tile that holds nothing, once the kernel drops it."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._tiles: dict[Buffer, _Tile] = {}
        self._live: dict[_Tile, None] = {}
        self._retired = weakref.WeakKeyDictionary[Buffer, tuple[Region, bool, tuple[Buffer, Site]]]()
        self._bodies: list[_Body] = []

    def track(self, op: ops.Op) -> None:
        """Call before the operation is appended."""
        self._open_bodies()
        for view in op.reads():
            if view.storage.address is not None:
                self._read(self._tile(view), regions.footprint(view, 1), warn=view.index is None)
        for view in op.writes():
            if view.storage.address is not None:
                tile, region = self._tile(view), regions.footprint(view, 1)
                if type(op) is ops.Copy and op.index and (view.index or op.index.skip):
                    self._read(tile, region, warn=False)  # what the write leaves alone has to be up to date
                self._write(tile, region)

    def leave_loop(self, may_not_run: bool) -> None:
        """Call at the end of the body, while it is still open."""
        body = self._open_bodies()[-1]
        # The next pass reads what this one left in memory, so bring that into the tiles through which it reads.
        for tile, region in list(body.exposed.items()):
            self._read(self._tile(tile.buffer.whole()), region, warn=tile in body.read_directly)
        self._bodies.pop()
        if may_not_run:
            with self._builder.hoisted(len(self._bodies)):
                self._fill_ahead(body)
        else:
            for tile, region in body.written.items():
                self._note_write(tile, region)

    def _fill_ahead(self, body: _Body) -> None:
        """What the body makes valid in a tile has to be right after no pass too, so it starts as the memory was."""
        for tile in self._live:
            gained = regions.subtract(tile.valid, body.entry.get(tile, EMPTY))
            for source, valid in body.entry.items() if gained else ():
                if source.overlaps(tile) and (part := regions.intersect(gained, source.region_in(tile, valid))):
                    self._note_read(source, tile.region_in(source, part))
                    self._copy(tile, source, part)
                    gained = regions.subtract(gained, part)

    def _open_bodies(self) -> list[_Body]:
        while len(self._bodies) < len(self._builder.scopes) - 1:
            self._bodies.append(_Body({tile: tile.valid for tile in self._live}))
        return self._bodies

    def _tile(self, view: View) -> _Tile:
        buffer = view.storage
        tile = self._tiles.get(buffer)
        if tile is None:
            assert buffer.address is not None
            top, left = buffer.address
            tile = self._tiles[buffer] = _Tile(buffer, top, top + buffer.shape[0], left, left + buffer.partition_bytes)
            if buffer in self._retired:
                tile.lost, tile.was_read, tile.overwriter = self._retired.pop(buffer)
        if tile not in self._live:
            left, right = tile.left, tile.right
            for other in [other for other in self._live if other.left < right and left < other.right]:
                if other.overlaps(tile):
                    tile.neighbours[other] = other.neighbours[tile] = None
            # A tile that only holds copies can fetch them again. Kept, each such reader would slow down all the later.
            readers = [other for other in tile.neighbours if not other.own]
            for other in readers[:-_READERS_KEPT]:
                other.valid = EMPTY
                self._retire(other)
            self._live[tile] = None
        return tile

    def _read(self, tile: _Tile, region: Region, warn: bool) -> None:
        self._note_read(tile, region)
        for body in self._bodies if warn else ():
            body.read_directly.add(tile)
        tile.was_read = True
        if tile.valid == region:
            return
        missing = regions.subtract(region, tile.valid)
        if not missing:
            return
        if warn and tile.overwriter and regions.intersect(missing, tile.lost):
            other, site = tile.overwriter
            self._builder.report(
                "overwritten-tile",
                f"reads {tile.buffer.label}, whose data was overwritten through {other.label}",
                "give the tiles addresses that do not overlap while both are in use",
                site.note(f"{other.label}, at address {other.address}, is written here"),
                tile.buffer.site.note(f"{tile.buffer.label} is placed at {tile.buffer.address} here"),
                severity="warning",
            )
        for neighbour in tile.neighbours:
            part = regions.intersect(missing, neighbour.region_in(tile, neighbour.valid))
            if part:
                self._note_read(neighbour, tile.region_in(neighbour, part))
                self._copy(tile, neighbour, part)
                tile.valid = regions.union(tile.valid, part)
                missing = regions.subtract(missing, part)
                if not missing:
                    return

    def _note_read(self, tile: _Tile, region: Region) -> None:
        for body in reversed(self._bodies):
            region = regions.subtract(region, body.written.get(tile, EMPTY))
            body.exposed[tile] = regions.union(body.exposed.get(tile, EMPTY), region)

    def _note_write(self, tile: _Tile, region: Region) -> None:
        for body in self._bodies[-1:]:
            body.written[tile] = regions.union(body.written.get(tile, EMPTY), region)

    def _copy(self, tile: _Tile, source: _Tile, part: Region) -> None:
        down, right = tile.top - source.top, tile.left - source.left
        for block in regions.blocks(part):
            start, length, _, distance = block[1]
            dtype = tile.buffer.dtype
            if dtype is not source.buffer.dtype or any(n % dtype.itemsize for n in (start, length, distance, right)):
                dtype = uint8
            dst = regions.block_view(tile.buffer, dtype, block)
            src = regions.block_view(source.buffer, dtype, block, down, right)
            self._builder.scope.ops.append(ops.Copy(self._builder.instruction, dst, src))
            tile.buffer.written = True

    def _write(self, tile: _Tile, region: Region) -> None:
        all_its_own = tile.valid is tile.own or not tile.valid
        tile.own = regions.union(tile.own, region)
        tile.valid = tile.own if all_its_own else regions.union(tile.valid, region)
        if tile.lost:
            # A write after a read starts a new use of the tile. What it leaves out is padding, not data that was lost.
            tile.lost = EMPTY if tile.was_read else regions.subtract(tile.lost, region)
        tile.was_read = False
        self._note_write(tile, region)
        for other in list(tile.neighbours):
            theirs = tile.region_in(other, region)
            if lost := regions.intersect(other.own, theirs):
                other.own = regions.subtract(other.own, lost)
                other.lost = regions.union(other.lost, lost)
                other.overwriter = (tile.buffer, self._builder.instruction.site)
            other.valid = regions.subtract(other.valid, theirs)
            if not other.valid:
                self._retire(other)

    def _retire(self, tile: _Tile) -> None:
        del self._live[tile]
        for other in tile.neighbours:
            del other.neighbours[tile]
        tile.neighbours.clear()
        if not self._bodies:
            del self._tiles[tile.buffer]
            if tile.overwriter:
                writer, site = tile.overwriter  # copied, or one kept tile would keep all that came after it
                self._retired[tile.buffer] = tile.lost, tile.was_read, (writer.alike(writer.site, writer.core), site)
