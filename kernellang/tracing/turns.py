"""Threads that take turns, for the cores and the ranks of eager mode."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Traced = TypeVar("Traced")


class _Abandoned(BaseException):
    """Ends the thread of a core or a rank after another has failed."""


class Turns:
    """Threads of which one runs at a time. Number 0 runs in the caller's thread."""

    def __init__(self, count: int) -> None:
        self.unfinished = list(range(count))
        self._turn = 0
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def run(self, work: Callable[[int], Traced], pass_on: Callable[[], None]) -> list[Traced]:
        """`work(number)` for each. `pass_on` gives the turn to another when one has finished."""
        results: list[Any] = [None] * len(self.unfinished)

        def take_part(number: int) -> None:
            try:
                self.wait_for(number)
                results[number] = work(number)
                self.unfinished.remove(number)
                pass_on()
            except BaseException as failure:
                with self._changed:
                    self._failure = self._failure or failure
                    self._changed.notify_all()

        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(take_part, number), daemon=True)
            for number in self.unfinished[1:]
        ]
        for thread in threads:
            thread.start()
        contextvars.copy_context().run(take_part, 0)
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure
        return results

    def give(self, number: int) -> None:
        with self._changed:
            self._turn = number
            self._changed.notify_all()

    def wait_for(self, number: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == number or self._failure is not None)
        if self._failure is not None:
            raise _Abandoned
