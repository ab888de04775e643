"""Element-wise products by EWMUL: banks 0 and 1 of each group take the factors, and bank 2 gives the result.

Only a product of BF16 into BF16 goes to the device, where it has the same bits as on the host.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from backends.pim import instructions as isa
from backends.pim.instructions import Array, Cfr, configure, isr, join
from backends.pim.system import BANKS, COLUMNS, GROUP, LANES
from kernellang.ir.analysis.accesses import per_function
from kernellang.ir.dtypes import bfloat16, float32
from kernellang.ir.functions import Function
from kernellang.ir.memory import View
from kernellang.ir.ops import Copy, Loop, Map, Op, scratch
from lowering.pim.mapping.layout import padded
from lowering.pim.recover.products import in_banks
from lowering.pim.recover.segments import opened
from stdlib_kernels.tiling import ceil_div

_GROUPS = BANKS // GROUP


@dataclass(frozen=True)
class Spread:
    """`size` values over the first device. The host's block is [left, right, result] x [rows, groups, channels]."""

    size: int
    channels: int
    rows: int
    columns: int

    @classmethod
    def over(cls, size: int, channels: int) -> Spread:
        columns = ceil_div(size, LANES * _GROUPS * channels)
        rows = ceil_div(columns, COLUMNS)
        columns = ceil_div(columns, rows)
        return cls(size, ceil_div(size, LANES * _GROUPS * rows * columns), rows, columns)

    @property
    def words(self) -> int:
        return self.rows * _GROUPS * self.channels * self.columns

    def block(self, left: Array, right: Array) -> Array:
        return padded(np.stack([left.ravel(), right.ravel()]), (3, self.words * LANES))

    def _accesses(self, op: isa.Opcode, bank: int) -> Array:
        row, group = np.arange(self.rows)[:, None], np.arange(_GROUPS)
        address = bank * self.words + (row * _GROUPS + group) * self.channels * self.columns
        mask = (1 << self.channels) - 1
        return isr(op, mask=mask, bank=group * GROUP + bank, row=row, columns=self.columns, address=address)

    def writes(self) -> Array:
        return join(
            join(self._accesses(isa.Opcode.WR_MEM, 0), self._accesses(isa.Opcode.WR_MEM, 1)).ravel(),
            isr(isa.Opcode.SYNC),
        )

    def products(self) -> Array:
        multiply = isr(isa.Opcode.EWMUL, mask=(1 << self.channels) - 1, row=np.arange(self.rows), columns=self.columns)
        reads = self._accesses(isa.Opcode.RD_MEM, 2).ravel()
        return join(configure(Cfr.ALL_GROUPS, 1), multiply, isr(isa.Opcode.SYNC), reads, isr(isa.Opcode.SYNC))


@dataclass(slots=True, eq=False)
class Multiply(Op):
    result: View
    factors: tuple[View, ...]
    spread: Spread

    def reads(self) -> Sequence[View]:
        return self.factors

    def writes(self) -> Sequence[View]:
        return (self.result,)


def _is_product(op: Op) -> bool:
    """A factor that is broadcast would have to be written to the banks once for each use."""
    if type(op) is not Map or op.expr != ("multiply", 0, 1) or op.compute is not float32 or op.dst.size < LANES:
        return False
    return all(
        isinstance(view, View)
        and view.dtype is bfloat16
        and all(stride or size == 1 for size, stride in zip(view.shape, view.strides, strict=True))
        for view in (op.dst, *op.operands)
    )


@per_function
def _has_product(function: Function) -> bool:
    return any(map(_is_product, function.body))


def with_multiplies(body: Sequence[Op], channels: int) -> Iterator[Op]:
    for op in opened(body, lambda call: _has_product(call.function)):
        if type(op) is Loop:
            yield dataclasses.replace(op, body=list(with_multiplies(op.body, channels)))
        elif type(op) is Map and _is_product(op):
            result = scratch(op.instruction, op.dst.shape, "product")
            yield Multiply(op.instruction, result, tuple(op.reads()), Spread.over(op.dst.size, channels))
            yield Copy(in_banks(op.instruction), op.dst, result)
        else:
            yield op
