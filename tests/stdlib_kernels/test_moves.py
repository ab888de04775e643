import numpy as np
import pytest

import kernellang as kl
import stdlib_kernels as sk
from stdlib_kernels import reference
from tests.stdlib_kernels.layouts import (
    DTYPES,
    assert_same_bits,
    launch,
    maybe_out,
    pick,
    ragged_shape,
    seeded,
    values,
)


def _any_bits(random, shape):
    """Floats include NaNs of every payload."""
    dtype = np.dtype(pick(random, DTYPES))
    return values(random, shape, np.bool_ if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}").type).view(dtype)


@seeded(20)
def test_a_transpose_keeps_every_bit(random):
    x = _any_bits(random, ragged_shape(random, random.integers(1, 6)))
    axes = pick(random, (None, random.permutation(x.ndim).tolist()))
    expected = x.transpose(axes)
    assert_same_bits(launch(random, sk.transpose, x, axes, out=maybe_out(random, expected)), expected)


@seeded(15)
def test_a_copy_converts_and_broadcasts(random):
    shape, dtype = ragged_shape(random, 3), pick(random, DTYPES)
    x = values(random, [pick(random, (1, size)) for size in shape], pick(random, DTYPES))
    expected = np.broadcast_to(reference.copy(x, dtype), shape)
    assert_same_bits(launch(random, sk.copy, x, out=np.zeros(shape, dtype)), expected)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**31 - 1, None), (True, None), (-0.0, None), (2**32 - 1, np.uint32), (-np.inf, np.float16), (-7, np.int8)],
)
def test_fill_is_exact(value, dtype):
    expected = np.full((130, 70), value, dtype or reference.fill(value, 1).dtype)
    assert_same_bits(sk.fill[2](value, (130, 70), dtype), expected)


@seeded(10)
def test_concatenate_joins_along_any_axis(random):
    whole = _any_bits(random, ragged_shape(random, random.integers(1, 4)))
    axis = int(random.integers(whole.ndim))
    parts = [part for part in np.split(whole, np.sort(random.integers(0, whole.shape[axis], 2)), axis) if part.size]
    assert_same_bits(launch(random, sk.concatenate, parts, axis, out=maybe_out(random, whole)), whole)


@seeded(15)
def test_slice_reads_its_bounds_as_python_does(random):
    x = _any_bits(random, ragged_shape(random, random.integers(1, 4)))
    key = []
    while len(key) < x.ndim:
        size = x.shape[len(key)]
        bounds = [pick(random, (None, int(random.integers(-size - 2, size + 3)))) for _ in range(2)]
        item = slice(*bounds, pick(random, (None, 1, 3, -1, -2)))
        key += [item] if range(size)[item] else []
    expected, bounds = x[tuple(key)], [[getattr(item, name) for item in key] for name in ("start", "stop", "step")]
    assert_same_bits(launch(random, sk.slice, x, *bounds, out=maybe_out(random, expected)), expected)


@seeded(20)
def test_pad_agrees_with_numpy_even_past_the_size_of_an_axis(random):
    x = _any_bits(random, ragged_shape(random, random.integers(1, 4), 5000))
    widths, mode = random.integers(0, 7, (x.ndim, 2)).tolist(), pick(random, ("constant", "edge", "reflect", "wrap"))
    expected = np.pad(x, widths, constant_values=1) if mode == "constant" else np.pad(x, widths, mode)
    assert_same_bits(launch(random, sk.pad, x, widths, 1, mode, out=maybe_out(random, expected)), expected)


def test_a_transpose_moves_long_runs_on_both_sides():
    listing = str(kl.trace(sk.transpose, np.empty((256, 512), np.float32)))
    assert "nisa.dma_transpose" in listing
