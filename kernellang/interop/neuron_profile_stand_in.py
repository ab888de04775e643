"""Answers a script's calls of `neuron-profile` with the modelled profile that `nki.benchmark` saved for it.

No command of that name is installed. In the script's own process, such a call is redirected to this module.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from kernellang.errors import Finding, KernelError
from kernellang.profiling.placeholders import Placeholder, read_placeholder, trace_of_run

_TOOL = "neuron-profile"
_COMMAND = [sys.executable, "-m", "kernellang.interop.neuron_profile_stand_in"]
# Quoted text is matched first, so that a command is not sought inside it.
_IN_SHELL = re.compile(rf"""'[^']*'|"(?:\\.|[^"\\])*"|((?:^|[;&|(\n])\s*)((?:[\w./-]*/)?{_TOOL})(?=\s|$)""")
_FORMATS = (None, "summary-text", "summary-json")


def _is_missing_tool(word: Any) -> bool:
    """The real tool wins wherever it is installed."""
    if not isinstance(word, str | bytes | os.PathLike):
        return False
    return os.path.basename(name := os.fsdecode(word)) == _TOOL and shutil.which(name) is None


def _redirected(command: Any, in_shell: bool) -> Any:
    if isinstance(command, list | tuple):
        return [*_COMMAND, *command[1:]] if command and not in_shell and _is_missing_tool(command[0]) else command
    if in_shell and isinstance(command, str):
        return _IN_SHELL.sub(
            lambda found: found[1] + shlex.join(_COMMAND) if _is_missing_tool(found[2]) else found[0], command
        )
    return command


def install_neuron_profile_stand_in() -> None:
    """From now on, in this process, `subprocess` and `os.system` run this module in place of a missing tool."""
    start, system = subprocess.Popen.__init__, os.system
    if getattr(start, "redirects", None) == _TOOL:
        return

    @functools.wraps(start)
    def redirecting(self: Any, args: Any, *more: Any, **options: Any) -> None:
        start(self, _redirected(args, options.get("shell", False)), *more, **options)

    vars(redirecting)["redirects"] = _TOOL
    subprocess.Popen.__init__ = redirecting  # type: ignore[method-assign]
    os.system = functools.wraps(system)(lambda command: system(_redirected(command, True)))


def _refuse(code: str, message: str, advice: str) -> NoReturn:
    raise KernelError(Finding(code=code, message=f"in place of {_TOOL}, kernellang {message}", help=advice))


def _read(name: str) -> Placeholder:
    advice = "name a file that save_neff_name= of nki.benchmark, nki.baremetal or nki.profile has written"
    try:
        saved = read_placeholder(Path(name))
    except OSError as problem:
        _refuse("bad-file", f"cannot read {name}: {problem.strerror}", advice)
    if saved is None:
        _refuse("bad-file", f"reads only its own profiles, and {name} is none", advice)
    return saved


def answer(words: Sequence[str]) -> None:
    """`capture` copies the profile to the trace's name, and `view` prints it. Other flags change nothing."""
    parser = argparse.ArgumentParser(f"kernellang, in place of {_TOOL}", allow_abbrev=False)
    parser.add_argument("action", nargs="?")
    parser.add_argument("-n", "--neff", "--neff-path")
    parser.add_argument("-s", "--session-file")
    parser.add_argument("--profile-nth-exec", type=int)
    parser.add_argument("--output-format")
    given = parser.parse_known_args(words)[0]
    if given.action not in ("capture", "view") or not given.neff or given.output_format not in _FORMATS:
        advice = "it takes capture and view, with -n FILE, and the formats summary-text and summary-json"
        _refuse("unsupported", f"cannot answer {shlex.join(words)!r}", advice)
    saved = _read(given.neff)
    notice = f"modelled time on {saved.target}, not a measurement"
    if given.action == "capture":
        saved.save(trace := trace_of_run(given.session_file or "profile.ntff", given.profile_nth_exec))
        time = f"{saved.kernel} takes {saved.seconds * 1e6:,.2f} us"
        print(f"kernellang: in place of {_TOOL}, {trace} is a text file. {time}: {notice}", file=sys.stderr)
    elif given.output_format == "summary-json":
        print(json.dumps({saved.kernel: {"total_time": saved.seconds, "source": f"kernellang: {notice}"}}))
    else:
        print(f"kernellang: {notice}\ntotal_time {saved.seconds!r}\n\n{saved.text}")


if __name__ == "__main__":
    try:
        answer(sys.argv[1:])
    except KernelError as error:
        sys.exit(str(error))
