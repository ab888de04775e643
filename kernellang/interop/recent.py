"""A cache of what the latest few calls needed, however much that was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class RecentCache(Generic[Item]):
    """A round that finds all that it needs does not count, so alternating between a few shapes never drops one."""

    def __init__(self, rounds: int) -> None:
        self._rounds, self._round, self._grew = rounds, 0, False
        self._items: dict[Hashable, tuple[int, Item]] = {}
        self._lock = threading.Lock()

    def begin_round(self) -> None:
        with self._lock:
            if self._grew:
                self._round, self._grew = self._round + 1, False
                self._items = {key: pair for key, pair in self._items.items() if pair[0] >= self._round - self._rounds}

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        with self._lock:
            is_new = key not in self._items
            item = make() if is_new else self._items[key][1]
            self._items[key], self._grew = (self._round, item), self._grew or is_new
            return item
