"""A recording of a whole process, as `kernellang run --profile` and pytest's `--kernellang-profile` ask for."""

from __future__ import annotations

import os
from pathlib import Path

from kernellang.files import as_path, checked_suffix, require_writable
from kernellang.profiling.profile import VIEWS
from kernellang.recording import scope
from kernellang.recording.recording import MOST_DETAILED, Recording


def names_a_view(word: str) -> bool:
    return word.lower().endswith(VIEWS)


def checked_file(name: str) -> Path | None:
    """Where the report will be saved, whatever folder the process is in by then. An empty name asks for no file."""
    if not name:
        return None
    checked_suffix(name, VIEWS, "a profile")
    path = as_path(os.path.expanduser(name)).absolute()
    require_writable(path)
    return path


def record_everywhere(title: str, file: Path | None) -> Recording:
    """It hears every thread until `scope.leave`, and keeps only the timelines that its file will show."""
    recording = Recording(title, MOST_DETAILED if file else 0)
    scope.enter(recording, is_everywhere=True)
    return recording
