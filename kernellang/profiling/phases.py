"""The compiler's phases, in wall time."""

from __future__ import annotations

import time
from typing import NamedTuple


class Phase(NamedTuple):
    name: str
    seconds: float


class Stopwatch:
    """Each phase lasts until another begins."""

    def __init__(self, first: str) -> None:
        self._done: list[Phase] = []
        self._name, self._since = first, time.perf_counter()

    def begin(self, name: str) -> None:
        if name != self._name:
            self._done, self._name, self._since = list(self.phases()), name, time.perf_counter()

    def phases(self) -> tuple[Phase, ...]:
        return (*self._done, Phase(self._name, time.perf_counter() - self._since))
