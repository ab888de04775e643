import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal, refused, stored

X = normal(10, 8)


def numbers(*values):
    return np.array([values], np.int32)


def scalars_of(tensor):
    return [nisa.scalar_load(nl.load(tensor[:, column : column + 1])) for column in range(tensor.shape[1])]


@kl.jit
def window(x, given):
    rows, columns, start = scalars_of(given)
    tile, pattern = nl.zeros((4, 8), x.dtype), [[8, rows], [1, columns]]
    nisa.dma_copy(tile.ap(pattern), x.ap(pattern, scalar_offset=start))
    return stored(tile)


@pytest.mark.parametrize("target", ["trn3", "jax", pytest.param("spatial", marks=pytest.mark.slow), "pim"])
def test_a_run_time_count_moves_only_that_much(target):
    for rows, columns, start in [(4, 8, 0), (3, 5, 2), (2, 8, 8), (0, 3, 10), (4, 0, 1)]:
        expected = np.zeros((4, 8), np.float32)
        expected[:rows, :columns] = X[start : start + rows, :columns]
        with kl.target(target):
            np.testing.assert_array_equal(window(X, numbers(rows, columns, start)), expected)


@pytest.mark.slow
def test_a_gradient_reaches_only_what_was_moved():
    expected = np.zeros_like(X)
    expected[2:5, :5] = 1
    np.testing.assert_array_equal(jax.grad(lambda x: window(x, numbers(3, 5, 2)).sum())(X), expected)


def test_a_device_loop_takes_a_ragged_last_block(every_target):
    @kl.jit
    def doubled(x, given):
        (length,), out = scalars_of(given), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)

        def block(start):
            tile, pattern = nl.ndarray((4, 8), x.dtype), [[8, nisa.scalar_alu(length - start, 4, nl.minimum)], [1, 8]]
            nisa.dma_copy(tile.ap(pattern), x.ap(pattern, scalar_offset=start))
            nisa.dma_copy(out.ap(pattern, scalar_offset=start), nl.multiply(tile, 2.0).ap(pattern))

        nl.fori_loop(0, length, block, step=4)
        return out

    np.testing.assert_array_equal(doubled(X, numbers(10)), X * 2)
    with refused("unwritten-output", "out[7:10"):
        doubled(X, numbers(7))


def test_a_run_time_stride_steps_through_either_side(every_target):
    @kl.jit
    def strided(x, given):
        register, tile = nisa.register_alloc(nl.load(given)), nl.ndarray((3, 2), x.dtype)
        nisa.dma_copy(tile, x.ap([[register, 3], [1, 2]], offset=40))
        spread = nl.zeros((3, 16), x.dtype)
        nisa.dma_copy(spread.ap([[16, 3], [register, 2]], offset=8), tile)
        return stored(spread)

    for stride in (7, -3):
        expected = np.zeros((3, 16), np.float32)
        expected[:, [8, 8 + stride]] = [X.ravel()[40 + row * stride :][:2] for row in range(3)]
        np.testing.assert_array_equal(strided(X, numbers(stride)), expected)
    with refused("out-of-bounds", "reaches outside", at="spread.ap"):
        strided(X, numbers(8))


@pytest.mark.parametrize(
    ("given", "words"), [((5, 8, 0), "count is 5"), ((1, -1, 0), "count is -1"), ((3, 8, 8), "reaches outside")]
)
def test_a_pattern_that_leaves_its_tensor_stops_the_run(every_target, given, words):
    with refused("out-of-bounds", words, at="nisa.dma_copy"):
        window(X, numbers(*given))


def test_a_profile_says_how_it_counts_a_pattern():
    assert any("run-time pattern" in note for note in kl.profile(window, X, numbers(1, 1, 1)).notes)


@pytest.mark.parametrize(
    ("misuse", "code", "words"),
    [
        (lambda x, t, n: nisa.dma_copy(t.ap([[8, 4], [1, n]]), x.ap([[8, 4], [1, n + 1]])), "out-of-bounds", "differ"),
        (lambda x, t, n: nisa.dma_copy(t.ap([[8, 4], [1, n]]), x.ap([[1, n * 4]])), "unsupported", "same counts"),
        (lambda x, t, n: nisa.dma_copy(t, x.ap([[n, 4], [1, 7]])), "illegal-operand", "src has 28"),
        (lambda x, t, n: nl.copy(t.ap([[8, 4], [1, n]])), "unsupported", "nisa.dma_copy"),
        (lambda x, t, n: x.ap([[8, 4], [1, n]]).shape, "unsupported", "no .shape"),
        (lambda x, t, n: t.ap([[n, 4], [1, 2]]), "illegal-operand", "over partitions"),
    ],
)
def test_misuse_is_refused(misuse, code, words):
    with refused(code, words):
        kl.jit(lambda x, given: misuse(x, nl.zeros((4, 8), x.dtype), *scalars_of(given)))(X, numbers(2))
