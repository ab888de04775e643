"""Lowers each reduction to maps or to a tree reduction, once the layout of its source is known.

    s[128, 1] = sum(x[128, 4])      ->      a = x[:, 0:2] + x[:, 2:4];  s = a[:, 0:1] + a[:, 1:2]

Halving is right in any layout, since a map takes any views. An axis that lies over the MABs is instead reduced on its
way up the tree, by the one kind of `Reduce` that this pass leaves: of at most 128 columns, into a whole tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernellang.ir.dtypes import float32
from kernellang.ir.memory import Buffer, Shape, View, permuted, reshaped, sliced
from kernellang.ir.ops import Reduce
from lowering.spatial.layout.lanes import L2B_MABS
from lowering.spatial.layout.layouts import Layout, column_layout, row_layout
from lowering.spatial.layout.tasks import Task
from lowering.spatial.limits import TREE_FUNCTIONS
from lowering.spatial.passes.staging import Stage
from lowering.spatial.scalars import nans


def lower_reductions(tasks: Sequence[Task], layouts: dict[Buffer, Layout]) -> list[Task]:
    """Adds the layouts of the tiles that it makes."""
    result: list[Task] = []
    for task in tasks:
        if type(task.op) is Reduce:
            _fold(Stage(task, result, layouts), task.op)
        else:
            result.append(task)
    return result


def _fold(stage: Stage, op: Reduce) -> None:
    if op.compute is not float32 or op.function not in nans.UNCHECKED:
        stage.map(op.dst, 0, _folded(stage, op, op.function, op.function), compute=op.compute)
        return
    result = _folded(stage, op, op.function, nans.UNCHECKED[op.function])
    if op.src.dtype.kind != "float":
        stage.map(op.dst, 0, result)
        return
    # A minimum finds a NaN with no check.
    expr = nans.SUM if op.function == "add" else (nans.CARRY, 0, 1)
    stage.map(op.dst, expr, result, _folded(stage, op, "minimum", "minimum"))


def _folded(stage: Stage, op: Reduce, function: str, of_pairs: str) -> View:
    src, compute = op.src, op.compute
    in_columns = stage.layouts[src.storage] == column_layout(src.storage.shape)
    by_tree = compute is float32 and src.dtype.kind == "float" and function in TREE_FUNCTIONS

    def tile(shape: Shape, layout: Callable[[Shape], Layout] = column_layout if in_columns else row_layout) -> View:
        view = stage.tile(shape, compute)
        stage.layouts[view.storage] = layout(shape)
        return view

    def halve(axis: int, until: int) -> View:
        """Folds at powers of two, where the halves of a tile lie in the same PEs for as long as they can."""
        view = src
        while (size := view.shape[axis]) > until:
            half = 1 << (size - 1).bit_length() - 1
            folded = tile((*view.shape[:axis], half, *view.shape[axis + 1 :]))
            if size < 2 * half:
                stage.map(folded, 0, sliced(view, axis, 0, half), compute=compute)
            pairs = sliced(view, axis, 0, size - half), sliced(view, axis, half, size - half)
            stage.map(sliced(folded, axis, 0, size - half), (of_pairs, 0, 1), *pairs, compute=compute)
            view = folded
        return view

    for axis in (axis for axis in range(src.ndim) if op.dst.shape[axis] == 1 < op.src.shape[axis]):
        over_mabs = axis > 0 and src.size == src.shape[0] * src.shape[axis] if in_columns else axis == 0
        src = halve(axis, L2B_MABS if by_tree and over_mabs else 1)
        matrix = reshaped(src, (src.shape[0], src.size // src.shape[0]))
        if src.shape[axis] > 1 and matrix is not None:
            src = tile((*src.shape[:axis], 1, *src.shape[axis + 1 :]))
            stage.emit(
                Reduce(op.instruction, src, function, matrix if in_columns else permuted(matrix, (1, 0)), compute)
            )
        src = halve(axis, 1)
    return src
