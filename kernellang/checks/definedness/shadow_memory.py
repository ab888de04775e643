"""Shadow memory: which bytes of each buffer are undefined (garbage), and which stores put garbage in HBM.

A buffer's shadow is a region for each label: `UNWRITTEN`, or the read through which never-written data came in. A
view's part of it is a mask. Equal shadows and equal masks are one object, and every step from one to the other is
remembered, so the thousandth ragged tile of a loop costs a few look-ups.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernellang.ir import regions
from kernellang.ir.analysis.footprints import Array, ViewFrame, ViewKey, collapsed, cover, geometry
from kernellang.ir.memory import HBM, Buffer, View, is_whole
from kernellang.ir.ops import Op
from kernellang.ir.regions import EMPTY, Region

UNWRITTEN = (1 << 31) - 1
# Longer rows, and HBM, seldom come back to the same shadow, and remembering theirs would only fill memory.
_LONGEST_REMEMBERED_ROW = 8192

Parts = dict[int, Region]


@dataclass(slots=True, eq=False)
class ShadowMask:
    """`labels` broadcasts to a view's shape and one more axis, the bytes of an element. 0 is good data."""

    labels: Array
    has_unwritten: bool


@dataclass(slots=True, eq=False)
class _TileShadow:
    parts: Parts


@dataclass(slots=True, eq=False)
class _Ledger:
    """A large buffer's shadow. Good writes wait in `deferred` until a read that is not among `known_good`."""

    parts: Parts
    deferred: list[View] = field(default_factory=list)
    known_good: set[ViewKey] = field(default_factory=set)


class CallStores(NamedTuple):
    """The stores of garbage that a call made, within `written`. Here they count `shift` bytes further on."""

    stores: list[Op | CallStores]
    written: Region
    shift: int


class Stray(NamedTuple):
    """Garbage that a scatter put somewhere in `reach`."""

    scatter: Op
    label: int
    reach: Region


class ShadowMemory:
    """`good` holds the buffers that have no garbage at all. The views given to it have no run-time index.

    `stores` put garbage in HBM, in order. `strays` has each buffer's last stray, until a write may have replaced it.
    """

    def __init__(self, given: list[Buffer]) -> None:
        self.good = set(given)
        self.stores: dict[Buffer, list[Op | CallStores]] = {}
        self.strays: dict[Buffer, Stray] = {}
        self._held: dict[Buffer, _TileShadow | _Ledger] = {}
        self._masks: dict[Hashable, ShadowMask] = {}
        self._shadows: dict[Hashable, _TileShadow] = {}
        self._fresh: dict[Hashable, _TileShadow] = {}
        self._reads: dict[Hashable, ShadowMask | None] = {}
        self._writes: dict[Hashable, _TileShadow] = {}
        self._placed: dict[Hashable, Parts] = {}

    def mask(self, labels: Array) -> ShadowMask | None:
        """The one mask for these labels, with size 1 on every axis along which they do not vary."""
        if not labels.any():
            return None
        labels = collapsed(labels)
        key = (labels.shape, labels.astype(np.int32, copy=False).tobytes())
        if key not in self._masks:
            self._masks[key] = ShadowMask(np.ndarray(labels.shape, np.int32, key[1]), labels.max() == UNWRITTEN)
        return self._masks[key]

    def read(self, view: View) -> ShadowMask | None:
        storage = view.storage
        if storage in self.good:
            return None
        held = self._held.get(storage) or self._start(storage)
        if type(held) is _TileShadow:
            key = (held, view.shape, view.strides, view.offset, view.dtype.itemsize)
            try:
                return self._reads[key]
            except KeyError:
                return self._reads.setdefault(key, self._extract(held.parts, view))
        assert type(held) is _Ledger
        place = geometry(view)
        if place in held.known_good:
            return None
        mask = self._extract(self.parts(storage), view)
        if mask is None:
            held.known_good.add(place)
        return mask

    def write(self, view: View, mask: ShadowMask | None) -> None:
        storage = view.storage
        if mask is None and (storage in self.good or is_whole(view)):
            self.good.add(storage)
            return
        if storage in self.good:
            self.replace(storage, {})
            self.good.remove(storage)
        held = self._held.get(storage) or self._start(storage)
        if type(held) is _TileShadow:
            key = (held, mask, view.shape, view.strides, view.offset, view.dtype.itemsize)
            after = self._writes.get(key)
            if after is None:
                after = self._writes[key] = self._shadow(storage, self._insert(held.parts, view, mask))
            self._held[storage] = after
            if not after.parts:
                self.good.add(storage)
        elif mask is not None:
            self.replace(storage, self._insert(self.parts(storage), view, mask))
        elif type(held) is _Ledger:
            held.deferred.append(view)
            held.known_good.add(geometry(view))

    def parts(self, buffer: Buffer) -> Parts:
        if buffer in self.good:
            return {}
        held = self._held.get(buffer) or self._start(buffer)
        if type(held) is _Ledger and held.deferred:
            held.parts = _without(held.parts, cover(held.deferred))
            held.deferred = []
        if not held.parts:
            self.good.add(buffer)
        return held.parts

    def replace(self, buffer: Buffer, parts: Parts) -> None:
        self._held[buffer] = self._shadow(buffer, parts) if _is_remembered(buffer) else _Ledger(parts)
        if parts:
            self.good.discard(buffer)
        else:
            self.good.add(buffer)

    def overwrite(self, buffer: Buffer, region: Region, garbage: Parts) -> None:
        """Makes the region good, except for `garbage`."""
        self.drop_stray(buffer, region)
        if garbage or buffer not in self.good:
            self.replace(buffer, _with(_without(self.parts(buffer), region), garbage))

    def drop_stray(self, buffer: Buffer, written: Region) -> None:
        if buffer in self.strays and regions.intersect(self.strays[buffer].reach, written):
            del self.strays[buffer]

    def free(self, buffer: Buffer) -> None:
        self.good.discard(buffer)
        for table in (self._held, self.stores, self.strays):
            table.pop(buffer, None)

    def last_store(self, buffer: Buffer, region: Region) -> Op:
        """The last operation that stored garbage in the region."""
        width = regions.row_bytes(buffer)

        def meeting(stores: list[Op | CallStores], region: Region) -> Iterator[Op]:
            for store in reversed(stores):
                if isinstance(store, Op):
                    if regions.intersect(regions.footprint(store.writes()[0], 1), region):
                        yield store
                elif inside := regions.intersect(regions.moved(region, -store.shift, width), store.written):
                    yield from meeting(store.stores, inside)

        return next(meeting(self.stores[buffer], region))

    def _start(self, buffer: Buffer) -> _TileShadow | _Ledger:
        if buffer.data is not None or not buffer.size:
            self.good.add(buffer)
            return _Ledger({})
        kind = (buffer.shape, buffer.dtype.itemsize, id(buffer.space))  # an enum's own hash is slow
        held: _TileShadow | _Ledger | None = self._fresh.get(kind)
        if held is None:
            parts = {UNWRITTEN: regions.everything(buffer, 1)}
            held = (
                self._fresh.setdefault(kind, self._shadow(buffer, parts)) if _is_remembered(buffer) else _Ledger(parts)
            )
        self._held[buffer] = held
        return held

    def _shadow(self, buffer: Buffer, parts: Parts) -> _TileShadow:
        return self._shadows.setdefault((regions.row_bytes(buffer), frozen(parts)), _TileShadow(parts))

    def _extract(self, parts: Parts, view: View) -> ShadowMask | None:
        touched = regions.footprint(view, 1) if parts else EMPTY
        inside = within(parts, touched)
        if not inside:
            return None
        for label, region in inside.items():
            if region == touched:
                return self.mask(np.full((1,) * (len(view.shape) + 1), label))
        frame = ViewFrame(view, touched)
        inside = {label: frame.inward(region) for label, region in inside.items()}
        key = (frame.key, frozen(inside))
        if key not in self._reads:
            layers = (frame.flags(region) * np.int32(label) for label, region in inside.items())
            self._reads[key] = self.mask(functools.reduce(np.maximum, layers))
        return self._reads[key]

    def _insert(self, parts: Parts, view: View, mask: ShadowMask | None) -> Parts:
        touched = regions.footprint(view, 1)
        parts = _without(parts, touched)
        if mask is None:
            return parts
        if mask.labels.size == 1:
            added = {mask.labels.item(): touched}
        else:
            frame = ViewFrame(view, touched)
            key = (frame.key, mask)
            if key not in self._placed:
                labels = _distinct(mask.labels)
                self._placed[key] = {label: frame.region(mask.labels == label) for label in labels}
            added = {label: frame.outward(region) for label, region in self._placed[key].items()}
        return _with(parts, added)


def _is_remembered(buffer: Buffer) -> bool:
    return buffer.space not in HBM and buffer.data is None and regions.row_bytes(buffer) <= _LONGEST_REMEMBERED_ROW


def _distinct(labels: Array) -> Iterator[int]:
    """There are few, so this is faster than sorting."""
    while label := int(labels.max()):
        yield label
        labels = labels * (labels != label)


def frozen(parts: Parts) -> Hashable:
    return frozenset((label, frozenset(region.items())) for label, region in parts.items())


def within(parts: Parts, bounds: Region) -> Parts:
    return {label: inside for label, region in parts.items() if (inside := regions.intersect(region, bounds))}


def _with(parts: Parts, added: Parts) -> Parts:
    return parts | {label: regions.union(parts.get(label, EMPTY), region) for label, region in added.items()}


def _without(parts: Parts, removed: Region) -> Parts:
    return {label: left for label, region in parts.items() if (left := regions.subtract(region, removed))}
