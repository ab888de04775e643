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
