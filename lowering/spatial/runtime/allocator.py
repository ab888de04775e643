"""The device's DRAM allocator. An allocation has the same addresses in every group."""

from __future__ import annotations

import bisect
import weakref
from collections import deque

from backends.spatial.memory import PagedMemory
from kernellang.errors import Finding, KernelError
from lowering.spatial.layout.lanes import UNIT, round_up


class DramAllocation:
    """It is freed with this object."""

    def __init__(self, address: int, length: int) -> None:
        self.address, self.length = address, length


class Allocator:
    """First fit. The caller holds the device's lock; the collector, which cannot, only queues what it frees."""

    def __init__(self, dram: PagedMemory) -> None:
        self._dram = dram
        self._free = [(0, dram.size)]
        self._released: deque[tuple[int, int]] = deque()

    @property
    def used_bytes(self) -> int:
        """In each group."""
        self.collect()
        return 8 * (self._dram.size - sum(length for _, length in self._free))

    def allocate(self, length: int, name: str) -> DramAllocation:
        self.collect()
        length = round_up(length, UNIT)
        if not length:
            return DramAllocation(0, 0)
        for position, (address, available) in enumerate(self._free):
            if available >= length:
                self._free[position : position + 1] = [(address + length, available - length)] * (available > length)
                allocation = DramAllocation(address, length)
                weakref.finalize(allocation, self._released.append, (address, length))
                return allocation
        largest = max((available for _, available in self._free), default=0)
        message = (
            f"{name} needs {8 * length:,} bytes in each group's DRAM, and the largest free run has {8 * largest:,} "
            f"({self.used_bytes:,} of {8 * self._dram.size:,} are in use)"
        )
        advice = "delete device arrays and compiled programs that are no longer needed"
        raise KernelError(Finding(code="out-of-memory", message=message, help=advice))

    def collect(self) -> None:
        while self._released:
            address, length = self._released.popleft()
            for group in range(self._dram.groups):
                self._dram.discard(group, address, length)
            position = bisect.bisect(self._free, (address, 0))
            if position < len(self._free) and self._free[position][0] == address + length:
                length += self._free.pop(position)[1]
            if position and sum(self._free[position - 1]) == address:
                position -= 1
                address, before = self._free.pop(position)
                length += before
            self._free.insert(position, (address, length))
