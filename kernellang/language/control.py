"""Which core this is, loops that run while tracing, and loops that run on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from kernellang.ir.dtypes import int32
from kernellang.ir.memory import View
from kernellang.isa.registers import VirtualRegister, integer_operand, register_of
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tensor.run_time import RunTimeValue
from kernellang.tensor.tensor import DynamicSlice
from kernellang.tracing.builder import Builder, begin, current, fail
from kernellang.tracing.loops import close_loop, open_loop, take_eager_trip


def program_id(axis: int = 0) -> int:
    """This core's number, a plain int: the kernel's Python runs once for each core."""
    builder = _on_only_axis("nl.program_id", axis)
    builder.knows_its_core = True
    return builder.core


def num_programs(axes: Any = 0) -> int:
    """The number of cores in the launch."""
    return _on_only_axis("nl.num_programs", 0 if axes is None else axes).launch.cores


def program_ndim() -> int:
    """1 in a launch on several cores, and 0 on one."""
    return int(current("nl.program_ndim").launch.cores > 1)


def _on_only_axis(name: str, axes: Any) -> Builder:
    builder = current(name)
    if axes != 0 and any(as_ints(axes, "an axis")):
        fail("out-of-bounds", f"{name}: a launch has only axis 0, not {axes}", "split the other axes with loops")
    return builder


def ds(start: Any, size: int) -> Any:
    """The slice `start : start + size`. `start` may be a register or a tile of one element."""
    size = as_int(size, "size")
    if type(start) is not int:
        if isinstance(start, RunTimeValue):
            return DynamicSlice(start, size)
        start = as_int(start, "start")
    if start < 0 or size < 0:
        fail("out-of-bounds", f"nl.ds({start}, {size}) reaches below 0", "its start and size cannot be negative")
    return slice(start, start + size)


def affine_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Python's `range`: every pass runs while the kernel is traced."""
    if stop is None:
        start, stop = 0, start
    if not as_int(step, "step"):
        fail("illegal-operand", "a loop's step cannot be 0", "give a positive or a negative int")
    return range(as_int(start, "start"), as_int(stop, "the loop's end"), step)


sequential_range = static_range = affine_range


def _passes(builder: Builder, condition: View, trips: int | None, update: Callable[[], object]) -> Iterator[None]:
    """Yields once, inside the loop's body; in eager mode, once for each pass. `update` sets the condition."""
    instruction = builder.instruction
    if builder.launch.eager is not None:
        while take_eager_trip(builder, condition, instruction, counted=trips is not None):
            yield
            builder.instruction = instruction
            update()
        return
    loop = open_loop(builder, condition, trips)
    yield
    builder.instruction = instruction
    update()
    close_loop(builder, loop)


def _counted(name: str, start: Any, stop: Any, step: Any) -> Iterator[VirtualRegister]:
    builder = begin(name, "sync")
    first, end, step = (
        integer_operand(builder, "start", start),
        integer_operand(builder, "stop", stop),
        as_int(step, "step"),
    )
    if step < 1:
        builder.fail("illegal-operand", f"step is {step}", "a device loop counts up, by a positive int")
    trips = len(range(first, end, step)) if isinstance(first, int) and isinstance(end, int) else None
    last = () if trips is None else (int(start) + trips * step,)
    largest = max(value for value in (start, stop, step, *last) if not isinstance(value, RunTimeValue))
    if largest >= 1 << 31:
        builder.fail("illegal-operand", f"the loop's counter would reach {largest}", "it is a signed 32-bit integer")
    counter, limit = (builder.computed((1, 1), 0, bound, compute=int32) for bound in (first, end))
    condition = builder.computed((1, 1), ("less", 0, 1), counter, limit, compute=int32)

    def update() -> None:
        builder.map(counter, ("add", 0, 1), counter, step, compute=int32)
        builder.map(condition, ("less", 0, 1), counter, limit, compute=int32)

    for _ in _passes(builder, condition, trips, update):
        index = VirtualRegister(builder)
        builder.copy(index.cell, counter)
        yield index


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    """A loop on the device, for a `for` statement. A bound is an int or a register; the body is traced once."""
    if stop is None:
        start, stop = 0, start
    return _counted("nl.dynamic_range", start, stop, step)


def _need_function(body: Any) -> None:
    if not callable(body):
        fail("illegal-operand", f"body_fun must be a function, not {body!r}", "pass it without calling it")


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[VirtualRegister], object], step: int = 1) -> None:
    """Runs `body_fun(i)` on the device for `i` in `range(lower, upper, step)`. `i` is a register."""
    _need_function(body_fun)
    for index in _counted("nl.fori_loop", lower, upper, step):
        body_fun(index)


def while_loop(init: Any, body_fun: Callable[[VirtualRegister], VirtualRegister]) -> None:
    """`r = init`, then `while r != 0: r = body_fun(r)`, on the device."""
    _need_function(body_fun)
    builder = begin("nl.while_loop", "sync")
    condition = builder.computed((1, 1), 0, integer_operand(builder, "init", init), compute=int32)
    result: Any = None

    def update() -> None:
        builder.copy(condition, register_of(builder, "what body_fun returns", result))

    for _ in _passes(builder, condition, None, update):
        value = VirtualRegister(builder)
        builder.copy(value.cell, condition)
        result = body_fun(value)


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    """Pins the order of the instructions inside it. kernellang always keeps program order."""
    builder = current("nl.no_reorder")
    builder.pinned_order += 1
    try:
        yield
    finally:
        builder.pinned_order -= 1
