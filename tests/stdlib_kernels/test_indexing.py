import numpy as np
import pytest

import kernellang as kl
import stdlib_kernels as sk
from tests.stdlib_kernels.layouts import (
    DTYPES,
    FLOATS,
    assert_close,
    assert_same_bits,
    launch,
    maybe_out,
    pick,
    ragged_shape,
    seeded,
    values,
)


def _table_and_indices(random, dtype):
    row = ragged_shape(random, random.integers(3), 5000)
    table = values(random, (pick(random, (1, 5, 200)), *row), dtype)
    shape = ragged_shape(random, random.integers(1, 3), min(700, 200_000 // table[0].size))
    return table, random.integers(len(table), size=shape, dtype=np.int32)


@seeded(15)
def test_gather_keeps_every_bit(random):
    table, indices = _table_and_indices(random, pick(random, DTYPES))
    expected = table[indices]
    assert_same_bits(launch(random, sk.gather, table, indices, out=maybe_out(random, expected)), expected)


@seeded(15)
def test_the_last_of_repeated_indices_wins_a_scatter(random):
    table, indices = _table_and_indices(random, pick(random, DTYPES))
    updates, expected = values(random, table[indices].shape, table.dtype.type), table.copy()
    for place in np.ndindex(indices.shape):
        expected[indices[place]] = updates[place]
    assert_same_bits(launch(random, sk.scatter, table, indices, updates), expected)


@seeded(15)
def test_a_reducing_scatter_combines_all_repeats(random):
    dtype = pick(random, DTYPES)
    table, indices = _table_and_indices(random, dtype)
    name, function = pick(
        random, (("add", np.add), ("multiply", np.multiply), ("max", np.maximum), ("min", np.minimum))
    )
    updates = values(random, table[indices].shape, dtype)
    if dtype in FLOATS and name == "multiply":
        updates = (1 + updates / 100).astype(dtype)
    work = np.float64 if dtype in FLOATS else dtype
    expected = table.astype(work)
    function.at(expected, indices, updates.astype(work))
    result = launch(random, sk.scatter, table, indices, updates, name)
    (assert_close if dtype in FLOATS else assert_same_bits)(result, expected.astype(dtype))


def test_scatter_add_changes_the_callers_array_and_keeps_an_infinity_in_its_row():
    table, updates = np.zeros((4, 2), np.float32), np.array([[1, np.inf], [2, 2], [4, 4]], np.float32)
    sk.scatter_add(table, np.array([3, 0, 3], np.int32), updates)
    np.testing.assert_array_equal(table, [[2, 2], [0, 0], [0, 0], [5, np.inf]])


@seeded(20)
def test_a_window_at_a_run_time_offset_is_read_and_written(random):
    x = values(random, ragged_shape(random, random.integers(1, 4)), pick(random, DTYPES))
    axis = int(random.integers(x.ndim))
    size = int(random.integers(1, x.shape[axis] + 1))
    start = np.array([pick(random, (0, (x.shape[axis] - size) // 2, x.shape[axis] - size))], np.int32)
    window = (*[slice(None)] * axis, slice(start[0], start[0] + size))
    assert_same_bits(
        launch(random, sk.dynamic_slice, x, start, size, axis, out=maybe_out(random, x[window])), x[window]
    )
    update, expected = values(random, x[window].shape, x.dtype.type), x.copy()
    expected[window] = update
    assert_same_bits(launch(random, sk.dynamic_update, x, update, start, axis), expected)


@pytest.mark.parametrize("position", [-1, 8])
@pytest.mark.parametrize(
    "call",
    [
        sk.gather,
        lambda x, index: sk.scatter(x, index, np.ones((1, 4), np.float32)),
        lambda x, index: sk.scatter_add(x, index, np.ones((1, 4), np.float32)),
        lambda x, index: sk.dynamic_slice(x, index - 1, 2),
        lambda x, index: sk.dynamic_update(x, np.ones((8, 2), np.float32), index // 2 - 1, 1),
    ],
)
def test_a_position_out_of_range_is_an_error(call, position):
    with pytest.raises(kl.KernelError, match="out-of-bounds"):
        call(np.zeros((8, 4), np.float32), np.array([position], np.int32))
