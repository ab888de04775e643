"""The `kernellang` command. Each subcommand is a function in a file of its own."""

from __future__ import annotations

import sys

import typer

from kernellang.cli.compile import compile
from kernellang.cli.demo import demo
from kernellang.cli.emulate import emulate
from kernellang.cli.estimate import estimate
from kernellang.cli.explain import explain
from kernellang.cli.generate import generate
from kernellang.cli.inspect import inspect
from kernellang.cli.run import run
from kernellang.cli.sweep import sweep
from kernellang.errors import KernelError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """Run and check tile kernels and models with no hardware."""


app.command()(demo)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(run)
app.command()(compile)
app.command()(inspect)
app.command()(emulate)
app.command()(generate)
app.command()(estimate)
app.command()(sweep)
app.command()(explain)


def main() -> None:
    try:
        app()
    except KernelError as error:
        sys.exit(str(error))
