import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal, on_tiles, refused

BF16 = ml_dtypes.bfloat16


def product(left, right):
    return nl.matmul(left, right, transpose_x=True)


def exact(left, right):
    return left.astype(np.float64).T @ right.astype(np.float64)


def test_each_pass_of_a_loop_is_accurate_anywhere_in_the_range_of_bfloat16():
    scales = [(1, 1), (1, 1e-12), (1e-35, 1), (1, 1e-35), (1e-17, 1e-18), (1e37, 1e-35), (1e-35, 1e37), (1e18, 1e18)]
    left = np.stack([normal(40, 20) * first for first, _ in scales]).astype(BF16)
    right = np.stack([normal(40, 30, seed=1) * second for _, second in scales]).astype(BF16)

    @kl.jit
    def kernel(left, right):
        out = nl.ndarray((len(scales), 20, 30), nl.float32, buffer=nl.shared_hbm)
        for number in range(len(scales)):
            nl.store(out[number], nl.copy(product(nl.load(left[number]), nl.load(right[number]))))
        return out

    for result, expected in zip(kernel(left, right), map(exact, left, right), strict=True):
        assert_allclose(result, expected, rtol=0, atol=1e-2 * np.abs(expected).max())


@pytest.mark.parametrize("columns", [100, 250, 380, 700])
def test_every_column_of_the_moving_operand_has_its_own_scale(columns):
    sizes = 10.0 ** np.random.default_rng(0).integers(-30, 30, columns)
    left, right = normal(100, 17, dtype=BF16), (normal(100, columns, seed=1) * sizes).astype(BF16)
    assert_allclose(on_tiles(product, left, right) / sizes, exact(left, right) / sizes, rtol=0, atol=0.3)


def test_tiny_and_zero_tiles_add_nothing_to_a_large_sum_and_are_no_fault():
    def body(left, tiny, zeros):
        total = nl.ndarray((16, 16), nl.float32, buffer=nl.psum)
        for moving in (tiny, left, zeros, tiny):
            nisa.nc_matmul(total, left, moving)
        return total

    left = normal(16, 16, dtype=BF16)
    result = on_tiles(body, left, (left * 1e-30).astype(BF16), np.zeros_like(left))
    assert_allclose(result, exact(left, left), rtol=0, atol=1e-2 * exact(left, left).max())


def test_an_operand_that_is_rewritten_is_scaled_again():
    def body(tile):
        first = nl.copy(product(tile, tile))
        nisa.tensor_scalar(tile, tile, nl.multiply, 2.0**-40)
        return first, product(tile, tile)

    first, second = on_tiles(body, normal(16, 16, dtype=BF16))
    assert_array_equal(second, first * 2.0**-80)


def test_the_smallest_float16_operands_are_no_fault():
    left = np.full((16, 16), 2.0**-24, np.float16)
    assert_array_equal(on_tiles(product, left, left), exact(left, left))


@pytest.mark.parametrize(
    ("dtype", "code"), [(np.float32, "unsupported"), (BF16, "half-range"), (np.float16, "half-range")]
)
@pytest.mark.parametrize("position", [0, 1])
def test_an_infinite_operand_is_reported(dtype, code, position):
    operands = [normal(16, 4, dtype=dtype), normal(16, 4, dtype=dtype)]
    operands[position][3, 1] = -np.inf
    with refused(code, f"{('stationary', 'moving')[position]} operand holds an infinity", at="nl.matmul"):
        on_tiles(product, *operands)


def test_a_float32_operand_that_would_round_to_infinity_is_reported():
    half = np.float32([[0.5]])
    assert_allclose(on_tiles(product, np.float32([[-3.4e38]]), half), [[-1.7e38]], rtol=1e-5)
    with refused("unsupported", "3.4028235e+38", at="nl.matmul"):
        on_tiles(product, np.float32([[np.finfo(np.float32).min]]), half)


@pytest.mark.parametrize(("dtype", "columns"), [(np.float32, 3), (BF16, 300)])
def test_a_sum_that_overflows_is_reported_at_its_product(dtype, columns):
    left, right = np.full((2, 128), 1e19, dtype), np.full((2, columns), 1e19, dtype)
    assert_array_equal(on_tiles(lambda *tiles: nl.multiply(product(*tiles), 0.0), left, right), 0)
    right[:, -1] = -3e19
    with pytest.warns(kl.KernelWarning, match=r"(?s)overflows float32.*nl\.matmul\(left"):
        on_tiles(lambda *tiles: nl.multiply(product(*tiles), 0.0), left, right)


@pytest.mark.parametrize("start", [-np.inf, np.nan])
def test_a_product_keeps_the_infinity_or_nan_that_its_result_was_filled_with(start):
    def body(tile):
        total = nl.full((8, 8), start, nl.float32, buffer=nl.psum)
        nisa.nc_matmul(total, tile, tile, accumulate=True)
        return total

    assert_array_equal(on_tiles(body, normal(8, 8)), np.full((8, 8), start))


@pytest.mark.parametrize(("rows", "columns"), [(128, 8), (37, 300)])
def test_every_column_of_the_stationary_operand_has_its_own_scale(rows, columns):
    def body(left, right):
        total = nl.ndarray((rows, columns), nl.float32, buffer=nl.psum)
        for _ in range(2):
            nisa.nc_matmul(total, left, right)
        return total

    sizes = 10.0 ** np.random.default_rng(0).integers(-30, 30, (rows, 1))
    left, right = (normal(100, rows) * sizes.T).astype(BF16), normal(100, columns, seed=1, dtype=BF16)
    left[:, 7] = 0
    assert_allclose(on_tiles(body, left, right) / sizes, 2 * exact(left, right) / sizes, rtol=0, atol=0.6)


def test_a_row_and_a_column_of_opposite_extremes_give_their_product():
    left, right = (np.array([2.0 ** np.array(each)], BF16) for each in ([120, -120, 0], [-100, 5, 0]))
    expected = exact(left, right)
    assert_array_equal(on_tiles(product, left, right), np.where(expected < 2.0**-126, 0, expected))


@pytest.mark.parametrize("columns", [100, 700])
def test_an_operand_is_scaled_rightly_while_it_is_positive_and_once_it_is_not(columns):
    def body(ones, left, right, negative):
        tile = nl.relu(product(ones, right), dtype=nl.bfloat16)
        positive = nl.copy(product(left, tile))
        nisa.tensor_copy(tile[:1], nl.copy(product(ones, negative)[:1], nl.bfloat16))
        return positive, nl.copy(tile), product(left, tile)

    sizes = 2.0 ** np.random.default_rng(0).integers(-60, 60, columns)
    ones, left, right = np.eye(100, dtype=BF16), normal(100, 17, dtype=BF16), normal(100, columns, seed=1) * sizes
    negative = (-np.abs(right) * 2.0**40).astype(BF16)
    positive, tile, mixed = on_tiles(body, ones, left, right.astype(BF16), negative)
    assert_allclose(positive / sizes, exact(left, np.maximum(right, 0)) / sizes, rtol=0, atol=0.4)
    expected = exact(left, tile)
    assert (np.abs(mixed - expected) <= 2e-2 * np.abs(expected).max(axis=0)).all()
