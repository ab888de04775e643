"""Scalars: integers that the device computes with. In the IR, a scratch buffer of one element for each 32 bits."""

from __future__ import annotations

import numbers
import operator as python_operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from kernellang.callsite import is_ours
from kernellang.ir.dtypes import DType, int32, int64, uint32
from kernellang.ir.memory import HBM, ON_CHIP, Space, View
from kernellang.isa import constants, integers
from kernellang.isa.operands import DMA_REACH, illegal, member, operator, read, resolved, write
from kernellang.isa.operators import COMPARISONS
from kernellang.releases import Spelling
from kernellang.tensor import wide
from kernellang.tensor.run_time import RunTimeInteger, RunTimeValue, value_now
from kernellang.tensor.tensor import NkiTensor, tensor_of
from kernellang.tracing.builder import Builder, begin

_GUIDE = "NKI Scalar Values"
_SCALARS = Spelling(
    what="a scalar",
    instead="compute in a tile, and nisa.register_load the result",
    source=_GUIDE,
    since="0.7",
    front_end="tracer",
)
_UNSIGNED = Spelling(what="a uint32 scalar", instead="load it from an int32 tile", source=_GUIDE, since="0.8")
_COMPARED = Spelling(
    what="using the result of a scalar comparison",
    instead="compare in a tile with nisa.tensor_scalar, and load the result",
    source=_GUIDE,
    since="0.8",
)
_BOUND = Spelling(what="engine= on a scalar's load or store", instead="leave it out", source=_GUIDE, since="0.8")
_AT_THE_EDGE = Spelling(
    what="scalar_load or scalar_store on a kernel's argument or result",
    instead="go through a tile in SBUF with nisa.dma_copy",
    source="nki.isa.scalar_load and nki.isa.scalar_store",
    since="0.7",
    until="0.7",
    contested=True,  # 0.7's guide does it, and of 0.8 only the openings of two pages say otherwise
)

_TYPES = (int32, uint32, int64)
_SEQUENCERS = ("tensor", "vector", "scalar", "gpsimd", "sync")
_WRAPPING = ("add", "subtract", "multiply")
_DIVISIONS = ("divide", "fmod")


def _towards_zero(left: int, right: int) -> int:
    return abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1)


_ON_INTS: dict[str, Callable[[int, int], int]] = {
    "add": python_operator.add,
    "subtract": python_operator.sub,
    "multiply": python_operator.mul,
    "divide": _towards_zero,
    "fmod": lambda left, right: left - _towards_zero(left, right) * right,
    "maximum": max,
    "minimum": min,
    "equal": python_operator.eq,
    "not_equal": python_operator.ne,
    "less": python_operator.lt,
    "less_equal": python_operator.le,
    "greater": python_operator.gt,
    "greater_equal": python_operator.ge,
}


def _method(function: str, reflected: bool = False) -> Callable[[NkiScalar, Any], Any]:
    def method(self: NkiScalar, other: Any) -> Any:
        if function in ("equal", "not_equal") and not isinstance(other, numbers.Number | RunTimeValue):
            return NotImplemented  # `x == None` asks which object it is
        builder = begin("nisa.scalar_alu", "sync")
        return _apply(builder, function, other, self) if reflected else _apply(builder, function, self, other)

    return method


class NkiScalar(RunTimeInteger):
    """An int32, uint32 or int64 on the device, from `nisa.scalar_load` or as a loop's index.

    `+`, `-`, `*`, `//`, `%` and the comparisons are `nisa.scalar_alu`, so `//` rounds towards zero.
    """

    # `high` is the upper word of an int64. `engine` is the one sequencer that holds it, if it is bound to one.
    # `is_static` says that it follows from ints and the indices of unrolled loops.
    __slots__ = ("dtype", "engine", "high", "is_comparison", "is_static")
    __array_ufunc__ = None  # so that a NumPy integer on the left leaves the operator to us

    def __init__(self, builder: Builder, dtype: DType = int32, engine: str | None = None) -> None:
        RunTimeInteger.__init__(self, _cell(builder, uint32 if dtype is int64 else dtype))
        self.high = _cell(builder, int32) if dtype is int64 else None
        self.dtype, self.engine = dtype, engine
        self.is_comparison = self.is_static = False

    def describe(self) -> str:
        return "a scalar"

    def __repr__(self) -> str:
        low, high = value_now(self.cell), None if self.high is None else value_now(self.high)
        if low is None:
            return f"<{self.dtype} scalar>"
        return f"{self.dtype} scalar = {low.item() + (0 if high is None else high.item() << 32)}"

    def words(self, builder: Builder, role: str) -> list[View]:
        """Its contents, with the low word first."""
        if not self.cell.scope.open and self.cell.scope.fault is None:
            builder.fail(
                "outside-kernel",
                f"{role} is a scalar of another launch or core, or of a device loop or branch that has ended",
                "to keep its value, nisa.scalar_store it into a tile that is allocated outside",
                self.cell.storage.site.note("it was made here"),
            )
        if self.is_comparison:
            builder.uses(_COMPARED)
        return [resolved(builder, role, cell) for cell in (self.cell, self.high) if cell is not None]

    def contents(self, builder: Builder, role: str) -> View:
        if self.dtype is int64:
            advice = "load it from an int32 tile: an int64 scalar serves only as an offset into HBM"
            builder.fail("illegal-operand", f"{role} is an int64 scalar, and must have 32 bits", advice)
        return self.words(builder, role)[0]

    def as_offset(self, builder: Builder, role: str, space: Space) -> View:
        if self.dtype is not int64 or space in ON_CHIP:
            return self.contents(builder, role)
        return integers.saturated(builder, builder.scratch((1, 1), int32), *self.words(builder, role))

    def need_engine(self, builder: Builder, role: str, engine: str | None = None) -> None:
        """Without `engine`, every sequencer needs the value."""
        if self.engine not in (None, engine):
            needed = "every engine" if engine is None else f"the {engine} engine"
            message = f"{role} is bound to the {self.engine} engine, and is needed on {needed}"
            illegal(builder, message, "leave engine= out of its nisa.scalar_load")

    def __bool__(self) -> bool:
        self.refuse_test(sys._getframe(1))

    def refuse_test(self, frame: FrameType) -> NoReturn:
        if is_ours(frame.f_code.co_filename):  # it stands for an int, as in a slice
            self.__index__()
        advice = "branch with nl.if_else, loop with nl.while_loop, and take a minimum or maximum with nisa.scalar_alu"
        self.refuse_python("test", advice)

    def __index__(self) -> NoReturn:
        advice = "slice with nl.ds(start, size) or scalar_offset=, and loop with nl.fori_loop; a size is a Python int"
        self.refuse_python("make a number of", advice)

    def _refuse_operator(self, *others: Any) -> NoReturn:
        self.refuse_python("apply this operator to", "scalars have +, -, *, //, % and the comparisons")

    def __neg__(self) -> Any:
        return _apply(begin("nisa.scalar_alu", "sync"), "subtract", 0, self)

    def __pos__(self) -> NkiScalar:
        return self

    __hash__ = object.__hash__
    __int__ = __float__ = __round__ = __index__
    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __floordiv__, __rfloordiv__ = _method("divide"), _method("divide", True)
    __mod__, __rmod__ = _method("fmod"), _method("fmod", True)
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __matmul__ = __abs__ = __invert__ = _refuse_operator
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __divmod__ = _refuse_operator
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rdivmod__ = _refuse_operator


def _cell(builder: Builder, dtype: DType) -> NkiTensor:
    return tensor_of(builder.scratch((1, 1), dtype, "register").storage, builder.scope)


def _operand(builder: Builder, value: Any) -> NkiScalar | int:
    if isinstance(value, NkiScalar):
        return value
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if isinstance(value, RunTimeValue):
        given, advice = value.describe(), "make a scalar with nisa.scalar_load, from a tile of one element"
    else:
        given, advice = repr(value), "scalars are integers: for other arithmetic, nisa.scalar_store it into a tile"
    builder.fail("illegal-operand", f"an operand is {given}, and must be a scalar or an int", advice)


def _words(builder: Builder, value: NkiScalar | int, dtype: DType) -> list[integers.Word]:
    if isinstance(value, NkiScalar):
        return [*value.words(builder, "an operand")]
    limits = np.iinfo(dtype.numpy)
    if not limits.min <= value <= limits.max:
        advice = f"an int takes the scalar's type, which holds {limits.min} to {limits.max}"
        builder.fail("illegal-operand", f"{value} does not fit {dtype}", advice)
    return [value & integers.WORD_MASK, value >> 32 & integers.WORD_MASK] if dtype is int64 else [value]


def _apply(builder: Builder, function: str, first: Any, second: Any) -> NkiScalar | int:
    left, right = _operand(builder, first), _operand(builder, second)
    if function in _DIVISIONS and isinstance(right, int) and not right:
        builder.fail("illegal-operand", "the divisor is 0", "divide by another number")
    if isinstance(left, int) and isinstance(right, int):
        return _ON_INTS[function](left, right)
    builder.uses(_SCALARS)
    scalars = [each for each in (left, right) if isinstance(each, NkiScalar)]
    dtype = scalars[0].dtype
    if scalars[-1].dtype is not dtype:
        advice = "scalars are never converted: load both from tiles of one dtype"
        builder.fail("illegal-operand", f"one scalar is {dtype} and the other is {scalars[-1].dtype}", advice)
    if dtype is int64 and function not in _WRAPPING:
        builder.fail("illegal-operand", f"int64 scalars have no nl.{function}", "they only add, subtract and multiply")
    engine = scalars[0].engine or scalars[-1].engine
    scalars[-1].need_engine(builder, "one scalar", engine)
    lefts, rights = _words(builder, left, dtype), _words(builder, right, dtype)
    result = NkiScalar(builder, int32 if function in COMPARISONS else dtype, engine)
    if dtype is int64:
        _set(builder, result, *integers.wide(builder, function, lefts, rights))
    elif function in _DIVISIONS:
        integers.divide(builder, function, result.cell, lefts[0], rights[0], signed=dtype is int32)
    else:
        builder.map(result.cell, (function, 0, 1), *lefts, *rights, compute=dtype)
    result.is_comparison, result.is_static = function in COMPARISONS, all(each.is_static for each in scalars)
    return result


def _set(builder: Builder, scalar: NkiScalar, *words: View) -> None:
    for cell, word in zip(scalar.words(builder, "the scalar"), words, strict=True):
        _move_bits(builder, cell, word)


def _move_bits(builder: Builder, dst: View, src: View) -> None:
    if dst.dtype is src.dtype:
        builder.copy(dst, src)
    else:
        builder.map(dst, 0, src, compute=uint32)


def scalar_alu(data1: NkiScalar | int, data2: NkiScalar | int, op: Any, name: str | None = None) -> Any:
    """`op(data1, data2)` as a new scalar; of two ints, as an int. Arithmetic wraps, and comparisons give 1 or 0.

    `op` is `nl.add`, `subtract`, `multiply`, `divide` (towards zero), `fmod` (with the sign of `data1`), `maximum`,
    `minimum` or a comparison. int64 has the first three.
    """
    builder = begin("nisa.scalar_alu", "sync")
    return _apply(builder, operator(builder, "op", op, _ON_INTS), data1, data2)


def _element(builder: Builder, role: str, view: View) -> list[View]:
    """The words of the one element that a scalar is loaded from or stored to."""
    builder.uses(_SCALARS)
    if view.size != 1:
        builder.fail("illegal-operand", f"{role} has shape {view.shape}", "slice one element out of it")
    if not any(view.dtype is dtype for dtype in _TYPES):
        advice = "a scalar is int32, uint32 or int64: convert the tile with nisa.tensor_copy"
        builder.fail("illegal-operand", f"{role} is {view.dtype}", advice)
    if view.dtype is uint32:
        builder.uses(_UNSIGNED)
    if view.storage.space in HBM:
        builder.launch.if_visible.setdefault(view.storage, (_AT_THE_EDGE, builder.instruction.site))
    return [wide.half(view, 0), wide.half(view, 1)] if view.dtype is int64 else [view]


def _sequencer(builder: Builder, engine: Any) -> str | None:
    if engine is None:
        return None
    builder.uses(_BOUND)
    name = member(builder, "engine", engine, constants.engine).name
    if name not in (*_SEQUENCERS, "unknown"):
        illegal(builder, f"the {name} engine holds no scalars", f"use {' or '.join(_SEQUENCERS)}")
    return name if name in _SEQUENCERS else None


def scalar_load(src: NkiTensor, engine: constants.engine | None = None) -> NkiScalar:
    """The scalar in an int32, uint32 or int64 tensor of one element. `engine` binds it to that sequencer alone."""
    builder = begin("nisa.scalar_load", "sync")
    source = read(builder, "src", src, DMA_REACH, True)
    words = _element(builder, "src", source)
    scalar = NkiScalar(builder, source.dtype, _sequencer(builder, engine))
    _set(builder, scalar, *words)
    return scalar


def scalar_store(dst: NkiTensor, value: NkiScalar, engine: constants.engine | None = None) -> None:
    """Writes a scalar to a tensor of one element and of its dtype. `engine` names the sequencer that writes."""
    builder = begin("nisa.scalar_store", "sync")
    target = write(builder, "dst", dst, DMA_REACH, True)
    if not isinstance(value, NkiScalar):
        given = value.describe() if isinstance(value, RunTimeValue) else repr(value)
        advice = "write a number with nisa.memset, and a register with nisa.register_store"
        builder.fail("illegal-operand", f"value must be a scalar, not {given}", advice)
    words = _element(builder, "dst", target)
    if target.dtype is not value.dtype:
        advice = f"store it into a tile of {value.dtype}"
        builder.fail("illegal-operand", f"dst is {target.dtype}, and the scalar is {value.dtype}", advice)
    value.need_engine(builder, "value", _sequencer(builder, engine))
    for word, contents in zip(words, value.words(builder, "value"), strict=True):
        _move_bits(builder, word, contents)
