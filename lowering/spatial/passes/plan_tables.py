"""Chooses the tensors that are reached through the address table, and the length of their rows.

    t = x[i];  y[:, j] = t      ->      x: padded rows;  y: flat, unless a pass over all of `y` is cheaper

A table lies in row order in one group, which slows its plain loads and stores, and that counts against a flat one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from kernellang.ir.memory import Buffer
from lowering.spatial.layout.layouts import ViewPattern
from lowering.spatial.layout.tasks import Task, is_in_dram
from lowering.spatial.passes.indexing import MAX_COST, PLAIN_COST, cost_of_passes, cost_of_runs, flat_table
from lowering.spatial.passes.staging import Tables
from lowering.spatial.passes.table_rows import find_rows


def plan_tables(tasks: Sequence[Task]) -> Tables:
    moved: Counter[Buffer] = Counter()
    indexed = []
    for task in tasks:
        for writes, views in enumerate((task.op.reads(), task.op.writes())):
            for view in (view for view in views if is_in_dram(view.storage) and view.dtype is view.storage.dtype):
                if view.index is None:
                    moved[view.storage] += view.size
                else:
                    indexed.append((view, view.index, bool(writes)))
    wanted: dict[Buffer, set[ViewPattern]] = defaultdict(set)
    saved: Counter[Buffer] = Counter()
    for view, index, writes in indexed:
        if rows := find_rows(view, index):
            wanted[view.storage].add(rows.table)
            continue
        passes = cost_of_passes(view, index, writes)
        saved[view.storage] += passes - cost_of_runs(view, index, writes)
        if passes > MAX_COST or saved[view.storage] > PLAIN_COST * moved[view.storage]:
            wanted[view.storage].add(flat_table(view.storage))
    return {tensor: tables.pop() if len(tables) == 1 else flat_table(tensor) for tensor, tables in wanted.items()}
