"""A program meets the caller's arrays: the rules for those that it writes, and the run itself."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kernellang.callsite import refuse
from kernellang.ir.program import Program
from kernellang.runtime import arrays
from kernellang.runtime.device import DeviceProgram
from kernellang.runtime.device_array import DeviceArray, Memory
from kernellang.runtime.machine import Executable
from kernellang.runtime.targets import Target
from kernellang.tracing.trace import Output, Trace
from kernellang.tracing.trees import replace_leaves


@dataclass(frozen=True)
class Launched:
    """One run. `given` are the arrays for the program's arguments, and `results` those for its `returned` views."""

    program: Program
    given: Sequence[Any]
    results: list[Any]


_launched: ContextVar[list[Launched] | None] = ContextVar("kernellang launches", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Launched]]:
    """Lists the runs that take place inside it."""
    launches: list[Launched] = []
    token = _launched.set(launches)
    try:
        yield launches
    finally:
        _launched.reset(token)


def check_written(program: Program, given: Sequence[Any], changeable: Collection[int]) -> list[tuple[int, int]]:
    """Refuses arguments that cannot take their writes. Gives the pairs that are one tensor, of which one is written.

    An argument that is not `changeable` is a value, so its new contents have to be returned.
    """
    written = [number for number, buffer in enumerate(program.arguments) if buffer.written]
    if not written:
        return []
    returned, changeable = {view.storage for view in program.returned}, set(changeable)
    hosts = {number: arrays.to_numpy(given[number]) for number in changeable if arrays.is_mutable_array(given[number])}
    for number in written:
        buffer, host = program.arguments[number], hosts.get(number)
        start = f"the kernel writes to argument {buffer.name}"
        if number not in changeable and buffer not in returned:
            if isinstance(given[number], DeviceArray):
                refuse("bad-argument", f"{start}, which is not donated", f"compile it with donate=[{buffer.name!r}]")
            message = f"{start} without returning it, and under JAX an array cannot change"
            refuse("bad-argument", message, f"return {buffer.name} as well")
        if host is not None and not host.flags.writeable:
            refuse("bad-argument", f"{start}, which is read-only", "pass a copy")
        if host is not None and any(
            step == 0 and size > 1 for step, size in zip(host.strides, host.shape, strict=True)
        ):
            refuse("bad-argument", f"{start}, which is a broadcast array", "pass a contiguous copy")
    memories = [hosts.get(number, array) for number, array in enumerate(given)]
    twins = sorted(_sharing(memories, changeable.intersection(written)))
    for first, second in twins:
        if layout(memories[first]) != layout(memories[second]):
            refuse_overlap(program, first, second)
    return twins


def overlapping(given: Sequence[Any], changed: set[int]) -> Iterator[tuple[int, int]]:
    """The pairs of arrays that share memory, of which one is among `changed`."""
    if changed:
        yield from _sharing(
            [arrays.to_numpy(each) if arrays.is_mutable_array(each) else each for each in given], changed
        )


def _sharing(memories: Sequence[Any], changed: set[int]) -> Iterator[tuple[int, int]]:
    for first, second in _neighbours(dict(enumerate(memories))):
        left, right = memories[first], memories[second]
        if changed & {first, second} and (isinstance(left, DeviceArray) or np.shares_memory(left, right)):
            yield first, second


def _neighbours(memories: dict[int, Any]) -> Iterator[tuple[int, int]]:
    """The pairs of arrays whose ranges of addresses meet. A device array counts as the address of its `Memory`."""
    spans = [
        (*(byte_bounds(array) if isinstance(array, np.ndarray) else (id(array.memory), id(array.memory) + 1)), number)
        for number, array in memories.items()
        if isinstance(array, np.ndarray | DeviceArray)
    ]
    reaching: list[tuple[int, int]] = []
    for start, end, number in sorted(spans):
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        yield from ((min(other, number), max(other, number)) for _, other in reaching)
        reaching.append((end, number))


def refuse_overlap(program: Program, first: int, second: int) -> NoReturn:
    names = f"{program.arguments[first].name} and {program.arguments[second].name}"
    message = f"arguments {names} overlap in memory, and the kernel writes to one of them"
    refuse("bad-argument", message, "pass a copy of one, or pass one array and slice it in the kernel")


def layout(array: Any) -> tuple[Any, ...]:
    return (
        (array.shape,)
        if isinstance(array, DeviceArray)
        else (array.ctypes.data, array.shape, array.strides, array.dtype)
    )


def run_on_host(
    program: Program, executable: Executable, given: Sequence[Any], takes_jax: bool, kind: arrays.Kind
) -> list[Any]:
    """Gives the program's outputs as arrays of that kind. The caller's arrays change only if the run succeeds."""
    inputs = [
        (array.view(buffer.dtype.numpy) if buffer.dtype.kind == "packed" else array)
        if takes_jax and arrays.kind_of(array) in ("jax", "tracer")
        else arrays.to_carrier(array, buffer.dtype)
        for array, buffer in zip(given, program.arguments, strict=True)
    ]
    produced = dict(zip(program.outputs, executable(inputs), strict=True))
    outputs = [arrays.from_carrier(contents, buffer.dtype, kind) for buffer, contents in produced.items()]
    for array, buffer in zip(given, program.arguments, strict=True):
        if buffer.written and kind != "tracer" and arrays.is_mutable_array(array):
            arrays.write_back(array, produced[buffer], buffer.dtype)
    return outputs


def require_no_gradient(array: Any, name: str) -> None:
    if getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        message = f"argument {name} requires grad, and a device array cannot carry a gradient"
        refuse("bad-argument", message, f"pass {name}.detach(), or call it under torch.no_grad()")


def run_on_device(
    program: Program, built: DeviceProgram, target: Target, given: Sequence[Any], changeable: Collection[int]
) -> list[DeviceArray]:
    """Gives the program's outputs as device arrays. One from another target's device goes by way of the host."""
    for array, buffer in zip(given, program.arguments, strict=True):
        require_no_gradient(array, buffer.name)
    here = [
        isinstance(array, DeviceArray) and array.memory.target == target and array.held == array.dtype
        for array in given
    ]
    inputs = [
        array.memory.resident if resident else arrays.to_carrier(array, buffer.dtype)
        for array, buffer, resident in zip(given, program.arguments, here, strict=True)
    ]
    written = [number for number in changeable if program.arguments[number].written]
    produced = built.run(inputs, [number for number in written if here[number]])
    memories = {buffer: Memory(target, resident) for buffer, resident in zip(program.outputs, produced, strict=True)}
    for number in written:
        buffer, array = program.arguments[number], given[number]
        if isinstance(array, DeviceArray):
            array.memory.target, array.memory.resident = target, memories[buffer].resident
            memories[buffer] = array.memory
        else:
            arrays.write_back(array, memories[buffer].resident.read().reshape(buffer.shape), buffer.dtype)
    return [DeviceArray(memory, buffer.shape, buffer.dtype.host) for buffer, memory in memories.items()]


def fill_result(trace: Trace, given: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """What the kernel returned, with arrays in place of its tensors."""
    results = []

    def leaf(value: Any, path: str) -> Any:
        if type(value) is not Output:  # an array that the kernel made in Python belongs to the cached trace
            return copy.deepcopy(value) if arrays.is_mutable_array(value) else None
        array = outputs[value.number]
        results.append(array if array.shape == value.shape else array.reshape(value.shape))
        return results[-1]

    result = replace_leaves(trace.result, "", leaf)
    if (launches := _launched.get()) is not None:
        launches.append(Launched(trace.program, given, results))
    return result
