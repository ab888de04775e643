"""The two questions of `kl.compare`: small faults are found, and rounding of any kind is no false alarm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from benchmarks import compare as benchmark
from lowering.jax.target import JaxMachine
from stdlib_kernels import argmax, attention, copy, elementwise, layer_norm, matmul, softmax
from tests.tiles import normal, stored

BF16, FP8 = nl.bfloat16.numpy, nl.float8_e4m3.numpy


def causes(comparison):
    return [row.mismatch and row.mismatch.cause for row in comparison.rows]


def wide(array):
    return np.asarray(array).astype(np.float32)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("trn3", nl.bfloat16), ("trn3", nl.float8_e5m2), pytest.param("pim", nl.float16, marks=pytest.mark.slow)],
)
def test_every_mutant_is_refused_and_no_right_kernel(target, dtype):
    counts = benchmark.judge(target, dtype, seed=1, count=2)
    assert counts["refused"] == counts["mutants"] > 25 and counts["right"] == 20 and not counts["alarms"]


@kl.jit
def gram(a, b, skipped=0):
    total = nl.ndarray((a.shape[1], b.shape[1]), nl.float32, buffer=nl.psum)
    for k in range(0, a.shape[0] - skipped, 128):
        nisa.nc_matmul(total, nl.load(a[k : k + 128]), nl.load(b[k : k + 128]))
    return stored(nl.copy(total, dtype=a.dtype))


A, B = (np.random.default_rng(seed).random((8192, 16)).astype(BF16) for seed in (0, 1))
EXACT = wide(A).T @ wide(B)


@pytest.mark.parametrize(
    "reference",
    [
        lambda a, b: a.T @ b,
        lambda a, b: jnp.asarray(a, BF16).T @ jnp.asarray(b, BF16),
        lambda a, b: (wide(a).T @ wide(b)).astype(BF16),
        lambda a, b: wide((wide(a).T @ wide(b)).astype(BF16)),
        lambda: EXACT,
        lambda a: wide(a).T @ wide(B),
        EXACT,
        EXACT.astype(np.float64),
        EXACT.astype(BF16),
        lambda a, b: matmul(a.T.copy(), b),
    ],
)
def test_a_dropped_tile_is_found_however_the_reference_is_written(reference):
    assert kl.compare(gram, A, B, reference=reference)
    assert causes(kl.compare(gram, A, B, reference=reference, kwargs={"skipped": 128})) == ["algorithm"]


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda a, b: f(a, b).astype(np.float32),
        lambda f: lambda a, b: copy(f(b, a).T.copy()),
        lambda f: lambda a, b: f(jnp.asarray(a), jnp.asarray(b)) * 2 / 2,
        lambda f: lambda a, b: f(a.astype(BF16), b.astype(BF16)),
        lambda f: lambda a, b: copy(f(a, b).view(np.uint16)).view(BF16),
    ],
)
def test_and_whatever_the_function_does_around_its_launches(around):
    assert kl.compare(around(gram), A, B, reference=EXACT)
    assert not kl.compare(around(lambda a, b: gram(a, b, 256)), A, B, reference=EXACT)


def test_rounding_by_the_functions_own_code_is_allowed_for_and_noted():
    a, b = normal(256, 16), normal(256, 16, seed=1)
    comparison = kl.compare(lambda a, b: gram(a.astype(BF16), b.astype(BF16)), a, b, reference=lambda a, b: a.T @ b)
    assert comparison and "cannot be taken out" in str(comparison)


def test_an_array_that_the_function_holds_keeps_what_the_target_wrote():
    out = np.zeros((16, 16), BF16)
    assert kl.compare(lambda a, b: matmul(a.T.copy(), b, out=out), A, B, reference=EXACT)
    np.testing.assert_array_equal(out, matmul(A.T.copy(), B))


def stepwise_norm(x, gain, bias):
    x, gain, bias = (jnp.asarray(each, BF16) for each in (x, gain, bias))
    centred = x - x.mean(1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * gain + bias


def stepwise_attention(q, k, v):
    q, k, v = (jnp.asarray(each, BF16) for each in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(1, 2) / 4) @ v


def stepwise_gelu(x):
    return jax.nn.gelu(jnp.asarray(x, BF16), approximate=False)


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize(
    ("kernel", "reference", "shapes"),
    [
        (layer_norm, stepwise_norm, [(64, 96), (96,), (96,)]),
        (attention, stepwise_attention, [(1, 64, 16)] * 3),
        (lambda x: elementwise(nl.gelu, x), stepwise_gelu, [(64, 64)]),
        (softmax, lambda x: jax.nn.softmax(jnp.asarray(x, BF16)), [(64, 64)]),
    ],
)
def test_a_reference_that_rounds_every_step_is_held_to_its_own_precision(kernel, reference, shapes, is_array):
    arrays = [normal(*shape, seed=seed, dtype=BF16) for seed, shape in enumerate(shapes)]
    given = reference(*arrays) if is_array else reference
    comparison = kl.compare(kernel, *arrays, reference=given)
    assert comparison and "The reference rounds" in str(comparison)
    assert not kl.compare(lambda *arrays: kernel(*arrays) * 1.04, *arrays, reference=given)


def test_a_kernel_that_quantises_as_its_reference_does_is_judged_by_its_rounded_result():
    def kernel(x, gain=1.0):
        quantised = nl.multiply(nl.tanh(nl.load(x)), 7.3, dtype=nl.float8_e4m3)
        return stored(nl.multiply(nl.sum(quantised, axis=1, dtype=nl.float32), gain))

    def reference(x):
        return wide((np.tanh(x.astype(float)) * 7.3).astype(FP8)).sum(1, keepdims=True)

    x = np.abs(normal(128, 4096))
    assert kl.compare(kernel, x, reference=reference, targets=["trn3", "jax"])
    assert not kl.compare(kernel, x, 1.003, reference=reference)


def test_rounding_that_is_the_algorithm_is_no_licence():
    def nearest(x, shift=0.0):
        return stored(nl.subtract(nl.add(nl.add(nl.load(x), shift), 3.0 * 2**22), 3.0 * 2**22))

    x = 20 * normal(16, 64)
    assert kl.compare(nearest, x, reference=np.rint(x), targets=["trn3", "jax"])
    assert not kl.compare(nearest, x, 0.2, reference=np.rint(x))


def test_a_comparison_that_differs_only_at_ties_is_found():
    x = np.round(normal(64, 64) * 8).astype(BF16) / np.array(16, BF16)
    kernel = kl.jit(lambda x: stored(nl.where(nl.greater(tile := nl.load(x), 0.5, dtype=nl.uint8), tile, 0.0)))
    assert kl.compare(kernel, x, reference=lambda x: np.where(x > 0.5, x, 0))
    assert not kl.compare(kernel, x, reference=lambda x: np.where(x >= 0.5, x, 0))


def test_a_reference_may_ask_for_its_arguments_type():
    kernel = kl.jit(lambda x: stored(nl.where(nl.greater(tile := nl.load(x), 0, dtype=nl.uint8), tile, -65504.0)))
    assert kl.compare(
        kernel, normal(8, 8, dtype=np.float16), reference=lambda x: np.where(x > 0, x, np.finfo(x.dtype).min)
    )


def narrow_running_sum(x):
    total, tile = nl.zeros((x.shape[0], 1), x.dtype), nl.load(x)
    for column in range(x.shape[1]):
        nisa.tensor_tensor(total, total, tile[:, column : column + 1], nl.add)
    return stored(total)


def one_pass_variance(x):
    tile = nl.load(x)
    return stored(nl.subtract(nl.mean(nl.square(tile), axis=1), nl.square(nl.mean(tile, axis=1))))


def positions_in_bfloat16(x):
    places = nl.ndarray(x.shape, nl.bfloat16)
    nisa.iota(places, [[1, x.shape[1]]], 0)
    return stored(nl.copy(places, dtype=nl.int32))


def overflowing_ratio(x):
    powers = nl.exp(nl.load(x), dtype=nl.float16)
    return stored(nl.multiply(powers, nl.reciprocal(nl.sum(powers, axis=1, dtype=nl.float32)), dtype=nl.float32))


@pytest.mark.parametrize(
    ("kernel", "x", "reference"),
    [
        (narrow_running_sum, np.abs(normal(8, 1024, dtype=BF16)), lambda x: wide(x).sum(1, keepdims=True)),
        (one_pass_variance, normal(8, 256) + 1000, lambda x: x.var(1, keepdims=True)),
        (positions_in_bfloat16, normal(1, 300), np.arange(300)[None]),
        (overflowing_ratio, 6 * normal(8, 64), jax.nn.softmax),
    ],
)
def test_a_right_algorithm_that_rounding_ruins_is_told_apart(kernel, x, reference):
    comparison = kl.compare(kernel, x, reference=reference)
    assert causes(comparison) == ["rounding"] and "the algorithm is right" in str(comparison)


def test_a_result_that_is_all_cancellation_is_no_false_alarm():
    def centred_sums(x):
        tile = nl.load(x)
        return stored(nl.sum(nl.subtract(tile, nl.mean(tile, axis=1)), axis=1))

    x = normal(32, 100)
    for reference in (np.zeros((32, 1)), lambda x: (x - x.mean(1, keepdims=True)).sum(1, keepdims=True)):
        assert kl.compare(centred_sums, x, reference=reference)


def test_near_ties_may_tip_an_integer_and_a_wrong_one_is_found():
    x, w = normal(512, 64), normal(64, 200, seed=1)
    compiled = kl.compile(lambda x: np.argmax(x @ w, 1), x, precision="16")
    assert "tipped near ties" in str(comparison := kl.compare(compiled, x)) and comparison
    wrong = np.argmax(x, 1)
    wrong[7] += 1
    assert kl.compare(argmax, x, reference=wrong).rows[0].mismatch.index == (7,)


@pytest.mark.parametrize("target", ["trn3", "pim"])
def test_a_model_at_16_bits_is_held_to_float32s_precision(target, tmp_path):
    x, weights = normal(16, 64), [normal(64, 64, seed=seed) / 8 for seed in range(4)]

    def network(x, gain=1.0):
        for number, w in enumerate(weights):
            x = np.tanh(x @ w) * (gain if number == 2 else 1.0)
        return x

    compiled = kl.compile(network, x, precision="16", target=target)
    assert kl.compare(compiled, x) and causes(kl.compare(compiled, x, reference=network(x, 1.003))) == ["algorithm"]
    compiled.save(tmp_path / "model.klb")
    loaded = kl.load(tmp_path / "model.klb")
    assert kl.compare(loaded, x, reference=network) and not kl.compare(loaded, x, reference=network(x, 1.1))


def test_a_target_that_is_wrong_is_told_apart_from_the_algorithm(monkeypatch):
    compile_program = JaxMachine.compile

    def faulty(machine, program, options):
        run = compile_program(machine, program, options)
        return lambda inputs: [each.at[3, 5].multiply(1.05) for each in map(jnp.asarray, run(inputs))]

    monkeypatch.setattr(JaxMachine, "compile", faulty)
    comparison = kl.compare(kl.jit(lambda a, b: gram(a, b)), A, B, reference=EXACT, targets=["trn3", "jax"])
    assert causes(comparison) == [None, "target"] and comparison.rows[1].mismatch.ranges == "[3:4, 5:6]"


@pytest.mark.parametrize("dtype", [BF16, np.float16, FP8])
def test_a_reference_may_come_from_the_arguments_as_they_were_before_rounding(dtype):
    a, b = normal(512, 32), normal(512, 48, seed=1)
    narrow = a.astype(dtype), b.astype(dtype)
    for reference in (a.T @ b, (a.T @ b).astype(BF16), lambda a: wide(a).T @ b):
        assert kl.compare(gram, *narrow, reference=reference)
    assert "not yet rounded" in str(kl.compare(gram, *narrow, reference=a.T @ b))
    assert not kl.compare(gram, *narrow, reference=wide(narrow[0]).T @ wide(narrow[1]) + np.outer(a[0], b[0]) / 20)


def test_an_array_from_a_reference_that_makes_some_of_the_kernels_roundings():
    def kernel(a, b):
        return stored(
            nl.copy(
                nl.matmul(
                    nl.tanh(nl.load(a), dtype=nl.bfloat16), nl.tanh(nl.load(b), dtype=nl.bfloat16), transpose_x=True
                )
            )
        )

    a, b = normal(128, 32), normal(128, 48, seed=1)
    expected = wide(np.tanh(a).astype(BF16)).T @ np.tanh(b)
    assert kl.compare(kernel, a, b, reference=expected) and not kl.compare(kernel, a, b, reference=expected * 1.005)
