"""The progress bar of the commands and the searches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(first: str) -> Iterator[Callable[..., None]]:
    """Gives the function to tell the phase and, if it has steps, how many of how many are done.

    The bar shows on a terminal or in a notebook, and then goes.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn("{task.completed:,}/{task.total:,}"),
        progress.TimeRemainingColumn(),
    )
    hidden = not (console.is_terminal or console.is_jupyter)
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        bar.add_task(first, total=None)

        def tell(phase: str, done: int = 0, total: int = 1) -> None:
            (task,) = bar.tasks
            steps = total if total > 1 else None
            if (phase, steps) == (task.description, task.total):
                bar.update(task.id, completed=done)
            else:
                bar.remove_task(task.id)
                bar.add_task(phase, total=steps, completed=done)

        yield tell
