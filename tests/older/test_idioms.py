"""Ways of writing that courses and their students use."""

import numpy as np
import pytest

import kernellang as kl
from kernellang import older as nki
from kernellang.older import isa as nisa
from kernellang.older import language as nl

X = np.random.default_rng(0).standard_normal((128, 64), np.float32)


def test_a_named_result_may_be_assigned_in_the_last_line_of_a_loop():
    @nki.jit
    def squares(x):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
        for half in nl.affine_range(2):
            squared = nisa.activation(nl.square, tile[:, nl.ds(32 * half, 32)])
            tile[:, nl.ds(32 * half, 32)] = squared
        nl.store(out, tile)
        return out

    assert not kl.check(squares, X)
    np.testing.assert_allclose(squares(X), X * X, rtol=1e-6)


@pytest.mark.parametrize("shape", [(5,), (1, 1), (300, 7), (3, 4, 5), (2, 9000)])
def test_a_number_is_stored_in_hbm(shape):
    @nki.jit
    def threes():
        out = nl.ndarray(shape, nl.float32, buffer=nl.shared_hbm)
        nl.store(out, value=3)
        return out

    np.testing.assert_array_equal(threes(), np.full(shape, 3))


@pytest.mark.parametrize(
    ("slip", "severity", "words"),
    [
        (lambda out, tile: nisa.tensor_copy(dst=tile, src=tile), "error", "returns its result, and has no dst"),
        (lambda out, tile: nisa.nc_matmul(tile, tile, tile), "error", "takes 2 arguments by position, not 3"),
        (lambda out, tile: nisa.dma_copy(out, tile), "error", "takes 0 arguments by position"),
        (lambda out, tile: nisa.iota(tile, pattern=[[1, 64]]), "error", "is given no dtype"),
        (lambda out, tile: nl.store(out, nl.shared_constant(X)), "warning", "the value is in HBM"),
        (lambda out, tile: nl.store(out, tile, masks=False), "warning", "ignores the keyword masks"),
        (lambda out, tile: nisa.dma_copy(dst=out[:64], src=nisa.nc_matmul(tile, tile)), "warning", "cannot reach PSUM"),
    ],
)
def test_a_slip_in_a_call_is_reported_at_its_line(slip, severity, words):
    @nki.jit
    def kernel(x):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x, name="unknown, and no slip")
        slip(out, tile)
        nl.store(out, tile)
        return out

    (finding,) = kl.check(kernel, X)
    assert (finding.severity, finding.line) == (severity, slip.__code__.co_firstlineno)
    assert words in finding.message


def test_loop_reduce_finds_the_tile_that_its_variable_named():
    @nki.jit
    def sum_of_halves(x):
        out, total = nl.ndarray((128, 32), x.dtype, buffer=nl.shared_hbm), nl.zeros((128, 32), x.dtype)
        for half in nl.affine_range(2):
            total = nl.loop_reduce(nl.load(x[:, nl.ds(32 * half, 32)]), np.add, [half])
        nl.store(out, total)
        return out

    np.testing.assert_array_equal(sum_of_halves(X), X[:, :32] + X[:, 32:])


def test_a_column_of_a_tile_gathers_elements_of_a_vector():
    @nki.jit
    def gather(values, places):
        out = nl.ndarray((128, 1), values.dtype, buffer=nl.shared_hbm)
        nl.store(out, nl.load(values[1, nl.load(places)[:, 1].as_tile()]))
        return out

    values, places = X.reshape(2, -1, 1), np.random.default_rng(0).integers(4096, size=(128, 2), dtype=np.uint32)
    np.testing.assert_array_equal(gather(values, places), values[1, places[:, 1]])


@pytest.mark.parametrize("pools_by_grids", [False, True])
def test_a_convolution_with_pooling_as_the_courses_set_it(pools_by_grids, every_target):
    @nki.compiler.skip_middle_end_transformations
    @nki.jit
    def kernel(image, filters, bias):
        out = nl.ndarray((16, 3, 2), image.dtype, buffer=nl.hbm)
        pixels = nl.ndarray((2, nl.par_dim(8), 8, 6), image.dtype)
        weights, column = nl.load(filters), nl.ndarray((16, 1), bias.dtype)
        nisa.dma_copy(src=bias, dst=column)
        sums = nl.zeros((16, 6, 4), nl.float32, buffer=nl.psum)
        for block in nl.affine_range(2):
            pixels[block] = nl.load(image[nl.ds(8 * block, 8)])
            for i in nl.affine_range(3):
                for j in nl.affine_range(3):
                    tap = nisa.tensor_copy(nisa.nc_transpose(weights[:, nl.ds(8 * block, 8), i, j]))
                    sums += nisa.nc_matmul(tap, pixels[block, :, i : i + 6, j : j + 4])
        p, y, dy, x, dx = nl.mgrid[0:16, 0:3, 0:2, 0:2, 0:2]
        windows = sums[p, 2 * y + dy, 2 * x + dx] if pools_by_grids else sums.reshape((16, 3, 2, 2, 2))
        nl.store(out, nisa.tensor_reduce(np.max, windows, axis=[2, 4]) + column)
        return out

    random = np.random.default_rng(1)
    shapes = (16, 8, 6), (16, 16, 3, 3), (16,)
    image, filters, bias = (random.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    sums = np.einsum("cyxij,fcij->fyx", np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2)), filters)
    expected = sums.reshape(16, 3, 2, 2, 2).max(axis=(2, 4)) + bias[:, None, None]
    np.testing.assert_array_equal(kernel(image, filters, bias), expected)
