"""Memoises instructions in a long trace: operands are judged once for each call site and signature.

The second time that a line calls an instruction with one signature, the result is kept in the form in which the loop
folding takes it. Later calls only supply their buffers' numbers and their offsets in HBM, and make no operations.

A signature holds all that an operand rule may depend on: constants, shapes, strides, types, memories, offsets on chip,
which operands share a buffer, and what matmuls have written in PSUM. A broken rule is reported once for its line in
any case. An instruction that depends on anything else must not be `memoised`.
"""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from kernellang.ir.dtypes import DType
from kernellang.ir.memory import PSUM, SBUF, Buffer
from kernellang.ir.regions import Region
from kernellang.tensor.tensor import NkiTensor, tensor_of
from kernellang.tracing.builder import Builder, active
from kernellang.tracing.folding.encoding import IOTA, Encoder, Leaf

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_SIGNATURES = 1 << 14
_EXACT = frozenset({int, bool, str, type(None), DType, types.FunctionType})
_FIXED, _FRESH, _OPERANDS = range(3)
_SEEN_ONCE, _NEVER, _FIRST_USE = object(), object(), object()


class _Recipe(NamedTuple):
    """Each slot is a source, and what is added to the number and to the offset that the source gives.

    The sources are zero, the first unused number, and then the operands' buffers. `fresh` are the operands that are
    used for the first time, with their places among the new numbers. `tile` is like the result, if that is a new tile.
    """

    leaf: Leaf
    slots: list[tuple[int, int, int]]
    fresh: list[tuple[int, int]]
    written: list[tuple[int, Region | None]]
    result: Any
    tile: tuple[Buffer, int] | None


def memoised(instruction: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """This runs for every instruction of a long trace, so it calls little."""

    @functools.wraps(instruction)
    def called(*args: Any, **kwargs: Any) -> Any:
        builder = active.get()
        if builder is None or (encoder := builder.encoder) is None:
            return instruction(*args, **kwargs)
        if builder.open_loops or builder.placed or builder.unstarted:
            return instruction(*args, **kwargs)
        if builder.scope.ops:
            builder.fold()
        key: list[Any] = [instruction, builder.sites.at(sys._getframe(1)), *kwargs]
        buffers: list[Buffer] = []
        first = encoder.count
        numbers, starts = [0, first], [0, 0]
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is NkiTensor:
                buffer, start = value.storage, 0
                number, space = buffer.number, buffer.space
                if value.dynamic is not None or not value.scope.open:
                    return instruction(*args, **kwargs)
                if space is not SBUF and space is not PSUM:
                    if buffer in buffers:
                        return instruction(*args, **kwargs)
                    number = encoder.tensors.get(buffer) or encoder.number(buffer)
                    start = value.offset * value.dtype.itemsize
                    key += value.shape, value.strides, value.dtype
                elif not value.is_original:
                    key += value.shape, value.strides, value.dtype, value.offset
                if buffer in buffers:
                    key.append(~buffers.index(buffer))
                    continue
                if number == -1:
                    key.append(_FIRST_USE)
                    if buffer.form is None:
                        encoder.describe(buffer)
                key.append(buffer.form)
                if space is PSUM:
                    summed = buffer.summed
                    key += buffer.written, (summed and tuple(summed.items())) or summed is None
                buffers.append(buffer)
                numbers.append(number)
                starts.append(start)
            elif kind in _EXACT or (kind is float and value) or isinstance(value, enum.Enum):
                key += kind, value
            elif kind is float or (kind in (tuple, list) and _are_ints(value)):
                key += kind, repr(value)  # 0.0 is not -0.0
            else:
                return instruction(*args, **kwargs)
        recipe, launch = builder.recipes.get(tuple(key)), builder.launch
        if type(recipe) is not _Recipe or launch.instructions_left < 1:
            if recipe is _SEEN_ONCE:
                run = functools.partial(instruction, *args, **kwargs)
                builder.recipes[tuple(key)], result = _record(builder, encoder, run, buffers, starts[_OPERANDS:])
                return result
            if recipe is None and len(builder.recipes) < _MOST_SIGNATURES:
                builder.recipes[tuple(key)] = _SEEN_ONCE
            return instruction(*args, **kwargs)
        leaf, slots, fresh, written, result, tile = recipe
        launch.instructions_left -= 1
        builder.allocations = 0
        row: list[int] = []
        for source, number, offset in slots:
            row += numbers[source] + number, starts[source] + offset
        for operand, place in fresh:
            buffers[operand].number = first + place
        for operand, summed in written:
            buffer = buffers[operand]
            buffer.written, buffer.summed = True, summed
        encoder.count = first + leaf.fresh
        encoder.kinds.append(leaf)
        encoder.rows.append(row)
        if len(encoder.rows) >= encoder.BATCH:
            builder.fold()
        if tile is None:
            return result
        like, place = tile
        buffer = like.alike(like.site, builder.core)
        buffer.number, buffer.form, buffer.summed = first + place, like.form, like.summed
        return tensor_of(buffer, builder.scope)

    return called


def _are_ints(values: Sequence[Any]) -> bool:
    return all(type(each) is int or (type(each) in (tuple, list) and _are_ints(each)) for each in values)


def _record(
    builder: Builder, encoder: Encoder, run: Callable[[], Any], buffers: list[Buffer], starts: list[int]
) -> tuple[Any, Any]:
    """Runs the instruction, and gives its recipe and its result."""
    first, states = encoder.count, len(builder.engine_state)
    known, left = len(encoder.rows), builder.launch.instructions_left
    result = run()
    ops = builder.scope.ops
    stored = {view.storage for op in ops for view in op.writes()}
    encoder.add(ops)
    ops.clear()
    is_single = stored and len(encoder.rows) == known + 1 and builder.launch.instructions_left == left - 1
    if not is_single or len(builder.engine_state) != states:
        return _NEVER, result
    leaf, row = encoder.kinds[-1], encoder.rows[-1]
    assert isinstance(leaf, Leaf)
    places = {encoder.tensors.get(buffer, buffer.number): place for place, buffer in enumerate(buffers)}
    lasting = {IOTA, *(view.storage.number for view in builder.engine_state.values())}
    slots = []
    for number, offset in zip(row[::2], row[1::2], strict=True):
        if number >= first:
            slots.append((_FRESH, number - first, offset))
        elif number in lasting:
            slots.append((_FIXED, number, offset))
        elif number in places:
            slots.append((_OPERANDS + places[number], 0, offset - starts[places[number]]))
        else:
            return _NEVER, result
    fresh = [(place, number - first) for number, place in places.items() if number >= first]
    written = [(place, buffer.summed) for place, buffer in enumerate(buffers) if buffer in stored]
    if type(result) is not NkiTensor:
        return _NEVER if leaf.opaque else _Recipe(leaf, slots, fresh, written, result, None), result
    tile = result.storage
    if leaf.opaque or tile.number < first or tile in buffers or not result.is_original:
        return _NEVER, result
    like = tile.alike(tile.site, tile.core)
    like.form, like.summed = tile.form, tile.summed
    return _Recipe(leaf, slots, fresh, written, None, (like, tile.number - first)), result
