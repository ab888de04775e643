"""A device with the run-time checks around its programs. Its instructions and their modelled time stay the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang.checks.run_time.checked import RunChecks
from kernellang.checks.run_time.nan_watch import NanWatch
from kernellang.collector import collector_paused
from kernellang.ir.dtypes import DType
from kernellang.ir.program import Program
from kernellang.targets.arrays import Array
from kernellang.targets.device import Device, DeviceProgram, Hint, Resident, Section
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options
from kernellang.targets.selection import Target


@dataclass(frozen=True)
class CheckedDevice:
    target: Target
    device: Device

    def put(self, array: Array, dtype: DType, name: str) -> Resident:
        return self.device.put(array, dtype, name)

    def build(self, program: Program, options: Options, hints: Sequence[Hint]) -> DeviceProgram:
        program = self.target.accepted_form(program)
        return _CheckedProgram(self, self.device.build(program, options, hints), program, options, hints)

    def load(self, program: Program, sections: Mapping[str, Section], options: Options) -> DeviceProgram:
        program = self.target.accepted_form(program)
        return _CheckedProgram(self, self.device.load(program, sections, options), program, options, ())


class _CheckedProgram:
    def __init__(
        self, owner: CheckedDevice, built: DeviceProgram, program: Program, options: Options, hints: Sequence[Hint]
    ) -> None:
        self._owner, self._built, self._program, self._options, self._hints = owner, built, program, options, hints
        self.sections, self.stages, self.placement = built.sections, built.stages, built.placement
        self.profile = built.profile

    @functools.cached_property
    def _checks(self) -> RunChecks:
        """Made for the first run, since a profile has no use for them."""
        with collector_paused():
            return RunChecks(self._program, self._options, Exactness.of(self._owner.target.machine), screens=False)

    @functools.cached_property
    def _run(self) -> Callable[[Sequence[Any], Collection[int]], Sequence[Resident]]:
        """The `nan` check wants the device's own values, so it runs a second program that prints them."""
        if not self._options.wants(self._program, "nan"):
            return self._built.run
        watch = NanWatch(self._program, self._options)
        printing = self._owner.device.build(watch.program, self._options, self._hints)

        def run(inputs: Sequence[Any], donated: Collection[int]) -> Sequence[Resident]:
            with watch.watching():
                return printing.run(inputs, donated)

        return run

    def run(self, inputs: Sequence[Any], donated: Collection[int]) -> Sequence[Resident]:
        """The checks come first, since the run may overwrite what they read."""

        @functools.cache
        def fetch(number: int) -> Array:
            given = inputs[number]
            host: Array = given if isinstance(given, np.ndarray) else given.read()
            return host.reshape(self._program.arguments[number].shape)

        if self._checks:
            self._checks.beside(fetch)
        return self._run(inputs, donated)
