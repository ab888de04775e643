"""A few slots on chip that the steps of a loop take in turn."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

from kernellang.errors import KernelIndexError
from kernellang.ir.memory import ON_CHIP, PSUM, Shape, Space
from kernellang.language.grids import as_memory, empty_like, transposed
from kernellang.tensor.grid import NkiGrid, wrong_type, wrong_value
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import current, fail


@dataclasses.dataclass(frozen=True, eq=False)
class NkiStreamBuffers:
    """`buffers[k]` is slot `k % num_slots`, with the shape of step k. `nl.alloc_stream_buffers` makes them."""

    view: Any
    dim: int
    transpose_axes: Shape | None
    slots: tuple[Any, ...]

    @property
    def num_slots(self) -> int:
        return len(self.slots)

    def __getitem__(self, step: Any) -> Any:
        if type(step) is not int:
            wrong_type("a stream's slot is chosen by a Python int", "loop with range, not with nl.fori_loop")
        if not 0 <= step < (steps := self.view.shape[self.dim]):
            advice = "the index is the step, which need not be reduced to a slot"
            fail("out-of-bounds", f"a stream of {steps} steps has no step {step}", advice, error=KernelIndexError)
        slot = self.slots[step % len(self.slots)]
        if step < steps - 1 or not isinstance(slot, NkiGrid):
            return slot
        last = _step_of(self.view, self.dim, step)
        wanted = last.axes if self.transpose_axes is None else transposed(last, self.transpose_axes)
        axes = tuple(axis._replace(extent=like.extent) for axis, like in zip(slot.axes, wanted, strict=True))
        return dataclasses.replace(slot, axes=axes)

    def __iter__(self) -> NoReturn:
        wrong_type("a stream's buffers cannot be looped over", "loop over range(view.shape[dim]), and index them")


def _step_of(view: Any, dim: int, step: int) -> Any:
    return view[(*[slice(None)] * dim, step)]


def alloc_stream_buffers(
    view: NkiTensor | NkiGrid,
    *,
    buffer: Space,
    dim: int,
    num_slots: int = 2,
    dtype: Any = None,
    transpose_axes: Shape | None = None,
    address: Any = None,
    name: str = "",
) -> NkiStreamBuffers:
    """`num_slots` tiles or grids on chip, each like one step of `view` along its coordinate `dim`.

    With `address`, the slots are placed one after the other from there.
    """
    function = "nl.alloc_stream_buffers"
    bank = current(function).rules.psum_bank_bytes
    if not isinstance(view, NkiTensor | NkiGrid):
        wrong_type(f"{function}: the view must be a tensor or a grid, not {type(view).__name__}", "pass what is read")
    if as_memory(function, buffer) not in ON_CHIP:
        wrong_value(f"{function}: slots cannot be in {buffer}", "pass nl.sbuf or nl.psum")
    if type(dim) is not int or type(num_slots) is not int:
        wrong_type(f"{function}: dim is {dim!r} and num_slots {num_slots!r}", "give Python ints")
    if not -len(view.shape) <= dim < len(view.shape) or num_slots < 1:
        message = f"{function}: shape {view.shape} cannot go along dim {dim} through {num_slots} slots"
        wrong_value(message, "name one of its coordinates, and give at least one slot")
    dim %= len(view.shape)
    first, slots = _step_of(view, dim, 0), list[Any]()
    for number in range(num_slots):
        slots.append(empty_like(first, dtype, buffer, name and f"{name}_{number}", transpose_axes, address))
        if address is not None:
            size = getattr(slots[-1], "origin", slots[-1]).storage.partition_bytes
            address = address[0], address[1] + (size + -size % bank if buffer is PSUM else size)
    return NkiStreamBuffers(view, dim, transpose_axes, tuple(slots))
