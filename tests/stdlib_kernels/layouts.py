"""Launches a library kernel with its tensors behind odd views: permuted, stepped, reversed and offset."""

import os
import warnings

import ml_dtypes
import numpy as np
import pytest

import kernellang as kl

FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16)
INTEGERS = (np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8)
DTYPES = (*FLOATS, *INTEGERS, np.bool_)
MACHINES = (("trn1", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2))
"""The quick targets, with a number of cores."""


def pick(random, choices):
    return choices[random.integers(len(choices))]


def values(random, shape, dtype=np.float32):
    """Normal floats, or integers over their whole range."""
    if dtype is np.bool_:
        return random.random(shape) < 0.5
    if dtype in INTEGERS:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return random.standard_normal(shape).astype(dtype)


def ragged_shape(random, rank, elements=100_000):
    """Sizes on both sides of the tile sizes."""
    while True:
        shape = tuple(
            int(pick(random, (1, 2, 3, 5, 8, 33, 64, 127, 128, 130, 257, 600, 2049, 4500))) for _ in range(rank)
        )
        if np.prod(shape) <= elements:
            return shape


class Hidden:
    """An array inside a larger one, with its axes in a random order and at random steps."""

    def __init__(self, random, array):
        order = random.permutation(array.ndim) if random.random() < 0.7 else np.arange(array.ndim)
        steps = [pick(random, (1, 1, 1, 1, 1, 2, -1)) for _ in order]
        margins = [pick(random, (0, 0, 0, 1)) for _ in order]
        sizes = [
            array.shape[axis] * abs(step) + margin for axis, step, margin in zip(order, steps, margins, strict=True)
        ]
        self.storage = np.full(sizes, 1, array.dtype)
        self._inner = tuple(slice(margin, None) for margin in margins), tuple(slice(None, None, s) for s in steps)
        self._order = np.argsort(order)
        view = self.view_of(self.storage)
        view[...] = array
        self.pattern = [[step // array.itemsize, size] for step, size in zip(view.strides, view.shape, strict=True)]
        self.offset = (view.ctypes.data - self.storage.ctypes.data) // array.itemsize

    def view_of(self, storage):
        return storage[self._inner[0]][self._inner[1]].transpose(self._order)


def launch(random, kernel, *args, out=None, machine=None, **kwargs):
    """`kernel(*args, **kwargs)` with each array behind a view. `out` holds arrays of the results' shapes and dtypes.

    Any warning fails, and so does a write beside `out`.
    """
    target, cores = machine or pick(random, MACHINES)
    hidden = []

    def walk(value, kind, change):
        if isinstance(value, tuple | list):
            return type(value)(walk(each, kind, change) for each in value)
        if isinstance(value, dict):
            return {key: walk(each, kind, change) for key, each in value.items()}
        return change(value) if isinstance(value, kind) else value

    def hide(array):
        hidden.append(Hidden(random, array))
        return hidden[-1]

    args, kwargs, out = walk((args, kwargs, out), np.ndarray, hide)

    def viewed(storages):
        def view(each):
            return storages[hidden.index(each)].ap(each.pattern, each.offset)

        given = {} if out is None else {"out": walk(out, Hidden, view)}
        result = kernel(*walk(args, Hidden, view), **walk(kwargs, Hidden, view), **given)
        return result, storages

    with kl.target(target), warnings.catch_warnings():
        warnings.simplefilter("error", kl.KernelWarning)
        result, storages = kl.jit(viewed)[cores]([each.storage.copy() for each in hidden])
    for each, after in zip(hidden, storages, strict=True):
        after = after.copy()
        each.view_of(after)[...] = each.view_of(each.storage)
        assert after.tobytes() == each.storage.tobytes(), "the kernel wrote outside a view"
    return result


def assert_same_bits(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(np.ascontiguousarray(actual).view(bits), np.ascontiguousarray(expected).view(bits))


def assert_close(actual, expected, tolerance=1e-5):
    """Against the largest expected value. A 16-bit result may also be rounded the other way."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    exact = expected.astype(np.float64)
    scale = np.abs(exact[np.isfinite(exact)]).max(initial=0)
    rounding = float(ml_dtypes.finfo(expected.dtype).eps)
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=rounding, atol=tolerance * scale)


def maybe_out(random, *expected):
    """Half the time, blank arrays like the results."""
    blanks = tuple(np.zeros(each.shape, each.dtype) for each in expected)
    return None if random.random() < 0.5 else blanks if len(blanks) > 1 else blanks[0]


def seeded(count):
    """Runs a test with that many random generators. KERNELLANG_SEEDS multiplies the number."""
    seeds = range(count * int(os.environ.get("KERNELLANG_SEEDS", "1")))
    return lambda test: pytest.mark.parametrize(
        "random", [np.random.default_rng(seed) for seed in seeds], ids=map(str, seeds)
    )(test)
