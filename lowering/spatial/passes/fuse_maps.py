"""Joins a cheap map to the one map that reads its result, which saves a trip through memory and its checks for NaN.

t = a + b; y = relu(t)      ->      y = relu(a + b)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from kernellang.ir.dtypes import float32
from kernellang.ir.memory import Buffer, View
from kernellang.ir.ops import Map
from kernellang.ir.scalars import Expr, substitute
from lowering.spatial.layout.layouts import pattern_of
from lowering.spatial.layout.tasks import Task, views_of

_CHEAP = ("add", "subtract", "multiply", "maximum", "minimum", "relu", "negative", "abs", "square", "const")
_MOST_NODES, _MOST_VIEWS = 16, 4
"""They keep a formula within the registers, and its operands within local memory."""
_REACH = 16
"""Tasks back from the reader in which its source is sought."""


def fuse_maps(tasks: Sequence[Task], fixed: Collection[Buffer]) -> list[Task]:
    """A tile that has a name, or is among `fixed`, stays."""
    uses = Counter(view.storage for task in tasks for view in views_of(task.op))
    result: list[Task] = []
    for task in tasks:
        changed: set[Buffer] = set()
        for position in reversed(range(max(0, len(result) - _REACH), len(result)) if type(task.op) is Map else ()):
            first, second = result[position].op, task.op
            if type(first) is Map and type(second) is Map and result[position].cores == task.cores:
                tile = first.dst.storage
                is_free = uses[tile] == 2 and not tile.name and tile not in fixed
                if (
                    is_free
                    and all(view.storage not in changed for view in first.reads())
                    and (both := _fused(first, second))
                ):
                    del result[position]
                    task = Task(both, task.cores)
                    continue
            changed.update(view.storage for view in first.writes())
        result.append(task)
    return result


def _nodes(expr: Expr) -> Iterator[Expr]:
    yield expr
    for argument in expr[1:] if isinstance(expr, tuple) and expr[0] != "const" else ():
        yield from _nodes(argument)


def _is_same(view: View, other: View) -> bool:
    return view.storage is other.storage and pattern_of(view) == pattern_of(other)


def _fused(first: Map, second: Map) -> Map | None:
    position = next(
        (at for at, each in enumerate(second.operands) if isinstance(each, View) and _is_same(each, first.dst)), None
    )
    if position is None or {first.compute, second.compute, first.dst.dtype} != {float32}:
        return None
    others = len(second.operands) - 1
    inner = substitute(first.expr, tuple(range(others, others + len(first.operands))))
    expr = substitute(second.expr, (*range(position), inner, *range(position, others)))
    operands = (*second.operands[:position], *second.operands[position + 1 :], *first.operands)
    fused = Map(second.instruction, second.dst, expr, operands, float32)
    usable = (
        all(isinstance(node, int) or node[0] in _CHEAP for node in _nodes(first.expr))
        and len(list(_nodes(expr))) <= _MOST_NODES
        and len(fused.reads()) <= _MOST_VIEWS
        and all(view.storage is not second.dst.storage or _is_same(view, second.dst) for view in first.reads())
    )
    return fused if usable else None
