"""Writes the instructions for each task, a segment of its destination at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip
from kernellang.errors import KernelError
from kernellang.ir.dtypes import DType, float32, int32, uint32
from kernellang.ir.memory import SCRATCH, Buffer, View
from kernellang.ir.ops import Copy, Iota, Map, Matmul, Reduce
from kernellang.ir.scalars import Expr
from lowering.spatial import formulas, matmul, tree
from lowering.spatial.accesses import Access, Tensor, find_accesses
from lowering.spatial.fetching import Fetcher, Input, Tile
from lowering.spatial.formulas import Term
from lowering.spatial.graph import ONES, bits_of
from lowering.spatial.lanes import NOTHING, UNIT_ROWS, Array
from lowering.spatial.layouts import (
    Domain,
    Layout,
    Pattern,
    column_layout,
    domain,
    domain_of,
    in_columns,
    pattern_of,
    serial_layout,
)
from lowering.spatial.local_memory import SEGMENT, Block, LocalMemory, OutOfLocalMemoryError
from lowering.spatial.local_tensors import LocalTensor
from lowering.spatial.lookup import look_up
from lowering.spatial.moves import Mover
from lowering.spatial.origins import origin_of
from lowering.spatial.paging import sides
from lowering.spatial.pieces import Table, gather_pieces, scatter_pieces
from lowering.spatial.products import Multiplier, result_rows
from lowering.spatial.scheduler import Scheduler
from lowering.spatial.tasks import (
    CheckIndex,
    GatherRows,
    Lookup,
    Scale,
    ScaledMatmul,
    ScatterRows,
    SumCores,
    Task,
    is_in_dram,
    views_of,
)
from lowering.spatial.transfers import Region, Transfers
from lowering.spatial.watches import Watch, maximum_homes, observe, watch_at

_FEW_OPERANDS = 4


class Workspaces(NamedTuple):
    """The regions of DRAM that the code needs for itself."""

    tables: Region
    spills: Region
    spare: Region
    bases: Region
    maxima: Region


class _Target(NamedTuple):
    tile: Tile
    domain: Domain
    dtype: DType


class Generator:
    def __init__(
        self,
        chip: Chip,
        cores: int,
        layouts: Mapping[Buffer, Layout],
        tensors: Mapping[Buffer, Tensor],
        local: Mapping[Buffer, LocalTensor],
        own: Workspaces,
    ) -> None:
        self.scheduler = Scheduler(chip)
        mover = Mover(self.scheduler)
        self._transfers = Transfers(chip, self.scheduler, mover)
        self.memory = LocalMemory(chip, cores, self._transfers, own.tables, own.spills)
        self.maxima: dict[Watch, Block] = {}
        self.reads_bases = self.scatters = False
        self._fetcher = Fetcher(self.memory, mover, self._transfers)
        self._chip, self._layouts, self._tensors, self._own = chip, layouts, tensors, own
        self._local = local
        self._tiles = {
            tensor: Tile(tensor, serial_layout((1, len(each.occupancy) // 2))) for tensor, each in local.items()
        }
        self._products: set[Tile] = set()
        """The tiles that only matrix products have written."""
        self._multiplier = Multiplier(self._fetcher, self.maxima, self._tile)

    def run(self, tasks: Sequence[Task], kept_in_dram: Collection[Buffer]) -> None:
        last_use = {view.storage: task for task in tasks for view in views_of(task.op)}
        for task in tasks:
            instruction = task.op.instruction
            self.scheduler.origin, self.scheduler.node = origin_of(instruction), instruction.node
            try:
                self._lower(task)
            except OutOfLocalMemoryError:
                message = f"{instruction.name} needs more registers or local memory at once than a PE has"
                raise KernelError(
                    instruction.site.finding("capacity", message, "split it into smaller steps")
                ) from None
            for storage in dict.fromkeys(view.storage for view in views_of(task.op) if view.storage in self._tiles):
                if last_use[storage] is task:
                    self._discard(self._tiles.pop(storage))
                elif storage in kept_in_dram:
                    for block in self._tiles[storage].segments.values():
                        self.memory.evict(block)
        for position, (watch, block) in enumerate(self.maxima.items()):
            self.scheduler.origin = isa.Source(watch.file, watch.line)
            with self.memory.scope():
                address = self.memory.pin(block)
                homes = maximum_homes(self._chip, watch, position)
                self._transfers.send(self._own.maxima, homes, range(address, address + UNIT_ROWS, 2))

    def _lower(self, task: Task) -> None:
        op = task.op
        if type(op) is Map:
            self._map(op, task.cores)
        elif type(op) is Scale:
            with self.memory.scope():
                self._multiplier.scale(op, task.cores)
        elif type(op) is Matmul or type(op) is ScaledMatmul:
            with self.memory.scope():
                self._multiply(op, task.cores)
        elif type(op) is Reduce:
            self._reduce(op, task.cores)
        elif type(op) is Lookup:
            result = self._tile(op.dst.storage)
            look_up(self._fetcher, result, self._input(op.table), self._input(op.indices), op.table.shape[1])
            self._note_write(result, task.cores)
        elif type(op) is GatherRows:
            result, table = self._tile(op.dst.storage), self._table(op.table)
            with self.memory.scope():
                gather_pieces(self._fetcher, self._transfers, result, table, self._input(op.pieces), task.cores)
            self._note_write(result, task.cores)
        elif type(op) is ScatterRows:
            source, table, self.scatters = self._tile(op.src.storage), self._table(op.table), True
            (core,), numbers = task.cores, self._input(op.pieces)
            with self.memory.scope():
                scatter_pieces(self._fetcher, self._transfers, source, table, numbers, core, self._own.spare)
        elif type(op) is SumCores:
            self._sum_cores(op, task.cores)
        elif type(op) is CheckIndex:
            self._check_index(op, task.cores)
        elif type(op) is Copy and sides(op)[0].storage in self._local:
            self._copy_locally(task, op)
        elif type(op) is Copy and is_in_dram(op.dst.storage):
            for access in find_accesses(self._tensors, task, op.dst, writes=True):
                self._store(access, self._input(op.src))
        elif type(op) is Copy:
            for units, source_places, _ in find_accesses(self._tensors, task, op.src, writes=False):
                self._compute(
                    self._target(op.dst), 0, [Term(uint32)], [Input(units, source_places)], uint32, tuple(units.homes)
                )

    def _copy_locally(self, task: Task, op: Copy) -> None:
        view = sides(op)[0]
        tile, local = self._tiles[view.storage], self._local[view.storage]
        if view is op.dst:
            target, source = (
                _Target(tile, domain_of(local.places_of(view), local.occupancy), view.dtype),
                self._input(op.src),
            )
        else:
            target, source = self._target(op.dst), Input(tile, local.places_of(view))
        self._compute(target, 0, [Term(uint32)], [source], uint32, task.cores)
        for number in local.last_uses.get(task, ()):
            self.memory.free(tile.segments.pop(number))

    def _target(self, view: View) -> _Target:
        tile = self._tile(view.storage)
        return _Target(tile, domain(tile.layout, pattern_of(view)), view.dtype)

    def _tile(self, storage: Buffer) -> Tile:
        if storage not in self._tiles:
            self._tiles[storage] = Tile(storage, self._layouts.get(storage) or column_layout(storage.shape))
        return self._tiles[storage]

    def _table(self, view: View) -> Table:
        (paging, region, offset), self.reads_bases = self._tensors[view.storage], True
        return Table(region, offset, paging.is_packed, self._own.bases)

    def _discard(self, tile: Tile) -> None:
        self._products.discard(tile)
        self._multiplier.forget(tile)
        for block in tile.segments.values():
            self.memory.free(block)

    def _input(self, view: View) -> Input:
        return self._tile(view.storage).input(pattern_of(view))

    def _map(self, op: Map, cores: tuple[int, ...]) -> None:
        terms = []
        inputs: list[Input | Array] = []
        for operand in op.operands:
            if isinstance(operand, View):
                terms.append(Term(operand.dtype, is_finite=self._tile(operand.storage) in self._products))
                inputs.append(self._input(operand))
            elif isinstance(operand, Iota):
                terms.append(Term(int32, operand.offset & ONES))
                inputs.append(Pattern(op.dst.shape, operand.strides, 0).addresses())
            else:
                terms.append(Term(None, bits_of(operand) if op.compute is float32 else int(operand) & ONES))
        self._compute(self._target(op.dst), op.expr, terms, inputs, op.compute, cores)

    def _compute(
        self,
        target: _Target,
        expr: Expr,
        terms: list[Term],
        inputs: Sequence[Input | Array],
        compute: DType,
        cores: tuple[int, ...],
    ) -> None:
        """An input that is an array is a constant for each element. One in DRAM is only ever copied."""
        (tile, (rows, elements, shared), dtype), fetcher = target, self._fetcher
        merges, masked = shared and bool(tile.written), None if tile.written.issubset(cores) else cores
        formula = formulas.formula(expr, repr(expr), tuple(terms), compute, dtype, merges)
        starts = np.flatnonzero(
            np.diff(rows // (SEGMENT if len(inputs) <= _FEW_OPERANDS else SEGMENT // 8), prepend=-1)
        )
        for part in itertools.starmap(slice, itertools.pairwise([*starts, len(rows)])):
            with self.memory.scope():
                # A local memory has one port, and cannot be read just after a write.
                source = (
                    inputs[0].address(int(elements[part].max())) if inputs and isinstance(inputs[0], Input) else None
                )
                addresses = fetcher.pinned(tile, rows[part], writes=True, apart_from=source)
                first = inputs[0] if inputs and not merges else None
                if isinstance(first, Input) and fetcher.load(first, elements[part], addresses, masked):
                    continue
                targets = addresses[::2].tolist()
                long_words = [self._long_words(each, elements[part]) for each in inputs]
                long_words += [targets, fetcher.mask(elements[part])] if merges else []
                fetcher.vector.apply(formula, long_words, targets, masked)
        self._note_write(tile, cores)

    def _note_write(self, tile: Tile, cores: tuple[int, ...]) -> None:
        tile.written.update(cores)
        self._products.discard(tile)
        self._multiplier.forget(tile)

    def _long_words(self, operand: Input | Array, elements: Array) -> list[int]:
        if not isinstance(operand, Input):
            return self._fetcher.constant(np.where(elements == NOTHING, 0, operand[elements]))
        return self._fetcher.long_words(self._fetcher.fetch(operand, elements))

    def _reduce(self, op: Reduce, cores: tuple[int, ...]) -> None:
        """The result is a new tile, whose rows are those of any one column of the source in column layout."""
        tile, source, elements = self._tile(op.dst.storage), self._input(op.src), in_columns(op.src.shape)
        for start in range(0, len(elements), SEGMENT):
            wanted = elements[start : start + SEGMENT]
            with self.memory.scope():
                long_words = self._long_words(source, wanted)
                targets = self._fetcher.pinned(tile, np.arange(start, start + len(wanted)), writes=True)[::2].tolist()
                if op.src.shape[1] < matmul.MAX_ROWS:
                    padded = formulas.padded_with(tree.TREE_FUNCTIONS[op.function][1])
                    self._fetcher.vector.apply(padded, [long_words, self._fetcher.mask(wanted)], targets)
                    long_words = targets
                tree.reduce_mabs(self._fetcher.mover, op.function, long_words, targets)
        self._note_write(tile, cores)

    def _store(self, access: Access, tile: Input) -> None:
        units, fetcher = access.units, self._fetcher
        for positions, rows, wanted in access.in_parts(SEGMENT // units.unit_rows):
            with self.memory.scope():
                long_words = self._long_words(tile, wanted)
                if access.shared:
                    old = fetcher.rows(units, rows)[::2].tolist()
                    fetcher.vector.apply(formulas.MERGED, [long_words, old, fetcher.mask(wanted)], old)
                    long_words = old
                fetcher.send(units, positions, long_words)

    def _sum_cores(self, op: SumCores, cores: tuple[int, ...]) -> None:
        """Every L2B of the chip takes part, so the others send the value that changes nothing."""
        (access,), vector = find_accesses(self._tensors, Task(op, cores[:1]), op.dst, writes=True), self._fetcher.vector
        reduction, neutral = tree.TREE_FUNCTIONS[op.function]
        for positions, rows, wanted in access.in_parts(self._transfers.longest_run):
            with self.memory.scope():
                long_words = self._long_words(self._input(op.src), wanted)
                leaving = self.memory.temporary(len(rows), apart_from=long_words[0])[::2].tolist()
                vector.apply(formulas.filled_with(neutral), [], leaving)
                vector.apply(formulas.SAME, [long_words], leaving, cores)
                address = access.units.homes[cores[0]][positions.start].address
                self._transfers.reduce(access.units.region, address, reduction, leaving)

    def _check_index(self, op: CheckIndex, cores: tuple[int, ...]) -> None:
        tile, watch = self._tile(op.values.storage), watch_at(op.instruction, "index", op.indexed, op.limit, cores)
        elements, values = domain(tile.layout, pattern_of(op.values)).elements, self._input(op.values)
        for start in range(0, len(elements), SEGMENT):
            with self.memory.scope():
                rows = self._fetcher.fetch_or_zero(values, elements[start : start + SEGMENT])
                observe(self._fetcher, watch, self.maxima, self._fetcher.long_words(rows))

    def _multiply(self, op: Matmul | ScaledMatmul, cores: tuple[int, ...]) -> None:
        tile = self._tile(op.dst.storage)
        rows = result_rows(tile, op.dst, cores)
        if rows is None:
            sums = Buffer(op.dst.shape, float32, SCRATCH, op.instruction.site, op.instruction.core).whole()
            if op.accumulate:
                self._map(Map(op.instruction, sums, 0, (op.dst,), uint32), cores)
            with self.memory.scope():
                self._multiply(dataclasses.replace(op, dst=sums), cores)
            self._map(Map(op.instruction, op.dst, 0, (sums,), uint32), cores)
            self._discard(self._tiles.pop(sums.storage))
            return
        is_pure = not tile.written or tile in self._products
        self._multiplier.multiply(op, rows, cores)
        self._note_write(tile, cores)
        if is_pure:
            self._products.add(tile)
