import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.lowering.pim.subjects import BF16, linear, products_of, small, tiled, tiles
from tests.tiles import integers, into, normal, stored


def matmul(left, right):
    return into((left.shape[1], right.shape[1]), nl.float32, nisa.nc_matmul, left, right, buffer=nl.psum)


def run(kernel, *arrays, **kwargs):
    """The results, and the products that the device computed."""
    compiled = kl.compile(kernel, *arrays, kwargs=kwargs)
    results = compiled(*arrays, **kwargs)
    assert compiled.profile().host_multiply_adds == 0
    return tuple(map(np.asarray, results)) if isinstance(results, tuple) else np.asarray(results), products_of(compiled)


@pytest.mark.parametrize("in_sbuf", [False, True])
@pytest.mark.parametrize("order", ["mnk", "nmk", "kmn", "mkn", "knm"])
def test_any_loop_order_gives_one_product(order, in_sbuf):
    left, right = small(300, 200), small(300, 5, seed=1)
    result, products = run(tiled, left, right, order=order, steps=(96, 3, 70), in_sbuf=in_sbuf)
    assert_array_equal(result, left.T @ right)
    assert products == ["left [200 x 300] times 5 vectors"]


def test_the_moving_operand_can_be_the_matrix():
    left, right = small(300, 2), small(300, 700, seed=1)
    result, products = run(tiled, left, right, steps=(128, 512, 128))
    assert_array_equal(result, left.T @ right)
    assert products == ["right [700 x 300] times 2 vectors"]


@pytest.mark.parametrize("cores", [1, 3, 8])
def test_the_cores_shares_make_one_product_with_its_bias_and_activation(cores):
    w, x, bias = small(900, 260), small(260, 2, seed=1), small(900, 1, seed=2)
    result, products = run(linear[cores], w, x, bias, activation=nl.relu)
    assert_array_equal(result, np.maximum(w @ x + bias, 0))
    assert products == ["w [900 x 260] times 2 vectors, plus bias, then relu"]


@pytest.mark.parametrize(
    ("activation", "reference", "fused"),
    [
        (nl.sigmoid, special.expit, True),
        (nl.tanh, np.tanh, True),
        (nl.gelu, lambda x: x * special.ndtr(x), True),
        (nl.silu, lambda x: x * special.expit(x), True),
        (nl.softplus, lambda x: np.logaddexp(x, 0), True),
        (nl.square, np.square, False),
    ],
)
def test_activations_hold_beyond_the_tables_range(activation, reference, fused):
    w = np.linspace(-10, 10, 256).reshape(-1, 1) ** 3
    w = w.astype(BF16).astype(np.float32)
    result, (product,) = run(linear, w, np.ones((1, 1), np.float32), activation=activation)
    assert_allclose(result, reference(w.astype(np.float64)), rtol=2**-7, atol=2**-8)
    assert ("then" in product) == fused


def test_tiles_that_are_transposed_cast_and_gathered_into_one_are_traced_to_the_argument():
    @kl.jit
    def kernel(x, w):
        turned = nl.ndarray((128, 2, 384), nl.bfloat16)
        for outputs in tiles(384):
            loaded = nl.load(w[outputs])
            for half, inputs in enumerate(tiles(256)):
                nisa.tensor_copy(turned[:, half, outputs], nl.transpose(loaded[:, inputs]))
        total = nl.ndarray((1, 384), nl.float32, buffer=nl.psum)
        for half, inputs in enumerate(tiles(256)):
            nisa.nc_matmul(total, nl.copy(nl.load(x[inputs]), nl.bfloat16), turned[:, half])
        return stored(total)

    x, w = small(256, 1), small(384, 256, seed=1)
    result, products = run(kernel, x, w)
    assert_array_equal(result, (w @ x).T)
    assert products == ["w [384 x 256] times 1 vector"]


def test_a_cast_to_a_narrower_type_is_not_skipped():
    @kl.jit
    def kernel(w, x):
        return stored(matmul(nl.copy(nl.load(w), nl.float8_e5m2), nl.copy(nl.load(x), nl.float8_e5m2)))

    w, x = np.full((4, 64), 1.1, np.float32), np.ones((4, 1), np.float32)
    result, products = run(kernel, w, x)
    assert_array_equal(result, np.full((64, 1), 4.0))
    assert products == ["a computed matrix [64 x 4] times 1 vector"]


def test_one_activation_over_the_columns_of_several_sums_is_fused():
    @kl.jit
    def kernel(w, x, bias):
        sums = nl.ndarray((128, 3), nl.float32, buffer=nl.psum)
        for inputs in tiles(256):
            for column, outputs in enumerate(tiles(384)):
                nisa.nc_matmul(sums[:, column : column + 1], nl.load(w[inputs, outputs]), nl.load(x[inputs]))
        return stored(nl.relu(nl.add(nl.copy(sums), nl.load(bias.permute((1, 0))))))

    w, x, bias = small(256, 384), small(256, 1, seed=1), small(3, 128, seed=2)
    result, products = run(kernel, w, x, bias)
    assert_array_equal(result.T, np.maximum((w.T @ x).reshape(3, 128) + bias, 0))
    assert products == ["w [384 x 256] times 1 vector, plus bias, then relu"]


def test_a_sum_that_is_read_along_the_way_is_computed_once():
    @kl.jit
    def kernel(w, x):
        total, seen = nl.ndarray((64, 1), nl.float32, buffer=nl.psum), []
        for inputs in tiles(384):
            nisa.nc_matmul(total, nl.load(w[inputs]), nl.load(x[inputs]))
            seen.append(stored(total))
        return (*seen, stored(nl.relu(total)))

    w, x = small(384, 64), small(384, 1, seed=1)
    results, _ = run(kernel, w, x)
    assert_array_equal(results, [*(w[:stop].T @ x[:stop] for stop in (128, 256, 384)), np.maximum(w.T @ x, 0)])
    assert kl.profile(kernel, w, x).device_multiply_adds == w.size


def test_tiles_that_every_pass_reuses_do_not_keep_the_passes_apart():
    @kl.jit
    def kernel(w, x):
        out = nl.ndarray((w.shape[1], x.shape[1]), nl.float32, buffer=nl.shared_hbm)
        weights, vector = nl.ndarray((128, 128), nl.float32), nl.ndarray((128, 1), nl.float32)
        total = nl.ndarray((128, 1), nl.float32, buffer=nl.psum)
        for column in tiles(x.shape[1], 1):
            nisa.tensor_scalar(vector, nl.load(x[:, column]), nl.multiply, 2.0)
            for outputs in tiles(w.shape[1]):
                nisa.dma_copy(weights, w[:, outputs])
                nisa.nc_matmul(total, weights, vector, accumulate=False)
                nl.store(out[outputs, column], nl.copy(total))
        return out

    w, x = small(128, 512), small(128, 3, seed=1)
    result, products = run(kernel, w, x)
    assert_array_equal(result, 2 * w.T @ x)
    assert products == ["w [512 x 128] times 3 vectors"]


def test_a_tensor_that_is_overwritten_after_its_load_gives_its_old_values():
    @kl.jit
    def kernel(w, x):
        weights, vector = nl.load(w), nl.load(x)
        first = matmul(weights, vector)
        nl.store(w, nl.negative(weights))
        nl.store(x, nl.multiply(vector, 2.0))
        return stored(first), stored(matmul(weights, vector)), stored(matmul(nl.load(w), nl.load(x)))

    w, x = small(100, 90), small(100, 1, seed=1)
    expected = w.T @ x
    assert_array_equal(kernel(w, x), [expected, expected, -2 * expected])


def test_a_sum_over_two_matrices_is_two_products():
    @kl.jit
    def kernel(w, u, x, bias):
        total = matmul(nl.load(w), nl.load(x))
        nisa.nc_matmul(total, nl.load(u), nl.negative(nl.load(x)))
        return stored(nl.relu(nl.add(total, nl.load(bias))))

    w, u, x, bias = small(90, 100), small(90, 100, seed=1), small(90, 1, seed=2), small(100, 1, seed=3)
    result, products = run(kernel, w, u, x, bias)
    assert_array_equal(result, np.maximum((w - u).T @ x + bias, 0))
    assert products == ["w [100 x 90] times 1 vector, plus bias", "u [100 x 90] times 1 vector"]


def test_equal_products_keep_their_own_biases():
    @kl.jit
    def kernel(w, x, bias):
        return tuple(stored(nl.add(matmul(nl.load(w), nl.load(x)), nl.load(bias[:, i : i + 1]))) for i in (0, 1, 0))

    w, x, bias = small(90, 100), small(90, 1, seed=1), small(100, 2, seed=2)
    assert_array_equal(kernel(w, x, bias), [w.T @ x + bias[:, i : i + 1] for i in (0, 1, 0)])


def test_the_lowest_float_as_a_bias_stays_finite():
    bias = np.full((64, 1), np.finfo(np.float32).min)
    assert np.isfinite(linear(small(64, 32), small(32, 1), bias)).all()


def test_independent_heads_on_different_cores_divide_the_channels():
    @kl.jit
    def kernel(keys, queries):
        out = nl.ndarray((6, 128, 1), nl.float32, buffer=nl.shared_hbm)
        for head in range(nl.program_id(0), 6, 3):
            nl.store(out[head], nl.copy(matmul(nl.abs(nl.load(keys[head])), nl.load(queries[head]))))
        return out

    keys, queries = small(6, 64, 128), small(6, 64, 1, seed=1)
    result, products = run(kernel[3], keys, queries)
    assert_array_equal(result, np.abs(keys).mT @ queries)
    assert products == ["a computed matrix [6 x 128 x 64] times 1 vector"]
    assert "matrices abreast" in kl.compile(kernel[3], keys, queries).stages["products"]


def test_shifted_matmuls_are_one_convolution():
    @kl.jit
    def kernel(w, x):
        signal, total = nl.load(x), nl.ndarray((128, 6), nl.float32, buffer=nl.psum)
        for tap in (2, 0, 1):
            nisa.nc_matmul(total, nl.load(w.permute((1, 0, 2))[:, :, tap]), signal[:, tap : tap + 6])
        return stored(total)

    w, x = small(128, 40, 3), small(40, 8, seed=1)
    result, products = run(kernel, w, x)
    assert_array_equal(result, sum(w[:, :, tap] @ x[:, tap : tap + 6] for tap in range(3)))
    assert products == ["w [128 x 120] times 6 vectors"]


def test_products_in_a_device_loop_run_on_every_pass():
    @kl.jit
    def kernel(w, x):
        weights, state = nl.load(w), nl.load(x)
        total = matmul(weights, state)

        def body(_):
            nisa.tensor_copy(state, nl.sign(matmul(weights, state)))
            nisa.nc_matmul(total, weights, state)

        nl.fori_loop(0, 3, body)
        return stored(total)

    w, x = small(100, 100), small(100, 1, seed=1)
    state, expected = x, w.T @ x
    for _ in range(3):
        state = np.sign(w.T @ state)
        expected = expected + w.T @ state
    assert_array_equal(kernel(w, x), expected)
    assert kl.profile(kernel, w, x).device_multiply_adds == 7 * w.size


def test_prints_keep_their_order(capsys):
    @kl.jit
    def kernel(w, x):
        for columns in tiles(2, 1):
            nl.device_print("before", nl.load(x[:1]))
            total = nl.copy(matmul(nl.load(w[:, columns]), nl.load(x)))
            nl.device_print("after", total)
        return stored(total)

    kernel(np.full((8, 2), 3, np.float32), np.ones((8, 1), np.float32))
    assert capsys.readouterr().out.split() == ["before", "[[1.]]", "after", "[[24.]]"] * 2


def test_the_nan_watch_names_the_product_that_overflowed():
    arrays = np.full((64, 16), 1e30, np.float32), np.full((16, 1), 1e30, np.float32)
    with kl.options(nan=True), pytest.raises(kl.KernelError, match="nc_matmul"):
        linear(*kl.device_put(arrays))


def test_only_products_of_bf16_into_bf16_use_ewmul_and_have_the_hosts_bits():
    @kl.jit
    def kernel(left, right):
        return stored(nl.multiply(nl.load(left), nl.load(right)))

    for dtype, channels in ((BF16, 32), (BF16, 1), (np.float32, 32)):
        left, right = normal(100, 77, dtype=dtype), normal(100, 77, seed=1, dtype=dtype)
        compiled = kl.compile(kernel, left, right, target=kl.target("pim", channels=channels))
        assert_array_equal(np.asarray(compiled(left, right)), left * right)
        assert ("EWMUL" in compiled.assembly) == (dtype is BF16)


def test_default_tolerances_allow_for_bf16():
    w, x = normal(512, 2000), normal(2000, 4, seed=1)
    kl.compare(linear, w, x, reference=lambda w, x: w @ x).assert_ok()
    assert not kl.compare(linear, w, x, reference=lambda w, x: w[:, 16:] @ x[16:]).ok


def test_a_product_of_integers_stays_exact_on_the_host():
    @kl.jit
    def kernel(left, right):
        centred = nl.subtract(nl.load(left), 128, nl.float32)
        return stored(nl.copy(matmul(centred, nl.copy(nl.load(right), nl.float32)), nl.int32))

    left, right = integers(0, 256, 100, 90, dtype=np.uint8), integers(-128, 128, 100, 4, seed=1, dtype=np.int8)
    assert_array_equal(kernel(left, right), (left.astype(int) - 128).T @ right)
    profile = kl.profile(kernel, left, right)
    assert (profile.device_multiply_adds, profile.host_multiply_adds) == (0, 100 * 90 * 4)


def test_a_residual_stream_is_not_taken_for_a_bias():
    @kl.jit
    def kernel(w, x):
        stream = nl.load(x)
        return stored(nl.add(matmul(nl.load(w), nl.sign(stream)), stream))

    w, x = small(100, 100), normal(100, 1) * 1000
    assert_array_equal(kernel(w, x), w.T @ np.sign(x) + x)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda out, total, bias: nisa.tensor_scalar(out, total, nl.add, bias, op1=nl.maximum, operand1=0.0),
        lambda out, total, bias: nisa.tensor_copy(out, nl.maximum(0, nl.add(bias, total))),
        lambda out, total, bias: nisa.activation(out, nl.relu, total, bias=bias, scale=1.0),
        lambda out, total, bias: nisa.activation(out, nl.relu, nl.add(total, bias), bias=0.0),
        lambda out, total, bias: nisa.tensor_copy(
            out, nl.relu(into(out.shape, nl.float32, nisa.tensor_scalar, total, nl.multiply, 1, False, nl.add, bias))
        ),
    ],
)
def test_bias_and_relu_are_fused_however_they_are_written(epilogue):
    @kl.jit
    def kernel(w, x, bias):
        out = nl.ndarray((100, 2), nl.float32)
        epilogue(out, matmul(nl.load(w), nl.load(x)), nl.load(bias))
        return stored(out)

    w, x, bias = small(90, 100), small(90, 2, seed=1), small(100, 1, seed=2)
    result, products = run(kernel, w, x, bias)
    assert_array_equal(result, np.maximum(w.T @ x + bias, 0))
    assert products == ["w [100 x 90] times 2 vectors, plus bias, then relu"]


@pytest.mark.parametrize("slope", [2.0, -3.0, 2.0**-20])
def test_a_steep_or_flat_prelu_holds_beyond_the_table(slope):
    @kl.jit
    def kernel(w, x):
        total, stages = matmul(nl.load(w), nl.load(x)), (1.0, 0.0, nl.multiply, nl.add)
        return stored(into(total.shape, nl.float32, nisa.activate2, nl.prelu, total, *stages, slope))

    w = np.float32([[-(2.0**100), -1024, -80, -1, 80]])
    result, (product,) = run(kernel, w, np.ones((1, 1), np.float32))
    assert_array_equal(result, np.where(w < 0, slope * w, w).T)
    assert "then prelu" in product


def test_the_lowest_float32_stays_finite_as_either_operand():
    w, x = np.zeros((64, 2), np.float32), np.float32([[0, np.finfo(np.float32).min], [1, 0]])
    w[0, 0], w[1:, 1] = np.finfo(np.float32).min, 1
    for matrix, vectors in ((w, x[:, :1]), (w[1:], x)):
        assert_allclose(linear(matrix, vectors), matrix @ vectors, rtol=2**-7)


def test_integers_that_are_padded_with_zeros_stay_exact():
    @kl.jit
    def kernel(*arrays):
        operands = [nl.ndarray((128, array.shape[1]), nl.float32) for array in arrays]
        for tile, array in zip(operands, arrays, strict=True):
            nisa.tensor_copy(tile[:96], nl.load(array))
            nisa.memset(tile[96:], 0)
        return stored(matmul(*operands))

    left, right = integers(-128, 128, 96, 90, dtype=np.int8), integers(-128, 128, 96, 4, seed=1, dtype=np.int8)
    assert_array_equal(kernel(left, right), left.astype(int).T @ right)
