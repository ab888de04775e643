"""A user's own kernel inside a model: its traced operations, moved onto the model's tensors."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

from kernellang.ir.inline import inline
from kernellang.ir.memory import Buffer, Index, View, is_whole, retyped
from kernellang.ir.ops import Barrier, Copy, Instruction, Loop, Op, walk, with_views
from kernellang.ir.program import Program
from kernellang.ir.source import Site
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, current, fail


class UserKernel:
    """Called like a library kernel, once on each core. The cores that it was not launched on stay idle."""

    def __init__(self, program: Program) -> None:
        self.__name__ = program.name
        self._program = inline(program)
        self._buffers: dict[Buffer, Buffer] = {}

    def __call__(self, out: NkiTensor | Sequence[NkiTensor] = (), **arguments: NkiTensor) -> None:
        builder, program = current(self.__name__), self._program
        cores, has = len(program.cores), builder.launch.cores
        if cores > has or (cores < has and any(type(op) is Loop for op in walk(program.schedule))):
            reason = "" if cores > has else ", and every core has to run its device loops"
            message = f"the kernel {program.name} is launched on {cores} core(s) in a model on {has}{reason}"
            fail("bad-launch", message, f"compile the model with cores={cores}")
        outs = [out] if isinstance(out, View) else out
        results = [buffer for buffer in program.outputs if buffer not in program.arguments]
        for buffer, tensor in zip([*program.arguments, *results], [*arguments.values(), *outs], strict=True):
            self._buffers[buffer] = tensor.storage
        if builder.core >= cores:
            return
        body = list(program.cores[builder.core])
        if gathering := _gathering(program):
            body += [*gathering[: cores > 1], *(gathering[1:] if builder.core == 0 else ())]
        mover = _Mover(builder, self._buffers)
        builder.scope.ops.extend(map(mover.op, body))


def _gathering(program: Program) -> list[Op]:
    """The barrier and the copies of returned views, which only the schedule holds."""
    count = sum(not is_whole(view) and view.size > 0 for view in program.returned)
    tail = program.schedule[-count - 1 :] if count else []
    assert not tail or (type(tail[0]) is Barrier and all(type(op) is Copy for op in tail[1:]))
    return tail


class _Mover:
    def __init__(self, builder: Builder, buffers: dict[Buffer, Buffer]) -> None:
        self._builder = builder
        self._buffers = buffers
        self._site = functools.cache(self._site_under_node)
        self._instruction = functools.cache(self._new_instruction)

    def _site_under_node(self, site: Site | None) -> Site | None:
        return self._builder.sites.outer if site is None else Site(site.code, site.offset, self._site(site.caller))

    def _new_instruction(self, old: Instruction) -> Instruction:
        return Instruction(old.name, old.engine, self._site(old.site) or old.site, self._builder.core)

    def _buffer(self, old: Buffer) -> Buffer:
        if old not in self._buffers:
            self._buffers[old] = copy.copy(old)
        return self._buffers[old]

    def view(self, view: View) -> View:
        moved = retyped(self._buffer(view.storage), view.dtype, view.shape, view.strides, view.offset)
        if (index := view.index) is not None:
            moved.index = Index(self.view(index.values), index.scale, index.limit, index.skip)
        return moved

    def op(self, op: Op) -> Op:
        moved: Any = with_views(op, self.view)
        moved.instruction = self._instruction(op.instruction)
        if type(op) is Loop:
            moved.body = list(map(self.op, op.body))
        for view in moved.writes():
            view.storage.written = True
        return moved  # type: ignore[no-any-return]
