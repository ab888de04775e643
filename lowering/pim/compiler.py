"""Decides what of a program the device does, and checks that its matrices fit in the banks."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence

from backends.pim.system import BANKS, COLUMNS, WORD_BYTES, System
from kernellang.errors import KernelError
from kernellang.ir.ops import Op, walk
from kernellang.ir.program import Program
from kernellang.ir.scalars import Expr
from lowering.pim.chains import chained
from lowering.pim.host_cost import host_wins
from lowering.pim.integers import integer_matmuls
from lowering.pim.layout import ceil_div
from lowering.pim.multiplies import Multiply, with_multiplies
from lowering.pim.products import Lasting, Product, Tilings, recover_products
from lowering.pim.tiling import Tiling
from lowering.pim.updates import with_updates

_MOST_CHANNELS = 4096


def products_in(body: Sequence[Op]) -> list[Product]:
    return [op for op in walk(body) if type(op) is Product]


def rows_of(tiling: Tiling) -> dict[int, int]:
    return {share.device: share.layout.rows for share in tiling}


class Lowered:
    """A program for one system.

    `schedule` is what runs: the host's operations, and a `Product`, `Multiply` or `Update` wherever the device works.
    `tables` numbers its activations. `lasting` are the matrices that stay in the banks, and `working_rows` what each
    device needs besides, for one operation at a time.
    """

    def __init__(self, program: Program, system: System, tilings: Tilings | None = None) -> None:
        self.program, self.system = program, system
        self.tilings = Tilings(system) if tilings is None else tilings
        self.of_integers = integer_matmuls(program.schedule)
        self.schedule = with_updates(self._divided())
        products = products_in(self.schedule)
        activations = dict.fromkeys(product.activation for product in products if product.activation is not None)
        self.tables: dict[Expr, int] = {activation: number for number, activation in enumerate(activations)}
        self.lasting = {op.matrix: op.tiling for op in products if isinstance(op.matrix, Lasting)}
        self.working_rows = _largest(
            [rows_of(op.tiling) for op in products if not isinstance(op.matrix, Lasting)]
            + [{0: op.spread.rows} for op in walk(self.schedule) if type(op) is Multiply]
        )

    @functools.cached_property
    def recovered(self) -> list[Op]:
        """The schedule with every product in it, whoever computes it. The host's time is modelled on this."""
        return recover_products(self.program, self.system, self.of_integers, self.tilings)

    @functools.cached_property
    def hosted(self) -> list[Product]:
        """The products of `recovered` that the host computes."""
        if self.system.offload == "capable":
            return []
        never = self.system.offload == "never"
        return [op for op in products_in(self.recovered) if never or host_wins(self.system, op, op.count)]

    def _divided(self) -> Sequence[Op]:
        if self.system.offload == "never":
            return self.program.schedule
        if matmuls := {matmul for product in self.hosted for matmul in product.matmuls}:
            return recover_products(self.program, self.system, matmuls | self.of_integers, self.tilings)
        body = chained(self.recovered, self.program.outputs, self.system)
        return list(with_multiplies(body, self.system.channels_of(0))) if self.system.offload == "capable" else body

    def _rows_needed(self, system: System) -> int:
        """In the fullest device, if the same matrices were tiled for that system."""
        tilings = self.tilings if system is self.system else Tilings(system)
        working = (
            rows_of(tilings[op.extent, True]) for op in products_in(self.schedule) if not isinstance(op.matrix, Lasting)
        )
        rows = collections.Counter(self.working_rows if system is self.system else _largest(working))
        for matrix in self.lasting:
            rows.update(rows_of(tilings[matrix.source.extent, not matrix.buffer.written]))
        return max(rows.values(), default=0)

    def require_room(self) -> None:
        system = self.system
        needed = self._rows_needed(system)
        if needed <= system.rows:
            return
        values = sum(matrix.source.extent.size for matrix in self.lasting)
        fewest = max(system.channels + 1, ceil_div(2 * values, system.rows * BANKS * COLUMNS * WORD_BYTES))
        channels, advice = fewest, 'run a part of the program at a time, or use kl.target("pim", offload="never")'
        while channels <= _MOST_CHANNELS:
            if self._rows_needed(system.model_copy(update={"channels": channels})) <= system.rows:
                advice = f'{channels} channels would do: use kl.target("{system.base}", channels={channels})'
                break
            channels += 1 + (channels - fewest) // 16
        message = (
            f"the matrices do not fit in the banks: on {system.channels} channel{'s' * (system.channels > 1)} they "
            f"need {needed:,} rows of each bank, which has {system.rows:,}"
        )
        raise KernelError(self.program.site.finding("out-of-memory", message, advice))


def _largest(demands: Iterable[dict[int, int]]) -> dict[int, int]:
    largest: collections.Counter[int] = collections.Counter()
    for demand in demands:
        largest |= collections.Counter(demand)
    return dict(largest)
