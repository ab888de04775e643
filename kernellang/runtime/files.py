"""Reading and writing a user's files. The machines use this too, so it imports nothing of ours but the errors."""

from __future__ import annotations

import io
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kernellang.errors import Finding, KernelError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]
PICTURES = (".png", ".svg", ".pdf")


def _refuse(message: str, advice: str, code: str = "bad-file") -> NoReturn:
    raise KernelError(Finding(code=code, message=message, help=advice)) from None


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        _refuse(f"{path!r} is not a path", "give the name of a file")
    return Path(os.fsdecode(path))


def read_text(path: Path, code: str = "bad-file") -> str:
    """Whatever the line ends, and with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as problem:
        line, advice = len(problem.object[: problem.end].splitlines()), "save it as UTF-8"
        finding = Finding(code=code, message="this is not UTF-8 text", file=str(path), line=line, help=advice)
    except OSError as problem:
        finding = Finding(code=code, message=f"cannot read the file: {problem.strerror}", file=str(path))
    raise KernelError(finding)


def write_atomically(path: PathLike, *parts: bytes) -> None:
    """Whatever happens, the path holds either its old contents or all of the new. A file keeps its permissions."""
    final = Path(os.path.realpath(as_path(path)))
    draft = final.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if final.exists() and not final.is_file():  # a rename would replace a pipe or a device
            _refuse(f"cannot write {path}: it is not a regular file", "choose another path")
        try:
            with draft.open("xb") as file:
                if final.exists():
                    shutil.copymode(final, draft)
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as problem:
        _refuse(f"cannot write {path}: {problem.strerror}", "choose a path in a folder that exists and has room")


def checked_suffix(path: PathLike, allowed: Sequence[str], what: str, code: str = "bad-file") -> str:
    """The suffix that chooses the format of `what`, in lower case."""
    if (suffix := as_path(path).suffix.lower()) not in allowed:
        _refuse(f"{what} cannot be saved as {path}", f"give a name that ends in one of {', '.join(allowed)}", code)
    return suffix


def save_figure(figure: Figure, path: PathLike) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=checked_suffix(path, PICTURES, "a plot")[1:], dpi=150)
    write_atomically(path, picture.getvalue())
