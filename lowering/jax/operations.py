"""The core operations in JAX: each reads its places, computes, and writes its destination."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernellang.ir import ops
from kernellang.ir.dtypes import DType, float32, int32, uint32
from kernellang.ir.memory import View
from lowering.jax import formats, rows, scalars
from lowering.jax.addressing import iota
from lowering.jax.derivatives import matmul, spread
from lowering.jax.formats import FLOAT32, HeldArray
from lowering.jax.host import SegmentHost, Status
from lowering.jax.memory import VariableArrays
from lowering.jax.structure.flattening import Forget
from lowering.jax.structure.rerolling import RolledView, Statement
from lowering.jax.tables import RunIndex


@dataclass
class BodyState:
    """The state in which one run of a body is lowered."""

    memory: VariableArrays
    host: SegmentHost
    status: Status | None
    run: RunIndex

    def load(self, place: RolledView, compute: DType = float32) -> Array:
        """The place in the type `compute`, with size 1 on the axes along which it only repeats."""
        held = self.memory.read(place, self.run)
        return formats.widen(held, place.view.dtype) if compute is float32 else formats.extend(held.data, compute)

    def load_in_full(self, place: RolledView, compute: DType = float32) -> Array:
        return spread(self.load(place, compute), place.view.shape)

    def narrowed(self, place: RolledView, values: Array) -> HeldArray:
        """The result of arithmetic as the place holds it."""
        dtype = place.view.dtype
        if values.dtype != FLOAT32:
            return HeldArray(formats.truncate(values, dtype))
        if self.memory.keeps_wide(place.variable):
            return HeldArray(values)
        data = formats.narrow(values, dtype)
        needs_shadow = self.memory.differentiable and dtype.kind == "float" and data.dtype != FLOAT32
        return HeldArray(data, values if needs_shadow else None)

    def store(self, place: RolledView, values: Array) -> None:
        self.memory.write(place, self.run, self.narrowed(place, values))


def lower_statement(frame: BodyState, statement: Statement) -> None:
    op = statement.runs[0]
    if statement.dst is None:
        _print(frame, statement)
    elif type(op) is ops.Copy:
        _copy(frame, statement, statement.dst, statement.sources[0])
    elif type(op) is Forget:
        frame.memory.write(statement.dst, frame.run, frame.memory.unwritten(statement.dst.variable))
    else:
        frame.store(statement.dst, _ARITHMETIC[type(op)](frame, statement, op))


def _copy(frame: BodyState, statement: Statement, dst: RolledView, src: RolledView) -> None:
    memory, run = frame.memory, frame.run
    gathered, scattered = memory.indices(src, run), memory.indices(dst, run)
    if frame.status and (indices := gathered or scattered):
        frame.status = frame.host.check_indices(frame.status, statement, run, indices)
    held = memory.read(src, run, gathered)
    if dst.view.dtype is not src.view.dtype or memory.keeps_wide(dst.variable) != memory.keeps_wide(src.variable):
        held = frame.narrowed(dst, formats.widen(held, src.view.dtype))
    if gathered:
        before = memory.read(dst, run)
        data, shadow = jnp.where(gathered.valid, held.data, before.data), None
        if before.shadow is not None:
            shadow = jnp.where(gathered.valid, np.float32(0) if held.shadow is None else held.shadow, before.shadow)
        held = HeldArray(data, shadow)
    memory.write(dst, run, held, scattered)


def _map(frame: BodyState, statement: Statement, op: ops.Map) -> Array:
    places, iotas, ones = iter(statement.sources), iter(statement.iotas), (1,) * op.dst.ndim
    operands = []
    for position, operand in enumerate(op.operands):
        if isinstance(operand, View):
            operands.append(frame.load(next(places), op.compute))
            continue
        given = [each.operands[position] for each in statement.runs]
        if isinstance(operand, ops.Iota):
            axes = list(zip(op.dst.shape, operand.strides, strict=True))
            operands.append(iota(axes, frame.run.offset(next(iotas))).astype(op.compute.numpy))
        elif op.compute is float32:
            operands.append(lax.reshape(frame.run.real(scalars.numbers(given, float32)), ones))
        else:
            number = lax.full(ones, frame.run.integer(scalars.numbers(given, int32)), np.int32)
            operands.append(formats.as_type(number, op.compute.numpy))
    return scalars.evaluate(op.expr, operands, op.compute, len(ones))


def _reduce(frame: BodyState, statement: Statement, op: ops.Reduce) -> Array:
    values = frame.load_in_full(statement.sources[0], op.compute)
    axes = tuple(axis for axis, size in enumerate(op.dst.shape) if size != values.shape[axis])
    return rows.reduce(op.function, values, axes, frame.memory.differentiable) if axes else values


def _scan(frame: BodyState, statement: Statement, op: ops.Scan) -> Array:
    first, second, initial = map(frame.load_in_full, statement.sources)
    return rows.scan(op, first, second, initial)


def _matmul(frame: BodyState, statement: Statement, op: ops.Matmul) -> Array:
    assert statement.dst is not None
    stationary, moving = map(frame.load_in_full, statement.sources)
    product = matmul(stationary, moving, over=(0, 0))
    accumulates = np.array([each.accumulate for each in statement.runs])
    if not accumulates.any():
        return product
    total = lax.add(frame.load(statement.dst), product)
    return total if accumulates.all() else lax.select(frame.run.integer(accumulates) != 0, total, product)


def _sort(frame: BodyState, statement: Statement, op: ops.Sort) -> Array:
    return rows.largest(frame.load_in_full(statement.sources[0]), op.dst.shape[1]).astype(uint32.numpy)


def _print(frame: BodyState, statement: Statement) -> None:
    if frame.memory.differentiable or frame.status is None:
        return  # reverse mode may run a body twice, so `launch` prints from a run of the plain function
    values = []
    for place in statement.sources:
        held, dtype = frame.memory.read(place, frame.run), place.view.dtype
        value = formats.widen(held, dtype) if dtype.kind == "float" else formats.to_user(held, dtype)
        values.append(spread(value, place.view.shape))
    frame.status = frame.host.print(frame.status, statement, frame.run, values)


_ARITHMETIC: dict[type, Callable[[BodyState, Statement, Any], Array]] = {
    ops.Map: _map,
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.Matmul: _matmul,
    ops.Sort: _sort,
}
