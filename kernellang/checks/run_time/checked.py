"""The checks of a run, on any target. A program that gives them nothing to watch runs as it is.

NeuronCores      the run itself screens its values and records what steers it
jax              the run screens its values; the interpreter runs the operations that make what steers it
spatial, pim     the interpreter runs the operations that lead to either, so the emulated program is unchanged
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from kernellang.checks.rewriting import backward_slice, interpreted, without_prints
from kernellang.checks.run_time.nan_watch import NanWatch
from kernellang.checks.run_time.screening import ValueChecks
from kernellang.checks.run_time.steering import SteeringChecks
from kernellang.errors import Finding, KernelError
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.inline import inline
from kernellang.ir.program import Program
from kernellang.targets.arrays import kind_of
from kernellang.targets.machine import Exactness, Executable, Machine
from kernellang.targets.options import Options
from kernellang.targets.selection import Target

Fetch = Callable[[int], Array]
"""Gives an argument by its position, as an `Executable` takes it. Only those that a check needs are asked for."""


class RunChecks:
    """False if the program has nothing to watch. With `screens`, the caller runs `values.screened` for the alarm."""

    def __init__(self, program: Program, options: Options, exactness: Exactness, screens: bool) -> None:
        self.values = ValueChecks(program, options, exactness)
        self.steering = SteeringChecks(program, options, exactness)
        self._program, self._options, self._exactness, self._screens = program, options, exactness, screens
        self._lock = threading.Lock()
        self._events: list[Array] = []

    def __bool__(self) -> bool:
        return bool(self.values or self.steering)

    def inside(self, target: Target, program: Program) -> Executable:
        """The program, or a copy of a flat one with more prints, with the checks as part of its run on that target."""
        program = self.steering.program if program is self._program else program
        executable = target.compile(self._instrumented(program, True), self._options)

        def run(inputs: Sequence[Array]) -> Sequence[Array]:
            outputs, events = self._recorded(executable, inputs)
            alarm = bool(self.values) and outputs.pop().item()
            self._report(inputs.__getitem__, alarm, events, outputs if target.traits.is_interpreter else None)
            return outputs

        return run

    def beside(self, fetch: Fetch, alarm: bool = False) -> None:
        """Checks a run that takes place elsewhere. `alarm` is the flag that it raised, if it screens."""
        events: list[Array] = []
        if self.steering or (self.values and not self._screens):
            executable, numbers = self._shadow
            try:
                outputs, events = self._recorded(executable, [fetch(number) for number in numbers])
            except KernelError:  # a fault of an index or a loop, which the run itself reports
                return
            alarm = alarm or (bool(self.values) and not self._screens and outputs[-1].item())
        self._report(fetch, alarm, events, None)

    @functools.cached_property
    def _shadow(self) -> tuple[Executable, list[int]]:
        program = self._instrumented(without_prints(self.steering.program), not self._screens)
        sliced = backward_slice(program, program.outputs[len(self._program.outputs) :])
        numbers = {buffer: number for number, buffer in enumerate(program.arguments)}
        return interpreted(sliced, self._options, self._exactness), [numbers[buffer] for buffer in sliced.arguments]

    def _instrumented(self, program: Program, screened: bool) -> Program:
        program = self.values.screened(program) if screened and self.values else program
        return self.steering.probed(program, self._events.extend) if self.steering else program

    def _recorded(self, executable: Executable, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        with self._lock:
            try:
                return list(executable(inputs)), list(self._events)
            finally:
                self._events.clear()

    def _report(self, fetch: Fetch, alarm: bool, events: list[Array], outputs: Sequence[Array] | None) -> None:
        def inputs() -> list[Array]:
            return [fetch(number) for number in range(len(self._program.arguments))]

        findings: list[Finding] = []
        with contextlib.suppress(KernelError):  # as above
            if self.steering:
                findings += self.steering.findings(events, inputs, outputs)
            if alarm:
                findings += self.values.findings(inputs())
        for finding in findings:
            self._options.report(finding)


class CheckingMachine(Machine, Protocol):
    def compile_checked(self, program: Program, options: Options, checks: RunChecks) -> Executable:
        """As `compile`, with the checks of each run inside the executable."""


def compile_checked(target: Target, program: Program, options: Options) -> Executable:
    """As `target.compile`, with the checks of each run."""
    watches_nan, traits = options.wants(program, "nan"), target.traits
    program = inline(program) if watches_nan else target.accepted_form(program)
    checks = RunChecks(program, options, Exactness.of(target.machine), screens=traits.has_own_checks)

    def compiled(program: Program) -> Executable:
        if checks and traits.has_own_checks:
            return cast(CheckingMachine, target.machine).compile_checked(program, options, checks)
        if checks and not traits.has_device and not traits.takes_jax:
            return checks.inside(target, program)
        executable = target.compile(program, options)

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            outputs = executable(inputs)
            if not _has_tracers(inputs):
                checks.beside(lambda number: np.ascontiguousarray(inputs[number]))
            return outputs

        return run if checks else executable

    if not watches_nan:
        return compiled(program)
    watch = NanWatch(program, options)
    watched, unwatched = (functools.cache(functools.partial(compiled, each)) for each in (watch.program, program))

    def run_watched(inputs: Sequence[Any]) -> Sequence[Any]:
        if _has_tracers(inputs):
            message = "under JAX tracers the kernel runs later, so its values are not watched for: nan"
            advice = "call it once on arrays, outside jax.jit, grad and vmap"
            options.report(program.site.finding("unsupported", message, advice, severity="warning"))
            return unwatched()(inputs)
        with watch.watching():
            return watched()(inputs)

    return run_watched


def _has_tracers(inputs: Sequence[Any]) -> bool:
    return any(kind_of(array) == "tracer" for array in inputs)
