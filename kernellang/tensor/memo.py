"""Memoises instructions in a long trace: operands are judged once for each call site and signature.

The second time that a line calls an instruction with one signature, the result is kept in the form in which the loop
folding takes it. Later calls only supply their buffers' numbers and their offsets in HBM, and make no operations.

A signature holds all that an operand rule may depend on: constants, shapes, strides, types, memories, offsets on chip,
which operands share a buffer, what matmuls and others have written in PSUM, and whether the accumulator is undefined. A
broken rule is reported once for its line in any case. An instruction that depends on anything else must not be
`memoised`.
"""

from __future__ import annotations

import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from kernellang.ir.dtypes import DType
from kernellang.ir.memory import PSUM, SBUF, Buffer
from kernellang.ir.regions import Region
from kernellang.releases import Spelling
from kernellang.tensor.tensor import NkiTensor, tensor_of
from kernellang.tracing.builder import Builder, active
from kernellang.tracing.folding.encoding import IOTA, Encoder, Leaf

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_SIGNATURES = 1 << 14
_EXACT = frozenset({int, bool, str, type(None), DType, types.FunctionType})
_ZERO, _FRESH, _OPERANDS = range(3)
_SEEN_ONCE, _NEVER, _FIRST_USE = object(), object(), object()


class _Recipe(NamedTuple):
    """The instruction's integers are those that `pick` takes from the sources, plus the `shifts`.

    The sources are zero, the first unused number, and then the number and the start of each operand's buffer. `fresh`
    are the operands that are used for the first time, with their places among the new numbers. `tile` is like the
    result, if that is a new tile.
    """

    leaf: Leaf
    pick: Callable[[list[int]], Sequence[int]]
    shifts: list[int]
    fresh: list[tuple[int, int]]
    written: list[tuple[int, Region | None, Region]]
    result: Any
    tile: tuple[Buffer, int] | None


def memoised(instruction: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """This runs for every instruction of a long trace, so it calls little.

    The result's `spellings` are those of the instruction's name, which `runtime.dated_names` fills in.
    """
    spellings: list[Spelling] = []

    @functools.wraps(instruction)
    def called(*args: Any, **kwargs: Any) -> Any:
        builder = active.get()
        if builder is None:
            return instruction(*args, **kwargs)
        if spellings and spellings[0].what not in builder.settled:
            builder.is_called_as(spellings[0], sys._getframe(1))
        if (encoder := builder.encoder) is None:
            return instruction(*args, **kwargs)
        if builder.open_loops or builder.placed or builder.unstarted:
            return instruction(*args, **kwargs)
        if builder.scope.ops:
            builder.fold()
        key: list[Any] = [instruction, builder.sites.at(sys._getframe(1)), builder.accumulator_lost, *kwargs]
        buffers: list[Buffer] = []
        first = encoder.count
        sources = [0, first]
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is NkiTensor:
                buffer = value.storage
                space = buffer.space
                if value.dynamic is not None or not value.scope.open:
                    return instruction(*args, **kwargs)
                if space is not SBUF and space is not PSUM:
                    if buffer in buffers:
                        return instruction(*args, **kwargs)
                    number, dtype = encoder.tensors.get(buffer) or encoder.number(buffer), value.dtype
                    key += value.shape, value.strides, dtype, buffer.form
                    sources += number, value.offset * dtype.itemsize
                    buffers.append(buffer)
                    continue
                if not value.is_original:
                    key += value.shape, value.strides, value.dtype, value.offset
                if buffer in buffers:
                    key.append(~buffers.index(buffer))
                    continue
                if (number := buffer.number) < 0:
                    key.append(_FIRST_USE)
                    if buffer.form is None:
                        encoder.describe(buffer)
                key.append(buffer.form)
                if space is PSUM:
                    summed = buffer.summed
                    key += buffer.written, (summed and tuple(summed.items())) or summed is None
                    key += buffer.overwritten.items()
                buffers.append(buffer)
                sources += number, 0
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
                builder.recipes[tuple(key)], result = _record(
                    builder, encoder, run, buffers, sources[_OPERANDS + 1 :: 2]
                )
                return result
            if recipe is None and len(builder.recipes) < _MOST_SIGNATURES:
                builder.recipes[tuple(key)] = _SEEN_ONCE
            return instruction(*args, **kwargs)
        leaf, pick, shifts, fresh, written, result, tile = recipe
        launch.instructions_left -= 1
        builder.allocations = 0
        for operand, place in fresh:
            buffers[operand].number = first + place
        for operand, summed, overwritten in written:
            buffer = buffers[operand]
            buffer.written, buffer.summed, buffer.overwritten = True, summed, overwritten
        encoder.count = first + leaf.fresh
        encoder.kinds.append(leaf)
        encoder.rows.append([*map(operator.add, pick(sources), shifts)])
        if len(encoder.rows) >= encoder.BATCH:
            builder.fold()
        if tile is None:
            return result
        like, place = tile
        buffer = like.alike(like.site, builder.core)
        buffer.number, buffer.form, buffer.summed = first + place, like.form, like.summed
        return tensor_of(buffer, builder.scope)

    called.spellings = spellings  # type: ignore[attr-defined]
    return called


def _are_ints(values: Sequence[Any]) -> bool:
    return all(type(each) is int or (type(each) in (tuple, list) and _are_ints(each)) for each in values)


def _record(
    builder: Builder, encoder: Encoder, run: Callable[[], Any], buffers: list[Buffer], starts: list[int]
) -> tuple[Any, Any]:
    """Runs the instruction, and gives its recipe and its result."""
    first, states = encoder.count, (len(builder.engine_state), builder.accumulator_lost)
    known, left = len(encoder.rows), builder.launch.instructions_left
    result = run()
    ops = builder.scope.ops
    stored = {view.storage for op in ops for view in op.writes()}
    encoder.add(ops)
    ops.clear()
    is_single = stored and len(encoder.rows) == known + 1 and builder.launch.instructions_left == left - 1
    if not is_single or (len(builder.engine_state), builder.accumulator_lost) != states:
        return _NEVER, result
    leaf, row = encoder.kinds[-1], encoder.rows[-1]
    assert isinstance(leaf, Leaf)
    places = {encoder.tensors.get(buffer, buffer.number): place for place, buffer in enumerate(buffers)}
    lasting = {IOTA, *(view.storage.number for view in builder.engine_state.values())}
    sources, shifts = list[int](), list[int]()
    for number, offset in zip(row[::2], row[1::2], strict=True):
        if number >= first:
            sources += _FRESH, _ZERO
            shifts += number - first, offset
        elif number in lasting:
            sources += _ZERO, _ZERO
            shifts += number, offset
        elif number in places:
            sources += _OPERANDS + 2 * places[number], _OPERANDS + 2 * places[number] + 1
            shifts += 0, offset - starts[places[number]]
        else:
            return _NEVER, result
    fresh = [(place, number - first) for number, place in places.items() if number >= first]
    written = [(place, buffer.summed, buffer.overwritten) for place, buffer in enumerate(buffers) if buffer in stored]
    recipe = _Recipe(leaf, operator.itemgetter(*sources), shifts, fresh, written, result, None)
    if type(result) is not NkiTensor:
        return _NEVER if leaf.opaque else recipe, result
    tile = result.storage
    if leaf.opaque or tile.number < first or tile in buffers or not result.is_original:
        return _NEVER, result
    like = tile.alike(tile.site, tile.core)
    like.form, like.summed = tile.form, tile.summed
    return recipe._replace(result=None, tile=(like, tile.number - first)), result
