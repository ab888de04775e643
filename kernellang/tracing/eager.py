"""Eager mode: a tile's value can be looked at in the middle of a trace.

Looking runs the operations traced so far. Those may wait for another core, so each core's Python has a thread of its
own, and the threads take turns: only one runs at a time, and core 0 runs in the caller's thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from kernellang.errors import KernelError
from kernellang.interpreter.eager import EagerInterpreter
from kernellang.ir import ops
from kernellang.ir.faults import cores_diverge
from kernellang.ir.memory import Buffer, View
from kernellang.isa.operands import resolved
from kernellang.targets.arrays import Array, to_carrier
from kernellang.tensor.wide import halves
from kernellang.tracing.builder import Builder
from kernellang.tracing.eager_ranks import eager_rank
from kernellang.tracing.launch_state import LaunchState
from kernellang.tracing.schedule import Scheduler
from kernellang.tracing.turns import Turns


class EagerSession:
    def __init__(
        self, launch: LaunchState, cores: list[list[ops.Op]], arguments: list[Buffer], arrays: list[Any]
    ) -> None:
        inputs = {buffer: to_carrier(array, buffer.dtype) for buffer, array in zip(arguments, arrays, strict=True)}
        self._step = EagerInterpreter(launch.exactness, launch.options)
        self._rank, self._kernel = eager_rank.get(), launch.site
        if self._rank is not None:
            self._step = self._rank[0].step = self._rank[0].step or self._step
        self._step.give(inputs)
        self._scheduler = Scheduler(cores)
        self.loops: list[list[tuple[ops.Instruction, int]]] = [[] for _ in cores]  # each with its passes
        self._executed = 0
        self._turns = Turns(len(cores))
        self._wanted: dict[int, list[Array]] = {}

    def trace(self, run: Callable[[int], Any]) -> list[Any]:
        """`run(core)` for each core."""
        results = self._turns.run(run, self._pass_turn)
        for same_loop in itertools.zip_longest(*self.loops):
            if len({loop and loop[1] for loop in same_loop}) > 1:
                raise KernelError(cores_diverge(next(loop[0] for loop in same_loop if loop)))
        if self._rank is not None:  # other ranks may wait for its last collectives
            self._scheduler.finish()
            self._catch_up()
        return results

    def require_peers(self, builder: Builder) -> None:
        if self._rank is None:
            message = "eager mode does not reach the ranks in other processes"
            builder.fail("unsupported", message, "run the ranks in one process, with kl.multi_rank_simulate")

    def value(self, builder: Builder, tensor: View) -> Array:
        """What the tensor holds at this point of the core's program."""
        view = tensor if type(tensor) is View else halves(resolved(builder, "the tensor", tensor))
        arrived: list[Array] = []

        def receive(values: Sequence[Array]) -> None:
            arrived[:] = values

        builder.emit(ops.Print(builder.instruction, (builder.source(view, view.shape),), receive))
        self._wanted[builder.core] = arrived
        self._catch_up()
        if not arrived:
            self._pass_turn()
            self._turns.wait_for(builder.core)
        del self._wanted[builder.core]
        return arrived[0]

    def _catch_up(self) -> None:
        self._scheduler.advance()
        pending = self._scheduler.order[self._executed :]
        self._executed += len(pending)
        # The launch runs the whole trace afterwards, and the kernel's own prints belong to that run.
        own = (op for op in pending if not (type(op) is ops.Print and isinstance(op.sink, ops.Printer)))
        for kind, run in itertools.groupby(own, lambda op: op if type(op) is ops.Collective else None):
            if type(kind) is not ops.Collective or self._rank is None:
                self._step(list(run))
            else:
                self._rank[0].perform(self._rank[1], kind, self._kernel)

    def _pass_turn(self) -> None:
        while self._turns.unfinished:
            self._catch_up()
            if ready := [core for core in self._turns.unfinished if self._wanted.get(core, True)]:
                self._turns.give(ready[0])
                return
            if not self._scheduler.overtake():
                self._scheduler.raise_stuck()
