"""Writing a user's file."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from kernellang.callsite import refuse


def write_atomically(path: str | os.PathLike[str], *parts: bytes) -> None:
    """Whatever happens, the path holds either its old contents or all of the new."""
    final = Path(path).resolve()
    draft = final.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        try:
            with draft.open("xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as problem:
        reason = problem.strerror
    else:
        return
    refuse("bad-file", f"cannot write {path}: {reason}", "choose a path in a folder that exists and has room")
