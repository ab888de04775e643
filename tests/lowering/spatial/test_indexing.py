import ml_dtypes
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.lowering.spatial.test_operations import gather_rows
from tests.tiles import integers, into, normal, refused

pytestmark = [pytest.mark.usefixtures("detector"), pytest.mark.slow]
BF16 = ml_dtypes.bfloat16


@kl.jit
def scatter_rows(table, indices, rows, left=0, mode=nisa.oob_mode.error):
    pattern = [[table.shape[1], rows.shape[0]], [1, rows.shape[1]]]
    place = table.ap(pattern, offset=left, vector_offset=nl.load(indices), indirect_dim=0)
    nisa.dma_copy(place, nl.load(rows), oob_mode=mode)
    return table


@kl.jit
def write_at(cache, position, new, axis):
    at = nl.ds(nisa.register_alloc(nl.load(position)), new.shape[axis])
    nl.store(cache[:, at] if axis else cache[at], nl.load(new))
    return cache


@pytest.mark.parametrize(
    ("shape", "left", "width", "dtype"),
    [
        ((300, 96), 0, 96, np.float32),
        ((300, 200), 70, 50, BF16),
        ((40, 13), 0, 13, np.int16),
        ((9000, 1), 0, 1, np.float32),
        ((9001, 1), 0, 1, BF16),
        ((5000, 3), 1, 2, np.int32),
    ],
)
def test_a_scatter_keeps_the_last_of_equal_indices_and_skips_those_out_of_range(shape, left, width, dtype):
    table, rows = (100 * normal(*shape)).astype(dtype), (100 * normal(101, width, seed=1)).astype(dtype)
    indices = shape[0] - 35 + integers(0, 40, 101, 1)
    indices[:3, 0] = -1, 0, 17
    expected = table.copy()
    for index, row in zip(indices[:, 0], rows, strict=True):
        if 0 <= index < len(table):
            expected[index, left : left + width] = row
    assert_array_equal(scatter_rows(table, indices, rows, left, nisa.oob_mode.skip), expected)


def test_a_scatter_out_of_range_is_reported():
    with refused("out-of-bounds", "index 300", at="nisa.dma_copy"):
        scatter_rows(normal(300, 40), np.int32([[3], [300]]), normal(2, 40))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_elements_are_gathered_from_a_flat_tensor(dtype):
    table, indices = normal(70_001, 1, dtype=dtype), integers(0, 70_001, 128, 1)
    indices[:2, 0] = 0, 70_000
    assert_array_equal(gather_rows(table, indices), table[indices[:, 0]])


@pytest.mark.parametrize(
    ("shape", "new", "axis", "position", "dtype"),
    [
        ((500, 64), (1, 64), 0, 499, BF16),
        ((500, 64), (7, 64), 0, 100, np.float32),
        ((64, 3000), (64, 1), 1, 2999, BF16),
        ((20, 1001), (20, 40), 1, 961, np.float32),
        ((3, 2000), (3, 600), 1, 37, BF16),
        ((30, 70), (30, 9), 1, 31, np.float32),
    ],
)
def test_a_donated_cache_is_written_at_a_run_time_offset(shape, new, axis, position, dtype):
    cache, new, at = normal(*shape, dtype=dtype), normal(*new, seed=1, dtype=dtype), np.int32([[position]])
    resident = kl.device_put(cache)
    kl.compile(write_at, cache, at, new, kwargs={"axis": axis}, donate=(0,))(resident, at, new)
    cache[(slice(None),) * axis + (slice(position, position + new.shape[axis]),)] = new
    assert_array_equal(np.asarray(resident), cache)


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        (gather_rows, lambda size: [(size, 384), (128, 1)]),
        (gather_rows, lambda size: [(100 * size, 1), (128, 1)]),
        (scatter_rows, lambda size: [(size, 384), (128, 1), (128, 384)]),
        (scatter_rows, lambda size: [(100 * size, 1), (128, 1), (128, 1)]),
        (kl.jit(lambda *args: write_at(*args, 0)), lambda size: [(size, 128), (1, 1), (4, 128)]),
        (kl.jit(lambda *args: write_at(*args, 1)), lambda size: [(128, 4 * size), (1, 1), (128, 1)]),
    ],
)
def test_the_cost_of_an_index_does_not_grow_with_the_table(kernel, arguments):
    small, large = (
        kl.profile(kernel, *map(ShapeDtypeStruct, arguments(size), (np.float32, np.int32, np.float32))).cycles
        for size in (512, 4096)
    )
    assert large <= 1.05 * small


def test_a_tensor_that_is_indexed_by_rows_and_by_columns_sees_both_writes():
    @kl.jit
    def kernel(x, position, row, column):
        write_at(write_at(x, position, row, 0)[200:300], position, column, 1)
        return x

    x, row, column = normal(500, 300), normal(2, 300, seed=1), normal(100, 3, seed=2)
    expected = x.copy()
    expected[250:252] = row
    expected[200:300, 250:253] = column
    assert_array_equal(kernel(x, np.int32([[250]]), row, column), expected)


def test_each_core_reads_and_writes_a_long_tile_at_its_own_offset():
    @kl.jit
    def kernel(x, positions):
        core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        tile, at = nl.load(x[core]), nl.ds(nisa.register_alloc(nl.load(positions[core])), 20)
        nisa.tensor_copy(tile[:, at], nl.negative(into((4, 20), x.dtype, nisa.tensor_copy, tile[:, at])))
        nl.store(out[core], tile)
        return out

    x = normal(2, 4, 3000)
    expected = x.copy()
    expected[0, :, 5:25] *= -1
    expected[1, :, 2980:] *= -1
    assert_array_equal(kernel[2](x, np.int32([[[5]], [[2980]]])), expected)
