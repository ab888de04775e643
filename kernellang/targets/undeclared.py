"""A machine of another package may leave out `traits`. Its traits are then inferred, here alone, from its members."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

from kernellang.ir.program import Program
from kernellang.targets.device import Device, DeviceProgram, Hint, Section
from kernellang.targets.machine import DeviceMachine, Machine, Traits
from kernellang.targets.options import Options


def traits_and_device(machine: Machine) -> tuple[Traits, Device | None]:
    if hasattr(machine, "traits"):
        return machine.traits, cast(DeviceMachine, machine).device if machine.traits.has_device else None
    device = getattr(machine, "device", None)
    traits = Traits(has_device=device is not None, has_timing_model=device is not None or hasattr(machine, "profile"))
    names = ("takes_jax", "products", "gains_from_edges_on_chip")
    traits = dataclasses.replace(traits, **{name: getattr(machine, name) for name in names if hasattr(machine, name)})
    return traits, None if device is None else _AdaptedDevice(device)


class _AdaptedDevice:
    def __init__(self, device: Device) -> None:
        self._device, self.put = device, device.put

    def build(self, program: Program, options: Options, hints: Sequence[Hint]) -> DeviceProgram:
        return _AdaptedProgram(self._device.build(program, options, hints))

    def load(self, program: Program, sections: Mapping[str, Section], options: Options) -> DeviceProgram:
        return _AdaptedProgram(self._device.load(program, sections, options))


class _AdaptedProgram:
    """The `profile` of such a machine's programs need not take arguments."""

    def __init__(self, built: Any) -> None:
        self.run, self.sections, self.stages, self.placement = built.run, built.sections, built.stages, built.placement
        takes_arguments = bool(inspect.signature(built.profile).parameters)
        self.profile: Any = built.profile if takes_arguments else lambda inputs, donated: built.profile()
