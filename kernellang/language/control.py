"""Which core this is, loops that run while tracing, and loops and branches that run on the device."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernellang.errors import KernelAssertionError, KernelError, KernelTypeError
from kernellang.ir.dtypes import int32, uint32
from kernellang.ir.memory import View
from kernellang.ir.ops import BRANCH
from kernellang.ir.scalars import const
from kernellang.isa.registers import VirtualRegister, integer_operand, is_while_test
from kernellang.isa.scalars import NkiScalar
from kernellang.releases import Spelling
from kernellang.releases.forms import RUN_TIME_WINDOW
from kernellang.tensor.arguments import as_int, as_ints
from kernellang.tensor.run_time import RunTimeValue
from kernellang.tensor.tensor import DynamicSlice
from kernellang.tracing.builder import Builder, begin, current, fail
from kernellang.tracing.loops import close_loop, open_loop, take_eager_trip

_UNROLL = Spelling(what="fori_loop with unroll=", instead="leave it out", source="nki.language.fori_loop", since="0.8")
_WHILE_ON_SCALARS = Spelling(
    what="while_loop with an int or a scalar as its condition",
    instead="give it a register, from nisa.register_alloc",
    source="nki.language.while_loop",
    since="0.8",
)


class LoopVariable(NkiScalar, VirtualRegister):
    """What a loop hands its body: a scalar. Up to NKI 0.6 it was a register, so the register calls take it too."""

    __slots__ = ()

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        return self.test_in_while(frame) if is_while_test(frame) else self.refuse_test(frame)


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
    """The slice `start : start + size`. `start` may be a scalar, a register or a tile of one element."""
    size = as_int(size, "size")
    if type(start) is not int:
        if isinstance(start, RunTimeValue):
            current("nl.ds").uses(RUN_TIME_WINDOW)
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


def _for_all_engines(builder: Builder, role: str, value: Any) -> View | int:
    """A bound or a condition. Every engine's sequencer takes the jump."""
    if isinstance(value, NkiScalar):
        value.need_engine(builder, role)
    return integer_operand(builder, role, value)


def _bound(builder: Builder, role: str, value: Any) -> View | int:
    """The counter is signed, so an unsigned bound beyond it counts as the largest."""
    bound = _for_all_engines(builder, role, value)
    if isinstance(bound, View) and bound.dtype is uint32:
        return builder.computed((1, 1), ("minimum", 0, 1), bound, (1 << 31) - 1, compute=uint32)
    return bound


def _counted(builder: Builder, start: Any, stop: Any, step: Any, kind: type[VirtualRegister]) -> Iterator[Any]:
    first, end = _bound(builder, "start", start), _bound(builder, "stop", stop)
    if isinstance(step, RunTimeValue):
        message = f"{builder.instruction.name}: step is {step.describe()}, and must be a Python int"
        fail("traced-value", message, "loop in steps of 1, and multiply the index", error=KernelAssertionError)
    step = as_int(step, "step")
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
        index = kind(builder)
        builder.loop_indices.add(index.cell.storage)
        builder.copy(index.cell, counter)
        yield index


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    """A loop on the device, for a `for` statement. A bound is an int or a register; the body is traced once."""
    if stop is None:
        start, stop = 0, start
    builder = begin("nl.dynamic_range", "sync")
    return _counted(builder, start, stop, step, VirtualRegister)


def _need_function(role: str, body: Any, *given: str) -> None:
    if not callable(body):
        fail("illegal-operand", f"{role} must be a function, not {body!r}", "pass it without calling it")
    try:
        inspect.signature(body, follow_wrapped=False).bind(*given)
    except ValueError:  # a built-in function may have no signature
        pass
    except TypeError:
        message = f"{role} cannot be called with {given[0] + ' alone' if given else 'no argument'}"
        advice = "take other values from the enclosing function, and hand results on in tiles"
        fail("illegal-operand", message, advice, error=KernelTypeError)


def _trace_pass(builder: Builder, body: Callable[[Any], Any], value: VirtualRegister) -> Any:
    """A scalar that the body assigns anew through `nonlocal` would start every pass with its first value."""
    instruction, before = builder.instruction, _outer_scalars(body)
    result = body(value)
    for name, scalar in _outer_scalars(body).items():
        if before.get(name, scalar) is not scalar:
            message = f"{instruction.name}: the body is traced once, so no later pass sees what it assigns to {name}"
            advice = "compute it from the index, or keep it in a tile with nisa.scalar_store and nisa.scalar_load"
            builder.launch.report(instruction.site, "traced-value", message, advice, severity="warning")
    return result


def _outer_scalars(body: Any) -> dict[str, NkiScalar]:
    values = {}
    if inspect.isfunction(body):
        for name, cell in zip(body.__code__.co_freevars, body.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                values[name] = cell.cell_contents
    return {name: value for name, value in values.items() if isinstance(value, NkiScalar)}


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any], object], step: int = 1, unroll: bool | None = None
) -> None:
    """Runs `body_fun(i)` on the device for `i` in `range(lower, upper, step)`.

    `i` is a scalar, unless one bound is a register and the other is no scalar: then it is a register. `unroll` is a
    hint to AWS's compiler, and True needs bounds that are known before the run.
    """
    _need_function("body_fun", body_fun, "the index")
    builder = begin("nl.fori_loop", "sync")
    varying = [bound for bound in (lower, upper) if isinstance(bound, RunTimeValue)]
    if unroll is not None:
        builder.uses(_UNROLL)
        if not isinstance(unroll, bool):
            builder.fail("illegal-operand", f"unroll is {unroll!r}", "give True, False or None")
        if unroll and not all(isinstance(bound, NkiScalar) and bound.is_static for bound in varying):
            builder.report("illegal-operand", "unroll is True, and a bound is known only at run time", "leave it out")
    is_scalar = not varying or any(isinstance(bound, NkiScalar) for bound in varying)
    for index in _counted(builder, lower, upper, step, LoopVariable if is_scalar else VirtualRegister):
        if is_scalar:
            index.is_static = bool(unroll)
        _trace_pass(builder, body_fun, index)


def _while_condition(builder: Builder, role: str, value: Any) -> View | int:
    if isinstance(value, bool | np.bool_) or (isinstance(value, NkiScalar) and value.dtype is not int32):
        given = f"a {value.dtype} scalar" if isinstance(value, NkiScalar) else "a bool"
        builder.fail("illegal-operand", f"{role} is {given}", "give an int or an int32 scalar, such as x != 0")
    operand = _for_all_engines(builder, role, value)
    if not isinstance(value, VirtualRegister):
        builder.uses(_WHILE_ON_SCALARS)
    return operand


def while_loop(init: Any, body_fun: Callable[[Any], Any]) -> None:
    """`r = init`, then `while r != 0: r = body_fun(r)`, on the device. `r` is a scalar or a register."""
    _need_function("body_fun", body_fun, "the condition")
    builder = begin("nl.while_loop", "sync")
    try:
        first = _while_condition(builder, "init", init)
    except KernelError as error:
        if error.code != "nki-release":
            raise
        raise KernelAssertionError(error.finding) from None  # as NKI 0.7 does
    condition = builder.computed((1, 1), 0, first, compute=int32)
    result: Any = None

    def update() -> None:
        if result is None:
            advice = "return the next condition, such as r - 1"
            fail("illegal-operand", "nl.while_loop: body_fun returns None", advice, error=KernelTypeError)
        builder.map(condition, 0, _while_condition(builder, "what body_fun returns", result), compute=int32)

    for _ in _passes(builder, condition, None, update):
        value = VirtualRegister(builder) if type(init) is VirtualRegister else LoopVariable(builder)
        builder.copy(value.cell, condition)
        result = _trace_pass(builder, body_fun, value)


def if_else(cond: Any, then_fn: Callable[[], object], else_fn: Callable[[], object] | None = None) -> None:
    """Runs `then_fn()` on the device if the scalar `cond` is not zero, and otherwise `else_fn()`.

    Both are traced. With a Python bool or int for `cond`, only the chosen one is called.
    """
    _need_function("then_fn", then_fn)
    if else_fn is not None:
        _need_function("else_fn", else_fn)
    builder = begin(BRANCH, "sync")
    if isinstance(cond, NkiScalar):
        value = _for_all_engines(builder, "cond", cond)
        if builder.launch.eager is None:
            _branch(builder, value, {"not_equal": then_fn} | ({} if else_fn is None else {"equal": else_fn}))
            return
        _branch(builder, value, {"not_equal": lambda: None})  # so that the checks see what decides
        cond = builder.launch.eager.value(builder, cond.cell).item()
    elif not isinstance(cond, int | np.integer | np.bool_):
        given = cond.describe() if isinstance(cond, RunTimeValue) else repr(cond)
        advice = "make a scalar with nisa.scalar_load, from an int32 tile of one element"
        builder.fail("illegal-operand", f"cond must be a scalar, a bool or an int, not {given}", advice)
    if (chosen := then_fn if cond else else_fn) is not None:
        chosen()


def _branch(builder: Builder, value: View | int, arms: dict[str, Callable[[], object]]) -> None:
    """Each arm runs if its comparison of the value with zero holds."""
    instruction = builder.instruction
    conditions = [builder.computed((1, 1), (test, 0, const(0)), value, compute=int32) for test in arms]
    for condition, body in zip(conditions, arms.values(), strict=True):
        arm = open_loop(builder, condition)
        body()
        builder.instruction = instruction
        builder.map(condition, 0, 0, compute=int32)
        close_loop(builder, arm)


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    """Pins the order of the instructions inside it. kernellang always keeps program order."""
    builder = current("nl.no_reorder")
    builder.pinned_order += 1
    try:
        yield
    finally:
        builder.pinned_order -= 1
