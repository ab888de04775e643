"""Eager mode: a tile's value can be looked at in the middle of a trace.

Looking runs the operations traced so far. Those may wait for another core, so each core's Python has a thread of its
own, and the threads take turns: only one runs at a time, and core 0 runs in the caller's thread.
"""

from __future__ import annotations

import contextvars
import itertools
import threading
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
from kernellang.tracing.launch_state import LaunchState
from kernellang.tracing.schedule import Scheduler


class _Abandoned(BaseException):
    """Ends a core's thread after another core has failed."""


class EagerSession:
    def __init__(
        self, launch: LaunchState, cores: list[list[ops.Op]], arguments: list[Buffer], arrays: list[Any]
    ) -> None:
        inputs = {buffer: to_carrier(array, buffer.dtype) for buffer, array in zip(arguments, arrays, strict=True)}
        self._step = EagerInterpreter(inputs, launch.exactness, launch.options)
        self._scheduler = Scheduler(cores)
        self.loops: list[list[tuple[ops.Instruction, int]]] = [[] for _ in cores]  # each with its passes
        self._executed = 0
        self._unfinished = list(range(len(cores)))
        self._wanted: dict[int, list[Array]] = {}
        self._turn = 0
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def trace(self, run: Callable[[int], Any]) -> list[Any]:
        """`run(core)` for each core."""
        results: list[Any] = [None] * len(self._unfinished)

        def take_part(core: int) -> None:
            try:
                self._await_turn(core)
                results[core] = run(core)
                self._unfinished.remove(core)
                self._pass_turn()
            except BaseException as failure:
                with self._changed:
                    self._failure = self._failure or failure
                    self._changed.notify_all()

        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(take_part, core), daemon=True)
            for core in self._unfinished[1:]
        ]
        for thread in threads:
            thread.start()
        take_part(0)
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure
        for same_loop in itertools.zip_longest(*self.loops):
            if len({loop and loop[1] for loop in same_loop}) > 1:
                raise KernelError(cores_diverge(next(loop[0] for loop in same_loop if loop)))
        return results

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
            self._await_turn(builder.core)
        del self._wanted[builder.core]
        return arrived[0]

    def _catch_up(self) -> None:
        self._scheduler.advance()
        pending = self._scheduler.order[self._executed :]
        self._executed += len(pending)
        # The launch runs the whole trace afterwards, and the kernel's own prints belong to that run.
        self._step([op for op in pending if not (type(op) is ops.Print and isinstance(op.sink, ops.Printer))])

    def _pass_turn(self) -> None:
        while self._unfinished:
            self._catch_up()
            ready = [core for core in self._unfinished if self._wanted.get(core, True)]
            if ready:
                with self._changed:
                    self._turn = ready[0]
                    self._changed.notify_all()
                return
            if not self._scheduler.overtake():
                self._scheduler.raise_stuck()

    def _await_turn(self, core: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == core or self._failure is not None)
        if self._failure is not None:
            raise _Abandoned
