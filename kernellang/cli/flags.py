"""The flags that several commands share, and the form of their errors."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from kernellang.errors import KernelError

TargetFlag = Annotated[str | None, typer.Option("--target", help="A target's name, or a machine file.")]
SetFlag = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override one key of the machine file.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    """`--set` flags as keywords."""
    result: dict[str, Any] = {}
    for setting in settings or ():
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise typer.BadParameter(f"{setting!r} is not KEY=VALUE", param_hint="--set")
        result[key] = flag_value(text)
    return result


def flag_value(text: str) -> Any:
    """A number, true or false where it reads as one, and text otherwise."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text.strip()


@contextlib.contextmanager
def without_a_line(command_file: str) -> Iterator[None]:
    """No line of the user's Python made the request, so an error names none."""
    try:
        yield
    except KernelError as error:
        if error.file == command_file:
            error.carry(dataclasses.replace(error.finding, file=None, line=None))
        raise
