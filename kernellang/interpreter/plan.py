"""The NumPy plan: a program's buffers placed in arrays, and its schedule and each function as a list of NumPy calls."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from kernellang.interpreter.calls import Invoker, KeptTiles, PlannedBody, RepeatedLoad, inline_small_calls
from kernellang.interpreter.copy_propagation import loads_to_keep, propagate_copies
from kernellang.interpreter.formats import Array
from kernellang.interpreter.mx_scales import with_scales_apart
from kernellang.interpreter.steps import NumpyCall, StepWriter, replay
from kernellang.interpreter.storage import Parameter, Pool, Slot, flat_bits, has_two_forms, held_as, unwritten
from kernellang.ir.analysis.liveness import lifetimes, maybe_unwritten
from kernellang.ir.functions import ZERO, Function, Invocation
from kernellang.ir.memory import HBM, Buffer
from kernellang.ir.ops import Copy, Op
from kernellang.ir.program import Program
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options


class NumpyPlan:
    """Tiles live in arrays that the plan keeps and reuses, so one run at a time holds it. HBM is new in each run."""

    def __init__(self, program: Program, exactness: Exactness, options: Options) -> None:
        slots, pool = {buffer: Slot(None, raw=True) for buffer in (*program.arguments, *program.outputs)}, Pool()
        self._lay_out(program, pool, StepWriter(slots, pool, exactness, options))

    def _lay_out(self, program: Program, pool: Pool, writer: StepWriter) -> None:
        """The writer's slots are those of the arguments and outputs."""
        self._lock = threading.RLock()
        slots, schedule = (
            writer.slots,
            _optimised(Function(program.name, (), program.schedule), writer, is_program=True),
        )
        self._exposed = maybe_unwritten(schedule, program.arguments, program.outputs)
        functions, self._body = _Functions(writer, list(slots.values())), PlannedBody([])
        _Planner(functions, self._body, slots, pool, self._exposed, {}).plan(schedule)
        self._late, self._functions = functions.late, list(functions.planned.values())
        arguments, outputs = set(program.arguments), set(program.outputs)
        self._outputs = [(buffer, slots[buffer]) for buffer in program.outputs]
        self._arguments = [(buffer, slots[buffer], buffer in outputs) for buffer in program.arguments]
        self._new_outputs = [(buffer, slot) for buffer, slot in self._outputs if buffer not in arguments]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        with self._lock, np.errstate(all="ignore"):
            try:
                for (buffer, slot, is_output), array in zip(self._arguments, inputs, strict=True):
                    slot.array = _flat(array.copy() if is_output else array, buffer, slot)
                for buffer, slot in self._new_outputs:
                    _allocate(buffer, slot, buffer in self._exposed)
                replay(self._body.steps)
                return [
                    np.ndarray(buffer.shape, slot.type_of(buffer.dtype), slot.array) for buffer, slot in self._outputs
                ]
            except BaseException:
                for body in self._functions:
                    for parameter in body.parameters:
                        parameter.release()
                raise
            finally:
                for slot in self._late:
                    slot.array = None


class _Functions:
    """Plans each function once, and again only where a narrow float that is bound to it is held in its other form.

    Functions of equal height in the call graph never run at the same time, so they share a pool of tiles.
    """

    def __init__(self, writer: StepWriter, late: list[Slot]) -> None:
        self.writer, self.late, self.kept = writer, late, KeptTiles()
        self.planned: dict[tuple[Function, tuple[bool, ...]], PlannedBody] = {}
        self._pools: dict[int, Pool] = collections.defaultdict(Pool)
        self._heights: dict[Function, int] = {}

    def body(self, function: Function, raw: tuple[bool, ...]) -> PlannedBody:
        if (function, raw) not in self.planned:
            params, ops = function.params, _optimised(function, self.writer, is_program=False)
            body = self.planned[function, raw] = PlannedBody(list(map(Parameter, params, raw)))
            slots: dict[Buffer, Slot] = dict(zip(params, body.parameters, strict=True))
            exposed = maybe_unwritten(ops, params, ())
            loads = {op.dst.storage: op for op in loads_to_keep(ops, function) if op.dst.storage not in exposed}
            _Planner(self, body, slots, self._pools[self._height(function)], exposed, loads).plan(ops)
        return self.planned[function, raw]

    def _height(self, function: Function) -> int:
        if function not in self._heights:
            callees = (op.function for op in function.body if isinstance(op, Invocation))
            self._heights[function] = 1 + max(map(self._height, callees), default=0)
        return self._heights[function]


class _Planner:
    """Writes the steps of one body. A buffer that is not in `slots` has a slot from its first use to its last.

    `exposed` are the buffers that must read as unwritten, and `loads` the tiles that a repeat may keep.
    """

    def __init__(
        self,
        functions: _Functions,
        body: PlannedBody,
        slots: dict[Buffer, Slot],
        pool: Pool,
        exposed: set[Buffer],
        loads: Mapping[Buffer, Copy],
    ) -> None:
        self._functions, self._body, self._slots, self._pool = functions, body, slots, pool
        self._exposed, self._loads = exposed, loads
        self._homes: dict[Buffer, Slot] = {}
        self._steps = body.steps
        slots[ZERO] = Slot(np.empty(0, np.uint8), raw=True)

    def plan(self, ops: Sequence[Op]) -> None:
        slots, writer, steps = self._slots, self._functions.writer, self._steps
        first, last = lifetimes(ops)
        births = collections.deque(item for item in first.items() if item[0] not in slots)
        deaths = _grouped((buffer, last[buffer]) for buffer, _ in births)
        writer.enter(slots, steps, self._body.as_inlined)
        for position, op in enumerate(ops):
            born = []
            while births and births[0][1] == position:
                born.append(births.popleft()[0])
            dying = deaths.pop(position, ())
            if isinstance(op, Invocation):
                self._invoke(op, born, dying)
                writer.enter(slots, steps, self._body.as_inlined)
                continue
            for buffer in born:
                self._place(buffer, steps)
            start = len(steps)
            writer.write(op)
            if type(op) is Copy and op.dst.storage in self._loads:
                steps[start:] = [(self._repeated(op, steps[start:]).run, ())]
            for buffer in dying:
                self._free(buffer, steps)

    def _place(self, buffer: Buffer, steps: list[NumpyCall]) -> None:
        if buffer.data is not None:
            slot = Slot(flat_bits(buffer.data, buffer.dtype), raw=True)
        elif buffer.space in HBM:
            slot = Slot(None, buffer.punned, self._pool.wide)
            self._functions.late.append(slot)
            steps.append((_allocate, (buffer, slot, buffer in self._exposed)))
        else:
            slot = self._pool.take(buffer, buffer.punned)
            if buffer in self._exposed:
                assert slot.array is not None
                steps.append((slot.array.fill, (unwritten(buffer, slot.raw),)))
            elif buffer in self._loads:
                self._homes[buffer], slot = slot, Parameter(buffer, raw=False)
        self._slots[buffer] = slot

    def _free(self, buffer: Buffer, steps: list[NumpyCall]) -> None:
        slot = self._slots.pop(buffer)
        if slot.late:
            steps.append((setattr, (slot, "array", None)))
        elif buffer.data is None:
            self._pool.give_back(self._homes.pop(buffer, slot))

    def _repeated(self, load: Copy, steps: list[NumpyCall]) -> RepeatedLoad:
        buffer = load.dst.storage
        source, tile = self._slots[load.src.storage], self._slots[buffer]
        assert type(source) is Parameter and type(tile) is Parameter
        source.is_followed = source.feeds_tiles = True
        return RepeatedLoad(steps, source, buffer, tile, self._homes[buffer], self._functions.kept)

    def _invoke(self, op: Invocation, born: Sequence[Buffer], dying: Sequence[Buffer]) -> None:
        """The buffers of a table live only from the first pass that binds them to the last."""
        series, count = op.series, op.count
        tables: list[list[Slot]] = [[] for _ in series]
        first, last = dict.fromkeys(born, count), dict.fromkeys(dying, 0)
        passes = max((len(each.table) for each in series), default=1)
        for table, _ in series:
            for number, (buffer, _) in enumerate(table):
                if buffer in first:
                    first[buffer] = min(first[buffer], number)
                if buffer in last:
                    last[buffer] = max(last[buffer], number if len(table) > 1 else passes - 1)
        births, deaths = _grouped(first.items()), _grouped(last.items())
        between = [self._steps, *([] for _ in range(passes))]
        for number in range(passes):
            for buffer in births.get(number, ()):
                self._place(buffer, between[number])
            for slots, (table, _) in zip(tables, series, strict=True):
                if number < len(table) and table[number].buffer in self._slots:
                    slots.append(self._slots[table[number].buffer])
            for buffer in deaths.get(number, ()):
                self._free(buffer, between[number + 1])
        self._steps += self._invokers(op, tables, between[1:-1])
        self._steps += between[-1]

    def _invokers(
        self, op: Invocation, tables: list[list[Slot]], between: list[list[NumpyCall]]
    ) -> Iterator[NumpyCall]:
        """One for all passes, unless a table holds buffers of both forms."""
        params, used = op.function.params, op.function.reach
        forms = [
            {slot.raw for slot in slots} if param in used and has_two_forms(param.dtype) else {True}
            for param, slots in zip(params, tables, strict=True)
        ]
        if any(len(each) > 1 for each in forms):
            for number, steps in enumerate([[], *between]):
                yield from steps
                own = [slots[number : number + 1] if len(slots) > 1 else slots for slots in tables]
                yield from self._invokers(op.call(number), own, [])
            return
        callee = self._functions.body(op.function, tuple([each.pop() for each in forms]))
        bound = zip(callee.parameters, tables, strict=True)
        needed = {parameter: slots for parameter, slots in bound if parameter.uses or parameter.is_followed}
        before = {number: steps for number, steps in enumerate(between, 1) if steps}
        invoker = Invoker(op, self._body, callee, needed, before, self._functions.kept)
        yield invoker.repeat if op.count > 1 else invoker.call, ()


def _optimised(function: Function, writer: StepWriter, is_program: bool) -> list[Op]:
    body = propagate_copies(inline_small_calls(function, is_program)).body
    return with_scales_apart(body) if writer.is_bit_exact else body


def _grouped(places: Iterable[tuple[Buffer, int]]) -> dict[int, list[Buffer]]:
    groups = collections.defaultdict(list)
    for buffer, place in places:
        groups[place].append(buffer)
    return groups


def _flat(array: Array, buffer: Buffer, slot: Slot) -> Array:
    return flat_bits(array, buffer.dtype) if slot.raw else np.ascontiguousarray(array, slot.wide).reshape(-1)


def _allocate(buffer: Buffer, slot: Slot, fill: bool) -> None:
    if buffer.data is not None:
        slot.array = _flat(buffer.data.copy(), buffer, slot)
        return
    slot.array = np.empty(buffer.size, held_as(buffer.dtype, slot.raw, slot.wide))
    if fill:
        slot.array.fill(unwritten(buffer, slot.raw))
