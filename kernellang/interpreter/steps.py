"""Core operations as NumPy calls, with their views and `out=` arrays built once so that a run only replays them.

c = map add(a, b)    # c is bfloat16    ->    np.add(a, b, c); round_to_bfloat16(c, c)
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernellang.errors import KernelError
from kernellang.interpreter import formats, scalar_functions
from kernellang.interpreter.expressions import immediate, linearize
from kernellang.interpreter.formats import Array
from kernellang.interpreter.indexed import IndexedAccess
from kernellang.interpreter.mx_scales import UnscaledMatmul
from kernellang.interpreter.storage import FLOAT32, FLOAT64, LateView, Parameter, ParameterView, Pool, Slot, held_as
from kernellang.ir import ops
from kernellang.ir.dtypes import UNSIGNED, DType, float32, int32
from kernellang.ir.faults import cores_diverge, index_out_of_range, too_many_trips
from kernellang.ir.memory import Buffer, View, is_contiguous
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options

NumpyCall = tuple[Callable[..., Any], Sequence[Any]]
"""One step of a plan. Its arguments are a list if a call puts views of its parameters there."""

# Temporaries by number. Operands, and an expression's own, count up from `OPERANDS`.
RESULT, _ROUNDED, _GATHERED, _CONVERTED, _STAGED, OPERANDS = range(6)
_REMEMBERED = 4096
# Rows whose pitch is a multiple of this many bytes fall into a few of the host's cache sets, and evict one another.
_CROWDING_PITCH, _FEWEST_CROWDING, _SMALLEST_STAGED, _ROW_PADDING = 1024, 32, 4096, 16


def replay(steps: Sequence[NumpyCall]) -> None:
    for function, arguments in steps:
        function(*arguments)


def _call_late(function: Callable[..., Any], *arguments: Any) -> None:
    function(*[argument.bind() if type(argument) is LateView else argument for argument in arguments])


class StepWriter:
    """Appends to `steps`. Every buffer that an operation touches must be in `slots` by then."""

    def __init__(self, slots: dict[Buffer, Slot], pool: Pool, exactness: Exactness, options: Options) -> None:
        self.steps: list[NumpyCall] = []
        self.slots = slots
        self._temporary = pool.temporary
        self._precise, self.is_bit_exact = exactness >= Exactness.PRECISE, exactness is Exactness.BIT_EXACT
        self._options = options
        self._as_inlined: Callable[[ops.Copy], ops.Copy] = lambda op: op
        self._is_pending = False  # whether a view of this operation gets its array only in a run
        self._planned: dict[tuple[Any, ...], list[NumpyCall]] = {}
        self._rules: dict[type, Callable[[Any], None]] = {
            ops.Copy: self._copy,
            ops.Map: self._remembered_map,
            ops.Reduce: self._reduce,
            ops.Scan: self._scan,
            ops.Matmul: self._bit_exact_matmul if self.is_bit_exact else self._matmul,
            UnscaledMatmul: self._bit_exact_matmul,
            ops.Sort: self._sort,
            ops.Barrier: lambda op: None,  # the schedule's order already honours it
            ops.Loop: self._loop,
            ops.Print: self._print,
        }

    def enter(
        self, slots: dict[Buffer, Slot], steps: list[NumpyCall], as_inlined: Callable[[ops.Copy], ops.Copy]
    ) -> None:
        """Goes on in another body. `as_inlined` gives an operation of it as a finding must name it."""
        self.slots, self.steps, self._as_inlined = slots, steps, as_inlined

    def write(self, op: ops.Op) -> None:
        self._is_pending = False
        self._rules[type(op)](op)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> None:
        if not self._is_pending:
            self.steps.append((function, arguments))
            return
        if LateView in map(type, arguments):
            function, arguments = _call_late, (function, *arguments)
        if ParameterView not in map(type, arguments):
            self.steps.append((function, arguments))
            return
        patched = list(arguments)
        for place, view in enumerate(arguments):
            if type(view) is ParameterView:
                view.parameter.uses.setdefault(view, []).append((patched, place))
        self.steps.append((function, patched))

    def _array(self, view: View, held: np.dtype[Any] | None = None) -> Any:
        slot = self.slots[view.storage]
        if slot.array is None:
            self._is_pending = True
        return slot.view(view, held or held_as(view.dtype, slot.raw))

    def _assign(self, out: Any, values: Any) -> None:
        self._call(operator.setitem, out, ..., self._uncrowded(values, out))

    def _uncrowded(self, values: Any, out: Any) -> Any:
        """`values`, or else a copy with padded rows, where they are to be read across rows that crowd the cache."""
        shape = getattr(values, "shape", ())
        if len(shape) < 2 or math.prod(shape) < _SMALLEST_STAGED or shape != out.shape:
            return values
        across, along = _innermost(out), _innermost(values)
        pitch = values.strides[across]
        if across == along or not pitch or pitch % _CROWDING_PITCH or shape[across] < _FEWEST_CROWDING:
            return values
        order = [*(axis for axis in range(len(shape)) if axis != along), along]
        padded = (*(shape[axis] for axis in order[:-1]), shape[along] + _ROW_PADDING)
        staged = self._temporary(_STAGED, padded, values.dtype)[..., : shape[along]].transpose(np.argsort(order))
        self._call(operator.setitem, staged, ..., values)
        return staged

    def _widen_into(self, out: Any, array: Any, dtype: DType) -> None:
        if dtype.kind == "float" and array.dtype != FLOAT32:
            self._call(formats.decoding(dtype), out, self._uncrowded(array, out))
        else:
            self._assign(out, array)

    def _widened(self, view: View, number: int) -> Any:
        array = self._array(view)
        if array.dtype is FLOAT32:
            return array
        wide = self._temporary(number, view.shape)
        self._widen_into(wide, array, view.dtype)
        return wide

    def _narrow_into(self, out: Any, dtype: DType, values: Any, keeps_all: bool) -> None:
        """`keeps_all` says that `out` is spared rounding, where the target is not precise."""
        if dtype.kind == "float" and out.dtype != FLOAT32:
            rounded = self._temporary(_ROUNDED, out.shape)
            self._call(formats.narrowing(dtype), rounded, self._uncrowded(values, rounded))
            self._call(formats.encoding(dtype), out, rounded)
        elif dtype is not float32 and not keeps_all:
            self._call(formats.narrowing(dtype), out, self._uncrowded(values, out))
        elif out is not values:
            self._assign(out, values)

    def _keeps_all(self, view: View) -> bool:
        return not self._precise and view.dtype.kind == "float" and not self.slots[view.storage].raw

    def _result(self, dst: View) -> tuple[Any, Any]:
        """The destination's array, and the float32 array to compute into before `_finish`."""
        out = self._array(dst)
        return out, out if out.dtype is FLOAT32 else self._temporary(RESULT, dst.shape)

    def _finish(self, dst: View, out: Any, result: Any) -> None:
        if dst.dtype is not float32 or out is not result:
            self._narrow_into(out, dst.dtype, result, self._keeps_all(dst))

    def _convert(self, out: Any, dst: View, array: Any, src: View) -> None:
        same = dst.dtype is src.dtype and (self._precise or self._keeps_all(dst) or not self._keeps_all(src))
        if same and out.dtype is array.dtype:
            self._assign(out, array)
        elif dst.dtype is float32 or (same and out.dtype is FLOAT32):
            self._widen_into(out, array, src.dtype)
        elif same:
            self._call(formats.encoding(dst.dtype), out, array)
        else:
            if array.dtype is not FLOAT32:
                array, narrow = self._temporary(RESULT, out.shape), array
                self._widen_into(array, narrow, src.dtype)
            self._narrow_into(out, dst.dtype, array, self._keeps_all(dst))

    def _copy(self, op: ops.Copy) -> None:
        dst, src = op.dst, op.src
        if op.index is None:
            if not self._move_run(dst, src):
                self._convert(self._array(dst), dst, self._array(src), src)
            return
        is_silent = op.index.skip or self._options.level("out-of-bounds", op.instruction.site) == "off"
        fault = None if is_silent else functools.partial(_report_index, self._options, self._as_inlined, op)
        access = IndexedAccess(src if src.index else dst, fault)
        windows, indices = self._array(access.windows), self._array(access.indices)
        if dst.index is not None:
            converted = self._temporary(_CONVERTED, dst.shape, windows.dtype)
            self._convert(converted, dst, self._array(src), src)
            self._call(access.scatter, windows, indices, converted)
            return
        out = self._array(dst)
        if dst.dtype is src.dtype and out.dtype is windows.dtype and self._precise:
            self._call(access.gather, out, windows, indices)
            return
        gathered = self._temporary(_GATHERED, dst.shape, windows.dtype)
        converted = self._temporary(_CONVERTED, dst.shape, out.dtype)
        self._call(access.gather, gathered, windows, indices)
        self._convert(converted, dst, gathered, src)
        self._call(access.keep_gathered, out, converted)

    def _move_run(self, dst: View, src: View) -> bool:
        """A load or store of consecutive elements is a slice, which on small tiles costs a third of a strided view."""
        to, source, dtype = self.slots[dst.storage], self.slots[src.storage], dst.dtype
        if to.late == source.late or not (dtype is src.dtype is dst.storage.dtype is src.storage.dtype):
            return False
        converts = to.raw != source.raw and dtype.kind == "float" and dtype is not float32
        if converts or not (is_contiguous(dst.shape, dst.strides) and is_contiguous(src.shape, src.strides)):
            return False
        move, hbm, tile = (Slot.write, dst, src) if to.late else (Slot.read, src, dst)
        size = dst.size
        flat = self._array(View(tile.storage, dtype, (size,), (1,), tile.offset))
        self._call(move, to if to.late else source, slice(hbm.offset, hbm.offset + size), flat)
        return True

    def _operand(self, operand: ops.Operand, op: ops.Map | ops.Reduce, number: int) -> Any:
        compute = op.compute
        if isinstance(operand, View):
            if compute is float32:
                return self._widened(operand, number)
            if operand.dtype.itemsize == 4:
                return self._array(operand, compute.numpy)
            extended = self._temporary(number, operand.shape, compute.numpy)
            self._assign(extended, self._array(operand, UNSIGNED[operand.dtype.itemsize].numpy))
            return extended
        if isinstance(operand, ops.Iota):
            positions = scalar_functions.iota(op.dst.shape, operand.strides)
            values = self._temporary(number, positions.shape, compute.numpy)
            if operand.origin is None:
                self._call(_shift_iota, values, positions, immediate(operand.offset, int32))
            else:
                origin = self.slots[operand.origin]
                assert type(origin) is Parameter
                origin.is_followed = True
                self._call(_shift_iota_from, values, positions, operand.offset, origin)
            return values
        return immediate(operand, compute)

    def _integer_result(self, dst: View, compute: DType) -> tuple[Any, Any]:
        if dst.dtype.itemsize == 4:
            out = self._array(dst, compute.numpy)
            return out, out
        return self._array(dst), self._temporary(RESULT, dst.shape, compute.numpy)

    def _finish_in(self, compute: DType, dst: View, out: Any, result: Any) -> None:
        if compute is float32:
            self._finish(dst, out, result)
        elif out is not result:
            self._assign(out, result)

    def _remembered_map(self, op: ops.Map) -> None:
        """The passes of a loop get the same slots again, and share their steps: less to plan, and less to fetch."""
        slots = self.slots
        key: list[Any] = [op.expr, op.compute]
        for each in (op.dst, *op.operands):
            if isinstance(each, View):
                key += (slots[each.storage], each.dtype, each.offset, each.shape, each.strides)
            elif isinstance(each, ops.Iota):
                key.append((each.strides, each.offset, each.origin and slots[each.origin]))
            else:
                key.append(each or repr(each))
        steps = self._planned.get(frozen := tuple(key))
        if steps is not None:
            self.steps += steps
            return
        start = len(self.steps)
        self._map(op)
        if len(self._planned) >= _REMEMBERED:
            self._planned.clear()
        self._planned[frozen] = self.steps[start:]

    def _map(self, op: ops.Map) -> None:
        dst, compute = op.dst, op.compute
        arrays = [self._operand(operand, op, OPERANDS + place) for place, operand in enumerate(op.operands)]
        out, result = self._result(dst) if compute is float32 else self._integer_result(dst, compute)
        if type(op.expr) is int:
            self._assign(result, arrays[op.expr])
        else:
            constants, temporaries, calls = linearize(op.expr, len(arrays), compute)
            first = OPERANDS + len(arrays)
            arrays += constants
            for number in range(first, first + temporaries):
                arrays.append(self._temporary(number, dst.shape, compute.numpy))
            arrays.append(result)
            for name, places in calls:
                self._call(scalar_functions.FUNCTIONS[name], *[arrays[place] for place in places])
        self._finish_in(compute, dst, out, result)

    def _reduce(self, op: ops.Reduce) -> None:
        dst, compute = op.dst, op.compute
        source = self._operand(op.src, op, OPERANDS)
        out, result = self._result(dst) if compute is float32 else self._integer_result(dst, compute)
        axes = tuple([axis for axis, size in enumerate(dst.shape) if size == 1])
        self._call(scalar_functions.REDUCERS[op.function], source, axes, None, result, True)
        self._finish_in(compute, dst, out, result)

    def _scan(self, op: ops.Scan) -> None:
        from kernellang.interpreter.scan import OPERATORS, scan

        inputs = [self._widened(view, OPERANDS + place) for place, view in enumerate(op.reads())]
        out, result = self._result(op.dst)
        if any(view.storage is op.dst.storage for view in op.reads()):
            result = self._temporary(RESULT, op.dst.shape)
        numbers = OPERATORS.index(op.inner), OPERATORS.index(op.outer)
        self._call(scan, result, *inputs, *numbers, bool(op.reverse_inner), bool(op.reverse_outer))
        self._finish(op.dst, out, result)

    def _matrix(self, view: View, number: int) -> Any:
        """The operand in a form that BLAS takes as it is."""
        array = self._widened(view, number)
        if type(array) is LateView or not _suits_blas(array):
            array, strided = self._temporary(number, view.shape), array
            self._assign(array, strided)
        return array

    def _matmul(self, op: ops.Matmul) -> None:
        dst = op.dst
        stationary, moving = self._matrix(op.stationary, OPERANDS), self._matrix(op.moving, OPERANDS + 1)
        out, result = self._result(dst)
        direct = not op.accumulate and type(result) is not LateView and _suits_blas(result)
        product = result if direct else self._temporary(OPERANDS + 2, dst.shape)
        self._call(np.matmul, stationary.T, moving, product)
        if op.accumulate:
            self._call(np.add, self._widened(dst, OPERANDS + 3), product, result)
        self._finish(dst, out, result if op.accumulate else product)

    def _bit_exact_matmul(self, op: ops.Matmul) -> None:
        from kernellang.interpreter.tensor_engine import multiply

        if not op.lanes:
            message = "bit_exact needs to know whether this matmul is double_row, and its binary is too old to say"
            raise KernelError(op.instruction.site.finding("unsupported", message, "compile it again from its source"))
        arrays = [self._widened(view, OPERANDS + place) for place, view in enumerate(op.reads())]
        if type(op) is UnscaledMatmul:
            pairs = (op.stationary, arrays[:2]), (op.moving, arrays[2:4])
            arrays[:4] = [self._temporary(OPERANDS + 5 + place, pairs[place][0].shape, FLOAT64) for place in (0, 1)]
            for scaled, (_, factors) in zip(arrays, pairs, strict=False):
                self._call(_multiply_in_float64, scaled.reshape(factors[0].shape), *factors)
        out, result = self._result(op.dst)
        self._call(multiply, result, *arrays[:2], op.lanes, *arrays[2:])
        self._finish(op.dst, out, result)

    def _sort(self, op: ops.Sort) -> None:
        self._call(scalar_functions.largest_positions, self._array(op.dst), self._widened(op.src, OPERANDS))

    def _loop(self, op: ops.Loop) -> None:
        outer, self.steps = self.steps, []
        for inner in op.body:
            self.write(inner)
        body, self.steps = self.steps, outer
        conditions = [self._array(condition) for condition in op.conditions]
        self._call(_run_loop, op, body, self._options.max_trips if op.trips is None else op.trips, *conditions)

    def _print(self, op: ops.Print) -> None:
        arrays = [
            self._widened(view, OPERANDS + place) if view.dtype.kind == "float" else self._array(view)
            for place, view in enumerate(op.values)
        ]
        self._call(_hand_over, op.sink, *arrays)


def _innermost(array: Any) -> int:
    """The axis along which NumPy walks fastest."""
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    return min(axes, key=lambda axis: abs(array.strides[axis]) or math.inf)


def _suits_blas(matrix: Array) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    return (across == 4 and down >= 4 * columns) or (down == 4 and across >= 4 * rows)


def _multiply_in_float64(out: Array, left: Array, right: Array) -> None:
    np.multiply(left, right, out, dtype=FLOAT64)


def _shift_iota(out: Array, positions: Array, offset: Array) -> None:
    np.add(positions, offset, out, casting="unsafe")


def _shift_iota_from(out: Array, positions: Array, offset: int, origin: Parameter) -> None:
    _shift_iota(out, positions, immediate(origin.start + offset, int32))


def _report_index(options: Options, as_inlined: Callable[[ops.Copy], ops.Copy], copy: ops.Copy, value: int) -> None:
    copy = as_inlined(copy)
    options.report(index_out_of_range(copy.instruction, copy.src if copy.src.index else copy.dst, value))


def _hand_over(sink: Callable[[Sequence[Array]], None], *arrays: Array) -> None:
    sink([array.copy() for array in arrays])


def _run_loop(loop: ops.Loop, body: Sequence[NumpyCall], limit: int, *conditions: Array) -> None:
    for trips in range(limit + 1):
        going = [bool(condition.item()) for condition in conditions]
        if not any(going):
            return
        if not all(going):
            raise KernelError(cores_diverge(loop.instruction))
        if trips < limit:
            replay(body)
    raise KernelError(too_many_trips(loop.instruction, limit))
