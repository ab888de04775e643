import concurrent.futures
import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal, refused, stored

X = normal(4, 6)


@kl.jit
def doubled(x):
    return stored(nl.multiply(nl.load(x), 2.0))


@kl.jit
def add_into(total, x):
    nl.store(total, nl.add(nl.load(total), nl.load(x)))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.ndarray(array.shape, array.dtype, b"\0" + array.tobytes(), 1)


@pytest.mark.parametrize(
    "x", [X.T, X[::-1, ::2], np.broadcast_to(X[0], X.shape), read_only(X), X.astype(">f4"), unaligned(X)]
)
def test_any_layout_of_an_array_is_read_by_its_values(every_target, x):
    assert_array_equal(doubled(x), 2 * x)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_the_result_is_of_the_arguments_kind(every_target, dtype):
    x = np.round(X * 9).astype(dtype)
    from_numpy, from_jax = doubled(x), doubled(jnp.asarray(x))
    assert type(from_numpy) is np.ndarray and from_numpy.flags.writeable and isinstance(from_jax, jax.Array)
    for result in (from_numpy, from_jax):
        assert_array_equal(result, x + x, strict=True)


def test_results_of_different_launches_share_no_memory(every_target):
    first = doubled(X)
    doubled(X + 1)
    same = kl.jit(lambda x: x)(X)
    assert_array_equal(first, 2 * X)
    assert np.array_equal(same, X) and not np.shares_memory(same, X)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (X.astype(np.float64), "argument x is float64"),
        (X.astype(np.int64), "x.astype(np.int32)"),
        (np.array([["a"]]), "argument x is <U1"),
        (np.array(1, np.float32), "no dimensions"),
        (jax.ShapeDtypeStruct((4, 6), np.float32), "argument x has a shape and a dtype but no data"),
    ],
)
def test_an_argument_that_no_kernel_can_take_is_refused_by_name(x, words):
    with refused("bad-argument", words, at="doubled(x)"):
        doubled(x)


def test_an_empty_array_works_where_no_instruction_touches_it(every_target):
    @kl.jit
    def by_tiles(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        for row in range(len(x)):
            nisa.dma_copy(out[row], x[row])
        return out

    assert by_tiles(X[:0]).shape == (0, 6)
    with refused("out-of-bounds", "is empty"):
        doubled(X[:0])


def test_a_write_reaches_a_strided_argument_and_nothing_beside_it(every_target):
    base = np.zeros((4, 12), np.float32)
    assert add_into(base[:, ::2], X) is None
    assert np.array_equal(base[:, ::2], X) and not base[:, 1::2].any()


def test_one_array_given_twice_is_one_tensor():
    @kl.jit
    def write_then_read(first, second):
        nl.store(first, nl.ones(first.shape, first.dtype))
        return stored(nl.load(second))

    x = X.copy()
    assert_array_equal(write_then_read(X.copy(), X), X)
    for twin in (x, x[:]):
        x[:] = X
        assert (write_then_read(x, twin) == 1).all() and (x == 1).all()


def test_arguments_may_overlap_unless_one_is_written():
    x = normal(5, 6)
    assert_array_equal(kl.jit(lambda a, b: stored(nl.add(nl.load(a), nl.load(b))))(x[1:], x[:-1]), x[1:] + x[:-1])
    with refused("bad-argument", "total and x overlap"):
        add_into(x[1:], x[:-1])
    wide = np.ones((4, 12), np.float32)
    add_into(wide[:, ::2], wide[:, 1::2])
    assert wide.sum() == 72


@pytest.mark.parametrize(
    ("total", "words"),
    [
        (read_only(X), "total, which is read-only"),
        (np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 4)), "broadcast"),
        (jnp.zeros((4, 6)), "total without returning it"),
    ],
)
def test_an_argument_that_cannot_take_its_writes_is_refused(total, words):
    with refused("bad-argument", words):
        add_into(total, X)


def test_a_jax_argument_is_a_value(every_target):
    @kl.jit
    def update(total, x):
        nl.store(total, nl.zeros(total.shape, total.dtype))
        add_into(total, x)
        return total

    x = jnp.asarray(X)
    assert_array_equal(update(x, x), X)


def test_a_failed_launch_changes_nothing_and_the_next_one_works():
    @kl.jit
    def sometimes(total, row):
        add_into(total, total)
        nl.load(total[row])

    total = X.copy()
    with refused("out-of-bounds"):
        sometimes(total, 9)
    assert_array_equal(total, X)
    sometimes(total, 0)
    assert_array_equal(total, 2 * X)


@dataclasses.dataclass(frozen=True)
class Weights:
    matrix: np.ndarray
    scale: float


def test_arrays_may_sit_anywhere_in_the_arguments_and_the_result(every_target):
    @kl.jit
    def kernel(pair, *, weights):
        out = stored(nl.multiply(nl.load(weights["w"].matrix), weights["w"].scale))
        return {"same": [pair[1], 7], "views": (out.reshape((24,)), out[1:, ::2], out.view(nl.uint8))}

    result = kernel((X, X + 1), weights={"w": Weights(X, 4.0)})
    assert result["same"][1] == 7
    expected = [X + 1, 4 * X.ravel(), 4 * X[1:, ::2], (4 * X).view(np.uint8)]
    for got, wanted in zip([result["same"][0], *result["views"]], expected, strict=True):
        assert_array_equal(got, wanted, strict=True)


def test_what_nothing_wrote_is_nan_or_4_on_every_launch(every_target):
    kernel = kl.jit(lambda: [stored(nl.ndarray((2, 2), dtype)) for dtype in (nl.bfloat16, nl.int16)])
    with kl.options(checks={"uninitialized-read": "off"}):
        for floats, whole in (kernel(), kernel()):
            assert np.isnan(floats).all() and (whole == 4).all()


def test_launches_from_several_threads_do_not_mix(every_target):
    def launch(seed):
        x = normal(128, 512, seed=seed)
        with kl.target(every_target):
            return np.array_equal(doubled(x), 2 * x)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(launch, range(40)))


@dataclasses.dataclass
class Layout:
    shape: tuple
    dtype: str


def test_a_record_with_a_shape_and_a_dtype_is_a_constant_in_a_launch():
    assert kl.jit(lambda layout: stored(nl.ones(layout.shape, layout.dtype)))(Layout((2, 3), "int8")).sum() == 6
    assert not kl.check(doubled, Layout((2, 3), "float32"))


def test_an_error_under_jit_names_the_users_line():
    with refused("bad-argument", "no dimensions", at="jax.jit(doubled)"):
        jax.jit(doubled)(2.0)
