"""Value numbering: writes with equal numbers store equal data, because equal operations made it from equal operands.

Unequal numbers prove nothing. Cores that tile one computation differently are told apart by fingerprints.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable

from kernellang.checks.races.happens_before import CoreSegment, HappensBefore, is_shared
from kernellang.ir import regions
from kernellang.ir.analysis.accesses import summary
from kernellang.ir.analysis.data_flow import function_graph, reachable
from kernellang.ir.functions import Call, Function, Invocation, Repeat
from kernellang.ir.memory import Buffer, Index, View, is_whole
from kernellang.ir.ops import Copy, Iota, Map, Matmul, Op, Reduce, Scan

_SYMMETRIC = {(function, 0, 1) for function in ("add", "multiply", "maximum", "minimum")}


class ValueNumbering:
    """By position in the order: `values`, what an operation writes, and `indices`, its run-time index. `idle` holds
    the copies of a view onto itself. `call_values` says what an invocation writes to a shared buffer, and where.
    """

    def __init__(self, order: HappensBefore, arguments: list[Buffer]) -> None:
        self.values: dict[int, int] = {}
        self.indices: dict[int, int] = {}
        self.call_values: dict[tuple[int, Buffer], Hashable] = {}
        self._slices: dict[tuple[Function, Buffer], tuple[int, list[Buffer]]] = {}
        self.idle: set[int] = set()
        self._numbers: dict[Hashable, int] = {}
        self._contents: dict[Buffer, Hashable] = {buffer: buffer for buffer in arguments if not buffer.written}
        self._shared: dict[tuple[Buffer, int, int], int] = {}
        for position, (op, segment) in enumerate(zip(order.ops, order.segments, strict=True)):
            if type(op) is Call or type(op) is Repeat:
                for part in _uniform_parts(op):
                    self._invoke(position, part, segment)
                continue
            for dst in op.writes():
                self._write(position, op, dst, segment)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 2)

    def _invoke(self, position: int, op: Invocation, segment: CoreSegment) -> None:
        function, series = op.function, dict(zip(op.function.params, op.series, strict=True))

        def given(param: Buffer) -> Hashable:
            ((buffer, offset),), step = series[param]
            matters = param in function.reach and summary(function)[param].consumed
            return offset, step, (self._contents.get(buffer) or self._held(buffer, segment)) if matters else None

        values: dict[Buffer, int] = {}
        for param in (param for param, reach in function.reach.items() if reach.written):
            code, inputs = self._slice(function, param)
            values[param] = self._number((code, op.count, *map(given, inputs)))
        for param, value in values.items():
            buffer = series[param].table[0].buffer
            if is_shared(buffer):
                self.call_values[position, buffer] = self._number((self.call_values.get((position, buffer)), value))
                key = (buffer, segment.core, segment.era)
                self._shared[key] = self._number((self._shared.get(key), value))
            elif regions.count(summary(function)[param].defined) == buffer.nbytes:
                self._contents[buffer] = value
            else:
                self._contents[buffer] = self._number((self._contents.get(buffer), value))

    def _slice(self, function: Function, param: Buffer) -> tuple[int, list[Buffer]]:
        """A number for the operations that a parameter depends on, and the parameters in the order of their use there.

        Each core folds its loops into functions of its own, and these can differ in what they do to other buffers.
        """
        if (function, param) in self._slices:
            return self._slices[function, param]
        needed, names = reachable(function_graph(function), [param]), {param: 0}

        def form(part: object) -> Hashable:
            if isinstance(part, Buffer):
                return names.setdefault(part, len(names)) if part.data is None else part
            if isinstance(part, View):
                return form(part.storage), part.shape, part.strides, part.offset, id(part.dtype), form(part.index)
            if isinstance(part, Op | Iota | Index):
                fields = (field.name for field in dataclasses.fields(part) if field.name != "instruction")
                return type(part).__name__, *[form(getattr(part, name)) for name in fields]
            return tuple(map(form, part)) if isinstance(part, tuple) else part

        code: list[Hashable] = []
        for op in function.body:
            if not isinstance(op, Invocation):
                code += [form(op) for view in op.writes() if view.storage in needed]
                continue
            series = dict(zip(op.function.params, op.series, strict=True))
            slices = [
                self._slice(op.function, inner)
                for inner, reach in op.function.reach.items()
                if reach.written and any(buffer in needed for buffer, _ in series[inner].table)
            ]
            if slices:
                code.append((op.count, *[(number, *[form(series[each]) for each in used]) for number, used in slices]))
        params = set(function.params)
        number = self._number((*code, tuple([each in params for each in names])))
        self._slices[function, param] = number, [each for each in names if each in params]
        return self._slices[function, param]

    def _held(self, buffer: Buffer, segment: CoreSegment) -> Hashable:
        if not is_shared(buffer):
            return buffer.data is None or buffer  # all that nothing wrote is alike
        # Since the last barrier of all, a core sees its own writes, and those of others only if it heard from them.
        own = self._shared.get((buffer, segment.core, segment.era))
        return (buffer, segment.era, own, segment.informed and segment) if buffer.written else buffer

    def _operand(self, view: View, segment: CoreSegment) -> Hashable:
        contents = self._contents.get(view.storage) or self._held(view.storage, segment)
        return contents, view.shape, view.strides, view.offset, id(view.dtype)

    def _write(self, position: int, op: Op, dst: View, segment: CoreSegment) -> None:
        numbers, storage = self._numbers, dst.storage
        made: Hashable
        if type(op) is Copy:
            src = op.src
            if dst.dtype is src.dtype and src.storage in self._contents and _is_own(dst) and _is_own(src):
                self._contents[storage] = self._contents[src.storage]
                return
            made = self._operand(src, segment)
            if index := op.index:
                steering = (self._operand(index.values, segment), index.scale, index.limit, index.skip)
                self.indices[position] = numbers.setdefault(steering, len(numbers) + 2)
                made = (made, src.index and (steering, index.skip and self._operand(dst, segment)))
        else:
            made = self._computation(op, segment)
        value = numbers.setdefault((made, id(dst.dtype)), len(numbers) + 2)
        place = (dst.shape, dst.strides, dst.offset, dst.index and self.indices[position])
        if is_shared(storage):
            self.values[position] = value
            if type(op) is Copy and made == self._operand(dst, segment) and op.src.storage is storage:
                self.idle.add(position)
            key = (storage, segment.core, segment.era)
            self._shared[key] = numbers.setdefault((self._shared.get(key), place, value), len(numbers) + 2)
        elif is_whole(dst):
            self._contents[storage] = value
        else:
            self._contents[storage] = numbers.setdefault((self._contents.get(storage), place, value), len(numbers) + 2)

    def _computation(self, op: Op, segment: CoreSegment) -> Hashable:
        if type(op) is Map:
            operands = [
                self._operand(each, segment) if isinstance(each, View) else _immediate(each) for each in op.operands
            ]
            either_way = len(operands) == 2 and op.expr in _SYMMETRIC
            return op.expr, id(op.compute), op.dst.shape, frozenset(operands) if either_way else tuple(operands)
        rule: Hashable = None
        if type(op) is Reduce:
            rule = (op.function, id(op.compute))
        elif type(op) is Scan:
            rule = (op.inner, op.outer, op.reverse_inner, op.reverse_outer)
        elif type(op) is Matmul:
            rule = op.accumulate
        return type(op).__name__, rule, op.writes()[0].shape, *[self._operand(view, segment) for view in op.reads()]


def _uniform_parts(op: Invocation) -> Iterable[Invocation]:
    """Invocations without tables."""
    return op.calls() if any(len(table) > 1 for table, _ in op.series) else (op,)


def _immediate(operand: Iota | float) -> Hashable:
    return (operand.strides, operand.offset) if isinstance(operand, Iota) else operand


def _is_own(view: View) -> bool:
    """Whether the view is the whole of a buffer that the cores do not share."""
    return not is_shared(view.storage) and is_whole(view)
