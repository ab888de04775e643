"""A plan that computes in float64, and leaves every rounding to a `Rounding` that each run chooses.

c = map add(a, b)    # c is bfloat16    ->    np.add(a, b, c); rounding.computed(c); rounding.stored(c, bfloat16)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernellang.checks.rewriting import skipping
from kernellang.comparing.rounding import Rounding, rounds
from kernellang.interpreter import formats, scalar_functions
from kernellang.interpreter.expressions import linearize
from kernellang.interpreter.formats import Array
from kernellang.interpreter.plan import NumpyPlan
from kernellang.interpreter.steps import OPERANDS, RESULT, StepWriter
from kernellang.interpreter.storage import FLOAT64, Pool, Slot
from kernellang.ir import ops
from kernellang.ir.dtypes import DType, float32
from kernellang.ir.memory import Buffer, View
from kernellang.ir.program import Program
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options


def _sigmoid(values: Array, out: Array) -> None:
    np.reciprocal(np.add(np.exp(np.negative(values, out), out), 1, out), out)


_FUNCTIONS = scalar_functions.FUNCTIONS | {"sigmoid": _sigmoid}


class Evaluation(NumpyPlan):
    """Takes and gives floats as float32, whatever their buffers' types, so nothing is rounded on the way in or out.

    A buffer that is viewed as another type keeps its own bits, and so its rounding.
    """

    def __init__(self, program: Program, options: Options) -> None:
        ends = (*program.arguments, *program.outputs)
        slots = {buffer: Slot(None, buffer.punned or buffer.dtype.kind != "float") for buffer in ends}
        pool = Pool(FLOAT64)
        self._writer = _Float64Writer(slots, pool, skipping(options))
        self._lay_out(program, pool, self._writer)

    def run(self, inputs: Sequence[Array], rounding: Rounding) -> list[Array]:
        with self._lock:
            self._writer.rounding = rounding
            return self(inputs)


class _Float64Writer(StepWriter):
    """Integer arithmetic, indices and loops are the plan's own."""

    def __init__(self, slots: dict[Buffer, Slot], pool: Pool, options: Options) -> None:
        super().__init__(slots, pool, Exactness.PRECISE, options)
        self._rules |= {ops.Map: self._map, ops.Print: lambda op: None}
        self.rounding = Rounding()

    def _array(self, view: View, held: np.dtype[Any] | None = None) -> Any:
        return super()._array(view, held or self.slots[view.storage].type_of(view.dtype))

    def _widened(self, view: View, number: int) -> Any:
        array = self._array(view)
        if array.dtype is FLOAT64:
            return array
        wide = self._temporary(number, view.shape, FLOAT64)
        self._assign(wide, array)
        return wide

    def _result(self, dst: View) -> tuple[Any, Any]:
        out = self._array(dst)
        return out, out if out.dtype is FLOAT64 else self._temporary(RESULT, dst.shape, FLOAT64)

    def _finish(self, dst: View, out: Any, result: Any) -> None:
        if dst.dtype.kind != "float":
            self._call(formats.narrowing(dst.dtype), out, result)
            return
        if dst.dtype is not float32:
            self._call(self._stored, result, dst.dtype, self.slots[dst.storage].raw)
        if out is not result:
            self._assign(out, result)

    def _move_run(self, dst: View, src: View) -> bool:
        return False

    def _convert(self, out: Any, dst: View, array: Any, src: View) -> None:
        same = dst.dtype is src.dtype and (out.dtype == array.dtype or not self.slots[dst.storage].raw)
        if same or (dst.dtype is float32 and src.dtype.kind == "float"):
            self._assign(out, array)
            return
        result = out if out.dtype is FLOAT64 else self._temporary(RESULT, out.shape, FLOAT64)
        self._assign(result, array)
        if src.dtype.kind == "int" and src.dtype.itemsize == 4:
            self._call(self._computed, result, "copy", dst.storage, True)
        self._finish(dst, out, result)

    def _map(self, op: ops.Map) -> None:
        if op.compute is not float32:
            super()._map(op)
            return
        dst = op.dst
        arrays = [self._operand(operand, op, OPERANDS + place) for place, operand in enumerate(op.operands)]
        out, result = self._result(dst)
        if type(op.expr) is int:
            self._assign(result, arrays[op.expr])
        else:
            constants, temporaries, calls = linearize(op.expr, len(arrays), float32, ("sigmoid",))
            first = OPERANDS + len(arrays)
            arrays += constants
            arrays += [self._temporary(number, dst.shape, FLOAT64) for number in range(first, first + temporaries)]
            arrays.append(result)
            for name, places in calls:
                self._call(_FUNCTIONS[name], *[arrays[place] for place in places])
                if rounds(name):
                    self._call(self._computed, arrays[places[-1]], name, dst.storage, len(calls) == 1)
        self._finish(dst, out, result)

    def _reduce(self, op: ops.Reduce) -> None:
        if op.compute is not float32 or not rounds(op.function):
            super()._reduce(op)
            return
        source, (out, result) = self._widened(op.src, OPERANDS), self._result(op.dst)
        axes = tuple(axis for axis, size in enumerate(op.dst.shape) if size == 1)
        self._call(self._fold, op, axes, source, result)
        self._finish(op.dst, out, result)

    def _scan(self, op: ops.Scan) -> None:
        inputs = [self._widened(view, OPERANDS + place) for place, view in enumerate(op.reads())]
        result = self._temporary(RESULT, op.dst.shape, FLOAT64)
        self._call(self._run_scan, op, result, *inputs)
        self._finish(op.dst, self._array(op.dst), result)

    def _matmul(self, op: ops.Matmul) -> None:
        operands = [self._widened(view, OPERANDS + place) for place, view in enumerate(op.reads())]
        out, result = self._result(op.dst)
        self._call(self._multiply, op, result, self._temporary(OPERANDS + 3, op.dst.shape, FLOAT64), *operands)
        self._finish(op.dst, out, result)

    def _sort(self, op: ops.Sort) -> None:
        keys = self._temporary(OPERANDS, op.src.shape)
        self._assign(keys, self._array(op.src))
        self._call(scalar_functions.largest_positions, self._array(op.dst), keys)

    # The steps below run with the plan, and ask the rounding of that run.

    def _computed(self, values: Array, function: str, dst: Buffer, alone: bool) -> None:
        self.rounding.computed(values, function, dst, alone)

    def _stored(self, values: Array, dtype: DType, kept: bool) -> None:
        self.rounding.stored(values, dtype, kept)

    def _fold(self, op: ops.Reduce, axes: tuple[int, ...], source: Array, result: Array) -> None:
        reducer: Callable[..., Any] = scalar_functions.REDUCERS[op.function]
        reducer(self.rounding.terms(source, op.dst.storage), axes, None, result, True)
        self.rounding.computed(result, op.function, op.dst.storage, True)

    def _run_scan(self, op: ops.Scan, result: Array, *inputs: Array) -> None:
        from kernellang.interpreter.scan import OPERATORS, scan_any_type

        first, second, initial = (np.array(self.rounding.terms(each, op.dst.storage), order="C") for each in inputs)
        numbers = OPERATORS.index(op.inner), OPERATORS.index(op.outer)
        scan_any_type(result, first, second, initial, *numbers, bool(op.reverse_inner), bool(op.reverse_outer))
        self.rounding.computed(result, "scan", op.dst.storage, True)

    def _multiply(self, op: ops.Matmul, result: Array, product: Array, *operands: Array) -> None:
        stationary, moving = self.rounding.factors(op, *operands[:2])
        np.matmul(stationary.T, moving, product if op.accumulate else result)
        if op.accumulate:
            np.add(operands[2], product, result)
        self.rounding.computed(result, "matmul", op.dst.storage, True)
