"""The parts of ONNX Runtime's `SessionOptions` that do not simply carry over to a model that runs in pieces."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernellang.files import read_text, write_atomically
from kernellang.interop.run_report import RunReport

_OF_THE_WHOLE_MODEL = {"optimized_model_filepath": "", "enable_profiling": False}
_lock = threading.Lock()


def config_entry(options: Any, key: str) -> str:
    """Empty where it is not set."""
    with contextlib.suppress(RuntimeError):
        return "" if options is None else str(options.get_session_config_entry(key))
    return ""


@contextlib.contextmanager
def for_a_piece(options: Any) -> Iterator[None]:
    """A piece must write no files. Options cannot be copied whole, so the user's own are changed for a moment."""
    with _lock:
        before = {name: getattr(options, name) for name in _OF_THE_WHOLE_MODEL}
        try:
            for name, value in _OF_THE_WHOLE_MODEL.items():
                setattr(options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(options, name, value)


class ProfiledRuns:
    """The runs in pieces, as events for the file that `enable_profiling` asks for. ONNX Runtime does not see them."""

    def __init__(self, origin_ns: int) -> None:
        self._origin_ns = origin_ns
        self._events: list[dict[str, Any]] = []

    def add(self, began_ns: int, report: RunReport) -> None:
        times = {"ts": (began_ns - self._origin_ns) // 1000, "dur": (time.time_ns() - began_ns) // 1000}
        about = {
            "modelled_seconds": report.profile().seconds,
            "providers": {each.node: each.provider for each in report.placement},
        }
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": "model_run", "ph": "X", **thread, **times, "args": about})

    def append_to(self, file: str) -> None:
        write_atomically(file, json.dumps([*json.loads(read_text(Path(file))), *self._events]).encode())
