"""Every kernel against its JAX reference, on the machines with more cores and other arithmetic."""

import jax
import ml_dtypes
import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels as sk
from stdlib_kernels import reference
from stdlib_kernels.tiling import wait_for_cores
from tests.stdlib_kernels.layouts import assert_close, assert_same_bits, launch, values

pytestmark = pytest.mark.slow

_random = np.random.default_rng(0)
X, W, V = (values(_random, shape) for shape in ((3, 13, 150), (150, 40), 40))
N, HALF = values(_random, (9, 37), np.int32), values(_random, (40, 70), ml_dtypes.bfloat16)
ROWS, START = _random.integers(9, size=(2, 6), dtype=np.int32), np.array([3], np.int32)
LONG = values(_random, (2, 4500))

EXACT = {
    "fill": (7, (5, 33), np.int8),
    "copy": (HALF,),
    "transpose": (X, (2, 0, 1)),
    "concatenate": ([N, N[:, :5]], 1),
    "slice": (X, (0, -1, 3), (3, None, 140), (2, -1, 1)),
    "pad": (N, ((1, 2), (3, 0)), 0, "reflect"),
    "reduce integers": (N, "sum", 1),
    "reduce long rows": (LONG, "max", 1),
    "argmax": (X, 1),
    "top_k": (N, 3),
    "cumsum integers": (N,),
    "gather": (N, ROWS),
    "scatter": (N, ROWS, values(_random, (2, 6, 37), np.int32)),
    "scatter_add": (N, ROWS, values(_random, (2, 6, 37), np.int32)),
    "dynamic_slice": (N, START, 5),
    "dynamic_update": (X, X[:, :2] + 1, START, 1),
}
ROUNDED = {
    "matmul": (X, W, V, "gelu"),
    "matmul batched": (X, X, None, None, False, True),
    "gemv": (W.T, X[0, 0], V, "relu"),
    "reduce": (X, "mean", (0, 2)),
    "cumsum": (X, 1),
}
MACHINES = [("jax", 2), ("spatial", 8), ("pim", 5)]


def _run(name, args, machine):
    """The kernel's results and the reference's, in pairs."""
    name = name.split()[0]
    actual = launch(np.random.default_rng(machine[1]), getattr(sk, name), *args, machine=machine)
    expected = getattr(reference, name)(*args)
    return zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]


@pytest.mark.parametrize("machine", MACHINES, ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_moves_and_integers_are_exact(name, machine):
    for actual, expected in _run(name, EXACT[name], machine):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("machine", MACHINES, ids=str)
@pytest.mark.parametrize("name", ROUNDED)
def test_arithmetic_is_within_the_machines_tolerance(name, machine):
    products = 8 * kl.target(machine[0]).traits.products.wide_operands if name.startswith(("matmul", "gemv")) else 0
    tolerance = max(products, 1e-5)
    for actual, expected in _run(name, ROUNDED[name], machine):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_functions_of_elements_and_rows(machine):
    random = np.random.default_rng(0)
    assert_same_bits(launch(random, sk.elementwise, nl.add, W, V, machine=machine), W + V)
    largest = launch(random, sk.rowwise, lambda x: nl.max(x, axis=1), X, axis=1, machine=machine)
    assert_same_bits(largest, X.max(1, keepdims=True))


@pytest.mark.parametrize("cores", range(1, 9))
def test_no_number_of_cores_races_or_leaves_a_gap(cores):
    for name, args in (EXACT | ROUNDED).items():
        assert kl.check(getattr(sk, name.split()[0])[cores], *args, target="jax") == [], name


def test_gradients_flow_through_library_kernels():
    def loss(library):
        return lambda w: library.reduce(library.matmul(X, w, V, "gelu"), "mean")[0]

    assert_close(np.asarray(jax.grad(loss(sk))(W)), jax.grad(loss(reference))(W))


def test_on_the_spatial_chip_one_product_finds_the_result_of_another_on_its_own_core():
    def both(x, w, v):
        hidden = sk.matmul(x, w)
        wait_for_cores(hidden)
        return sk.matmul(hidden, v)

    def cycles(kernel, *shapes):
        return kl.profile(kernel[8], *(np.ones(shape, np.float32) for shape in shapes), target="spatial").cycles

    tokens, weights = (128, 384), (384, 384)
    assert cycles(kl.jit(both), tokens, weights, weights) < 2.5 * cycles(sk.matmul, tokens, weights)
