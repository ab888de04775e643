"""The rows that a sweep has finished, kept beside its output so that it can go on after an interruption."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernellang.frontends.sources import is_module, is_onnx
from kernellang.runtime.compiled import constant_text
from kernellang.runtime.files import write_atomically
from kernellang.tracing.guards import Guards
from kernellang.tracing.trees import named_arrays
from kernellang.tuning.job import Job


def fingerprint(job: Job, points: Sequence[Mapping[str, Any]]) -> str:
    """Equal in any process for the same source, with all that it can read, arguments, grid, machines and release."""
    source = job.source
    if isinstance(source, str) and Path(source).is_file():
        source = Path(source).read_bytes()
    elif is_onnx(source):
        source = source.SerializeToString() if hasattr(source, "SerializeToString") else str(source).encode()
    elif is_module(source):
        source = [source, repr(source)]
    given = [job.args, job.kwargs, list(points)]
    plain = [importlib.metadata.version("kernellang"), job.machines, job.options, given]
    digest = hashlib.sha256(constant_text(plain).encode())
    digest.update(repr([(path, each.shape, each.dtype) for path, each in named_arrays(given, "").items()]).encode())
    if isinstance(source, bytes):
        digest.update(source)
    digest.update("\n".join(Guards([source, given], ()).facts(constant_text)).encode())
    return digest.hexdigest()


class Journal:
    """A line of JSON for the fingerprint, and one for each row. Without a path, it keeps nothing."""

    def __init__(self, out: Path | None, stamp: str) -> None:
        self.rows: dict[int, dict[str, Any]] = {}
        self.was_stale = False
        self._path = out and out.with_name(f"{out.name}.resume")
        if self._path is None:
            return
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        self.was_stale = bool(lines) and lines[0] != stamp.encode()
        for line in [] if self.was_stale else lines[1:]:
            with contextlib.suppress(ValueError, TypeError):  # the last line may have been cut short
                number, row = json.loads(line)
                self.rows[int(number)] = dict(row)
        write_atomically(self._path, f"{stamp}\n".encode(), *(_line(*pair) for pair in self.rows.items()))

    def add(self, number: int, row: dict[str, Any]) -> None:
        self.rows[number] = row
        if self._path is not None:
            with self._path.open("ab") as file:
                file.write(_line(number, row))

    def discard(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)


def _line(number: int, row: Mapping[str, Any]) -> bytes:
    return json.dumps([number, row]).encode() + b"\n"
