"""Calls from several threads at once, the first of each among them, give what they give one at a time."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
from stdlib_kernels import gemv, matmul
from tests.tiles import integers

THREADS, CALLS = 4, 3
TARGETS = ["trn3", "jax", "spatial", "pim"]
W = integers(-2, 3, 32, 48, dtype=np.float32)  # the sums are small whole numbers, and so exact on every target


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    kl.clear_cache()
    yield
    sys.setswitchinterval(interval)
    assert gc.isenabled()


def vector(seed, size=48):
    return integers(-2, 3, size, seed=seed, dtype=np.float32)


def at_once(work):
    """Runs `work(thread, seed)` a few times in each thread, with a seed of its own each time."""
    start = threading.Barrier(THREADS)

    def calls(thread):
        start.wait()
        for call in range(CALLS):
            work(thread, thread * CALLS + call)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(calls, range(THREADS)))


@pytest.mark.parametrize("target", TARGETS)
def test_launches_of_one_kernel_in_two_shapes(target):
    def work(thread, seed):
        size = 48 - thread % 2
        with kl.target(target):
            assert_array_equal(gemv[2](W[:, :size], vector(seed, size)), W[:, :size] @ vector(seed, size))

    at_once(work)


def test_each_thread_on_a_target_of_its_own():
    def work(thread, seed):
        with kl.target(TARGETS[thread]):
            y = matmul(kl.device_put(W), np.outer(vector(seed), np.float32([1, -1])))
        assert_array_equal(y, np.outer(W @ vector(seed), [1, -1]))

    at_once(work)


@pytest.mark.parametrize("target", TARGETS)
def test_one_compiled_kernel_with_shared_weights_on_the_device(target):
    compiled, weights = kl.compile(gemv, W, vector(0), target=target), kl.device_put(W, target=target)
    at_once(lambda thread, seed: assert_array_equal(compiled(weights, vector(seed)), W @ vector(seed)))


@pytest.mark.parametrize("target", TARGETS)
def test_one_loaded_model_with_a_donated_state_for_each_thread(target, tmp_path):
    totals = [kl.device_put(np.zeros(32, np.float32), target=target) for _ in range(THREADS)]
    step = kl.compile(lambda total, x: total + W @ x, totals[0], vector(0), donate="total", target=target, cores=2)
    step.save(tmp_path / "step.klb")
    loaded = kl.load(tmp_path / "step.klb")
    at_once(lambda thread, seed: loaded(totals[thread], vector(seed)))
    each = np.array([W @ vector(seed) for seed in range(THREADS * CALLS)])
    assert_array_equal(totals, each.reshape(THREADS, CALLS, -1).sum(1))


def test_models_compiled_in_several_threads():
    def work(thread, seed):
        compiled = kl.compile(lambda x: np.maximum(W @ x, thread), vector(0))
        assert_array_equal(compiled(vector(seed)), np.maximum(W @ vector(seed), thread))

    at_once(work)
