"""The core operations. Every instruction of the language becomes a few of these, and a target implements these alone.

Rules for all of them:

- An operation reads all of its inputs before it writes, so its destination may overlap them.
- No two elements of a destination share an address, except through a run-time index.
- Only `Copy` takes a view with a run-time index, or with another type than its storage's.
- To *widen* is to convert to float32. To *narrow* is to convert from float32: floats round to nearest even and
  overflow to infinity (NaN for float8_e4m3fn), integers round half to even and saturate with NaN as 0, and bool is
  "not zero". Packed types are never converted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang.ir.dtypes import DType, float32
from kernellang.ir.memory import SCRATCH, Buffer, Index, Shape, View
from kernellang.ir.scalars import Expr
from kernellang.ir.source import Site

BRANCH = "nl.if_else"
NAMED_ENGINE = "named"
ON_ENGINES = "@"


@dataclass(slots=True, eq=False)
class Instruction:
    """One executed call of the language, such as `nisa.activation`. The operations that it became all point to it.

    `mode` changes only its time: `NAMED_ENGINE` if the kernel chose the engine, or the `dge_mode` that a DMA asks for.
    A DMA that is limited to some of its engines has `ON_ENGINES` and their number after that.
    """

    name: str
    engine: str
    site: Site
    core: int
    mode: str = ""

    @property
    def node(self) -> str:
        """The node of a model that it is part of. Outside a model it is empty."""
        return self.site.node

    @property
    def place(self) -> str:
        """Where it runs, for a finding."""
        return f"core {self.core}"


@dataclass(slots=True, eq=False, kw_only=True)
class RankInstruction(Instruction):
    """One in a program that is linked from those of several ranks."""

    rank: int

    @property
    def place(self) -> str:
        return f"core {self.core} of rank {self.rank}"


def scratch(instruction: Instruction, shape: Shape, name: str = "", dtype: DType = float32) -> View:
    """A new buffer, which a pass is about to write on behalf of that instruction."""
    buffer = Buffer(shape, dtype, SCRATCH, instruction.site, instruction.core, name)
    buffer.written = True
    return buffer.whole()


@dataclass(slots=True, eq=False)
class Iota:
    """An operand whose element `i` is the int32 `offset + dot(strides, i)`.

    In a function, `origin` may name a parameter. The offset of that parameter's binding is then added too.
    """

    strides: Shape
    offset: int
    origin: Buffer | None = None


Operand = View | Iota | float | int
Change = Callable[[View], View]


@dataclass(slots=True, eq=False)
class Op:
    instruction: Instruction

    def reads(self) -> Sequence[View]:
        """Every view whose contents it uses, run-time indices included."""
        return ()

    def writes(self) -> Sequence[View]:
        return ()

    def copied(self, instruction: Instruction, change: Change) -> Op:
        """A copy for that instruction, with each of its own views changed. They are visited in the fields' order."""
        raise TypeError(f"a {type(self).__name__} cannot be copied")


@dataclass(slots=True, eq=False)
class Copy(Op):
    """`dst = src`, of equal shapes: bit for bit between equal types, else widened and narrowed.

    One of the two may have a run-time index, which makes it a gather or a scatter. Where a scatter repeats an
    address, the last element in row-major order wins.
    """

    dst: View
    src: View

    @property
    def index(self) -> Index | None:
        return self.src.index or self.dst.index

    def reads(self) -> Sequence[View]:
        index = self.index
        return (self.src,) if index is None else (self.src, index.values)

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Copy:
        return Copy(instruction, change(self.dst), change(self.src))


@dataclass(slots=True, eq=False)
class Map(Op):
    """`dst = expr(operands)`, element by element. Every view has the shape of `dst`.

    With `compute` float32, operands are widened and the result is narrowed. With int32 or uint32, all views are of
    integers, bool or packed types: an operand's bits are extended with zeros to 32, arithmetic wraps, and `dst`
    takes the low bits of the result. A Python number is a value of the type `compute`.
    """

    dst: View
    expr: Expr
    operands: tuple[Operand, ...]
    compute: DType

    def reads(self) -> Sequence[View]:
        return [operand for operand in self.operands if isinstance(operand, View)]

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Map:
        dst = change(self.dst)
        operands = tuple([change(each) if isinstance(each, View) else each for each in self.operands])
        return Map(instruction, dst, self.expr, operands, self.compute)


@dataclass(slots=True, eq=False)
class Reduce(Op):
    """Folds `src` along every axis on which `dst`, of the same rank, has size 1. The order is the target's choice.

    `function` is add, multiply, maximum or minimum in float32, or bitwise_and, _or or _xor in uint32, as in `Map`.
    """

    dst: View
    function: str
    src: View
    compute: DType

    def reads(self) -> Sequence[View]:
        return (self.src,)

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Reduce:
        return Reduce(instruction, change(self.dst), self.function, change(self.src), self.compute)


@dataclass(slots=True, eq=False)
class Scan(Op):
    """Along each row, `state = outer(inner(first[i], state), second[i])` in float32, and `dst[i]` is the state.

    `dst`, `first` and `second` are [rows, length]; `initial` is [rows, 1]. `inner` and `outer` are binary scalar
    functions, and a `reverse` flag swaps that function's arguments.
    """

    dst: View
    first: View
    second: View
    initial: View
    inner: str
    outer: str
    reverse_inner: bool
    reverse_outer: bool

    def reads(self) -> Sequence[View]:
        return (self.first, self.second, self.initial)

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Scan:
        dst, first, second, initial = map(change, (self.dst, self.first, self.second, self.initial))
        functions = self.inner, self.outer, self.reverse_inner, self.reverse_outer
        return Scan(instruction, dst, first, second, initial, *functions)


@dataclass(slots=True, eq=False)
class Matmul(Op):
    """`dst[M, N] = stationary[K, M].T @ moving[K, N]`, plus `dst` with `accumulate`; in float32, narrowed once.

    Each partition holds `lanes` consecutive rows of the operands: 2 with double_row, 4 for the MX types, and 0 where an
    older binary does not say. Only a bit-exact target sums differently for it.
    """

    dst: View
    stationary: View
    moving: View
    accumulate: bool
    lanes: int = 1

    def reads(self) -> Sequence[View]:
        return (self.stationary, self.moving, self.dst) if self.accumulate else (self.stationary, self.moving)

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Matmul:
        views = change(self.dst), change(self.stationary), change(self.moving)
        return Matmul(instruction, *views, self.accumulate, self.lanes)


@dataclass(slots=True, eq=False)
class Sort(Op):
    """`dst[rows, k]`, of uint32, gets the positions of the k largest widened values in each row of `src`.

    The largest comes first, and of equal values the earlier (-0 equals 0). NaN counts as minus infinity.
    """

    dst: View
    src: View

    def reads(self) -> Sequence[View]:
        return (self.src,)

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Sort:
        return Sort(instruction, change(self.dst), change(self.src))


@dataclass(slots=True, eq=False)
class Barrier(Op):
    """None of `cores` goes on until all have arrived. What each did before is then ordered before what any does."""

    cores: tuple[int, ...]

    def copied(self, instruction: Instruction, change: Change) -> Barrier:
        return Barrier(instruction, self.cores)


@dataclass(slots=True, eq=False)
class Exchange(Op):
    """Sends `src` to one core and receives `dst` from one. Messages on one pipe between two cores keep their order."""

    dst: View
    src: View
    send_to: int
    receive_from: int
    pipe: int

    def reads(self) -> Sequence[View]:
        return (self.src,)

    def writes(self) -> Sequence[View]:
        return (self.dst,)

    def copied(self, instruction: Instruction, change: Change) -> Exchange:
        return Exchange(instruction, change(self.dst), change(self.src), self.send_to, self.receive_from, self.pipe)


NOBODY = -1
"""Stands in a ring of `Collective.groups` where it is open."""


@dataclass(slots=True, eq=False)
class Collective(Op):
    """One step of this core and of the same core of every other rank in its group. `groups` has each rank once.

    All ranks that trace alike share one program, and `kernellang.ir.ranks` links the ranks into one program without
    collectives. So no target meets one, and its views may have any type. Each of `dsts` pairs with one of `srcs`.
    Elements count in row-major order, with the axis `offset` first. For the member `i` of `n`, by `kind`:

    - all_reduce: the fold of all members' sources by `function`. reduce_scatter: the `i`th of `n` chunks of that.
    - all_gather: all their sources. all_to_all: the `i`th chunk of each.
    - permute: the source of the member before it, in a ring. With a `function`, `srcs` has a second source for each
      destination, and the two are combined first. A member after `NOBODY` receives nothing.
    - all_gather_v, all_to_all_v: chunks of varying length between flat tensors. After the data, `srcs` has columns of
      uint32: the counts and the starts of what is sent, the counts of what is received and, optionally, its starts.
    - rank: the int32 numbers of the members `i - offset`, `i - offset - 1` and so on. place: `i` itself. These
      two wait for nobody.
    """

    dsts: tuple[View, ...]
    srcs: tuple[View, ...]
    kind: str
    groups: tuple[tuple[int, ...], ...]
    function: str | None = None
    offset: int = 0

    @property
    def communicates(self) -> bool:
        return bool(self.srcs)

    @property
    def varies(self) -> bool:
        return self.kind.endswith("_v")

    @property
    def has_offsets(self) -> bool:
        return self.varies and len(self.srcs) > 4

    def reads(self) -> Sequence[View]:
        return self.srcs

    def writes(self) -> Sequence[View]:
        return self.dsts

    def copied(self, instruction: Instruction, change: Change) -> Collective:
        dsts, srcs = tuple(map(change, self.dsts)), tuple(map(change, self.srcs))
        return Collective(instruction, dsts, srcs, self.kind, self.groups, self.function, self.offset)


@dataclass(slots=True, eq=False)
class Loop(Op):
    """Runs `body` while its condition, a one-element int32 view that the body updates, is not zero.

    `trips` is the number of passes where that is known while tracing. In a schedule, a loop stands for the same loop
    of every core and has one condition each; conditions that disagree are a `divergent-control-flow` error.

    An arm of a branch is a loop whose body clears its condition, so a target need not tell the two apart. An arm that
    involves no other core keeps its one condition in a schedule.
    """

    conditions: tuple[View, ...]
    body: list[Op]
    trips: int | None

    @property
    def is_branch(self) -> bool:
        """Whether it is an arm of a branch, and so makes at most one pass."""
        return self.instruction.name == BRANCH

    def reads(self) -> Sequence[View]:
        return self.conditions

    def copied(self, instruction: Instruction, change: Change) -> Loop:
        return Loop(instruction, tuple(map(change, self.conditions)), self.body, self.trips)


@dataclass(slots=True, eq=False)
class Print(Op):
    """Hands `values` to `sink` on the host, in program order.

    Each is a NumPy array of the view's shape that the sink may keep: float32 for floats, else of `dtype.numpy`.
    A sink does not raise.
    """

    values: tuple[View, ...]
    sink: Callable[[Sequence[np.ndarray[Any, Any]]], None]

    def reads(self) -> Sequence[View]:
        return self.values

    def copied(self, instruction: Instruction, change: Change) -> Print:
        return Print(instruction, tuple(map(change, self.values)), self.sink)


@dataclass(frozen=True)
class Printer:
    """The sink of `nl.device_print`."""

    label: str

    def __call__(self, values: Sequence[np.ndarray[Any, Any]]) -> None:
        print(self.label, *values, sep="\n", flush=True)


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Every operation in order, each device loop followed by its body. It does not enter functions."""
    for op in ops:
        yield op
        if type(op) is Loop:
            yield from walk(op.body)


def with_views(op: Op, change: Change) -> Op:
    """A copy of the operation with each of its own views changed. A loop keeps its body."""
    return op.copied(op.instruction, change)
