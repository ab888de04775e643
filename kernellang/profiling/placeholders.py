"""The text files that are written where a script asks AWS's tools for a NEFF or a trace. Each says what it is."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from kernellang.callsite import refuse
from kernellang.files import PathLike, as_path, write_atomically, writing

_HEADING = "This is no NEFF or NTFF file. It is a profile from kernellang's timing model, and nothing was measured.\n"
_CONTENTS = re.compile(r"kernel: (.*)\ntarget: (.*)\nmodelled seconds: ([0-9.]+(?:e[-+][0-9]+)?)\n\n((?s:.*))")


class Placeholder(NamedTuple):
    """`text` is the profile as it prints."""

    kernel: str
    target: str
    seconds: float
    text: str

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """It replaces another placeholder. Any other file may be a measurement, which cannot be made again here."""
        file = as_path(path)
        with writing(path):
            is_foreign = file.is_file() and file.stat().st_size and read_placeholder(file) is None
        if is_foreign and not overwrite:
            advice = "move it away or choose another name: kernellang would replace it with a modelled profile"
            refuse("bad-file", f"{path} exists, and kernellang did not write it", advice)
        fields = f"kernel: {self.kernel}\ntarget: {self.target}\nmodelled seconds: {float(self.seconds)!r}\n"
        write_atomically(path, f"{_HEADING}{fields}\n{self.text}".encode())


def read_placeholder(path: Path) -> Placeholder | None:
    """None if the file holds anything else."""
    with path.open(encoding="utf-8", errors="replace") as file:
        found = file.read(len(_HEADING)) == _HEADING and _CONTENTS.fullmatch(file.read())
    return Placeholder(found[1], found[2], float(found[3]), found[4]) if found else None


def trace_of_run(name: PathLike, nth: int | None) -> Path:
    """AWS's tools put the number of a later run into the trace's name."""
    path = as_path(name)
    return path if nth in (None, 1) else path.with_name(f"{path.name.removesuffix('.ntff')}_exec_{nth}.ntff")
