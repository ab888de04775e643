import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.language as nl
from benchmarks.spatial_functions import FUNCTIONS, worst_error
from tests.tiles import on_tiles

pytestmark = pytest.mark.usefixtures("unchecked_values")

INFINITY = math.inf


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_built_function_stays_within_its_documented_error(name):
    assert worst_error(name, columns=64) <= FUNCTIONS[name].bound


@pytest.mark.parametrize(
    ("name", "points", "expected"),
    [
        ("exp", [-INFINITY, -200, 0, 200, INFINITY], [0, 0, 1, INFINITY, INFINITY]),
        ("log", [0, 1, INFINITY], [-INFINITY, 0, INFINITY]),
        ("reciprocal", [0, -0.0, INFINITY, -4], [INFINITY, -INFINITY, 0, -0.25]),
        ("sqrt", [0, 49, INFINITY], [0, 7, INFINITY]),
        ("rsqrt", [0, 16, INFINITY], [INFINITY, 0.25, 0]),
        ("tanh", [-INFINITY, -50, 0, INFINITY], [-1, -1, 0, 1]),
        ("erf", [-INFINITY, 0, 30], [-1, 0, 1]),
        ("sigmoid", [-INFINITY, -1000, 0, INFINITY], [0, 0, 0.5, 1]),
    ],
)
def test_functions_are_exact_at_their_limits(name, points, expected):
    assert_array_equal(on_tiles(getattr(nl, name), np.array([points], np.float32)), [expected])


def test_division_handles_zeros_infinities_and_the_largest_values():
    left = np.array([[1, -1, -INFINITY, INFINITY, 3, 3e38, 1]], np.float32)
    right = np.array([[0, 0, 2, -2, INFINITY, 3e38, -0.0]], np.float32)
    with np.errstate(divide="ignore"), kl.options(checks={"unsupported": "off"}):
        assert_array_equal(on_tiles(nl.divide, left, right), left / right)


def test_a_remainder_is_exact_even_if_the_divisor_is_just_below_a_power_of_two():
    random = np.random.default_rng(0)
    left = np.float32(random.uniform(1, 2, (128, 512)) * 2.0 ** random.integers(-2, 72, (128, 512)))
    right = np.float32(random.uniform(1.99, 2, left.shape))
    with kl.options(checks={"unsupported": "off"}):
        assert_array_equal(on_tiles(nl.fmod, left, right), np.fmod(left, right))


@pytest.mark.parametrize("name", ["fmod", "mod"])
def test_a_remainder_beyond_the_chips_reach_is_nan(name):
    left, right = np.float32([[3e38, 7, -5]]), np.float32([[9e37, 1e-36, 3e38]])
    with kl.options(checks={"unsupported": "off", "ruined-result": "off"}):
        result = on_tiles(getattr(nl, name), left, right)
    assert_array_equal(result, np.where([True, True, False], np.nan, getattr(np, name)(left, right)))


@pytest.mark.parametrize("dtype", [nl.bfloat16, nl.float16, nl.float8_e4m3, nl.float8_e5m2, nl.int8, nl.uint32])
def test_narrowing_rounds_and_saturates_as_numpy_does(dtype):
    x = np.float32(np.arange(-2048, 2048) / 8 * 2.0 ** np.array([-20, -9, 0, 3, 9, 25])[:, None])
    with np.errstate(over="ignore"):
        if dtype.kind == "int":
            limits = np.iinfo(dtype.numpy)
            expected = np.clip(np.rint(x.astype(np.float64)), limits.min, limits.max)
        else:
            expected = x.astype(dtype.numpy).astype(np.float64)
    assert_array_equal(on_tiles(lambda tile: nl.copy(tile, dtype), x).astype(np.float64), expected)
