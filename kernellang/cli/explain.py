"""`kernellang explain`: what an error code means, with a script that raises it and the same script mended."""

from __future__ import annotations

import json
import textwrap
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from kernellang.cli.flags import JsonFlag
from kernellang.codes import CODES
from kernellang.profiling.units import aligned
from kernellang.targets.options import require_code

_EXAMPLES = Path(__file__).with_name("examples.toml")
_WIDTH = 100


def explain(
    code: Annotated[str | None, typer.Argument(help="An error code, such as race. Leave it out to list them.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Explain an error code with a wrong and a right example."""
    if code is None:
        listed = [{"code": each, "summary": summary} for each, summary in CODES.items()]
        typer.echo(json.dumps(listed, indent=2) if as_json else "\n".join(aligned(list(CODES.items()))))
        return
    entry = _entry(code)
    if as_json:
        typer.echo(json.dumps(entry, indent=2))
        return
    typer.echo(textwrap.fill(f"{code}: {entry['summary']}", _WIDTH) + "\n")
    typer.echo(textwrap.fill(entry["explanation"], _WIDTH))
    for version in (each for each in ("wrong", "right") if each in entry):
        typer.echo(f"\n{version.capitalize()}:\n\n{textwrap.indent(entry[version], '    ').rstrip()}")


def _entry(code: str) -> dict[str, str]:
    require_code(code)
    examples = tomllib.loads(_EXAMPLES.read_text(encoding="utf-8"))
    lines = examples[code]["example"].splitlines()

    def script(left_out: str) -> str:
        return "".join([examples["preamble"], *(f"{line[1:]}\n" for line in lines if not line.startswith(left_out))])

    return {
        "code": code,
        "summary": CODES[code],
        "explanation": " ".join(examples[code]["explanation"].split()),
        **({"wrong": script("+")} if script("+") != script("-") else {}),
        "right": script("-"),
    }
