import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.language as nl
from tests.lowering.pim.subjects import linear, products_of, small


@kl.jit
def layers(weights, biases, x, every=False):
    results = []
    for w, bias in zip(weights, biases, strict=True):
        results.append(x := linear(w, x, bias, nl.relu))
    return results if every else results[-1:]


def network(sizes, batch):
    """Each output takes three inputs, so that all values stay exact."""
    generator, weights = np.random.default_rng(0), []
    for inputs, outputs in itertools.pairwise(sizes):
        w = np.zeros((outputs, inputs), np.float32)
        for sign in (1, 1, -1):
            w[np.arange(outputs), generator.integers(inputs, size=outputs)] = sign
        weights.append(w)
    biases, x = [small(len(w), 1, seed=len(w)) for w in weights], small(sizes[0], batch)
    expected = [x]
    for w, bias in zip(weights, biases, strict=True):
        expected.append(np.maximum(w @ expected[-1] + bias, 0))
    return (weights, biases, x), expected[1:]


@pytest.mark.parametrize("every", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_layers_hand_their_results_on_in_the_gpr(batch, every):
    arrays, expected = network([200, 1040, 48, 2048, 64, 10], batch)
    compiled = kl.compile(layers, *arrays, every)
    for result, reference in zip(compiled(*arrays, every), expected if every else expected[-1:], strict=True):
        assert_array_equal(np.asarray(result), reference)
    assert ["kept in the GPR" in product for product in products_of(compiled)] == [True] * 4 + [False]
    assert compiled.assembly.count("R GPR") == batch * (5 if every else 1)


@pytest.mark.parametrize("gpr_words", [256, 400, 600])
def test_results_that_the_gpr_cannot_hold_go_through_the_host(gpr_words):
    arrays, expected = network([64, 512, 1024, 512, 512, 30], 3)
    compiled = kl.compile(layers, *arrays, target=kl.target("pim", gpr_words=gpr_words))
    assert_array_equal(np.asarray(compiled(*arrays)[0]), expected[-1])
    assert any("kept in the GPR" in product for product in products_of(compiled)) == (gpr_words > 256)


def test_what_another_program_left_in_the_gpr_does_not_reach_a_split_vector():
    with kl.target("pim", tiling="split", channels=5):
        layers(*network([16, 80, 16], 40)[0][:2], np.full((16, 40), np.nan, np.float32))
        arrays, expected = network([64, 48, 16], 2)
        assert_array_equal(layers(*arrays)[0], expected[-1])
