"""From a wrong element back to the source: who wrote it, and where two targets first diverge."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kernellang.comparing.dataflow import coarsest_roundings
from kernellang.comparing.gaps import differences, ordinary, root_mean_square
from kernellang.ir import regions
from kernellang.ir.memory import Shape, View, restrided
from kernellang.ir.ops import Instruction, Loop, Op, Print, walk
from kernellang.ir.program import Program
from kernellang.targets.arrays import Array
from kernellang.targets.options import current_options
from kernellang.targets.selection import Target

WINDOW_ELEMENTS = 1 << 26  # how many traced values of one target are held at a time


def index_ranges(wrong: Array) -> str:
    """For each axis, the positions at which some element is wrong, as in `[128:256, 0:4 and 8:12]`."""
    axes = []
    for axis in range(wrong.ndim):
        hit = wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis))
        edges = np.flatnonzero(np.diff(hit, prepend=False, append=False))
        runs = [f"{start}:{stop}" for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        axes.append(" and ".join(runs) if len(runs) <= 3 else f"{len(runs)} runs in {edges[0]}:{edges[-1]}")
    return f"[{', '.join(axes)}]"


def last_writer(program: Program, view: View, index: Shape) -> tuple[Instruction | None, bool]:
    """The last instruction that can have written that element, and whether it is sure to have."""
    shift = sum(position * stride for position, stride in zip(index, view.strides, strict=True))
    element = regions.footprint(restrided(view, (1,), (1,), shift), view.storage.grain)
    for op in reversed(list(walk(program.schedule))):
        for written in op.writes():
            if written.storage is view.storage and regions.intersect(
                element, regions.footprint(written, view.storage.grain)
            ):
                return op.instruction, written.index is None
    return None, True


@dataclass(frozen=True)
class InstructionDivergence:
    """The first instruction whose result differs between two targets, and the worst element of that result."""

    name: str
    core: int
    file: str
    line: int
    index: Shape
    values: tuple[float, float]
    targets: tuple[str, str]

    def __str__(self) -> str:
        (left, right), (ours, theirs) = self.targets, self.values
        return (
            f"{left} and {right} first part at {self.name} on core {self.core}: "
            f"element {list(self.index)} of its result is {ours:.8g} and {theirs:.8g}"
        )


@dataclass(frozen=True, kw_only=True)
class NodeDivergence:
    """A node, and the worst element of its result `value`. `file` and `line` are its source, where it has one."""

    target: str
    node: str
    op: str
    value: str
    count: int
    index: Shape
    got: float
    expected: float
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return (
            f"on {self.target}, the first node that departs from the reference is {self.node} ({self.op})\n"
            f"  {self.count} elements of its result are wrong; the worst is {list(self.index)}: "
            f"got {self.got:.8g}, expected {self.expected:.8g}"
        )


def _observable(op: Op) -> View | None:
    views = (view for view in op.writes() if view.index is None and view.dtype is view.storage.dtype)
    return next(views, None)


def windows(program: Program) -> list[list[Op]]:
    """The operations in order, in groups whose results fit in memory together."""
    groups: list[list[Op]] = [[]]
    held = 0
    for op in walk(program.schedule):
        if (view := _observable(op)) is not None:
            if held > WINDOW_ELEMENTS:
                groups.append([])
                held = 0
            groups[-1].append(op)
            held += view.size
    return groups


def _record(target: Target, program: Program, inputs: Sequence[Array], window: set[Op]) -> list[tuple[Op, Array]]:
    seen: list[tuple[Op, Array]] = []

    def observer(op: Op, view: View) -> Print:
        return Print(op.instruction, (view,), lambda values: seen.append((op, values[0])))

    def observed(body: Sequence[Op]) -> Iterator[Op]:
        for op in body:
            if type(op) is not Print:
                yield dataclasses.replace(op, body=list(observed(op.body))) if type(op) is Loop else op
            if op in window and (view := _observable(op)) is not None:
                yield observer(op, view)

    target.compile(dataclasses.replace(program, schedule=list(observed(program.schedule))), current_options())(inputs)
    return seen


def first_diverging_instruction(
    program: Program, inputs: Sequence[Array], targets: tuple[Target, Target], rtol: float | None
) -> InstructionDivergence | None:
    """Runs one trace on two machines, and compares the result of every operation.

    Floats part where they differ by `rtol`, or else by several of the coarsest roundings so far, of their own or their
    tile's size.
    """
    roundings = [coarsest_roundings(program, each) for each in targets]
    for window in windows(program):
        left, right = (_record(each, program, inputs, set(window)) for each in targets)
        for (op, ours), (other, theirs) in zip(left, right, strict=False):
            if op is not other:
                break
            coarsest = max(2.0**-16, *(table[view.storage] for table in roundings for view in op.writes()))
            share = 0.0 if ours.dtype.kind != "f" else 8 * coarsest if rtol is None else rtol
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            sizes = np.nan_to_num(np.abs(theirs), nan=0, posinf=0) + root_mean_square(ordinary(theirs))
            errors = differences(ours, theirs)
            if (wrong := errors > share * sizes).any():
                index = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, errors, -1)), wrong.shape)))
                names = (targets[0].name, targets[1].name)
                where = op.instruction
                values = (float(ours[index]), float(theirs[index]))
                return InstructionDivergence(
                    where.name, where.core, where.site.file, where.site.line, index, values, names
                )
    return None
