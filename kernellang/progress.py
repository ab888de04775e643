"""The progress bar, on a terminal or in a notebook. Any layer may `report`, which does nothing outside `long_work`.

    with long_work():
        report("tracing kernels", done, total)

A report only stores its arguments. A thread draws them once the work has lasted for `DELAY`, and removes the bar at the
end. A process shows one bar at a time, and a worker process shows none.
"""

from __future__ import annotations

import contextlib
import html
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TextIO

DELAY = 2.0
"""Seconds."""
_REDRAW = 0.1


class _Status(NamedTuple):
    """A `total` of 0 is unknown."""

    phase: str
    done: int = 0
    total: int = 0
    remark: str = ""

    @property
    def detail(self) -> str:
        return f"{self.done:,}/{self.total:,}" if self.total else self.remark


_Draw = Callable[[_Status], None]
_on_screen = threading.Lock()


class _Bar:
    """Until the first report it costs nothing."""

    def __init__(self, delay: float) -> None:
        self.status: _Status | None = None
        self._delay = delay
        self._drawing: tuple[threading.Thread, threading.Event] | None = None

    def tell(self, phase: str, done: int = 0, total: int = 0) -> None:
        is_first, self.status = self.status is None, _Status(phase, done, total)
        if is_first and (screen := _screen()) is not None and _on_screen.acquire(blocking=False):
            closed = threading.Event()
            arguments = (screen, closed, threading.get_ident())
            self._drawing = threading.Thread(target=self._draw, args=arguments, name="progress", daemon=True), closed
            self._drawing[0].start()

    def close(self) -> None:
        if self._drawing is not None:
            self._drawing[1].set()
            self._drawing[0].join()

    def _draw(self, screen: contextlib.AbstractContextManager[_Draw], closed: threading.Event, worker: int) -> None:
        try:
            if not closed.wait(self._delay) and not _is_debugged(worker):
                with screen as draw:
                    while self.status is not None:
                        draw(self.status)
                        if closed.wait(_REDRAW) or _is_debugged(worker):
                            break
        finally:
            _on_screen.release()


class _Work(NamedTuple):
    bar: _Bar
    listener: Callable[[str], None] | None


_work: ContextVar[_Work | None] = ContextVar("kernellang progress", default=None)


@contextlib.contextmanager
def long_work(listener: Callable[[str], None] | None = None, at_once: bool = False) -> Iterator[None]:
    """Work inside other work takes over that one's bar. `listener` hears the phases of this work alone."""
    outer = _work.get()
    bar = _Bar(0 if at_once else DELAY) if outer is None else outer.bar
    before, token = bar.status, _work.set(_Work(bar, listener))
    try:
        yield
    finally:
        _work.reset(token)
        bar.status = before or bar.status
        if outer is None:
            bar.close()


def report(phase: str, done: int = 0, total: int = 0) -> None:
    """What is being done and, if that has steps, how many of how many."""
    if (work := _work.get()) is not None:
        work.bar.tell(phase, done, total)
        if work.listener is not None:
            work.listener(phase)


def remark(text: str) -> None:
    """How far a phase of unknown length has come."""
    if (work := _work.get()) is not None and work.bar.status is not None:
        work.bar.status = work.bar.status._replace(remark=text)


@contextlib.contextmanager
def progress_bar(first: str) -> Iterator[Callable[..., None]]:
    """The bar of a command or a search, which shows at once. Only the function that it gives reports to it."""
    bar = _Bar(0)
    try:
        bar.tell(first)
        yield bar.tell
    finally:
        bar.close()


def _screen() -> contextlib.AbstractContextManager[_Draw] | None:
    processes, ipython = sys.modules.get("multiprocessing"), sys.modules.get("IPython")
    if processes is not None and processes.current_process().name != "MainProcess":
        return None
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _notebook()
    try:
        return _terminal(sys.stdout, sys.stderr) if sys.stderr.isatty() else None
    except (AttributeError, ValueError):  # there is no stderr, or it is closed
        return None


def _is_debugged(thread: int) -> bool:
    """Whether the thread stands at a debugger's prompt, over which the bar must not draw."""
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_globals.get("__name__") not in ("bdb", "pdb"):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def _terminal(stdout: TextIO, stderr: TextIO) -> Iterator[_Draw]:
    """What the work prints to the terminal appears above the bar. A stream that it has redirected is left alone."""
    from rich import progress
    from rich.console import Console

    console = Console(file=stderr, soft_wrap=True, markup=False, emoji=False, highlight=False)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout is stdout and stdout is sys.__stdout__ and stdout is not None and stdout.isatty(),
        redirect_stderr=sys.stderr is stderr,
        disable=not console.is_interactive,
    )

    def draw(status: _Status) -> None:
        if [(task.description, task.total or 0) for task in bar.tasks] != [(status.phase, status.total)]:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(status.phase, total=status.total or None, completed=status.done, detail=status.detail)
        bar.update(bar.task_ids[0], completed=status.done, detail=status.detail, refresh=True)

    with bar:
        yield draw


@contextlib.contextmanager
def _notebook() -> Iterator[_Draw]:
    """An output that is updated in place, which needs no widgets."""
    handle = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
    shown = None

    def draw(status: _Status) -> None:
        nonlocal shown
        if status != shown:
            shown, steps = status, f' value="{status.done}" max="{status.total}"' * bool(status.total)
            markup = f"{html.escape(status.phase)} <progress{steps}></progress> {html.escape(status.detail)}"
            handle.update({"text/plain": f"{status.phase} {status.detail}", "text/html": markup}, raw=True)

    try:
        yield draw
    finally:
        handle.update({"text/plain": "", "text/html": ""}, raw=True)
