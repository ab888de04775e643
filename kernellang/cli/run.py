"""`kernellang run`: an unchanged NKI script."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import kernellang as kl
from kernellang.cli.flags import SetFlag, TargetFlag, overrides
from kernellang.interop.neuron_profile_stand_in import install_neuron_profile_stand_in
from kernellang.interop.torch_stand_ins import install_torch_stand_ins
from kernellang.targets.options import follow_release
from kernellang.targets.selection import in_every_thread


def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script that imports nki.")],
    target: TargetFlag = None,
    settings: SetFlag = None,
    nki: Annotated[
        str | None, typer.Option("--nki", metavar="RELEASE", help="Refuse what this release of NKI refuses, as 0.7.")
    ] = None,
) -> None:
    """Run an NKI script on kernellang. Arguments that are not listed here, or follow --, go to the script."""
    # With neither flag, the script may still choose its target through NKI's environment variable.
    chosen = kl.target(target, **overrides(settings)) if target or settings else None
    if target:
        os.environ["KERNELLANG_TARGET"] = target  # for the processes that the script starts
    if nki is not None:
        follow_release(nki, "--nki")
    kl.install_as_nki()
    install_neuron_profile_stand_in()
    install_torch_stand_ins()
    sys.argv = [str(script), *context.args]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with in_every_thread(chosen) if chosen else contextlib.nullcontext():
            runpy.run_path(str(script), run_name="__main__")
    except kl.KernelError:
        raise
    except Exception as error:
        if type(error).__module__ == "torch._dynamo.exc":
            _raise_finding_behind(error)
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        raise typer.Exit(1) from None


def _raise_finding_behind(error: BaseException | None) -> None:
    """`torch.compile` reports a kernel's error as one of its own, with the diagnosis quoted on one line."""
    while error is not None:
        if isinstance(error, kl.KernelError):
            raise error from None
        error = error.__context__
