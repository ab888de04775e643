"""`kernellang inspect`: what a binary holds."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

import kernellang as kl
from kernellang.cli.flags import JsonFlag


def inspect(
    file: Annotated[Path, typer.Argument(help="What compiled.save() wrote.")],
    stage: Annotated[str | None, typer.Option(help="Print this stage alone.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a binary's interface and each stage of its compilation."""
    compiled = kl.load(file)
    if stage is not None and stage.lower() not in compiled.stages:
        raise typer.BadParameter(f"this binary has the stages {', '.join(compiled.stages)}", param_hint="--stage")
    texts = {name: compiled.stages[name] for name in ([stage.lower()] if stage else compiled.stages)}
    if as_json:
        program = compiled.trace.program
        arguments, outputs = (
            [{"name": buffer.name, "dtype": buffer.dtype, "shape": buffer.shape} for buffer in buffers]
            for buffers in (program.arguments, program.outputs)
        )
        about = {"kernel": program.name, "target": compiled.target.name, "cores": len(program.cores)}
        placement = [dataclasses.asdict(record) for record in compiled.placement]
        print(
            json.dumps({**about, "arguments": arguments, "outputs": outputs, "placement": placement, "stages": texts})
        )
    elif stage:
        print(*texts.values())
    else:
        print(compiled, *(f"\n== {name} ==\n{text}" for name, text in texts.items()), sep="\n")
