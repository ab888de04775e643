import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import into, normal, on_tiles, refused, stored

pytestmark = pytest.mark.usefixtures("unchecked_values")

POINTS = [-np.inf, -2.5, -1, 0, 1, 2, np.inf, np.nan]


def on_nans(body, *arrays):
    """An argument cannot hold NaN, so the chip makes them, as the roots of negative numbers."""

    def with_nans(*tiles):
        return body(*(nl.add(tile, nl.sqrt(sign)) for tile, sign in zip(tiles[::2], tiles[1::2], strict=True)))

    pairs = [(np.where(np.isnan(each), 0, each), -np.isnan(each).astype(np.float32)) for each in arrays]
    return on_tiles(with_nans, *itertools.chain(*pairs))


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_functions_of_one_argument_give_nan_where_numpy_does():
    x = np.float32([POINTS])
    names = ["log", "sqrt", "exp", "tanh", "sin", "cos", "arctan", "abs", "negative", "floor", "sign", "reciprocal"]
    results = on_nans(lambda tile: tuple(getattr(nl, name)(tile) for name in names), x)
    for name, result in zip(names, results, strict=True):
        assert_allclose(result, getattr(np, name)(x), rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "name",
    ["add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "fmod", "less", "equal", "not_equal"],
)
def test_functions_of_two_arguments_give_nan_where_numpy_does(name):
    left, right = np.meshgrid(np.float32(POINTS), np.float32(POINTS))
    with kl.options(checks={"unsupported": "off"}):
        result = on_nans(getattr(nl, name), left, right)
    assert_allclose(result, getattr(np, name)(left, right), rtol=1e-6)


def test_a_nan_that_is_masked_off_leaves_no_trace():
    x = normal(8, 40)
    result = on_tiles(lambda tile: nl.where(nl.greater(tile, 0.0, dtype=nl.uint8), nl.log(tile), tile), x)
    assert_allclose(result, np.where(x > 0, np.log(x), x), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize(("name", "function"), [("sum", np.sum), ("max", np.max), ("min", np.min), ("prod", np.prod)])
def test_reductions_keep_a_nan_and_find_opposite_infinities(name, function, layout):
    @kl.jit
    def kernel(x, signs):
        tile = nl.ndarray(x.shape, x.dtype, name="data")
        tile[...] = nl.add(nl.load(x), nl.sqrt(nl.load(signs)))
        return stored(getattr(nl, name)(tile, axis=1, keepdims=True))

    x = np.ones((64, 150), np.float32)
    x[:, [3, 140]] = list(itertools.product(POINTS, POINTS))
    arguments = np.where(np.isnan(x), 0, x), -np.isnan(x).astype(np.float32)
    result = kl.compile(kernel, *arguments, hints=[{"trigger": "data", "layout": layout}])(*arguments)
    assert_array_equal(np.asarray(result), function(x, axis=1, keepdims=True))


@pytest.mark.parametrize("dtype", [nl.bfloat16, nl.float16, nl.float8_e5m2, nl.int32])
def test_a_nan_survives_narrowing_to_a_float_and_is_zero_as_an_integer(dtype):
    result = on_tiles(lambda tile: nl.copy(nl.sqrt(tile), dtype), np.float32([[4, -4]]))
    assert_array_equal(result.astype(np.float32), [[2, 0 if dtype is nl.int32 else np.nan]])


def test_a_nan_sorts_as_minus_infinity():
    x = np.float32([[np.nan, 3, -np.inf, np.nan, 1, 2, 0, -1]])
    result = on_nans(lambda tile: into(x.shape, nl.float32, nisa.max8, tile), x)
    assert_array_equal(result, [[3, 2, 1, 0, -1, np.nan, -np.inf, np.nan]])


def test_a_nan_passes_from_one_program_to_the_next():
    x = np.array([[4, -4]], ml_dtypes.bfloat16)
    roots = kl.compile(kl.jit(lambda x: stored(nl.sqrt(nl.load(x)))), x)(x)
    result = kl.compile(kl.jit(lambda x: stored(nl.relu(nl.load(x)))), roots)(roots)
    assert_array_equal(np.asarray(result).astype(np.float32), [[2, np.nan]])


def test_a_product_keeps_a_nan_that_it_adds_to_and_reports_one_in_an_operand():
    def body(x):
        total = into(x.shape, nl.float32, nisa.tensor_copy, nl.sqrt(x), buffer=nl.psum)
        nisa.nc_matmul(total, x, x, accumulate=True)
        return total

    x = normal(8, 8)
    assert_allclose(on_tiles(body, x), np.sqrt(x) + x.T @ x, atol=1e-3)
    with refused("unsupported", "NaN", at="nl.matmul"):
        on_tiles(lambda x: nl.matmul(x, nl.sqrt(x), transpose_x=True), x)


@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16])
def test_a_nan_that_the_kernel_writes_spreads_only_where_it_is_chosen(dtype):
    def body(tile):
        filled = nl.where(nl.greater(tile, 0.0, dtype=nl.uint8), tile, nl.full(tile.shape, np.nan, dtype))
        return nl.exp(filled), nl.add(tile, np.nan)

    chosen, added = on_tiles(body, np.float32([[1, -1]]))
    assert_allclose(chosen, [[np.e, np.nan]], rtol=1e-6)
    assert np.isnan(added).all()


def test_an_overflow_of_a_type_without_infinity_is_nan():
    x = np.float32([[400, 500, -500, np.inf]])
    result = on_tiles(lambda tile: nl.add(nl.copy(tile, nl.float8_e4m3fn), 1.0, dtype=nl.float32), x)
    assert_array_equal(result, x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) + 1)


@pytest.mark.parametrize("layout", ["row", "column"])
def test_any_bits_of_a_nan_count_as_one_and_are_moved_unchanged(layout):
    @kl.jit
    def kernel(bits):
        tile = nl.ndarray(bits.shape, nl.float32, name="data")
        nisa.tensor_copy(tile.view(nl.uint32), nl.load(bits))
        sums, halves = nl.sum(tile, axis=1, keepdims=True), nl.multiply(tile, 0.5, dtype=nl.bfloat16)
        return stored(sums), stored(halves), stored(nl.copy(tile).view(nl.uint32))

    bits = np.uint32([[each, 0x3F800000] for each in (0x7FC00000, 0x7F800001, 0xFFFFFFFF, 0x7F800000, 0x40000000)])
    compiled, x = kl.compile(kernel, bits, hints=[{"trigger": "data", "layout": layout}]), bits.view(np.float32)
    sums, halves, moved = map(np.asarray, compiled(bits))
    assert_array_equal(sums, x.sum(axis=1, keepdims=True))
    assert_array_equal(halves.astype(np.float32), x / 2)
    assert_array_equal(moved, bits)


def test_a_tile_of_finite_numbers_is_checked_again_once_it_may_hold_others():
    def body(x):
        tile = nl.tanh(nl.full(x.shape, 0.0, nl.float32))
        zeros = nl.multiply(tile, tile)
        nisa.tensor_copy(tile[:, 1:], x[:, 1:])
        rounded = nl.copy(nl.full(x.shape, 3.4e38, nl.float32), nl.bfloat16)
        return nl.multiply(tile, zeros), nl.multiply(rounded, zeros, dtype=nl.float32)

    changed, rounded = on_tiles(body, np.float32([[np.inf, np.inf, 1]]))
    assert_array_equal(changed, [[0, np.nan, 0]])
    assert np.isnan(rounded).all()


def test_an_infinite_weight_times_zero_is_nan():
    x, weight = np.float32([[0, 0, 2]]), np.float32([[1, np.inf, np.inf]])
    assert_array_equal(np.asarray(kl.compile(lambda x: x * weight, x)(x)), x * weight)


def test_a_bias_that_is_a_weight_needs_fewer_checks_than_one_that_is_passed():
    x, weights, bias = normal(128, 128), normal(128, 128, seed=1), normal(128)
    fixed = kl.compile(lambda x: x @ weights + bias, x, cores=1)
    passed = kl.compile(lambda x, bias: x @ weights + bias, x, bias, cores=1)
    assert fixed.assembly.count("uimax") < passed.assembly.count("uimax")
    assert_array_equal(np.asarray(fixed(x)), np.asarray(passed(x, bias)))
