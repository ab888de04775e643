"""Random numbers. Each engine has a state per partition, as on the device, but the streams are kernellang's own.

A stream is a hash of the state and a counter, made of ordinary integer operations, so every target gives the same bits.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes

from kernellang.ir import dtypes, ops
from kernellang.ir.dtypes import uint32
from kernellang.ir.memory import View, broadcast, sliced
from kernellang.ir.scalars import Expr, const
from kernellang.isa import constants
from kernellang.isa.handle import ISSUED, NkiInstruction
from kernellang.isa.operands import (
    choose_engine,
    judged,
    scalar_or_column,
)
from kernellang.isa.operators import (
    exact_for,
)
from kernellang.isa.partitions import row_length
from kernellang.isa.rules.selection import STATE_WORDS
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder, begin

_GENERATORS = tuple(STATE_WORDS)


def _scramble(builder: Builder, dst: View, expr: Expr, *operands: ops.Operand) -> View:
    """`dst` = the expression, put through the finaliser of MurmurHash3."""
    builder.map(dst, expr, *operands, compute=uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        folded = ("bitwise_xor", 0, ("right_shift", 0, const(shift)))
        builder.map(dst, ("multiply", folded, const(factor)), dst, compute=uint32)
    return dst


def _seed(builder: Builder, state: View, seed: ops.Operand) -> None:
    positions = _scramble(builder, builder.scratch(state.shape, uint32), 0, ops.Iota(state.strides, 1))
    _scramble(builder, state, ("add", 0, 1), positions, seed)


def _state(builder: Builder, partitions: int) -> View:
    """The last word is the counter. Unseeded, each core and engine has a fixed stream of its own."""
    engine, builder.draws_random_numbers = builder.instruction.engine, True
    name = f"the {engine} engine's random state"
    if name not in builder.engine_state:
        words = STATE_WORDS[engine]
        state = builder.engine_state[name] = builder.scratch((builder.rules.partitions, words), uint32, name)
        with builder.hoisted(0):
            _seed(builder, state, 0x9E3779B9 * (builder.core * 32 + words) & 0xFFFFFFFF)
    return sliced(builder.engine_state[name], 0, 0, partitions)


def _bits(builder: Builder, like: View) -> View:
    shape = (like.shape[0], row_length(like))
    state = _state(builder, shape[0])
    last = state.shape[1] - 1
    words, counter = sliced(state, 1, 0, last), sliced(state, 1, last, 1)
    salted = ("add", 0, ("multiply", 1, const(0x9E3779B9)))
    mixed = _scramble(builder, builder.scratch(words.shape, uint32), salted, words, ops.Iota((0, 1), 1))
    key = builder.reduced("bitwise_xor", mixed, (1,), uint32)
    bits = _scramble(
        builder, builder.scratch(shape, uint32), ("add", 0, 1), broadcast(counter, shape), ops.Iota((0, 1), 0)
    )
    builder.map(counter, ("add", 0, 1), counter, shape[1], compute=uint32)
    return _scramble(builder, bits, ("bitwise_xor", 0, 1), bits, broadcast(key, shape))


def uniform(builder: Builder, like: View, dtype: dtypes.DType = dtypes.float32) -> View:
    """Values in [0, 1) that `dtype` holds exactly, so that none rounds up to 1."""
    digits = 11 if dtype is dtypes.tfloat32 else int(ml_dtypes.finfo(dtype.numpy).nmant) + 1
    bits = _bits(builder, like)
    builder.map(bits, ("right_shift", 0, 1), bits, 32 - digits, compute=uint32)
    return builder.computed(bits.shape, ("multiply", 0, 1), bits, 2.0**-digits)


def rng(dst: NkiTensor, engine: constants.engine = constants.engine.vector, name: str | None = None) -> NkiInstruction:
    """Fills a tile of integers with random bits."""
    builder = begin("nisa.rng", "vector")
    (target,) = judged(builder, "rng", {"dst": dst}, named=choose_engine(builder, engine, _GENERATORS))
    builder.map(target, 0, _bits(builder, target), compute=uint32)
    return ISSUED


def rand2(dst: NkiTensor, min: Any, max: Any, name: str | None = None) -> NkiInstruction:
    """Fills a tile with values uniform between `min` and `max`, each a number or a column (trn3)."""
    builder = begin("nisa.rand2", "vector")
    (target,) = judged(builder, "rand2", {"dst": dst}, min=min, max=max)
    low, high = scalar_or_column(builder, "min", min, target), scalar_or_column(builder, "max", max, target)
    builder.map(target, ("add", 1, ("multiply", 0, ("subtract", 2, 1))), uniform(builder, target), low, high)
    return ISSUED


def dropout(dst: NkiTensor, data: NkiTensor, prob: Any, name: str | None = None) -> NkiInstruction:
    """Zeroes each element with probability `prob`, a number or a column. The others are not rescaled."""
    drop(begin("nisa.dropout", "vector"), dst, data, prob)
    return ISSUED


def drop(builder: Builder, dst: View, src: View, prob: Any) -> None:
    dst, src = judged(builder, "dropout", {"dst": dst, "data": src}, prob=prob)
    chance = scalar_or_column(builder, "prob", prob, src)
    kept = builder.map(builder.scratch(src.shape, dtypes.uint8), ("less_equal", 1, 0), uniform(builder, src), chance)
    builder.map(dst, ("where", 0, 1, const(0)), kept, src, compute=exact_for(dst, src))


def set_rng_seed(src_seeds: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Seeds the vector engine's generator from one 32-bit element."""
    seed_vector_engine(begin("nisa.set_rng_seed", "vector"), src_seeds)
    return ISSUED


def seed_vector_engine(builder: Builder, tile: Any) -> None:
    (seed,) = judged(builder, "set_rng_seed", {"src_seeds": tile})
    bits = seed if seed.dtype.kind == "int" else tile.view(dtypes.UNSIGNED[seed.dtype.itemsize])
    state = _state(builder, builder.rules.partitions)
    _seed(builder, state, broadcast(builder.source(bits, (1, 1)), state.shape))


def rand_set_state(
    src_seeds: NkiTensor, engine: constants.engine = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    """Sets an engine's generator: 6 words a partition on gpsimd (trn2 on), 24 on the vector engine (trn3)."""
    builder = begin("nisa.rand_set_state", "gpsimd")
    named = choose_engine(builder, engine, _GENERATORS)
    (source,) = judged(builder, "rand_set_state", {"src_seeds": src_seeds}, named=named)
    builder.copy(_state(builder, source.shape[0]), source)
    return ISSUED


def rand_get_state(
    dst: NkiTensor, engine: constants.engine = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    """Stores an engine's generator, in the form that `rand_set_state` takes."""
    builder = begin("nisa.rand_get_state", "gpsimd")
    (target,) = judged(builder, "rand_get_state", {"dst": dst}, named=choose_engine(builder, engine, _GENERATORS))
    builder.copy(target, _state(builder, target.shape[0]))
    return ISSUED
