"""A launch: find or make the trace, run it on the target, and hand the results back in the caller's form."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernellang.callsite import refuse
from kernellang.checks import find_faults
from kernellang.checks.watch import compile_watched
from kernellang.ir.program import Program
from kernellang.runtime import arrays
from kernellang.runtime.machine import Executable
from kernellang.runtime.options import Options, announce, current_options
from kernellang.runtime.targets import Target, current_target, target
from kernellang.tracing import cache
from kernellang.tracing.call import Call
from kernellang.tracing.guards import Guards
from kernellang.tracing.trace import Output, Trace, start_launch, trace_call
from kernellang.tracing.trees import replace_leaves


def launch(call: Call) -> Any:
    return run(call)[0]


def run(call: Call) -> tuple[Any, Trace]:
    """The kernel's result, and the trace that gave it. The caller's arrays change only once the run has succeeded."""
    chosen, options = current_target(), current_options()
    kind = _result_kind(call)
    entry = prepare(call, chosen, options)
    program = entry.trace.program
    if twins := _check_written_arguments(call, program):
        return run(Call(call.function, call.grid, call.args, call.kwargs, twins))
    if kind == "tracer" and not chosen.machine.takes_jax:
        chosen = target("jax") if chosen.machine.precise else target("jax", precise=False)
    executable = entry.executables.get(chosen)
    if executable is None:
        with collector_paused():
            executable = entry.executables[chosen] = compile_watched(chosen.machine, program, options)

    def execute() -> list[Any]:
        return _execute(call, program, executable, chosen.machine.takes_jax, kind)

    if kind == "torch":
        from kernellang.interop.torch_autograd import without_gradient

        outputs = without_gradient(execute, call.arrays, program)
    else:
        outputs = execute()
    return _fill(entry.trace.result, outputs), entry.trace


def prepare(call: Call, chosen: Target, options: Options) -> cache.Entry:
    """The checked trace of a call, from the cache if nothing that it depends on has changed."""
    key = (call.key, chosen.key, options)
    entry = cache.find(key)
    if entry is not None:
        return entry
    if options.eager and "tracer" in call.kinds:
        advice = "call the kernel on arrays, outside jax.jit, grad and vmap"
        refuse("unsupported", "eager mode needs values, and JAX tracers have none", advice)
    state = start_launch(call, chosen, options)
    with contextlib.nullcontext() if options.eager else collector_paused():
        trace = trace_call(call, state, eager=options.eager)
        for finding in find_faults(trace.program, state.rules, options):
            state.record(finding)
    for finding in state.findings:
        announce(finding)
    entry = cache.Entry(trace, Guards([call.function, *call.referenced], state.files))
    if not options.eager:
        cache.keep(key, entry)
    return entry


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A trace makes millions of objects and no garbage, and the collector would walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _result_kind(call: Call) -> arrays.Kind:
    kinds = set(call.kinds)
    if "shape" in kinds:
        name = call.signatures()[call.kinds.index("shape")][0]
        advice = "pass a NumPy, JAX or torch array; kl.trace and kl.check work from shapes alone"
        refuse("bad-argument", f"argument {name} has a shape and a dtype but no data", advice)
    if "tracer" in kinds:
        return "tracer"
    return next((kind for kind in call.kinds if kind != "numpy"), "numpy")


def _check_written_arguments(call: Call, program: Program) -> dict[int, int]:
    """Refuses arguments that cannot take their writes. Gives those that are one tensor under two objects."""
    written = [number for number, buffer in enumerate(program.arguments) if buffer.written]
    if not written:
        return {}
    hosts = {
        number: arrays.to_numpy(array) for number, array in enumerate(call.arrays) if arrays.is_mutable_array(array)
    }
    for number in written:
        buffer = program.arguments[number]
        start = f"the kernel writes to argument {buffer.name}"
        host = hosts.get(number)
        if host is None or "tracer" in call.kinds:
            if not any(view.storage is buffer for view in program.returned):
                why = "a JAX array cannot change" if host is None else "under JAX tracers an array cannot change"
                refuse("bad-argument", f"{start} without returning it, and {why}", f"return {buffer.name} as well")
        elif not host.flags.writeable:
            refuse("bad-argument", f"{start}, which is read-only", f"pass {buffer.name}.copy()")
        elif any(stride == 0 and size > 1 for stride, size in zip(host.strides, host.shape, strict=True)):
            refuse("bad-argument", f"{start}, which is a broadcast array", "pass a contiguous copy")
    twins: dict[int, int] = {}
    for (first, left), (second, right) in itertools.combinations(hosts.items(), 2):
        if (first in written or second in written) and np.shares_memory(left, right):
            if _layout(left) != _layout(right):
                names = f"{program.arguments[first].name} and {program.arguments[second].name}"
                message = f"arguments {names} overlap in memory, and the kernel writes to one of them"
                refuse("bad-argument", message, "pass a copy of one, or pass one array and slice it in the kernel")
            twins[id(call.arrays[second])] = twins.get(id(call.arrays[first]), id(call.arrays[first]))
    return twins


def _layout(array: arrays.Array) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _execute(call: Call, program: Program, executable: Executable, takes_jax: bool, kind: arrays.Kind) -> list[Any]:
    inputs = [
        (array.view(buffer.dtype.numpy) if buffer.dtype.kind == "packed" else array)
        if takes_jax and given in ("jax", "tracer")
        else arrays.to_carrier(array, buffer.dtype)
        for array, given, buffer in zip(call.arrays, call.kinds, program.arguments, strict=True)
    ]
    produced = dict(zip(program.outputs, executable(inputs), strict=True))
    outputs = [arrays.from_carrier(contents, buffer.dtype, kind) for buffer, contents in produced.items()]
    for array, given, buffer in zip(call.arrays, call.kinds, program.arguments, strict=True):
        if buffer.written and given in ("numpy", "torch") and kind != "tracer":
            arrays.write_back(array, produced[buffer], buffer.dtype)
    return outputs


def _fill(template: Any, outputs: Sequence[Any]) -> Any:
    def leaf(value: Any, path: str) -> Any:
        if type(value) is not Output:
            return None
        array = outputs[value.number]
        return array if array.shape == value.shape else array.reshape(value.shape)

    return replace_leaves(template, "", leaf)
