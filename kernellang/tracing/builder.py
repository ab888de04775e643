"""The state of one core's trace, and the calls by which instructions add core operations to it.

An instruction may hand over any views of equal size. Shapes that differ, run-time indices and reinterpreted bytes
are brought into the IR's narrower form here, through scratch buffers where a view alone cannot do it.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from kernellang.callsite import Sites, refuse
from kernellang.errors import Finding, KernelError, Note, Severity
from kernellang.ir import ops
from kernellang.ir.dtypes import DType, float32, int64
from kernellang.ir.memory import SCRATCH, Buffer, Shape, View, reshaped, row_major
from kernellang.ir.scalars import Expr
from kernellang.ir.source import Site
from kernellang.ir.verify import after_pass
from kernellang.progress import remark
from kernellang.releases import Spelling
from kernellang.releases.authorship import is_inner_call, is_judged
from kernellang.tracing.folding.decoding import Decoder
from kernellang.tracing.folding.encoding import Encoder, may_fold

if TYPE_CHECKING:
    from kernellang.tracing.aliasing import PlacedTiles
    from kernellang.tracing.launch_state import LaunchState
    from kernellang.tracing.loops import OpenLoop

MIXED_APIS = "take nki, nl and nisa all from neuronxcc.nki, or all from nki; the kernel's decorator decides which"
FOLD_EVERY = 4096
"""Operations. A shorter trace stays as it is."""


@dataclass(slots=True, eq=False)
class Scope:
    """A core's trace or the body of a device loop or branch. Tensors made in it can be used while it is open.

    A view that must never be used has a closed scope of its own, with the `fault` that using it raises.
    """

    ops: list[ops.Op]
    depth: int = 0
    open: bool = True
    fault: Finding | None = None


@dataclass(slots=True, eq=False)
class Misfit:
    """A tile that no chip can hold, made in `scope`. One use of it has a meaning, and settles it; any other is `fault`.

    `real` is what holds its elements: the tile that it was reshaped from, or the grid that it has become.
    """

    fault: Finding
    scope: Scope
    real: Any = None
    is_settled: bool = False


class Builder:
    """With a `caller`, it traces the body of a `kl.function`."""

    def __init__(self, launch: LaunchState, core: int, caller: Builder | None = None) -> None:
        self.launch = launch
        self.rules = launch.rules
        self.settled = launch.release_check.settled
        self.core = core
        self.caller = caller
        self.sites: Sites = Sites() if caller is None else caller.sites
        self.scope = Scope([])
        self.scopes = [self.scope]
        self.instruction = ops.Instruction("kernel", "sync", launch.site, core)
        self.placed: PlacedTiles | None = None
        self.unstarted: dict[Buffer, Buffer] = {}  # for a PSUM tile, where no matmul has come yet at run time
        self.misfits: dict[View, Misfit] = {}
        self.engine_state: dict[str, View] = {}
        self.accumulator_lost = False  # the vector engine's, since an instruction with reduce_cmd.idle
        self.open_loops: list[OpenLoop] = []
        self.loop_indices: set[Buffer] = set()
        self.eager_trips: collections.Counter[Hashable] = collections.Counter()
        self.pinned_order = 0
        self.folds = True
        self.fold_at = FOLD_EVERY  # operations
        self.allocations = 0  # since the last instruction
        self.shared: list[Buffer] = []  # the shared tensors of a function, which each call allocates anew
        self.encoder: Encoder | None = None
        self.recipes: dict[Hashable, Any] = {}  # of `memoised` instructions
        self.tiles: dict[Site, Buffer] = {}  # the last that each line had judged
        self.in_older_code = False  # while the user's lines of a kernel of `neuronxcc.nki` run
        self.knows_its_core = self.draws_random_numbers = False

    def share(self, wanted: Buffer) -> Buffer:
        """The shared buffer that this core means by allocating `wanted`."""
        if self.caller is None:
            return self.launch.share(self.core, wanted)
        self.shared.append(wanted)
        return wanted

    def finish(self, lasting: Iterable[Buffer] = ()) -> list[ops.Op]:
        """The trace. Of the buffers on chip, only `lasting` keep their identity in it."""
        for misfit in self.misfits.values():
            if not misfit.is_settled:
                raise KernelError(misfit.fault)
        if self.encoder is not None or len(self.scope.ops) >= FOLD_EVERY:
            self.fold()
        if self.encoder is None:
            return self.scope.ops
        kept = {number: buffer for buffer, number in self.encoder.tensors.items()}
        kept.update((buffer.number, buffer) for buffer in lasting if buffer.number >= 0)
        root = None if self.caller is None else self.caller.instruction.site
        return after_pass(Decoder(self.core, root).decode(*self.encoder.finish(), kept))

    def fold(self) -> None:
        """Hands the operations so far to the loop folding. Call it between instructions."""
        if not self.folds or self.launch.eager is not None or self.open_loops:
            return
        if self.encoder is None and not may_fold(self.scope.ops[-FOLD_EVERY:]):
            self.fold_at = len(self.scope.ops) * 2
            remark(f"{self.launch.traced:,} instructions")
            return
        self.fold_at = FOLD_EVERY
        encoder = self.encoder = self.encoder or Encoder()
        encoder.add(self.scope.ops)
        self.scope.ops.clear()
        if len(encoder.rows) >= encoder.BATCH:
            encoder.recognise()
            remark(f"{self.launch.traced:,} instructions")

    def site(self) -> Site:
        """Where the user's code is now."""
        return self.sites.at(sys._getframe(2)) or self.launch.site

    def fail(self, code: str, message: str, help: str | None = None, *notes: Note) -> NoReturn:
        """Stops at a fault after which the instruction has no meaning."""
        raise KernelError(self.instruction.site.finding(code, f"{self.instruction.name}: {message}", help, *notes))

    def report(self, code: str, message: str, help: str | None, *notes: Note, severity: Severity = "error") -> None:
        """A broken hardware rule. The trace goes on if the user's options allow it, or if findings are collected."""
        instruction = self.instruction
        self.launch.report(instruction.site, code, f"{instruction.name}: {message}", help, *notes, severity=severity)

    def uses(self, spelling: Spelling) -> None:
        """Notes that the user's line is written in a way that only some of NKI's releases take."""
        if spelling.what not in self.settled and self._matters(spelling) and not is_inner_call(self.sites.root):
            self.launch.uses(spelling, self.site())

    def is_called_as(self, spelling: Spelling, caller: FrameType) -> None:
        """As `uses`, for the name by which the frame `caller` has called a function."""
        if self._matters(spelling) and is_judged(caller.f_code.co_filename):
            self.launch.uses(spelling, self.site())

    def _matters(self, spelling: Spelling) -> bool:
        return self.launch.release_check.matters(spelling) and not self.launch.older_api

    def refuse_int64(self, role: str) -> NoReturn:
        advice = "use nl.int32: only DMA copies between int64 tensors, scalar_load and scalar_store take int64"
        self.fail("illegal-operand", f"{role} is int64", advice)

    def abandon(self) -> None:
        """Frees a trace that has failed. A notebook keeps the traceback, and through its frames this object."""
        for scope in self.scopes:
            scope.ops.clear()
        if self.encoder is not None:
            vars(self.encoder).clear()
        self.placed = self.encoder = None
        self.recipes.clear()
        self.launch.shared.clear()
        self.launch.templates.clear()

    def emit(self, op: ops.Op, dst: View | None = None) -> None:
        if self.placed is not None:
            self.placed.track(op)
        if dst is not None:
            if dst.dtype is int64:
                self.refuse_int64("an operand or the result")
            dst.storage.written = True
        self.scope.ops.append(op)

    @contextlib.contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Emits into the enclosing scope at that depth, which is ahead of the loops that are open inside it."""
        inner, self.scope = self.scope, self.scopes[depth]
        try:
            yield
        finally:
            self.scope = inner

    def scratch(self, shape: Shape, dtype: DType = float32, name: str = "") -> View:
        buffer = Buffer(shape, dtype, SCRATCH, self.instruction.site, self.core, name)
        return View(buffer, dtype, shape, row_major(shape), 0)

    def source(self, view: View, shape: Shape) -> View:
        """The view's contents under that shape, in the form that every operation can read."""
        if view.index is None and view.dtype is view.storage.dtype:
            direct = view if view.shape == shape else reshaped(view, shape)
            if direct is not None:
                return direct
        held = self.scratch(view.shape, view.dtype)
        self.emit(ops.Copy(self.instruction, held, view), held)
        return View(held.storage, held.dtype, shape, row_major(shape), 0)

    def destination(self, view: View, shape: Shape) -> View:
        """Where to write a result of that shape that is meant for `view`. Hand both to `deliver` afterwards."""
        if view.index is None and view.dtype is view.storage.dtype:
            direct = view if view.shape == shape else reshaped(view, shape)
            if direct is not None:
                return direct
        return self.scratch(shape, view.dtype)

    def deliver(self, view: View, written: View) -> None:
        if written.storage is not view.storage:
            self.copy(view, written)

    def copy(self, dst: View, src: View) -> None:
        if src.index is not None and dst.index is not None:
            src = self.source(src, dst.shape)
        elif src.shape != dst.shape:
            if (same := reshaped(src, dst.shape)) is not None:
                src = same
            elif (same := reshaped(dst, src.shape)) is not None:
                dst = same
            elif src.index is not None and src.index.skip:
                held = self.scratch(src.shape, dst.dtype)
                self.copy(held, dst)
                self.copy(held, src)
                src = self.source(held, dst.shape)
            else:
                src = self.source(src, dst.shape)
        self.emit(ops.Copy(self.instruction, dst, src), dst)

    def map(self, dst: View, expr: Expr, *operands: ops.Operand, compute: DType = float32) -> View:
        """`dst = expr(operands)`, pairing elements in row-major order. An iota follows the shape of `dst`."""
        shape = dst.shape
        for view in (dst, *operands):
            if isinstance(view, View) and (view.shape != shape or view.index or view.dtype is not view.storage.dtype):
                break
        else:
            self.emit(ops.Map(self.instruction, dst, expr, operands, compute), dst)
            return dst
        if not any(type(operand) is ops.Iota for operand in operands):
            shape = _common_shape([view for view in (dst, *operands) if isinstance(view, View)])
        operands = tuple(self.source(each, shape) if isinstance(each, View) else each for each in operands)
        out = self.destination(dst, shape)
        self.emit(ops.Map(self.instruction, out, expr, operands, compute), out)
        self.deliver(dst, out)
        return dst

    def computed(self, shape: Shape, expr: Expr, *operands: ops.Operand, compute: DType = float32) -> View:
        """`expr(operands)` in a new scratch buffer of the type `compute`."""
        return self.map(self.scratch(shape, compute), expr, *operands, compute=compute)

    def reduce(self, dst: View, function: str, src: View, axes: Shape, compute: DType = float32) -> View:
        """Folds those axes of `src`. `dst` has any shape with the right number of elements."""
        src = self.source(src, src.shape)
        out = self.destination(dst, kept_shape(src.shape, axes))
        self.emit(ops.Reduce(self.instruction, out, function, src, compute), out)
        self.deliver(dst, out)
        return dst

    def reduced(self, function: str, src: View, axes: Shape, compute: DType = float32) -> View:
        """The fold in a new scratch buffer, in which those axes have size 1."""
        return self.reduce(self.scratch(kept_shape(src.shape, axes), compute), function, src, axes, compute)


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def _common_shape(views: list[View]) -> Shape:
    """A shape that all the views can take without a copy, if one of theirs will do; else the first one's."""
    for candidate in views:
        if all(reshaped(view, candidate.shape) is not None for view in views):
            return candidate.shape
    return views[0].shape


active: ContextVar[Builder | None] = ContextVar("kernellang trace", default=None)


def current(name: str) -> Builder:
    """The trace that `name` was called in."""
    builder = active.get()
    return _outside(name) if builder is None or builder.in_older_code else builder


def begin(name: str, engine: str) -> Builder:
    """Starts an instruction."""
    builder = active.get()
    if builder is None or builder.in_older_code:
        _outside(name)
    if len(builder.scope.ops) >= builder.fold_at:
        builder.fold()
    launch = builder.launch
    site = builder.sites.at(sys._getframe(2)) or launch.site
    builder.instruction = ops.Instruction(name, engine, site, builder.core)
    builder.allocations = 0
    launch.instructions_left -= 1
    if launch.instructions_left < 0:
        limit, smaller = launch.options.max_instructions, "larger tiles" + " or kl.function" * (not launch.older_api)
        builder.fail(
            "too-many-instructions",
            f"the trace has grown past {limit:,} instructions",
            f"each pass of a loop counts: use {smaller}, or raise kl.options(max_instructions=...)",
            *site.loops(),
        )
    return builder


def fail(
    code: str, message: str, help: str | None = None, *notes: Note, error: type[KernelError] = KernelError
) -> NoReturn:
    """Raises an error at the user's line, for what is not an instruction."""
    builder = active.get()
    if builder is None:
        refuse(code, message, help, *notes, error=error)
    raise error(builder.site().finding(code, message, help, *notes))


def _outside(name: str) -> NoReturn:
    if active.get() is not None:
        fail(
            "unsupported", f"{name} is from NKI's current API, and this kernel is written in the older one", MIXED_APIS
        )
    refuse("outside-kernel", f"{name} was called outside a kernel", "call it from a function decorated with @kl.jit")
