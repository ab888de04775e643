import numpy as np

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels as sk
from stdlib_kernels import reference
from tests.stdlib_kernels.layouts import (
    FLOATS,
    assert_same_bits,
    launch,
    maybe_out,
    pick,
    ragged_shape,
    seeded,
    values,
)


def _broadcast_part(random, shape):
    return tuple(pick(random, (1, size, size)) for size in shape[random.integers(len(shape)) :])


@seeded(20)
def test_elementwise_broadcasts_as_numpy(random):
    shape = ragged_shape(random, random.integers(1, 5))
    x, y = values(random, shape), values(random, _broadcast_part(random, shape), pick(random, FLOATS))
    z = values(random, _broadcast_part(random, shape), np.int8)
    expected = x * y.astype(np.float32) - z
    result = launch(
        random,
        sk.elementwise,
        lambda z, y, x: nl.subtract(nl.multiply(x, y), z),
        z,
        y,
        x,
        out=maybe_out(random, expected),
    )
    assert_same_bits(result, expected)


@seeded(20)
def test_rowwise_gives_rows_or_a_column_along_any_axis(random):
    shape = ragged_shape(random, random.integers(1, 4))
    shape = tuple(min(size, sk.ROW_LIMIT) for size in shape)
    x, y, axis = values(random, shape), values(random, _broadcast_part(random, shape)), int(random.integers(len(shape)))
    largest = (x + y).max(axis, keepdims=True)

    def column(x, y):
        return nl.max(nl.add(x, y), axis=1, keepdims=True)

    for function, expected in ((column, largest), (lambda x, y: nl.subtract(x, column(x, y)), x - largest)):
        assert_same_bits(
            launch(random, sk.rowwise, function, x, y, axis=axis, out=maybe_out(random, expected)), expected
        )


def test_the_result_has_the_dtype_that_the_function_returns_even_with_idle_cores():
    x = np.array([-1.0], np.float32)
    assert_same_bits(sk.elementwise[2](lambda x: nl.less(x, 0.0, nl.bool_), x), x < 0)
    assert sk.elementwise[2](nl.abs, x, dtype=np.int8).dtype == np.int8


def test_many_inputs_fit_in_sbuf():
    def total(first, *others):
        for tile in others:
            first = nl.add(first, tile)
        return first

    inputs = [np.empty((128, 2048), np.float32) for _ in range(30)]
    assert kl.check(sk.elementwise, total, *inputs, target="trn1") == []


def test_short_rows_share_a_tile():
    x = np.empty((65536, 3), np.float32)
    assert str(kl.trace(sk.elementwise, nl.exp, x, kwargs={"dtype": x.dtype})).count("exp(") == 1


def test_the_references_apply_the_function_to_rows():
    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)
    np.testing.assert_array_equal(reference.elementwise(lambda x, y: x - y, x, y), x - y)
    np.testing.assert_array_equal(reference.rowwise(lambda x: x.sum(1, keepdims=True), x, axis=0), [[3, 5, 7]])
