"""`kl.trace`, `kl.check` and `kl.nki_releases`: looking at a kernel without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from kernellang.callsite import user_facing
from kernellang.checks import find_faults
from kernellang.collector import collector_paused
from kernellang.errors import Finding, KernelError
from kernellang.ir.program import Program
from kernellang.progress import long_work, report
from kernellang.releases import RELEASES
from kernellang.releases.fit import ReleaseFit
from kernellang.runtime.kernel import as_call
from kernellang.targets import selection
from kernellang.targets.options import current_options
from kernellang.tracing.trace import start_launch, trace_call


@user_facing
def trace(
    f: Callable[..., Any],
    *args: Any,
    target: selection.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Program:
    """The IR of `f(*args, **kwargs)`; `str()` prints it with its source lines. Shapes can stand in for arrays.

    A broken operand rule raises. The checks over the whole trace do not run, so a faulty kernel can be looked at.
    Tensors that cannot fit in HBM are the exception, since their trace might not end.
    """
    with selection.for_kernels(selection.target(target)) as chosen, collector_paused(), long_work():
        call = as_call(f, args, kwargs)
        report(f"tracing {call.name}")
        return trace_call(call, start_launch(call, chosen, current_options())).program


@user_facing
def check(
    f: Callable[..., Any],
    *args: Any,
    target: selection.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> list[Finding]:
    """Every finding about `f(*args, **kwargs)`, without running it. Shapes can stand in for arrays.

    A fault after which the trace cannot go on is the last in the list.
    """
    findings: list[Finding] = []
    with selection.for_kernels(selection.target(target)) as chosen, collector_paused(), long_work():
        call, options = as_call(f, args, kwargs), current_options()
        try:
            launch = start_launch(call, chosen, options, collect=True)
            findings = launch.findings
            report(f"tracing {call.name}")
            program = trace_call(call, launch).program
            report(f"checking {call.name}")
            for finding in find_faults(program, launch.rules, options):
                launch.record(finding)
        except KernelError as error:
            findings.append(error.finding)
    return findings


@user_facing
def nki_releases(
    f: Callable[..., Any],
    *args: Any,
    target: selection.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> ReleaseFit:
    """Which releases of NKI take `f(*args, **kwargs)`, and what the others refuse. Shapes can stand in for arrays.

    The kernel is traced once for each release, and does not run. An error that all releases share is raised.
    """
    findings: dict[str, list[Finding]] = {}
    with selection.for_kernels(selection.target(target)) as chosen, collector_paused(), long_work():
        call, options = as_call(f, args, kwargs), current_options()
        checks = tuple((code, level) for code, level in options.checks if code != "nki-release")
        for release in RELEASES:
            launch = start_launch(call, chosen, options._replace(nki=release, checks=checks), collect=True)
            report(f"tracing {call.name} for NKI {release}")
            try:
                trace_call(call, launch)
            except KernelError as error:
                launch.findings.append(error.finding)
            findings[release] = [
                each for each in launch.findings if each.code == "nki-release" or each.severity == "error"
            ]
    for finding in findings[RELEASES[-1]]:
        if finding.code != "nki-release" and all(finding in others for others in findings.values()):
            raise KernelError(finding)
    return ReleaseFit(findings)
