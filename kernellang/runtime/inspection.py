"""`kl.trace`, `kl.check` and `kl.nki_releases`: looking at a kernel without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from kernellang.callsite import user_facing
from kernellang.checks.ranks import find_joint_faults, find_own_faults
from kernellang.collector import collector_paused
from kernellang.errors import Finding, KernelError
from kernellang.ir.program import Program
from kernellang.progress import long_work, report
from kernellang.releases import RELEASES
from kernellang.releases.fit import ReleaseFit
from kernellang.runtime.kernel import as_call, target_for
from kernellang.runtime.process_group import world_size
from kernellang.runtime.ranks import PerRankInputs, alike, inputs_of_ranks, require_links, said_of
from kernellang.targets import selection
from kernellang.targets.options import Options, current_options
from kernellang.tracing.call import KernelCall
from kernellang.tracing.trace import start_launch, trace_call


@user_facing
def trace(
    f: Callable[..., Any],
    *args: Any,
    target: selection.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    ranks: int | None = None,
) -> Program:
    """The IR of `f(*args, **kwargs)`; `str()` prints it with its source lines. Shapes can stand in for arrays.

    A broken operand rule raises. The checks over the whole trace do not run, so a faulty kernel can be looked at.
    Tensors that cannot fit in HBM are the exception, since their trace might not end. With `ranks`, it is the
    one program that each of that many ranks runs.
    """
    with selection.for_kernels(selection.target(target_for(f, target))) as chosen, collector_paused(), long_work():
        call, count = as_call(f, args, kwargs), _count(ranks)
        require_links(chosen, ranks or 1)
        report(f"tracing {call.name}")
        return trace_call(call, start_launch(call, chosen, current_options(), ranks=count)).program


@user_facing
def check(
    f: Callable[..., Any],
    *args: Any,
    target: selection.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    ranks: int | None = None,
    per_rank_inputs: PerRankInputs | None = None,
) -> list[Finding]:
    """Every finding about `f(*args, **kwargs)`, without running it. Shapes can stand in for arrays.

    A fault after which the trace cannot go on is the last in the list.

    ranks: that many ranks, each with these arguments or with its `(args, kwargs)` pair of `per_rank_inputs`.
    """
    is_given = ranks is not None or per_rank_inputs is not None
    inputs = inputs_of_ranks(ranks if is_given else world_size(), per_rank_inputs, args, kwargs)
    count, findings, programs = len(inputs), list[Finding](), dict[int, Program]()
    with selection.for_kernels(selection.target(target_for(f, target))) as chosen, collector_paused(), long_work():
        calls, options = [as_call(f, each.args, each.kwargs) for each in inputs], current_options()
        try:
            require_links(chosen, count if is_given else 1)
            for members in alike(calls):
                program, own = _checked(calls[members[0]], chosen, options, count)
                findings += (said_of(members, count, finding) for finding in own)
                if program is None:
                    return findings
                programs |= dict.fromkeys(members, program)
            joint = find_joint_faults(dict(sorted(programs.items())), chosen.machine.rules, options)
            findings += filter(None, map(options.judge, joint))
        except KernelError as error:
            findings.append(error.finding)
    return findings


def _count(ranks: Any) -> int:
    return world_size() if ranks is None else len(inputs_of_ranks(ranks, None))


def _checked(
    call: KernelCall, chosen: selection.Target, options: Options, ranks: int
) -> tuple[Program | None, list[Finding]]:
    findings: list[Finding] = []
    try:
        launch = start_launch(call, chosen, options, collect=True, ranks=ranks)
        findings = launch.findings
        report(f"tracing {call.name}")
        program = trace_call(call, launch).program
        report(f"checking {call.name}")
        for finding in find_own_faults(program, launch.rules, options):
            launch.record(finding)
    except KernelError as error:
        return None, [*findings, error.finding]
    return program, findings


@user_facing
def nki_releases(
    f: Callable[..., Any],
    *args: Any,
    target: selection.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    ranks: int | None = None,
) -> ReleaseFit:
    """Which releases of NKI take `f(*args, **kwargs)`, and what the others refuse. Shapes can stand in for arrays.

    The kernel is traced once for each release, and does not run. An error that all releases share is raised.
    """
    findings: dict[str, list[Finding]] = {}
    with selection.for_kernels(selection.target(target_for(f, target))) as chosen, collector_paused(), long_work():
        call, options = as_call(f, args, kwargs), current_options()
        checks = tuple((code, level) for code, level in options.checks if code != "nki-release")
        for release in RELEASES:
            launch = start_launch(
                call, chosen, options._replace(nki=release, checks=checks), collect=True, ranks=_count(ranks)
            )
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
