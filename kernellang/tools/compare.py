"""`kl.compare`: a kernel or a model on several targets, against a reference or against each other."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Mapping
from typing import Any

from kernellang.callsite import refuse, user_facing
from kernellang.errors import KernelError
from kernellang.frontends.sources import is_module, is_onnx
from kernellang.runtime.compiled import Compiled
from kernellang.runtime.compiled_model import CompiledModel
from kernellang.runtime.targets import Target, TargetLike, Targets, as_targets
from kernellang.runtime.targets import target as find_target
from kernellang.tools import blame
from kernellang.tools.compare_model import compare_model
from kernellang.tools.comparison import Comparison, Row, name_of_reference
from kernellang.tools.judge import Judge
from kernellang.tools.outcomes import NoLaunch, Run, Subject
from kernellang.tracing.trees import named_arrays


@user_facing
def compare(
    f: Any,
    *args: Any,
    reference: Any = None,
    targets: Targets | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    target: TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Comparison:
    """Runs `f(*args, **kwargs)` on each target, on copies, and compares its results and the arguments it changes.

    `f` is what `kl.compile` takes or gives, or a function that launches kernels. `reference` is a function of the same
    arguments (for a kernel, it may leave out trailing ones and keywords), or the expected result itself. Without one,
    a model is held against its own framework, and a kernel against the JAX lowering, which tests only that the
    targets agree.
    An element is wrong if it is off by more than `atol + rtol * abs(expected)`; NaN matches only NaN.
    """
    default = f.target if isinstance(f, Compiled) else None
    chosen = [find_target(target or default)] if targets is None else as_targets(targets)
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not (isinstance(limit, numbers.Real) and limit >= 0):
            refuse("bad-option", f"{name} is {limit!r}", "give a number that is not negative, or leave it out")
    if not callable(f) and not is_onnx(f) and named_arrays(f, ""):
        advice = "pass the kernel and its arguments, as in kl.compare(kernel, x, reference=expected)"
        refuse("unsupported", "kl.compare is given a result, and takes what computes one", advice)
    runs: list[Run] | None = None
    if callable(f) and not isinstance(f, CompiledModel) and not is_module(f):
        subject = Subject(f, args, dict(kwargs or {}))
        with contextlib.suppress(NoLaunch):
            runs = [_run_on(subject, each) for each in chosen]
    if runs is None:
        return compare_model(f, args, kwargs or {}, reference, chosen, Judge({}, rtol, atol, "the model"))
    judge = Judge(subject.originals, rtol, atol)
    if reference is None:
        pairs = _pair_with_jax(subject, runs)
        against = "the JAX lowering. No reference was given, so this tests only that the targets agree"
        rows = [row for pair in pairs for row in judge.rows(*pair)]
    else:
        pairs, expected = list(itertools.combinations(runs, 2)), subject.expected(reference)
        against = name_of_reference(reference)
        rows = [row for run in runs for row in judge.rows(run, expected)]
    if not rows:
        problem = "the kernel returns no tensor and changes no argument, so there is nothing to compare"
        rows = [Row(target=run.target.name, name="result", problem=problem) for run in runs]
    suspects = [] if all(row.ok for row in rows) else [pair for pair in pairs if pair[0].replay]
    parted = next((pair for pair in suspects if any(row.mismatch for row in judge.rows(*pair))), None)
    return Comparison(
        title=f"{subject.name} against {against}",
        rows=rows,
        _find_parting=lambda: judge.parting(*parted) if parted else None,
        _parting_is_cheap=not (parted and parted[0].replay and len(blame.windows(parted[0].replay[0])) > 1),
    )


def _run_on(subject: Subject, target: Target) -> Run:
    try:
        return subject.run(target)
    except KernelError as error:
        if error.code != "too-many-cores":
            raise
        advice = f"launch with [{target.machine.max_cores}] or fewer, or compare on targets other than {target.name}"
        raise KernelError(dataclasses.replace(error.finding, help=advice)) from None


def _pair_with_jax(subject: Subject, runs: list[Run]) -> list[tuple[Run, Run]]:
    """The jax target cannot vouch for itself: if it is the only one, trn3 with enough cores stands against it."""
    lowered = {run.target.machine.precise: run for run in reversed(runs) if run.target.machine.takes_jax}
    others = [run for run in runs if not run.target.machine.takes_jax]
    if not others:
        for precise, run in lowered.items():
            cores = {"logical_cores": run.cores} if run.cores > find_target("trn3").machine.max_cores else {}
            others.append(subject.run(find_target("trn3", **cores, **_rounding(precise))))
    for precise in {run.target.machine.precise for run in others} - lowered.keys():
        lowered[precise] = subject.run(find_target("jax", **_rounding(precise)))
    return [(run, lowered[run.target.machine.precise]) for run in others]


def _rounding(precise: bool) -> dict[str, Any]:
    return {} if precise else {"precise": False}
