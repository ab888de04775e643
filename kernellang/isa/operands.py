"""The operand rules that instructions share. Each function checks one operand and gives it in the IR's form."""

from __future__ import annotations

import enum
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from kernellang.errors import KernelError
from kernellang.ir import dtypes, regions
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import (
    HBM,
    ON_CHIP,
    PSUM,
    SBUF,
    Index,
    Shape,
    Space,
    View,
    broadcast,
    extent,
    is_nested,
    permuted,
    restrided,
    sliced,
)
from kernellang.isa.constants import dge_mode, matmul_perf_mode
from kernellang.isa.constants import engine as Engine
from kernellang.tensor.arguments import as_int
from kernellang.tensor.grid import NkiGrid, wrong_type
from kernellang.tensor.run_time import RunTimeInteger
from kernellang.tensor.tensor import Dynamic, NkiTensor
from kernellang.tensor.wide import refuse_int64
from kernellang.tracing.builder import Builder

SBUF_ONLY = (SBUF,)
PSUM_ONLY = (PSUM,)
DMA_REACH = (SBUF, *HBM)
QUADRANT = 32  # partitions
GPSIMD_GROUP = 16  # the partitions of one of gpsimd's processors
_TARGET_OF_GENERATION = {2: "trn1", 3: "trn2", 4: "trn3"}
# NKI's guides refuse a bare value for any enum, yet its own library gives these two that way.
_GIVEN_BY_VALUE: dict[type, type] = {dge_mode: int, matmul_perf_mode: str}

Member = TypeVar("Member", bound=enum.Enum)


def need_generation(builder: Builder, generation: int, what: str = "this instruction") -> None:
    if builder.rules.generation < generation:
        name = _TARGET_OF_GENERATION[generation]
        message = f"{what} needs {name} or later, and the target is {builder.rules.name}"
        builder.report("unsupported", message, f'launch inside kl.target("{name}"), or test nisa.get_nc_version()')


def illegal(builder: Builder, message: str, help: str) -> None:
    builder.report("illegal-operand", message, help)


def read(builder: Builder, role: str, tensor: Any, spaces: Sequence[Space] = ON_CHIP, packed: bool = False) -> View:
    """A tensor that the instruction reads. With `packed`, it only moves bits, and so takes the MX types too."""
    if type(tensor) is not NkiTensor or not tensor.plain or not tensor.scope.open:
        view = resolved(builder, role, tensor)
        if view.dtype is dtypes.int64 and not (packed and builder.instruction.engine in ("dma", "sync")):
            refuse_int64(builder, role, view)
        if builder.instruction.engine not in ("dma", "sync") and view.storage.space in ON_CHIP:
            _check_engine_access(builder, role, tensor)
    else:
        view = tensor
    if view.storage.space not in spaces:
        _refuse_memory(builder, role, view, spaces)
    dtype = view.dtype
    if dtype in dtypes.MICROSCALING:
        if dtype.kind == "packed" and not packed:
            advice = "only copies, .view() and the MX instructions take it"
            builder.fail("illegal-operand", f"{role} is {dtype}, which has no arithmetic", advice)
        if dtype is not view.storage.dtype and view.storage.space in ON_CHIP:  # else its allocation was checked
            need_generation(builder, 4, dtype)
    return view


def write(builder: Builder, role: str, tensor: Any, spaces: Sequence[Space] = ON_CHIP, packed: bool = False) -> View:
    """A tensor that the instruction writes."""
    view = read(builder, role, tensor, spaces, packed)
    if view.storage.data is not None:
        builder.fail("illegal-operand", f"{role} is a constant", "copy it into a tensor of your own first")
    if not tensor.plain and _repeats_an_address(view):
        message = f"{role} has strides {tensor.strides} for shape {tensor.shape}, so it writes some elements twice"
        builder.fail("illegal-operand", message, "only a source can be broadcast or overlap itself")
    return view


def resolved(builder: Builder, role: str, tensor: Any) -> View:
    """The tensor as an IR view, with its run-time index if it has one."""
    if not isinstance(tensor, NkiTensor):
        advice = "allocate one with nl.ndarray, and mind the order: the destination comes first"
        if isinstance(tensor, np.ndarray):
            advice = "pass the array as an argument of the kernel, or wrap it in nl.shared_constant"
        elif isinstance(tensor, NkiGrid):
            message = f"{builder.instruction.name}: {role} must be a tensor, not {tensor!r}"
            wrong_type(message, "an index of a grid gives a grid: add .data")
        builder.fail("illegal-operand", f"{role} must be a tensor, not {type(tensor).__name__}", advice)
    if not tensor.scope.open:
        if tensor.scope.fault is not None:
            raise KernelError(tensor.scope.fault)
        builder.fail(
            "outside-kernel",
            f"{role} belongs to another launch, another core or a device loop or branch that has ended",
            "allocate it in this kernel, ahead of the loop or branch",
            tensor.storage.site.note("it was allocated here"),
        )
    if 0 in tensor.shape:
        message = f"{role} is empty: its shape is {tensor.shape}"
        builder.fail("out-of-bounds", message, "skip the instruction where a tile or a core has nothing to do")
    if tensor.dynamic is None:
        return tensor
    return _with_index(builder, role, tensor, tensor.dynamic)


def _with_index(builder: Builder, role: str, tensor: NkiTensor, dynamic: Dynamic) -> View:
    name, shape, strides = builder.instruction.name, tensor.shape, tensor.strides
    if isinstance(dynamic.source, RunTimeInteger):
        values = dynamic.source.as_offset(builder, f"the index of {role}", tensor.storage.space)
    else:
        values = run_time_integers(builder, f"the index of {role}", dynamic.source)
    if dynamic.kind == "scalar":
        if values.size != 1:
            message = f"the scalar offset of {role} has shape {values.shape}"
            builder.fail("illegal-operand", message, "give one element, or use vector_offset for one per row")
        if builder.instruction.engine not in ("dma", "sync") and name not in ("nisa.tensor_copy", "nl.copy"):
            illegal(builder, f"{role} has a run-time offset", "only DMA and tensor_copy take one; copy it out first")
        values = restrided(values, shape, (0,) * len(shape))
    elif dynamic.kind == "vector":
        values = broadcast(down_columns(builder, role, values, 1, shape[0], (shape[0],)), shape)
    else:
        need_generation(builder, 4, ".indirect()")
        if builder.instruction.engine == "dma":
            illegal(builder, f"{role} is an .indirect() view", "DMA gathers with vector_offset instead")
        group = QUADRANT if builder.instruction.engine == "tensor" else GPSIMD_GROUP
        values = shared_indices(builder, role, values, group, shape)
    storage, size = tensor.storage, tensor.dtype.itemsize
    limit = dynamic.length
    if step := abs(dynamic.scale):
        row = storage.partition_bytes // size
        if storage.space in ON_CHIP and step < row:
            start, length, (low, high) = tensor.offset % row, row, extent(shape[1:], strides[1:])
        else:
            start, length, (low, high) = tensor.offset, storage.nbytes // size, extent(shape, strides)
        room = length - 1 - start - high if dynamic.scale > 0 else start + low
        limit = min(limit, room // step + 1)
    return View(storage, tensor.dtype, shape, strides, tensor.offset, Index(values, dynamic.scale, limit))


def run_time_integers(builder: Builder, role: str, source: Any) -> View:
    """An SBUF tile of integers, a register or a scalar, as a plain view."""
    if isinstance(source, RunTimeInteger):
        return source.contents(builder, role)
    if isinstance(source, NkiTensor) and source.storage.space is not SBUF:
        _refuse_memory(builder, role, source, SBUF_ONLY)
    view = resolved(builder, role, source)
    if view.dtype is dtypes.int64:
        refuse_int64(builder, role, view)
    if view.dtype.kind != "int":
        builder.fail("illegal-operand", f"{role} is {view.dtype}", "indices are integers: tensor_copy it to nl.int32")
    return builder.source(view, view.shape)


def down_columns(builder: Builder, role: str, values: View, groups: int, count: int, shape: Shape) -> View:
    """From each group of rows, the first `count` values, read down the columns."""
    height, width = values.shape[0] // groups, values.size // values.shape[0]
    if count > height * width:
        message = f"{role} needs {count} indices, and its index tile of shape {values.shape} gives {height * width}"
        builder.fail("illegal-operand", message, "give it an index for each row or element")
    snake = builder.source(
        permuted(builder.source(values, (groups, height, width)), (0, 2, 1)), (groups, height * width)
    )
    return builder.source(sliced(snake, 1, 0, count), shape)


def shared_indices(builder: Builder, role: str, values: View, group: int, shape: Shape) -> View:
    """Indices of `shape` [partitions, count], where each `group` partitions share the list that their rows hold."""
    groups, count = -(-shape[0] // group), shape[1]
    if values.shape[0] < groups * group and groups > 1:
        message = f"{role} has {shape[0]} partitions, and its index tile {values.shape[0]}"
        builder.fail("illegal-operand", message, f"each {group} partitions take their indices from their own rows")
    rows = sliced(values, 0, 0, min(values.shape[0], groups * group))
    lists = down_columns(builder, role, rows, groups, count, (groups, 1, count))
    return sliced(builder.source(broadcast(lists, (groups, group, count)), (groups * group, count)), 0, 0, shape[0])


def first_partition(view: View) -> int:
    storage = view.storage
    return view.offset * view.dtype.itemsize // storage.partition_bytes + (storage.address or (0,))[0]


def partitions_from(view: View) -> int:
    """How many partitions its storage has from the view's first one on."""
    storage = view.storage
    return storage.shape[0] - view.offset * view.dtype.itemsize // storage.partition_bytes


def _check_engine_access(builder: Builder, role: str, tensor: NkiTensor) -> None:
    count, start = tensor.shape[0], first_partition(tensor)
    if count > 1 and tensor.strides[0] * tensor.dtype.itemsize != tensor.storage.partition_bytes:
        illegal(builder, f"{role} skips or repeats partitions", "an engine works on consecutive ones; use dma_copy")
    step = 128 if count > 64 else 64 if count > 32 else 32
    if start % step:
        allowed = ", ".join(map(str, range(0, 128, step)))
        message = f"{role} starts at partition {start}, and a tile of {count} partitions may start only at {allowed}"
        illegal(builder, message, "move it with nisa.dma_copy or nisa.nc_stream_shuffle, or slice the free dimension")
    if len(tensor.shape) > 5 and _free_dimensions(tensor.shape, tensor.strides) > 4:
        illegal(builder, f"{role} has more than 4 free dimensions that cannot be merged", "loop over one of them")


def _free_dimensions(shape: Shape, strides: Shape) -> int:
    moving = [(size, stride) for size, stride in zip(shape[1:], strides[1:], strict=True) if size > 1]
    return 1 + sum(outer[1] != size * stride for outer, (size, stride) in itertools.pairwise(moving))


def _repeats_an_address(view: View) -> bool:
    shape, strides = view.shape, view.strides
    if view.index is not None:
        shape = tuple(1 if step else size for size, step in zip(shape, view.index.values.strides, strict=True))
    if is_nested(shape, strides):
        return False
    touched = regions.footprint(restrided(view, shape, strides), view.dtype.itemsize)
    return regions.count(touched) < math.prod(shape)


def _refuse_memory(builder: Builder, role: str, view: View, spaces: Sequence[Space]) -> None:
    space = view.storage.space
    allowed = " or ".join(dict.fromkeys("hbm" if each in HBM else str(each) for each in spaces))
    if PSUM in spaces and len(spaces) == 1:
        advice = "allocate it with buffer=nl.psum, and tensor_copy the result to SBUF"
    elif space in HBM:
        advice = "engines cannot see HBM: move the data with nisa.dma_copy, through a tile in nl.sbuf"
    elif space is PSUM:
        advice = f"the {builder.instruction.engine} engine cannot use PSUM here: go through SBUF with nisa.tensor_copy"
    else:
        advice = "between tiles, copy with nisa.tensor_copy"
    illegal(builder, f"{role} is in {space}, and must be in {allowed}", advice)


def row_length(view: View) -> int:
    """The elements in each partition."""
    return math.prod(view.shape[1:])


def as_rows(builder: Builder, view: View) -> View:
    """The tile as [partitions, elements], for reading."""
    return builder.source(view, (view.shape[0], row_length(view)))


def same_size(builder: Builder, role: str, view: View, other_role: str, other: View) -> None:
    if view.shape != other.shape and (view.shape[0] != other.shape[0] or view.size != other.size):
        builder.fail(
            "illegal-operand",
            f"{role} has shape {view.shape} and {other_role} has shape {other.shape}",
            "they must agree in partitions and in elements per partition; only numbers and columns broadcast",
        )


def has_size(builder: Builder, role: str, view: View, partitions: int, elements: int, why: str) -> None:
    if view.shape[0] != partitions or row_length(view) != elements:
        builder.fail("illegal-operand", f"{role} has shape {view.shape}, and must be ({partitions}, {elements})", why)


def has_dtype(builder: Builder, role: str, view: View, allowed: Sequence[DType]) -> None:
    if not any(view.dtype is dtype for dtype in allowed):
        advice = "allocate it with that dtype, or convert it with nisa.tensor_copy"
        illegal(builder, f"{role} is {view.dtype}, and must be {' or '.join(allowed)}", advice)


def same_dtype(builder: Builder, role: str, view: View, other_role: str, other: View) -> None:
    if view.dtype is not other.dtype:
        convertible(builder, role, view.dtype, other_role, other.dtype)
        message = f"{role} is {view.dtype} and {other_role} is {other.dtype}"
        illegal(builder, message, "this instruction does not convert; convert with nisa.tensor_copy")


def convertible(builder: Builder, role: str, dtype: DType, other_role: str, other: DType) -> None:
    if dtype is not other and "packed" in (dtype.kind, other.kind):
        advice = "an MX type is never converted; reinterpret it with .view()"
        builder.fail("illegal-operand", f"{role} is {dtype} and {other_role} is {other}", advice)


def not_indexed(builder: Builder, role: str, view: View) -> None:
    if view.index is not None:
        builder.fail("illegal-operand", f"{role} has a run-time index", "go through a tile of its own")


def not_both_in_psum(builder: Builder, role: str, view: View, other_role: str, other: View) -> None:
    if view.storage.space is PSUM and other.storage.space is PSUM:
        illegal(builder, f"{role} and {other_role} are both in PSUM", "tensor_copy one of them to SBUF first")


def number(builder: Builder, role: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, numbers.Real | np.generic) or isinstance(value, np.str_ | np.complexfloating):
        given = f"a tensor of shape {value.shape}" if isinstance(value, NkiTensor) else repr(value)
        advice = "store it into a tile first" if isinstance(value, RunTimeInteger) else "pass a Python int or float"
        builder.fail("illegal-operand", f"{role} must be a number, not {given}", advice)
    return float(value)


def word(builder: Builder, role: str, value: Any) -> int:
    """An integer that 32 bits hold, signed or not."""
    whole = as_int(value, role)
    if not -(1 << 31) <= whole < 1 << 32:
        illegal(builder, f"{role} is {whole}, which needs more than 32 bits", "the engines' integers have 32")
    return whole


def as_signed(bits: int) -> int:
    """The int32 with those low 32 bits."""
    return (bits + (1 << 31)) % (1 << 32) - (1 << 31)


def scalar_or_column(
    builder: Builder, role: str, value: Any, data: View, allowed: Sequence[DType] | None = (dtypes.float32,)
) -> View | float:
    """A number, or a tile with one element for each partition of `data`, broadcast along its rows."""
    if not isinstance(value, NkiTensor):
        return number(builder, role, value)
    view = read(builder, role, value)
    has_size(builder, role, view, data.shape[0], 1, "it is a number or a column; for two tiles use tensor_tensor")
    if allowed is not None and view.dtype is not allowed[0]:
        has_dtype(builder, role, view, allowed)
    return broadcast(builder.source(view, view.shape), data.shape)


def member(builder: Builder, role: str, value: Any, kind: type[Member]) -> Member:
    if type(value) is kind:
        return value
    if type(value) is _GIVEN_BY_VALUE.get(kind) and any(each.value == value for each in kind):
        return kind(value)
    names = ", ".join(f"nisa.{kind.__name__}.{each.name}" for each in kind)
    builder.fail("illegal-operand", f"{role} cannot be {value!r}", f"use one of {names}")


def choose_engine(builder: Builder, value: Any, allowed: Sequence[str]) -> str:
    """Runs the instruction on the engine that the user named, if they named one."""
    if value is not Engine.unknown:
        name = member(builder, "engine", value, Engine).name
        if name in allowed:
            builder.instruction.engine = name
        else:
            illegal(builder, f"it cannot run on the {name} engine", f"use {' or '.join(allowed)}, or leave engine= out")
    return builder.instruction.engine


def reach_of(engine: str) -> Sequence[Space]:
    return SBUF_ONLY if engine == "gpsimd" else ON_CHIP
