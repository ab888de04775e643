"""The device of a target that runs the IR as it is: its memory is the host's, and its binary is the IR."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from kernellang.callsite import refuse
from kernellang.checks.run_time.checked import compile_checked
from kernellang.collector import collector_paused
from kernellang.ir.dtypes import DType
from kernellang.ir.functions import Function, Invocation
from kernellang.ir.ops import Op, walk
from kernellang.ir.program import Program
from kernellang.profiling.profile import Profile
from kernellang.runtime.checked_device import CheckedDevice
from kernellang.runtime.ports import narrowed
from kernellang.targets.arrays import Array, dtype_of, to_carrier
from kernellang.targets.device import Device, Hint, Placement, Section
from kernellang.targets.device_array import ArrayMemory, DeviceArray
from kernellang.targets.machine import Executable, TimedMachine
from kernellang.targets.options import Options
from kernellang.targets.selection import Target


def device_of(target: Target) -> Device:
    return _HostDevice(target) if target.device is None else CheckedDevice(target, target.device)


def put_array(array: Array, name: str, target: Target) -> DeviceArray:
    """A copy on the target's device, in at most 32 bits. An empty array takes no memory there."""
    narrow = narrowed(array, name)
    dtype = dtype_of(narrow.dtype)
    if dtype is None or not array.size:
        return DeviceArray(ArrayMemory(target, _Held(narrow.copy())), array.shape, array.dtype, narrow.dtype)
    resident = device_of(target).put(to_carrier(np.atleast_1d(narrow), dtype), dtype, name)
    return DeviceArray(
        ArrayMemory(target, resident), array.shape, dtype.host if narrow is array else array.dtype, dtype.host
    )


@dataclass(frozen=True, eq=False)
class _Held:
    array: Any

    def read(self) -> Array:
        return np.array(self.array)


@dataclass(frozen=True)
class _HostDevice:
    target: Target

    def put(self, array: Array, dtype: DType, name: str) -> _Held:
        return _Held(array.copy())

    def build(self, program: Program, options: Options, hints: Sequence[Hint]) -> _HostProgram:
        if hints:
            message = f"{self.target.name} has no layouts to choose, so the hint for {hints[0].trigger!r} cannot apply"
            refuse("bad-hint", message, "give hints only when compiling for the spatial target")
        return _HostProgram(self.target, program, options)

    def load(self, program: Program, sections: Mapping[str, Section], options: Options) -> _HostProgram:
        return _HostProgram(self.target, program, options)


class _HostProgram:
    def __init__(self, target: Target, program: Program, options: Options) -> None:
        self._target = target
        self._program = program
        self._options = options

    @functools.cached_property
    def _executable(self) -> Executable:
        """Made for the first run, since a profile has no use for it."""
        with collector_paused():
            return compile_checked(self._target, self._program, self._options)

    def run(self, inputs: Sequence[Any], donated: Collection[int]) -> list[_Held]:
        given = zip(inputs, self._program.arguments, strict=True)
        arrays = [each.array.reshape(buffer.shape) if isinstance(each, _Held) else each for each, buffer in given]
        return [_Held(array) for array in self._executable(arrays)]

    def sections(self) -> dict[str, Section]:
        return {}

    def stages(self) -> dict[str, Callable[[], str]]:
        return {}

    def placement(self) -> list[Placement]:
        rows = dict.fromkeys(
            (op.instruction.site, op.instruction.name, view.storage.space, view.dtype)
            for op in _distinct_ops(itertools.chain(*self._program.cores), set())
            for view in op.writes()
            if str(view.storage.space) != "scratch"
        )
        records = (
            Placement(node=str(site), op=name, where="device", location=str(space), layout=None, dtype=str(dtype))
            for site, name, space, dtype in rows
        )
        return list(dict.fromkeys(records))

    def profile(self, inputs: Sequence[Any], donated: Collection[int]) -> Profile:
        if not self._target.traits.has_timing_model:
            return Profile(target=self._target.name)
        return cast(TimedMachine, self._target.machine).profile(self._target.accepted_form(self._program))


def _distinct_ops(body: Iterable[Op], entered: set[Function]) -> Iterator[Op]:
    """The core operations in the order of their first execution. A function's come only with its first call."""
    for op in walk(body):
        if not isinstance(op, Invocation):
            yield op
        elif op.function not in entered:
            entered.add(op.function)
            yield from _distinct_ops(op.function.body, entered)
