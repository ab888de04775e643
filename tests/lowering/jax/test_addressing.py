"""Copies through random views, against NumPy's indexing of the flat arrays."""

import jax
import numpy as np
import pytest

from kernellang.ir import dtypes, ops
from kernellang.ir.memory import Index, View, retyped
from tests.lowering.jax.programs import addresses, bits, compiled, instruction, tensor

SHAPE, SIZE = (6, 8, 12), 576
STRIDES = [0, 1, 1, 2, 3, 5, 12, 12, 24, 96, 96, -1, -12, -96]


def views(random, buffer, dtype, shape, distinct, count, margin=0):
    """Views that differ only in their offsets."""
    size = buffer.nbytes // dtype.itemsize - margin
    while True:
        strides = tuple(random.choice(STRIDES, len(shape)).tolist())
        reached = addresses(View(buffer, dtype, shape, strides, 0))
        if np.ptp(reached) < size and (not distinct or len(np.unique(reached)) == reached.size):
            offsets = random.integers(0, size - np.ptp(reached), count) // random.choice([1, 12, 96]) - reached.min()
            return [retyped(buffer, dtype, shape, strides, offset) for offset in offsets.tolist()]


@pytest.mark.parametrize(
    ("stored", "viewed"),
    [("float32", "float32"), ("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "float8_e5m2")],
)
def test_strided_copies_move_the_same_bits_as_numpy(stored, viewed):
    random, stored, viewed = np.random.default_rng(0), dtypes.DTYPES[stored], dtypes.DTYPES[viewed]
    source, target = tensor(SHAPE, stored), tensor(SHAPE, stored)
    arrays = [np.frombuffer(random.bytes(source.nbytes), stored.numpy).reshape(SHAPE) for _ in range(2)]
    flat = {
        buffer: bits(array.ravel().view(viewed.numpy)).copy()
        for buffer, array in zip((source, target), arrays, strict=True)
    }
    schedule = []
    for number in range(12):
        shape, count = tuple(random.integers(1, 5, random.integers(1, 4)).tolist()), random.choice([1, 3])
        origin = target if number % 3 == 2 else source
        pairs = views(random, target, viewed, shape, True, count), views(random, origin, viewed, shape, False, count)
        for dst, src in zip(*pairs, strict=True):
            schedule.append(ops.Copy(instruction(number), dst, src))
            flat[target][addresses(dst)] = flat[origin][addresses(src)]
    (result,) = compiled(schedule, [source, target], [target])(arrays)
    np.testing.assert_array_equal(bits(np.asarray(result).ravel().view(viewed.numpy)), flat[target])


@pytest.mark.parametrize("seed", range(2))
def test_gathers_and_scatters_and_their_gradients_follow_a_loop_over_the_elements(seed):
    random, limit = np.random.default_rng(seed), 5
    source, target, chosen = tensor(SHAPE, dtypes.float32), tensor(SHAPE, dtypes.float32), tensor((64,), dtypes.int8)
    picks = random.integers(-1, limit + 1, 64).astype(np.int8)
    origins, schedule = np.arange(SIZE, 2 * SIZE), []
    for number in range(8):
        shape, scale = tuple(random.integers(1, 5, 2).tolist()), int(random.choice([1, 2, 12]))
        (dst,) = views(random, target, dtypes.float32, shape, True, 1, scale * limit)
        (src,) = views(random, source, dtypes.float32, shape, False, 1, scale * limit)
        values = View(chosen, dtypes.int8, shape, [(0, 0), (1, 0), (1, 0), (4, 1)][number // 2], number)
        (src, dst)[number % 2].index = Index(values, scale, limit, skip=True)
        schedule.append(ops.Copy(instruction(number), dst, src))
        for to, at, pick in zip(addresses(dst).flat, addresses(src).flat, picks[addresses(values)].flat, strict=True):
            if 0 <= pick < limit:
                origins[to + number % 2 * scale * int(pick)] = at + (1 - number % 2) * scale * int(pick)
    run = compiled(schedule, [source, target, chosen], [target])
    both, weights = np.arange(2.0 * SIZE, dtype=np.float32).reshape(2, *SHAPE), random.integers(1, 9, SIZE)
    result, pull_back = jax.vjp(lambda both: run([*both, picks])[0].ravel(), both)
    np.testing.assert_array_equal(result, origins)
    gradient = pull_back(weights.astype(np.float32))[0]
    np.testing.assert_array_equal(gradient.ravel(), np.bincount(origins, weights, 2 * SIZE))
