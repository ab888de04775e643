"""What production kernels do that NKI's guides forbid, or do not mention."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import integers, into, normal, on_tiles, refused, stored

X = normal(4, 8)


def test_dge_mode_can_be_given_by_number_with_the_same_rules():
    def load(x, mode, dtype=nl.float32):
        return stored(into(x.shape, dtype, nisa.dma_copy, x, dge_mode=mode))

    np.testing.assert_array_equal(kl.jit(load)(X, 3), X)
    with refused("illegal-operand", "hwdge cannot convert"):
        kl.trace(load, X, 2, nl.bfloat16)
    with refused("illegal-operand", "cannot be 4"):
        kl.trace(load, X, 4)


def test_other_enums_cannot_be_given_by_number():
    with refused("illegal-operand", "oob_mode cannot be 1"):
        kl.trace(lambda x: into(x.shape, x.dtype, nisa.dma_copy, x, oob_mode=1), X)


@pytest.mark.parametrize(("mode", "shape", "formula"), [("double_row", (4, 4), "kdm,kdn->mn"), ("none", (8, 8), None)])
def test_perf_mode_can_be_given_by_name(mode, shape, formula):
    x = integers(-3, 4, 16, 2, 4).astype(np.float32)
    expected = np.einsum(formula, x, x) if formula else x.reshape(16, 8).T @ x.reshape(16, 8)

    def square(tile):
        return into(shape, nl.float32, nisa.nc_matmul, tile, tile, perf_mode=mode, buffer=nl.psum)

    np.testing.assert_array_equal(on_tiles(square, x.astype(ml_dtypes.float8_e4m3)), expected)


def test_tensor_scalar_reduce_takes_the_largest_magnitude(every_target):
    def magnitudes(tile):
        peak = nl.ndarray((4, 1), nl.float32)
        return into((4, 8), nl.float32, nisa.tensor_scalar_reduce, tile, nl.abs, 0.0, nl.maximum, peak), peak

    values, peak = on_tiles(magnitudes, X)
    np.testing.assert_array_equal(values, abs(X))
    np.testing.assert_array_equal(peak, abs(X).max(1, keepdims=True))


def test_a_reducing_instruction_can_write_all_its_elements_onto_one(every_target):
    def sum_of_squares(tile):
        spare, total = nl.ndarray((4, 1), nl.float32), nl.ndarray((4, 1), nl.float32)
        nisa.activation_reduce(spare.ap([[1, 4], [0, 8]]), nl.square, tile, nl.add, total)
        return spare, total

    last, total = on_tiles(sum_of_squares, X)
    np.testing.assert_array_equal(last, X[:, -1:] ** 2)
    np.testing.assert_allclose(total, (X**2).sum(1, keepdims=True), rtol=1e-6)


def test_without_a_reduction_a_broadcast_destination_is_refused():
    with refused("illegal-operand", "twice"):
        on_tiles(lambda tile: nisa.activation(tile[:, 0:1].broadcast(1, 8), nl.square, tile), X)


def test_a_pattern_out_of_bounds_is_an_error_only_if_it_is_used():
    def last_column(x, limit):
        tile, out = nl.load(x), nl.ndarray((4, 1), x.dtype)
        for column in range(10):
            view = tile.ap([[8, 4], [1, 1]], offset=column)
            if column < limit:
                nisa.tensor_copy(out, view[0:4])
        return stored(out)

    np.testing.assert_array_equal(kl.jit(last_column)(X, 8), X[:, 7:])
    with refused("out-of-bounds", at="tile.ap("):
        kl.trace(last_column, X, 9)
    with refused("out-of-bounds", at="x.ap("):
        kl.trace(lambda x: x.ap([[1, 33]]), X)


@dataclasses.dataclass
class Settings(nl.NKIObject):
    rows: int
    bias: nl.ndarray
    scale: float = 2.0


class PlainSettings(nl.NKIObject):
    rows: int
    bias: nl.ndarray
    scale: float = 2.0

    def __post_init__(self):
        self.doubled = 2 * self.rows


@pytest.mark.parametrize("record", [Settings, PlainSettings])
def test_a_field_left_out_of_a_record_is_its_default_or_none(record):
    for settings in (record(4), record(rows=4)):
        assert (settings.rows, settings.bias, settings.scale) == (4, None, 2.0)
    with pytest.raises(TypeError):
        record(4, rows=5)


def test_a_record_without_the_decorator_runs_its_post_init():
    assert PlainSettings(4).doubled == 8


def test_if_asks_whether_an_argument_or_a_field_is_there():
    def add_bias(x, bias):
        settings = Settings(4, nl.load(bias) if bias else None)
        return stored(nl.add(nl.load(x), settings.bias) if settings.bias else nl.load(x))

    np.testing.assert_array_equal(kl.jit(add_bias)(X, None), X)
    np.testing.assert_array_equal(kl.jit(add_bias)(X, X), X + X)


@pytest.mark.parametrize(
    "tested", [lambda x, flag: flag, lambda x, flag: x[0], lambda x, flag: Settings(4, nl.load(x)).bias[0, 0]]
)
def test_if_on_what_could_mean_the_contents_is_still_refused(tested):
    with refused("traced-value", "cannot test"):
        kl.trace(lambda x, flag: 1 if tested(x, flag) else 0, X, X[:1, :1])


@pytest.mark.parametrize(("upper", "lower"), [(0.5, None), (None, -0.5), (None, None)])
def test_tensor_scalar_leaves_out_a_stage_that_is_none(upper, lower):
    def clamp(tile):
        first, second = upper and nl.minimum, lower and nl.maximum
        return into((4, 8), nl.float32, nisa.tensor_scalar, tile, first, upper, op1=second, operand1=lower)

    np.testing.assert_array_equal(on_tiles(clamp, X), np.clip(X, lower or -np.inf, upper or np.inf))


def test_a_float_zero_fills_a_tile_of_integers():
    np.testing.assert_array_equal(on_tiles(lambda: into((4, 8), nl.uint8, nisa.memset, 0.0)), np.zeros((4, 8)))
    with refused("illegal-operand", "is a float"):
        on_tiles(lambda: into((4, 8), nl.uint8, nisa.memset, 2.0))


def test_a_register_can_be_allocated_from_one_element(every_target):
    def through_register(tile):
        return into((1, 1), nl.int32, nisa.register_store, nisa.register_alloc(tile[0, 2]))

    assert on_tiles(through_register, np.array([[5, 6, 7]], np.int32)) == 7


def test_a_pattern_in_the_rows_of_a_slice_runs_with_a_warning():
    @kl.jit
    def kernel(x):
        out = nl.ndarray((3, 2), x.dtype, buffer=nl.shared_hbm)
        nisa.dma_copy(out, nl.load(x)[:, 5:].ap([[5, 3], [2, 2]], offset=6))
        return out

    x = np.arange(40, dtype=np.float32).reshape(4, 10)
    with pytest.warns(kl.KernelWarning, match="counts in the rows of the view"):
        np.testing.assert_array_equal(kernel(x), x[1:, 6:10:2])
