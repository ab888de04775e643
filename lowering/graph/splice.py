"""A user's own kernel inside a model: its traced body is copied onto the model's tensors, with its calls kept."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence

from kernellang.ir.analysis.branches import needs_other_cores
from kernellang.ir.functions import Binding, Function, Invocation, buffers_of, reaches
from kernellang.ir.inline import Callers, Substitution
from kernellang.ir.memory import SHARED_HBM, Buffer, View, is_whole
from kernellang.ir.ops import Barrier, Copy, Loop, Op, walk
from kernellang.ir.program import Program
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import current, fail

_form = operator.attrgetter("shape", "dtype", "space")


class UserKernel:
    """Called like a library kernel, once on each core. The cores that it was not launched on stay idle."""

    def __init__(self, program: Program) -> None:
        self.__name__ = program.name
        self.program = program
        used = (buffer for op in walk(program.schedule) for buffer in buffers_of(op))
        self._shared = dict.fromkeys(buffer for buffer in used if buffer.space is SHARED_HBM)
        self._rebound: dict[Hashable, Function] = {}

    def __call__(self, out: NkiTensor | Sequence[NkiTensor] = (), **arguments: NkiTensor) -> None:
        builder, program = current(self.__name__), self.program
        cores, has = len(program.cores), builder.launch.cores
        has_loops = any(type(op) is Loop and needs_other_cores(op) for op in program.schedule)
        if cores > has or (cores < has and has_loops):
            reason = "" if cores > has else ", and every core has to run its device loops"
            message = f"the kernel {program.name} is launched on {cores} core(s) in a model on {has}{reason}"
            fail("bad-launch", message, f"compile the model with cores={cores}")
        outs = [out] if isinstance(out, View) else out
        results = [buffer for buffer in program.outputs if buffer not in program.arguments]
        tensors = zip([*program.arguments, *results], [*arguments.values(), *outs], strict=True)
        bound = {buffer: Binding(tensor.storage) for buffer, tensor in tensors}
        callers = builder.launch.inliner.callers(None, builder.sites.outer)
        for buffer in self._shared:
            if buffer not in bound:
                bound[buffer] = Binding(builder.share(buffer.alike(callers.moved(buffer.site), None)))
        builder.knows_its_core = True
        if builder.core >= cores:
            return
        body = list(program.cores[builder.core])
        if gathering := _gathering(program):
            body += [*gathering[: cores > 1], *(gathering[1:] if builder.core == 0 else ())]
        body = self._moved(body, Substitution(bound, builder.core, callers))
        for buffer, reach in reaches(body):
            reach.mark(buffer)
        builder.scope.ops += body

    def _moved(self, body: Sequence[Op], substitution: Substitution) -> list[Op]:
        moved: list[Op] = []
        for op in map(substitution.op, body):
            moved += op.calls() if isinstance(op, Invocation) and _binds_unlike_buffers(op) else [op]
        for op in moved:
            if isinstance(op, Invocation):
                op.function = self._taking(op.function, [each.table[0].buffer for each in op.series])
        return moved

    def _taking(self, function: Function, buffers: Sequence[Buffer]) -> Function:
        """The function with parameters like those buffers, as an edge's may have another shape and memory."""
        key = (function, *map(_form, buffers))
        if key[1:] == tuple(map(_form, function.params)):
            return function
        if key not in self._rebound:
            params = {old: new.alike(old.site, new.core) for old, new in zip(function.params, buffers, strict=True)}
            for old, new in params.items():  # an edge does not know yet what this launch does to it
                new.written, new.punned, new.grain = old.written, old.punned, min(old.grain, new.grain)
            clone = Substitution({old: Binding(new) for old, new in params.items()}, 0, Callers(None, None, {}))
            body = self._moved(function.body, clone)
            self._rebound[key] = Function(function.name, tuple(params.values()), body, function.root)
        return self._rebound[key]


def _binds_unlike_buffers(op: Invocation) -> bool:
    return any(len({_form(buffer) for buffer, _ in table}) > 1 for table, _ in op.series)


def _gathering(program: Program) -> list[Op]:
    """The barrier and the copies of returned views, which only the schedule holds."""
    count = sum(not is_whole(view) and view.size > 0 for view in program.returned)
    tail = program.schedule[-count - 1 :] if count else []
    assert not tail or (type(tail[0]) is Barrier and all(type(op) is Copy for op in tail[1:]))
    return tail
