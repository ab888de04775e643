import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import integers, into, on_tiles


def test_uniform_values_are_uniform_and_independent():
    first, second = on_tiles(lambda: (nl.rand((128, 512), nl.float32), nl.rand((128, 512), nl.float32)))
    counts = np.histogram(first, bins=16, range=(0, 1))[0]
    assert counts.sum() == first.size and np.abs(counts - 4096).max() < 5 * 64
    for left, right in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.02


def test_narrow_uniform_values_stay_below_one():
    assert on_tiles(lambda: nl.rand((128, 512), nl.bfloat16)).astype(np.float32).max() < 1


def test_a_seed_repeats_its_stream_on_every_target():
    def body(seed):
        nisa.set_rng_seed(seed)
        first = into((4, 8), nl.uint16, nisa.rng)
        nl.random_seed(seed)
        return first, into((4, 8), nl.uint16, nisa.rng)

    first, again = on_tiles(body, np.int32([[5]]))
    assert_array_equal(first, again)
    assert (first != on_tiles(body, np.int32([[6]]))[0]).mean() > 0.9
    with kl.target("jax"):
        assert_array_equal(on_tiles(body, np.int32([[5]]))[0], first)


@pytest.mark.parametrize(("engine", "words"), [(nisa.engine.gpsimd, 6), (nisa.engine.vector, 24)])
def test_a_saved_state_resumes_its_stream(engine, words):
    def body(seeds):
        nisa.rand_set_state(seeds, engine)
        first = into((4, 8), nl.uint32, nisa.rng, engine)
        saved = into(seeds.shape, nl.uint32, nisa.rand_get_state, engine)
        second = into((4, 8), nl.uint32, nisa.rng, engine)
        nisa.rand_set_state(saved, engine)
        return first, second, into((4, 8), nl.uint32, nisa.rng, engine)

    first, second, resumed = on_tiles(body, integers(0, 2**32, 4, words, dtype=np.uint32))
    assert_array_equal(second, resumed)
    assert not np.isin(first, second).any()


def test_each_pass_of_a_device_loop_draws_new_values(every_target):
    def body():
        out = nl.zeros((1, 6), nl.float32)
        nl.fori_loop(0, 6, lambda i: nisa.tensor_copy(out[:, i], into((1, 1), nl.float32, nisa.rand2, 3.0, 4.0)))
        return out

    values = on_tiles(body)
    assert len(np.unique(values)) == 6 and values.min() >= 3 and values.max() <= 4


def test_dropout_zeroes_each_partition_at_its_own_rate_without_rescaling():
    result = on_tiles(nl.dropout, np.full((3, 4000), 2, np.float32), np.float32([[0], [0.25], [1]]))
    assert set(np.unique(result)) == {0, 2}
    dropped = (result == 0).mean(1)
    assert dropped[0] == 0 and abs(dropped[1] - 0.25) < 0.03 and dropped[2] == 1
