"""`kernellang emulate`: run a machine's own program on its emulator."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

import typer

from kernellang.cli.emulate_binary import emulate_binary
from kernellang.cli.flags import JsonFlag, SetFlag, TargetFlag, overrides
from kernellang.errors import Finding, KernelError
from kernellang.plugins import load_plugin, plugin_names
from kernellang.targets.container import is_binary
from kernellang.targets.selection import current_target

_GROUP = "kernellang.emulators"


class FileEmulator(Protocol):
    """An entry point of the group `kernellang.emulators`, which is named for its file suffix, without the dot."""

    def __call__(
        self, path: Path, target: str | None, overrides: Mapping[str, Any], lenient: bool
    ) -> tuple[list[str], dict[str, Any], list[Finding]]:
        """Returns the lines to print, the report that `--json` prints in their place, and the warnings."""


def _default_target(suffix: str) -> str | None:
    """What the environment names, if that machine runs such files."""
    named = os.environ.get("KERNELLANG_TARGET")
    return named if named and current_target().traits.assembly_suffix == suffix else None


def emulate(
    file: Annotated[Path, typer.Argument(help="MN-Core 2 assembly (.vsm), an AiM trace (.trace), or a binary.")],
    inputs: Annotated[
        Path | None, typer.Option(help="For a binary: a .npz file with an array for each argument.")
    ] = None,
    outputs: Annotated[Path | None, typer.Option(help="For a binary: the .npz file to write its results to.")] = None,
    target: TargetFlag = None,
    settings: SetFlag = None,
    as_json: JsonFlag = False,
    lenient: Annotated[
        bool, typer.Option("--lenient", help="Only warn about missing waits, which public programs often have.")
    ] = False,
) -> None:
    """Run a machine's own program or a binary. Prints its dumps or results; with --json, also cycles and energy."""
    suffix = file.suffix.lower().removeprefix(".")
    warnings: list[Finding] = []
    if suffix in plugin_names(_GROUP):
        if inputs or outputs:
            raise typer.BadParameter(f"a .{suffix} file holds its own data", param_hint="--inputs and --outputs")
        emulator: FileEmulator = load_plugin(_GROUP, suffix)
        lines, report, warnings = emulator(file, target or _default_target(suffix), overrides(settings), lenient)
    elif is_binary(file):
        lines, report = emulate_binary(file, inputs, outputs, target, overrides(settings))
    else:
        suffixes = " or ".join(f".{name}" for name in plugin_names(_GROUP))
        message = f"no emulator reads {file.name}: it is no saved binary, and its name must end in {suffixes}"
        raise KernelError(Finding(code="bad-file", message=message))
    for warning in warnings:
        typer.echo(str(warning), err=True)
    if as_json:
        listed = [{"code": each.code, "line": each.line, "message": each.message} for each in warnings]
        typer.echo(json.dumps({**report, "warnings": listed}, indent=2))
    elif lines:
        typer.echo("\n".join(lines))
