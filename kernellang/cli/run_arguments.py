"""Divides the arguments of `kernellang run` between the command and a script, which may have a `--profile` too."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from kernellang.recording.whole_run import names_a_view

_WITH_A_VALUE = ("--target", "--set", "--nki", "--check")
_COMMON_NAMES = ("--profile", "--check", "--nan", "--eager")
_THE_SCRIPTS = "\0"  # which no real argument can hold


class RunCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _divided(args))


def for_script(extra: list[str]) -> list[str]:
    return [word.removeprefix(_THE_SCRIPTS) for word in extra]


def _divided(args: list[str]) -> list[str]:
    """Gives a bare `--profile` an empty value, and hides the script's own flags from the parser."""
    words, result, script = list(args), [], None
    while words and words[0] != "--":
        word = words.pop(0)
        flag, following = word.partition("=")[0], words[0] if words and not words[0].startswith("-") else None
        if script is not None and flag in _COMMON_NAMES and _is_named_in(script, flag):
            print(f"kernellang: {flag} goes to {script}, which names it; kernellang's own goes first", file=sys.stderr)
            result.append(_THE_SCRIPTS + word)
        elif word == "--profile":
            is_file = following is not None and names_a_view(following)
            if script is not None and following is not None and not is_file:
                advice = "put the script's own flags after --, and kernellang's before the script"
                raise typer.BadParameter(f"{following!r} is no file for a profile: {advice}", param_hint=word)
            result.append(f"{word}={words.pop(0) if is_file else ''}")
        elif word == "--check" and script is not None and "=" not in (following or ""):
            result.append(_THE_SCRIPTS + word)
        elif word in _WITH_A_VALUE and words:
            result += [word, words.pop(0)]
        else:
            result.append(word)
            script = word if script is None and not word.startswith("-") else script
    return result + words


def _is_named_in(script: str, flag: str) -> bool:
    try:
        source = Path(script).read_bytes()
    except OSError:  # which the parser reports
        return False
    return re.search(rb"""["']%s["'=/]""" % flag.encode(), source) is not None
