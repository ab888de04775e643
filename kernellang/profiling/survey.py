"""What a program's own operations show on any machine, and the advice that follows where they cost time."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from kernellang.ir.memory import HBM, Buffer, Shape
from kernellang.ir.ops import Copy, Loop, Map, Matmul, Op, Reduce, Scan, Sort
from kernellang.ir.program import Program
from kernellang.ir.scalars import functions_in
from kernellang.profiling.record import Advice, Call, call_of
from kernellang.profiling.units import quantity


def best(advice: Iterable[Advice]) -> list[Advice]:
    """The one that could save the most, if there is any."""
    return sorted(advice, reverse=True)[:1]


def operations_of(op: Op) -> int:
    """Two for a multiply-add, and one for any other scalar function."""
    match op:
        case Map():
            return op.dst.size * len(functions_in(op.expr))
        case Matmul():
            return 2 * op.dst.size * op.stationary.shape[0]
        case Reduce() | Sort():
            return op.src.size
        case Scan():
            return 2 * op.dst.size
    return 0


class Survey:
    """A device loop counts for all its passes, or for one where their number is not known.

    `operations` sums `operations_of`. `products` counts each call's matmuls by K, M and N. `loops` says whether a core
    runs any load for more than one tile.
    """

    def __init__(self, program: Program) -> None:
        self.operations, self.loops = 0, False
        self.products: dict[Call, collections.Counter[Shape]] = collections.defaultdict(collections.Counter)
        self._cores = len(program.cores)
        self._given = {1, *(size for tensor in (*program.arguments, *program.outputs) for size in tensor.shape)}
        self._call_at = functools.cache(call_of)  # each core has sites of its own
        self._loads: dict[tuple[Call, Buffer], dict[Hashable, list[int]]] = collections.defaultdict(dict)
        self._versions: collections.Counter[Buffer] = collections.Counter()
        self._follow(program.schedule, 1)
        self.loops |= any(len(tiles) > self._cores for tiles in self._loads.values())

    def _follow(self, body: Sequence[Op], trips: int, in_loop: bool = False) -> None:
        for op in body:
            self.operations += trips * operations_of(op)
            if type(op) is Copy:
                self._copy(op, trips, in_loop)
            elif type(op) is Matmul:
                self.products[self._call_at(op.instruction.site)][op.stationary.shape[0], *op.dst.shape] += trips
            elif type(op) is Loop and op.trips != 0:
                self._follow(op.body, trips * (op.trips or 1), True)
            if type(op) is not Copy:
                self._versions.update(view.storage for view in op.writes() if view.storage.space in HBM)

    def _copy(self, op: Copy, trips: int, in_loop: bool) -> None:
        source, tensor = op.src, op.src.storage
        if op.dst.storage.space in HBM:
            self._versions[op.dst.storage] += 1
        elif tensor.space in HBM:
            size, tiles = source.size * source.dtype.itemsize, self._loads[self._call_at(op.instruction.site), tensor]
            if source.index is not None or (in_loop and tensor.written):  # each pass may bring other data
                tiles[op] = [1, size * trips]
                self.loops |= trips > 1
            else:
                key = op.instruction.core, self._versions[tensor], source.offset, source.shape, source.strides
                tiles.setdefault(key, [0, size])[0] += trips

    def repeated_loads(self, charges: Mapping[Call, float], slack: float) -> list[Advice]:
        """`slack` is what the call would gain if its loads took no time."""
        return best(self._repeated_loads(charges, slack))

    def _repeated_loads(self, charges: Mapping[Call, float], slack: float) -> Iterator[Advice]:
        by_call: collections.Counter[Call] = collections.Counter()  # one line may load several tensors
        for (call, _), tiles in self._loads.items():
            by_call[call] += sum(count * size for count, size in tiles.values())
        for (call, tensor), tiles in self._loads.items():
            moved, needed = sum(count * size for count, size in tiles.values()), sum(size for _, size in tiles.values())
            if moved >= 2 * needed > 0 and not call.is_generated:
                counts = {count for count, _ in tiles.values()}
                often = f"{counts.pop():,} times" if len(counts) == 1 else f"{moved / needed:,.1f} times on average"
                text = (
                    f"Each tile of {tensor.label} is loaded {often} at {call}, {quantity(moved, 'B')} in all: "
                    "hoist the load out of its loop, or do more work for each tile that is on chip."
                )
                yield Advice(min(slack, charges.get(call, 0) * (moved - needed) / by_call[call]), text)

    def thin_product(self, call: Call, full: Shape) -> str | None:
        """The call's usual matmul, if its K, M or N is below `full` by choice: not because a tensor is that thin."""
        for sizes, _ in self.products.get(call, collections.Counter()).most_common(1):
            if any(size < most and size not in self._given for size, most in zip(sizes, full, strict=True)):
                return "K={}, M={}, N={}".format(*sizes)
        return None

    def idle_cores(self, most: int, slack: float) -> list[Advice]:
        """`slack` is the time that more cores could share. A launch of a single tile has nothing to split."""
        if self._cores >= most or not self.loops:
            return []
        text = (
            f"The launch uses {self._cores} of the {most} cores: divide the tiles by nl.program_id(0), "
            f"and launch with [{most}] or compile with cores={most}."
        )
        return [Advice(slack * (1 - self._cores / most), text)]
