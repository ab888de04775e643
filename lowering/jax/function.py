"""A program as a pure JAX function."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernellang.errors import KernelError
from kernellang.ir import ops
from kernellang.ir.memory import Buffer
from kernellang.ir.program import Program
from kernellang.targets.options import Options
from lowering.jax import formats
from lowering.jax.formats import FLOAT32, HeldArray
from lowering.jax.host import Host, Status
from lowering.jax.layout import choose_shapes
from lowering.jax.loops import lower_body
from lowering.jax.memory import VariableArrays
from lowering.jax.operations import BodyState
from lowering.jax.reinterpretation import lost_derivative, reinterprets
from lowering.jax.structure.rerolling import Statement, reroll, walk
from lowering.jax.tables import RunIndex


class LoweredProgram:
    """Comes in two forms that give the same values: a plain one, and one that JAX can differentiate."""

    def __init__(self, program: Program, precise: bool, options: Options) -> None:
        self._program, self._precise, self._max_trips = program, precise, options.max_trips
        self._rolled = reroll(program)
        self._shapes = choose_shapes(self._rolled)
        self.host = Host(self._rolled, options)
        steps = (node for node in walk(self._rolled.body) if isinstance(node, Statement))
        copies = (step.runs[0] for step in steps if type(step.runs[0]) is ops.Copy)
        self._reinterprets = any(reinterprets(op.src) or reinterprets(op.dst) for op in copies)

    def __call__(self, *arguments: Array, differentiable: bool) -> tuple[list[Array], Status | None]:
        memory, tenancies = VariableArrays(self._precise, differentiable, self._shapes), self._rolled.tenancies
        for buffer, argument in zip(self._program.arguments, arguments, strict=True):
            follows = differentiable and buffer.dtype.kind == "float"
            if follows and self._reinterprets:
                argument = self._guarded(buffer, argument)
            data = formats.from_user(argument, buffer.dtype)
            shadow = argument.astype(FLOAT32) if follows and data.dtype != FLOAT32 else None
            variable = tenancies[buffer].variable
            memory.set(variable, HeldArray(data, shadow))
            if differentiable and buffer not in self._program.outputs:
                memory.unchanging[variable] = memory.contents(variable)
        for variable in dict.fromkeys(each.variable for buffer, each in tenancies.items() if buffer.data is not None):
            slots = [np.asarray(each.buffer.data) for each in sorted(variable.tenants, key=lambda each: each.slot)]
            memory.set(variable, HeldArray(jnp.asarray(np.stack(slots).view(formats.carrier(variable.like.dtype)))))
        frame = BodyState(memory, self.host, self.host.start(), RunIndex())
        lower_body(frame, self._rolled.body, self._max_trips)
        outputs = [formats.to_user(memory.get(tenancies[each].variable), each.dtype) for each in self._program.outputs]
        return outputs, frame.status if self.host.is_needed else None

    def _guarded(self, buffer: Buffer, argument: Array) -> Array:
        """The argument, which refuses a tangent that would be lost, at whichever order of derivative it comes."""

        @jax.custom_jvp
        def guard(value: Array) -> Array:
            return value

        @guard.defjvp
        def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            if finding := lost_derivative(self._program, buffer):
                raise KernelError(finding)
            return guard(primals[0]), tangents[0]

        return guard(argument)
