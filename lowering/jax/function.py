"""A program as a pure JAX function, which calls a jitted function for each of its segments."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernellang.errors import KernelError
from kernellang.ir import ops
from kernellang.ir.functions import stored_ops
from kernellang.ir.memory import Buffer
from kernellang.ir.program import Program
from kernellang.targets.options import Options
from lowering.jax import formats
from lowering.jax.formats import FLOAT32, HeldArray
from lowering.jax.host import Host, SegmentHost, Status, fallible_ops
from lowering.jax.layout import choose_shapes
from lowering.jax.loops import lower_body
from lowering.jax.memory import VariableArrays, from_units, to_units
from lowering.jax.operations import BodyState
from lowering.jax.reinterpretation import lost_derivative, reinterprets
from lowering.jax.structure.flattening import FlatBody
from lowering.jax.structure.rerolling import reroll
from lowering.jax.structure.segments import Bundle, Occurrence, Segment, cut_into_segments
from lowering.jax.tables import RunIndex

Contents = HeldArray | Array
"""A bundle between two segments: its units, or an argument as the user gave it."""


class LoweredProgram:
    """Comes in two forms that give the same values: a plain one, and one that JAX can differentiate."""

    def __init__(self, program: Program, precise: bool, options: Options, gives_status: bool) -> None:
        self._program, self._gives_status = program, gives_status
        self._occurrences = occurrences = cut_into_segments(program)
        segments = dict.fromkeys(each.segment for each in occurrences)
        self._segments = {segment: _LoweredSegment(segment, program.name, precise, options) for segment in segments}
        self.is_one_piece = len(occurrences) <= 1
        self.host = Host(occurrences, [len(self._segments[each.segment].numbers) for each in occurrences], options)
        copies = (op for op in stored_ops(program.schedule) if type(op) is ops.Copy)
        self._reinterprets = any(reinterprets(op.src) or reinterprets(op.dst) for op in copies)
        self._last_uses = {bundle: each for each in occurrences for bundle in each.inputs}
        for buffer in program.outputs:
            self._last_uses.pop((buffer,), None)
        uses = collections.Counter(bundle[0] for each in occurrences for bundle in each.inputs)
        self._reused = [each for each in program.arguments if uses[each] > 1 and not _is_held_as_given(each)]
        self._converted = [each for each in program.outputs if not _is_held_as_given(each)]

    def __call__(self, *arguments: Array, differentiable: bool) -> tuple[list[Array], Status | None]:
        given: dict[Buffer, Any] = {}
        for buffer, argument in zip(self._program.arguments, arguments, strict=True):
            if differentiable and buffer.dtype.kind == "float" and self._reinterprets:
                argument = self._guarded(buffer, argument)
            given[buffer] = HeldArray(argument) if _is_held_as_given(buffer) else argument
        if self._reused:
            held = self._enter([given[buffer] for buffer in self._reused], differentiable)
            given.update(zip(self._reused, held, strict=True))
        contents: dict[Bundle, Any] = {(buffer,): each for buffer, each in given.items()}
        status, made = self.host.start() if self._gives_status else None, set[Bundle]()
        for occurrence, first in zip(self._occurrences, self.host.firsts, strict=False):
            status = self._run(occurrence, contents, made, status, first, differentiable)
        results: dict[Buffer, Any] = {
            each: contents[each,] if (each,) in contents else _initial([each], differentiable, each.shape)
            for each in self._program.outputs
        }
        converted = self._leave([results[buffer] for buffer in self._converted]) if self._converted else ()
        results.update(zip(self._converted, map(HeldArray, converted), strict=True))
        return [results[buffer].data for buffer in self._program.outputs], status

    def _run(
        self,
        occurrence: Occurrence,
        contents: dict[Bundle, Any],
        made: set[Bundle],
        status: Status | None,
        first_fault: int,
        differentiable: bool,
    ) -> Status | None:
        """Updates `contents`, and `made`: the bundles whose arrays came from a segment, and so may be overwritten."""
        segment, inputs = self._segments[occurrence.segment], occurrence.inputs
        spent = () if differentiable else made.intersection(occurrence.outputs)
        kept = {place: contents[bundle] for place, bundle in enumerate(inputs) if bundle not in spent}
        donated = {place: contents[bundle] for place, bundle in enumerate(inputs) if bundle in spent}
        numbers = np.array([occurrence.number, first_fault], np.int32) if segment.takes_numbers else None
        before = status if self.host.prints or segment.numbers else None
        outputs, threaded, after = segment.run(kept, donated, before, numbers, differentiable)
        contents.update(zip(inputs, threaded, strict=False))
        contents.update(zip(occurrence.outputs, outputs, strict=True))
        made.update(occurrence.outputs)
        for bundle in inputs:
            if self._last_uses.get(bundle) is occurrence:
                del contents[bundle]
        return after or status

    @functools.cached_property
    def _enter(self) -> Callable[..., list[HeldArray]]:
        """An argument that one segment reads is converted there, where XLA may convert only what is read."""

        def enter(arguments: Sequence[Array], differentiable: bool) -> list[HeldArray]:
            return [_held(*pair, differentiable) for pair in zip(self._reused, arguments, strict=True)]

        return jax.jit(enter, static_argnums=1)

    @functools.cached_property
    def _leave(self) -> Callable[..., list[Array]]:
        def leave(outputs: Sequence[Contents]) -> list[Array]:
            return list(map(_given, self._converted, outputs))

        return jax.jit(leave)

    def _guarded(self, buffer: Buffer, argument: Array) -> Array:
        """The argument, which refuses a tangent that would be lost, at whichever order of derivative it comes."""

        @jax.custom_jvp
        def guard(value: Array) -> Array:
            return value

        @guard.defjvp
        def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            if finding := lost_derivative(self._program, buffer):
                raise KernelError(finding)
            return guard(primals[0]), tangents[0]

        return guard(argument)


class _LoweredSegment:
    def __init__(self, segment: Segment, name: str, precise: bool, options: Options) -> None:
        self._segment, self._precise, self._options = segment, precise, options
        flat = FlatBody(segment.body, segment.steps)
        self._rolled = reroll(segment, flat)
        self._shapes = choose_shapes(self._rolled)
        self.numbers = {op: number for number, op in enumerate(fallible_ops(flat, options))}
        self.takes_numbers = bool(self.numbers) or segment.passes > 1

        def run(*arguments: Any) -> Any:
            return self._lower(*arguments)

        run.__name__ = name
        self.run = jax.jit(run, static_argnums=4, donate_argnums=1)

    def _lower(
        self,
        kept: dict[int, Contents],
        donated: dict[int, Contents],
        status: Status | None,
        numbers: Array | None,
        differentiable: bool,
    ) -> tuple[list[HeldArray], list[HeldArray], Status | None]:
        """Takes the inputs by position, and the numbers of the occurrence and of its first operation that can fault.

        It gives the outputs. For derivatives it also hands on the inputs, so that their cotangents are added in place.
        """
        segment, slots = self._segment, self._rolled.slots
        memory = VariableArrays(self._precise, differentiable, self._shapes)
        for variable in self._shapes:
            if variable.like.data is not None:
                buffers = sorted((live.tile for live in variable.ranges), key=lambda buffer: slots[buffer].number)
                memory.set(variable, _initial(buffers, differentiable, (-1,)))
        for place, given in sorted((kept | donated).items()):
            buffer = segment.inputs[place][0]
            variable = slots[buffer].variable
            memory.set(variable, given if isinstance(given, HeldArray) else _held(buffer, given, differentiable))
            if differentiable and segment.inputs[place] in segment.unchanged:
                memory.unchanging[variable] = memory.contents(variable)
        number, first_fault = np.zeros(2, np.int32) if numbers is None else numbers
        frame = BodyState(
            memory, SegmentHost(self.numbers, first_fault, self._options), status, RunIndex(np.int32(0), (number,))
        )
        lower_body(frame, self._rolled.body, self._options.max_trips)
        outputs = [memory.get(slots[bundle[0]].variable) for bundle in segment.outputs]
        inputs = [memory.get(slots[bundle[0]].variable) for bundle in segment.inputs if differentiable]
        return outputs, inputs, frame.status


def _is_held_as_given(buffer: Buffer) -> bool:
    return not buffer.punned and formats.carrier(buffer.dtype) == buffer.dtype.numpy


def _held(buffer: Buffer, argument: Array, differentiable: bool) -> HeldArray:
    data = formats.from_user(argument, buffer.dtype)
    has_shadow = differentiable and buffer.dtype.kind == "float" and data.dtype != FLOAT32
    held = HeldArray(data, argument.astype(FLOAT32) if has_shadow else None)
    return to_units(buffer, buffer.dtype, held, differentiable)


def _given(buffer: Buffer, contents: Contents) -> Array:
    """Undoes `_held`."""
    if not isinstance(contents, HeldArray):
        return contents
    return formats.to_user(from_units(buffer, buffer.dtype, contents), buffer.dtype)


def _initial(buffers: Sequence[Buffer], differentiable: bool, shape: tuple[int, ...]) -> HeldArray:
    """The units of buffers of one form, before anything writes them."""
    like = buffers[0]
    if like.data is None:
        elements = np.broadcast_to(formats.unwritten(like.dtype), like.shape)
    else:
        elements = np.stack([np.asarray(each.data) for each in buffers]).view(formats.carrier(like.dtype))
    return to_units(like, like.dtype, HeldArray(jnp.asarray(elements.reshape(shape))), differentiable)
