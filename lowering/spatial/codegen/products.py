"""Brings a matrix product's operands and result into place, scales them, and watches them for infinities."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Matmul
from lowering.spatial.codegen import matmul, scaling
from lowering.spatial.codegen.fetching import Fetcher, Tile
from lowering.spatial.codegen.instrumentation import observe
from lowering.spatial.codegen.local_memory import Block
from lowering.spatial.layout.lanes import L2B_MABS, LANES, LM_WORDS, NOTHING, SEGMENT, UNIT_ROWS, Array, round_up
from lowering.spatial.layout.layouts import QUAD, ViewPattern, column_layout, in_columns, occupancy, pattern_of
from lowering.spatial.layout.tasks import Scale, ScaledMatmul
from lowering.spatial.limits import precision_of
from lowering.spatial.runtime_checks import Watch, watch_at
from lowering.spatial.scalars.ranges import Ranges


class Multiplier:
    def __init__(
        self, fetcher: Fetcher, maxima: dict[Watch, Block], tile_of: Callable[[Buffer], Tile], ranges: Ranges
    ) -> None:
        self._fetcher, self._maxima, self._tile_of, self._ranges = fetcher, maxima, tile_of, ranges
        self._observed: dict[Tile, set[tuple[Watch, ViewPattern]]] = defaultdict(set)
        self._unwatched: dict[Buffer, tuple[Watch, Block]] = {}
        """By its scales, each column's largest in an operand. Watched after its product, it delays nothing."""

    def forget(self, tile: Tile) -> None:
        """Its contents have changed."""
        self._observed.pop(tile, None)

    def multiply(self, op: Matmul | ScaledMatmul, rows: Array, cores: tuple[int, ...]) -> None:
        """`rows` are those of the result in its tile."""
        mover, tile = self._fetcher.mover, self._tile_of(op.dst.storage)
        columns = -(-op.dst.shape[1] // L2B_MABS)
        if isinstance(op, ScaledMatmul):
            left = self._scaled(op.stationary, op.stationary_scales, 1)
            right = self._scaled(op.moving, op.moving_scales, columns)
            result = self._fetcher.pinned(tile, rows, writes=True)[::QUAD].reshape(columns, -1)
            matmul.multiply_scaled(mover, left, right, result, op.accumulate)
            for view, scaled in ((op.stationary_scales, left), (op.moving_scales, right)):
                if view.storage in self._unwatched:
                    self._watch_columns(*self._unwatched.pop(view.storage), len(scaled.blocks))
            return
        precision = precision_of(op.stationary.dtype, op.moving.dtype)
        stationary, moving = (
            self._watched(view, watch_at(op.instruction, "narrow" if precision == "h" else "single", role, 0, cores))
            for view, role in ((op.stationary, "stationary"), (op.moving, "moving"))
        )
        result = self._fetcher.pinned(tile, rows, writes=True)[::QUAD].reshape(columns, -1)
        with mover.registers_from(matmul.REGISTERS):
            matmul.multiply(mover, precision, stationary[0], moving, result, op.accumulate)

    def scale(self, op: Scale, cores: tuple[int, ...]) -> None:
        fetcher, quads = self._fetcher, self._quads(op.operand)
        watch = watch_at(op.instruction, "narrow", "stationary" if op.is_stationary else "moving", 0, cores)
        result = self._scaled(op.blocks, op.scales, len(quads), source=int(quads[0, 0]))
        block = Block(round_up(2 * len(quads), UNIT_ROWS))
        self._unwatched[op.scales.storage] = watch, block
        largest = (fetcher.memory.pin(block, writes=True) + 2 * np.arange(len(quads))).tolist()
        with fetcher.mover.registers_from(matmul.REGISTERS):
            signed = self._ranges.may_be_negative(op.operand.storage)
            scaling.find_largest(fetcher, matmul.as_long_words(quads), largest, signed)
            scaling.scale(fetcher, quads, largest, op.is_stationary, result)

    def _watch_columns(self, watch: Watch, block: Block, columns: int) -> None:
        fetcher = self._fetcher
        with fetcher.memory.scope(), fetcher.mover.registers_from(matmul.REGISTERS):
            largest = (fetcher.memory.pin(block) + 2 * np.arange(columns)).tolist()
            observe(fetcher, watch, self._maxima, largest)
        fetcher.memory.free(block)

    def _scaled(self, blocks: View, scales: View, columns: int, source: int | None = None) -> scaling.Scaled:
        """With `source`, they are about to be written from that address."""
        first, second = (
            self._fetcher.pinned(self._tile_of(view.storage), 2 * np.arange(view.size), source is not None, source)
            for view in (blocks, scales)
        )
        return scaling.Scaled(first.reshape(columns, -1), second.tolist())

    def _watched(self, view: View, watch: Watch) -> Array:
        quads, observed = self._quads(view), self._observed[self._tile_of(view.storage)]
        if (watch, pattern_of(view)) not in observed:
            observed.add((watch, pattern_of(view)))
            with self._fetcher.mover.registers_from(matmul.REGISTERS):
                observe(self._fetcher, watch, self._maxima, matmul.as_long_words(quads).reshape(-1).tolist())
        return quads

    def _quads(self, view: View) -> Array:
        """An operand in column layout, padded with zeros, as the addresses of its quads: [column, band]."""
        fetcher, columns = self._fetcher, -(-view.shape[1] // L2B_MABS)
        rows = fetcher.fetch_or_zero(self._tile_of(view.storage).input(pattern_of(view)), in_columns(view.shape))
        in_lm1 = rows.reshape(columns, -1) >= LM_WORDS
        if not _are_quads(rows) or (in_lm1 != in_lm1[:, :1]).any():
            together = fetcher.memory.temporary(len(rows))
            fetcher.mover.copy(rows.tolist(), together.tolist())
            rows = together
        return rows[::QUAD].reshape(columns, -1)


def result_rows(tile: Tile, dst: View, cores: tuple[int, ...]) -> Array | None:
    """The rows of the tile, if a product can write straight into them."""
    elements = in_columns(dst.shape)
    if not tile.written.issubset(cores):
        return None
    if tile.layout == column_layout(dst.shape) and pattern_of(dst) == pattern_of(dst.storage.whole()):
        return np.arange(len(elements))
    table = np.where(elements == NOTHING, NOTHING, tile.input(pattern_of(dst)).places[elements])
    rows: Array = table.max(axis=1) // LANES
    in_place = ((table == rows[:, None] * LANES + np.arange(LANES)) | (table == NOTHING)).all() and _are_quads(rows)
    compact = len(np.unique(rows // SEGMENT)) <= len(rows) // SEGMENT + 2
    return rows if in_place and compact and occupancy(tile.layout)[rows].sum() == dst.size else None


def _are_quads(rows: Array) -> bool:
    quads = rows.reshape(-1, QUAD)
    return bool((quads[:, 0] % QUAD == 0).all() and (quads == quads[:, :1] + np.arange(QUAD)).all())
