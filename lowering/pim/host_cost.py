"""The host's roofline: work takes as long as its arithmetic or its memory traffic, whichever is the longer."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence

from backends.pim.system import System
from kernellang.ir.memory import HBM, View
from kernellang.ir.ops import Barrier, Loop, Op
from kernellang.profiling.survey import operations_of
from lowering.pim.products import Lasting, Product
from lowering.pim.tiling import product_seconds

_LARGEST_BATCH = 1 << 20


def counted(body: Sequence[Op], trips: int = 1) -> Iterator[tuple[Op, int]]:
    """Every operation, and how often it runs. A loop whose length is known only at run time counts as one pass."""
    for op in body:
        yield op, trips
        if type(op) is Loop:
            yield from counted(op.body, trips * (1 if op.trips is None else op.trips))


def _roofline(system: System, flops: float, moved_bytes: float) -> float:
    return max(flops / system.host_gflops, moved_bytes / system.host_bandwidth) * 1e-9


def _moved_bytes(view: View) -> int:
    """Tiles are taken to stay in the host's cache."""
    if view.storage.space not in HBM:
        return 0
    steps = view.strides if view.index is None else map(any, zip(view.strides, view.index.values.strides, strict=True))
    return view.dtype.itemsize * math.prod(size for size, step in zip(view.shape, steps, strict=True) if step)


def other_seconds(system: System, body: Sequence[Op]) -> dict[str, float]:
    """By node, the time of all but the products. Arithmetic and traffic overlap up to a product or a barrier."""
    seconds: dict[str, float] = collections.defaultdict(float)
    work: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
    node_of = functools.cache(lambda site: site.node)

    def settle() -> None:
        while work:
            node, (flops, moved) = work.popitem()
            seconds[node] += _roofline(system, flops, moved)

    for op, trips in counted(body):
        if type(op) in (Product, Barrier, Loop):
            settle()
        else:
            totals = work[node_of(op.instruction.site)]
            totals[0] += trips * operations_of(op)
            totals[1] += trips * sum(map(_moved_bytes, (*op.reads(), *op.writes())))
    settle()
    return seconds


def host_seconds(system: System, product: Product, count: int) -> float:
    """A product with `count` vectors on the host. What is gathered for it counts among the other operations."""
    matrix, size = product.matrix, product.extent.size
    return _roofline(
        system, 2 * size * count, size * matrix.buffer.dtype.itemsize if isinstance(matrix, Lasting) else 0
    )


def host_wins(system: System, product: Product, count: int) -> bool:
    rewritten = not isinstance(product.matrix, Lasting)
    return host_seconds(system, product, count) <= product_seconds(
        system, product.tiling, product.extent, count, rewritten
    )


def break_even(system: System, product: Product) -> int | None:
    """The batch at which the host overtakes, if it does: it reads the matrix once, and the banks once a vector."""
    if not host_wins(system, product, _LARGEST_BATCH):
        return None
    low, high = 0, _LARGEST_BATCH
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if host_wins(system, product, middle) else (middle, high)
    return high
