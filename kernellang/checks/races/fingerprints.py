"""Random identity testing: runs the operations that lead to some accesses on fingerprints in place of values.

Elements with equal fingerprints are the same computation of the same inputs. A read of a shared buffer sees the writes
that are ordered before it and no others. Where a buffer is reinterpreted, an element is held as several cells.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from kernellang.checks.races import finite_field
from kernellang.checks.races.cells import Cells
from kernellang.checks.races.happens_before import CoreSegment, HappensBefore, SharedAccess, is_shared
from kernellang.ir import regions
from kernellang.ir.analysis.footprints import Array, affine, windows
from kernellang.ir.analysis.liveness import lifetimes
from kernellang.ir.dtypes import DType, float32, int32
from kernellang.ir.memory import Buffer, View, unrepeated_shape
from kernellang.ir.ops import Copy, Iota, Map, Matmul, Op, Operand, Reduce, Scan
from kernellang.ir.regions import EMPTY, Region
from kernellang.ir.scalars import Expr

_UNWRITTEN = int(finite_field.scrambled("unwritten"))
_CELL_FACTORS = np.array([1, 314_159, 271_828, 141_421])

_Write = tuple[CoreSegment, View, Array]
_Version = tuple[Buffer, int]


class Fingerprints:
    """`of[access]` has the shape of the access's plain view, and a last axis for the cells of an element.

    With `shallow`, what a shared buffer holds at a barrier of all cores counts as a new input. That spares all the work
    that led up to it, and equal fingerprints still mean equal values; but equal values may be missed.
    """

    def __init__(
        self, order: HappensBefore, arguments: list[Buffer], wanted: Iterable[SharedAccess], shallow: bool = False
    ) -> None:
        self.of: dict[SharedAccess, Array] = {}
        self._shallow = shallow
        asked: dict[int, list[SharedAccess]] = {}
        for access in wanted:
            asked.setdefault(access.position, []).append(access)
        positions = self._leading_to(order, asked)
        ops = [order.ops[position] for position in positions]
        _, last = lifetimes(ops)
        self._units = _cell_sizes(ops, last)
        self._given = {*arguments, *(buffer for buffer in last if buffer.data is not None)}
        self._names: dict[_Version, str] = {}
        self._private: dict[Buffer, Cells] = {}
        self._logs: dict[_Version, list[_Write]] = {}
        self._seen: dict[tuple[_Version, int], tuple[Cells, int, list[_Write]]] = {}
        for step, (position, computed) in enumerate(positions.items()):
            op, segment = order.ops[position], order.segments[position]
            result = self._result(op, segment) if computed else None
            for access in asked.get(position, ()):
                cells = result if access.writes else self._cells(access.view, segment)
                assert cells is not None
                self.of[access] = cells.copy()
            if result is not None:
                self._store(op.writes()[0], result, segment)
            for view in (*op.reads(), *op.writes()):
                if last[view.storage] == step:
                    self._private.pop(view.storage, None)

    def _version(self, buffer: Buffer, segment: CoreSegment) -> _Version:
        return buffer, segment.era if self._shallow and buffer.written and is_shared(buffer) else 0

    def _leading_to(self, order: HappensBefore, asked: dict[int, list[SharedAccess]]) -> dict[int, bool]:
        """The positions that matter to the asked accesses, in order, and whether the result of each is needed."""
        needed: dict[_Version, Region] = {}
        chosen: dict[int, bool] = {}
        for position in range(max(asked), -1, -1):
            op, segment, accesses = order.ops[position], order.segments[position], asked.get(position, ())
            views = [access.view for access in accesses if not access.writes]
            computed = len(views) < len(accesses)
            for dst in op.writes():
                version = self._version(dst.storage, segment)
                partial = dst.index is not None or any(view.index and view.index.skip for view in op.reads())
                if needed.get(version) and regions.intersect(needed[version], touched := regions.footprint(dst, 1)):
                    computed = True
                    if not partial and not is_shared(dst.storage):
                        needed[version] = regions.subtract(needed[version], touched)
                if computed:
                    views += [*op.reads(), dst] if partial else op.reads()
            for view in views:
                if view.storage.written:
                    version = self._version(view.storage, segment)
                    needed[version] = regions.union(needed.get(version, EMPTY), regions.footprint(view, 1))
            if computed or accesses:
                chosen[position] = computed
        return dict(reversed(chosen.items()))

    def span(self, view: View) -> int:
        """The cells of an element."""
        return max(1, view.dtype.itemsize // self._units.get(view.storage, 4))

    def _initial(self, version: _Version, cells: Array) -> Array:
        buffer, name = version[0], self._names.setdefault(version, f"tensor {len(self._names)}")
        span = self.span(buffer.whole())
        values = finite_field.narrowed(finite_field.scrambled(name, cells // span), buffer.dtype, float32)
        return values if span == 1 else finite_field.multiply(values, _CELL_FACTORS[cells % span])

    def _fresh(self, version: _Version) -> Cells:
        buffer, era = version
        count = buffer.size * self.span(buffer.whole())
        if era or buffer in self._given:
            return Cells(count, functools.partial(self._initial, version))
        return Cells(count, lambda numbers: np.full_like(numbers, _UNWRITTEN))

    def _memory(self, buffer: Buffer, segment: CoreSegment) -> Cells:
        version = self._version(buffer, segment)
        if not is_shared(buffer):
            if buffer not in self._private:
                self._private[buffer] = self._fresh(version)
            return self._private[buffer]
        log = self._logs.get(version, [])
        cells, done, waiting = self._seen.get((version, segment.core)) or (self._fresh(version), 0, [])
        unordered = []
        for write in (*waiting, *log[done:]):
            if segment.follows(write[0]):
                cells.write(write[1], self.span(write[1]), write[2])
            else:
                unordered.append(write)
        self._seen[version, segment.core] = (cells, len(log), unordered)
        return cells

    def _cells(self, view: View, segment: CoreSegment) -> Array:
        storage, span = view.storage, self.span(view)
        if storage.written or storage not in self._given:
            return self._memory(storage, segment).read(view, span)
        elements = affine(unrepeated_shape(view.shape, view.strides), view.strides, view.offset)
        addresses = elements[..., None] * span + np.arange(span)
        return np.broadcast_to(self._initial((storage, 0), addresses), (*view.shape, span))

    def _store(self, view: View, cells: Array, segment: CoreSegment) -> None:
        view = view if view.index is None else windows(view)
        if is_shared(view.storage):
            self._logs.setdefault(self._version(view.storage, segment), []).append((segment, view, cells))
        else:
            self._memory(view.storage, segment).write(view, self.span(view), cells)

    def _values(self, view: View, segment: CoreSegment) -> Array:
        return _joined(self._cells(view, segment))

    def _widened(self, view: View, segment: CoreSegment, compute: DType = float32) -> Array:
        values = self._values(view, segment)
        return finite_field.widened(values, view.dtype) if compute is float32 else values

    def _converted(self, values: Array, dst: View, origin: DType) -> Array:
        """The cells that a copy stores."""
        if origin is dst.dtype or (origin.kind == "int" and origin.itemsize < 4 and dst.dtype is int32):
            return self._split(values, dst, None)
        return self._split(finite_field.widened(values, origin), dst, float32)

    def _split(self, values: Array, dst: View, compute: DType | None) -> Array:
        """The cells of a result that was computed in that type, or that is stored as it is."""
        values = np.broadcast_to(
            values if compute is None else finite_field.narrowed(values, dst.dtype, compute), dst.shape
        )[..., None]
        span = self.span(dst)
        return values if span == 1 else finite_field.multiply(values, _CELL_FACTORS[:span])

    def _result(self, op: Op, segment: CoreSegment) -> Array:
        if type(op) is Copy:
            return self._copied(op, segment)
        if type(op) is Map:
            operands = [self._operand(operand, op, segment) for operand in op.operands]
            return self._split(_evaluate(op.expr, operands), op.dst, op.compute)
        compute = op.compute if type(op) is Reduce else float32
        dst, inputs = op.writes()[0], [self._widened(view, segment, compute) for view in op.reads()]
        if type(op) is Reduce:
            axes = tuple(axis for axis, size in enumerate(dst.shape) if size != op.src.shape[axis])
            return self._split(finite_field.fold(op.function, inputs[0], axes), dst, op.compute)
        if type(op) is Matmul:
            values = finite_field.add(finite_field.product(inputs[0].T, inputs[1]), inputs[2] if op.accumulate else 0)
        elif type(op) is Scan:
            values = _scanned(op, *inputs)
        else:  # a sort
            values = finite_field.scrambled("sort", _digest(inputs[0].T)[:, None], np.arange(dst.shape[1]))
        return self._split(values, dst, float32)

    def _operand(self, operand: Operand, op: Map, segment: CoreSegment) -> Array:
        if isinstance(operand, View):
            return self._widened(operand, segment, op.compute)
        if isinstance(operand, Iota):
            return finite_field.whole_numbers(affine(op.dst.shape, operand.strides, operand.offset))
        return finite_field.number(operand)

    def _copied(self, op: Copy, segment: CoreSegment) -> Array:
        dst, src = op.dst, op.src
        if src.index is not None:
            table = windows(src)
            if not src.storage.written:  # its first row says which part of which tensor it is
                table.shape = (1, *table.shape[1:])
            steps = finite_field.multiply(self._values(src.index.values, segment), finite_field.number(src.index.scale))
            values = finite_field.scrambled("gather", _digest(self._values(table, segment)), steps)
            if src.index.skip:
                values = finite_field.scrambled("skip", values, self._values(dst, segment))
            return self._converted(values, dst, src.dtype)
        if dst.index is not None:
            reach = windows(dst)
            stored = _joined(self._converted(self._values(src, segment), dst, src.dtype))
            moved = finite_field.scrambled("scatter", stored, self._values(dst.index.values, segment))
            summed = finite_field.fold(
                "add", moved, tuple(axis for axis, size in enumerate(reach.shape[1:]) if size == 1)
            )
            return self._split(finite_field.add(self._values(reach, segment), summed), reach, None)
        if src.dtype is dst.dtype:
            return self._cells(src, segment)
        return self._converted(self._values(src, segment), dst, src.dtype)


def _cell_sizes(ops: list[Op], buffers: Iterable[Buffer]) -> dict[Buffer, int]:
    """In bytes, for the reinterpreted buffers and all that exchange bits with them."""
    partners: dict[Buffer, list[Buffer]] = {}
    for op in ops:
        if type(op) is Copy and op.src.dtype is op.dst.dtype:
            partners.setdefault(op.src.storage, []).append(op.dst.storage)
            partners.setdefault(op.dst.storage, []).append(op.src.storage)
    sizes: dict[Buffer, int] = {}
    for punned in sorted((buffer for buffer in buffers if buffer.punned), key=lambda buffer: buffer.grain):
        pending = [punned]
        while pending:
            if (buffer := pending.pop()) not in sizes:
                sizes[buffer] = punned.grain
                pending += partners.get(buffer, ())
    return sizes


def _joined(cells: Array) -> Array:
    """The value that the cells were split from, or else one that depends on them all."""
    value = first = cells[..., 0]
    for place in range(1, cells.shape[-1]):
        excess = finite_field.add(
            cells[..., place], finite_field.multiply(first, finite_field.MODULUS - int(_CELL_FACTORS[place]))
        )
        value = finite_field.add(value, finite_field.multiply(excess, 7919 * place + 13))
    return value


def _digest(values: Array) -> Array:
    """One fingerprint for all that lies along the first axis, in its order."""
    weights = finite_field.scrambled("position", np.arange(len(values))).reshape(-1, *(1,) * (values.ndim - 1))
    return np.asarray(finite_field.fold("add", finite_field.multiply(values, weights), (0,))[0])


def _evaluate(expr: Expr, operands: Sequence[Array]) -> Array:
    if isinstance(expr, int):
        return operands[expr]
    if expr[0] == "const":
        return finite_field.number(expr[1])
    arguments = [_evaluate(argument, operands) for argument in expr[1:]]
    return finite_field.apply(expr[0], arguments)


def _scanned(op: Scan, first: Array, second: Array, initial: Array) -> Array:
    state, states = initial[:, 0], []
    for left, right in zip(first.T, second.T, strict=True):
        state = finite_field.apply(op.inner, (state, left) if op.reverse_inner else (left, state))
        state = finite_field.apply(op.outer, (right, state) if op.reverse_outer else (state, right))
        states.append(state)
    return np.stack(states, axis=1)
