"""What a run tells the host: its prints, as they happen, and its faults, when it is over."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from kernellang.errors import Finding, KernelError
from kernellang.ir import faults, ops
from kernellang.ir.dtypes import uint32
from kernellang.ir.functions import stored_ops
from kernellang.ir.program import Program
from kernellang.targets.options import Options
from lowering.jax.memory import Indices
from lowering.jax.structure.flattening import FlatBody, LoopStart
from lowering.jax.structure.rerolling import DeviceLoop, Statement
from lowering.jax.structure.segments import Occurrence
from lowering.jax.tables import RunIndex

MAX_WARNINGS = 100
_NO_FAULT = -1
_DIVERGED, _TOO_LONG = range(2)


class Status(NamedTuple):
    """A fault is the number of its operation and a value. After the `fatal` one, no loop goes on and nothing prints.

    The first `warned` rows of `warnings` are faults too. Each print takes `printed` from the last, which orders them.
    """

    fatal: Array
    warnings: Array
    warned: Array
    printed: Array

    @property
    def running(self) -> Array:
        return self.fatal[..., 0] == _NO_FAULT


def _level(op: ops.Op, options: Options) -> str | None:
    return options.level("out-of-bounds", op.instruction.site)


def _can_fault(op: ops.Op, options: Options) -> bool:
    if type(op) is ops.Copy:
        return op.index is not None and not op.index.skip and _level(op, options) != "off"
    return type(op) is ops.Loop and op.trips is None and not (op.is_branch and len(op.conditions) == 1)


def tells_host(program: Program, options: Options) -> bool:
    return any(type(op) is ops.Print or _can_fault(op, options) for op in stored_ops(program.schedule))


def fallible_ops(flat: FlatBody, options: Options) -> list[ops.Op]:
    """They are numbered in this order, which is the same for each occurrence of a segment."""
    listed = (op.loop if type(op) is LoopStart else op for op in flat.ops)
    return [op for op in listed if _can_fault(op, options)]


@dataclass(frozen=True)
class SegmentHost:
    """Records a segment's faults and prints. `first` is added to the `numbers` of its operations that can fault."""

    numbers: Mapping[ops.Op, int]
    first: Any
    options: Options

    def check_indices(self, status: Status, statement: Statement, run: RunIndex, indices: Indices) -> Status:
        if statement.runs[0] not in self.numbers:
            return status
        fault = self._fault(statement, run, indices.values.ravel()[jnp.argmin(indices.valid.ravel())])
        happened = ~indices.valid.all() & status.running
        if _level(statement.runs[0], self.options) != "warn":
            return status._replace(fatal=jnp.where(happened, fault, status.fatal))
        return status._replace(
            warnings=lax.dynamic_update_index_in_dim(status.warnings, fault, status.warned, 0),
            warned=jnp.minimum(status.warned + happened.astype(np.int32), MAX_WARNINGS),
        )

    def check_loop(self, status: Status, loop: DeviceLoop, run: RunIndex, going: Array) -> Status:
        """`going` has each core's condition after the last pass."""
        fault = self._fault(loop, run, jnp.where(going.all(), np.int32(_TOO_LONG), np.int32(_DIVERGED)))
        return status._replace(fatal=jnp.where(going.any() & status.running, fault, status.fatal))

    def _fault(self, node: Statement | DeviceLoop, run: RunIndex, value: Array) -> Array:
        return jnp.stack([run.integer(np.array([self.numbers[op] for op in node.runs])) + self.first, value])

    def print(self, status: Status, statement: Statement, run: RunIndex, values: Sequence[Array]) -> Status:
        def hand_over(printed: Any, running: Any, number: Any, *arrays: Any) -> Any:
            if np.asarray(running):
                statement.runs[int(np.asarray(number))].sink([np.array(array) for array in arrays])
            return np.asarray(printed)

        result = jax.ShapeDtypeStruct((), np.int32)
        printed = io_callback(hand_over, result, status.printed, status.running, run.number, *values)
        return status._replace(printed=printed)


class Host:
    """Reports the faults of a program.

    `counts` says how many operations can fault in each occurrence, and `firsts` has the number of the first of them.
    """

    def __init__(self, occurrences: Sequence[Occurrence], counts: Sequence[int], options: Options) -> None:
        self._occurrences, self._options = occurrences, options
        self._fallible: dict[int, list[ops.Op]] = {}
        self.firsts = [0, *itertools.accumulate(counts)]
        copies = (op for each in occurrences for op in stored_ops(each.body) if type(op) is ops.Copy and op.index)
        self._warns = any(counts) and any(_level(op, options) == "warn" for op in copies)
        self.prints = any(type(op) is ops.Print for each in occurrences for op in ops.walk(each.body))

    def start(self) -> Status:
        rows = MAX_WARNINGS + 1 if self._warns else 0
        zero = np.zeros((), np.int32)
        return Status._make([np.full(2, _NO_FAULT, np.int32), np.zeros((rows, 2), np.int32), zero, zero])

    def report(self, status: Status) -> None:
        """Raises or warns: at once if the run is over, else from within the compiled computation."""
        if not self.firsts[-1]:
            return
        if not any(isinstance(each, jax.core.Tracer) for each in status):
            self._report_now(status)
            return
        troubled = ~status.running.all() | status.warned.any()
        lax.cond(troubled, lambda: jax.debug.callback(self._report_now, status), lambda: None)

    def _report_now(self, status: Status) -> None:
        fatal, warnings, warned = map(np.asarray, status[:3])
        for example in np.ndindex(warned.shape):
            for number, value in warnings[example][: warned[example]].tolist():
                self._options.report(self._finding(number, value))
            number, value = fatal[example].tolist()
            if number != _NO_FAULT:
                raise KernelError(self._finding(number, value))

    def _finding(self, number: int, value: int) -> Finding:
        place = bisect.bisect_right(self.firsts, number) - 1
        if place not in self._fallible:
            self._fallible[place] = fallible_ops(FlatBody(self._occurrences[place].body, {}), self._options)
        op: Any = self._fallible[place][number - self.firsts[place]]
        if type(op) is ops.Loop:
            if value == _DIVERGED:
                return faults.cores_diverge(op.instruction)
            return faults.too_many_trips(op.instruction, self._options.max_trips)
        view = op.src if op.src.index else op.dst
        unsigned = view.index.values.dtype is uint32
        return faults.index_out_of_range(op.instruction, view, value % (1 << 32) if unsigned else value)
