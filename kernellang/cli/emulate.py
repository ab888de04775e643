"""`kernellang emulate`: run a machine's own program on its emulator."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Protocol

import typer

from kernellang.cli.flags import JsonFlag, SetFlag, TargetFlag, overrides
from kernellang.errors import Finding, KernelError


class FileEmulator(Protocol):
    """An entry point of the group `kernellang.emulators`, which is named for its file suffix, without the dot."""

    def __call__(
        self, path: Path, target: str | None, overrides: Mapping[str, Any], lenient: bool
    ) -> tuple[list[str], dict[str, Any], list[Finding]]:
        """Returns the lines to print, the report that `--json` prints in their place, and the warnings."""


def emulate(
    file: Annotated[Path, typer.Argument(help="A program, such as MN-Core 2 assembly (.vsm).")],
    target: TargetFlag = None,
    settings: SetFlag = None,
    as_json: JsonFlag = False,
    lenient: Annotated[
        bool, typer.Option("--lenient", help="Only warn about missing waits, which public programs often have.")
    ] = False,
) -> None:
    """Run a machine's own program and print its dumps, or with --json also its steps, cycles and energy."""
    emulators = {f".{point.name}": point for point in entry_points(group="kernellang.emulators")}
    if file.suffix.lower() not in emulators:
        message = f"no emulator reads {file.name}: the name must end in {' or '.join(sorted(emulators))}"
        raise KernelError(Finding(code="bad-file", message=message))
    emulator: FileEmulator = emulators[file.suffix.lower()].load()
    lines, report, warnings = emulator(file, target, overrides(settings), lenient)
    for warning in warnings:
        typer.echo(str(warning), err=True)
    if as_json:
        listed = [{"code": each.code, "line": each.line, "message": each.message} for each in warnings]
        typer.echo(json.dumps({**report, "warnings": listed}, indent=2))
    elif lines:
        typer.echo("\n".join(lines))
