"""Lets loads overtake the stores just before them, so that the links have work while a result is being computed.

    load a; b = f(a); store b; load c; d = f(c); store d      ->      load a; b = f(a); load c; store b; d = f(c); ...

Transfers on one link run in order, and a store cannot start before its data exists.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Copy
from lowering.spatial.tasks import Task, is_in_dram


def prefetch(tasks: Sequence[Task]) -> list[Task]:
    result: list[Task] = []
    stores: list[Task] = []
    touched: set[Buffer] = set()
    overtaken = False
    for task in tasks:
        op = task.op
        is_store = type(op) is Copy and is_in_dram(op.dst.storage)
        buffers = {form.storage for view in (*op.reads(), *op.writes()) for form in task.of_each_core(view)}
        if stores and type(op) is Copy and not is_store and touched.isdisjoint(buffers):
            result.append(task)
            overtaken = True
            continue
        if overtaken or not is_store:
            result += stores
            stores, touched, overtaken = [], set(), False
        if is_store:
            stores.append(task)
            touched |= buffers
        else:
            result.append(task)
    return result + stores
