"""Where NumPy and JAX read the same function differently, the result is NumPy's, or else the user is told."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
from tests.tiles import normal, refused

X, STATE = normal(4, 6), np.zeros(6, np.float32)
HUGE = np.int64([2**40 + 77, 2])


def skip_connection(x):
    skip = x = x * 2
    x += np.tanh(x)
    return x + skip


def through_a_view(x):
    y = x + 1
    corner = y.T[:2]
    corner *= 3
    return y


def through_a_flip(x):
    y = x + 1
    turned = np.atleast_3d(np.rot90(y))
    turned *= 3
    return y


def each_row(x):
    y = x + 1
    for row in y:
        row -= row.mean()
    return y


def each_parameter(x):
    parameters = [x + 1]
    for each in parameters:
        each -= 1
    return parameters


def the_argument(x):
    x -= 1
    return x.sum()


def a_local_constant(x):
    total = first = np.zeros(6, np.float32)
    total += x[0]
    return total * first


def a_traced_constant(x):
    total = first = np.zeros_like(x)
    total += x
    return first


def a_global(x):
    total = STATE
    total += x[0]
    return total


@pytest.mark.parametrize(
    "function",
    [
        skip_connection,
        through_a_view,
        through_a_flip,
        each_row,
        each_parameter,
        a_local_constant,
        a_global,
        a_traced_constant,
    ],
)
def test_a_change_that_a_result_would_miss_is_an_error_at_its_line(function):
    with refused("unsupported", "NumPy would change the array in place", at="= "):
        kl.compile(function, X)


@pytest.mark.parametrize("function", [the_argument, lambda x: jnp.tanh(skip_connection(x))])
def test_it_is_a_warning_if_only_the_caller_misses_it_or_jaxs_meaning_may_be_meant(function):
    with pytest.warns(kl.KernelWarning, match=r"(?s)NumPy would change the array in place.*\| +\w+ [-+*]= "):
        kl.compile(function, X)


def test_a_function_that_numpy_runs_in_place_is_refused_if_the_old_value_is_used():
    def cleaned(x):
        y = np.log(x)
        np.nan_to_num(y, copy=False)
        return y

    with refused("unsupported", "returns its old value", at="nan_to_num"):
        kl.compile(cleaned, X)


def test_sorting_in_place_is_refused_and_jaxs_use_of_the_method_is_not():
    def ordered(x):
        x.sort()
        return x

    with refused("unsupported", "np.sort(x)", at="x.sort()"):
        kl.compile(ordered, X)
    assert_array_equal(kl.compile(lambda x: x.sort() - x, X)(X), np.sort(X) - X)


def rebinding(x):
    x += 1
    x *= x
    return x


def disjoint_parts(x):
    queries, keys = np.split(x * 2, 2, axis=1)
    queries *= 0.5
    return queries @ keys.T


def copies(x):
    changed = [x.astype(np.float32), x.flatten(), x.copy(), x.T.reshape(-1), x[0, 0], x.sum()]
    changed += [np.concatenate([x]), np.vstack([x]), np.dstack([x])]
    changed += [+x, x**1, np.positive(x), np.conj(x), np.tile(x, 1), np.repeat(x, 1, 0), np.roll(x, 0), np.pad(x, 0)]
    for place in range(len(changed)):
        changed[place] += 1
    return x * sum(each.sum() for each in changed)


def jax_arrays(x):
    skip = x = jnp.tanh(x)
    x += 1
    return x * skip + jax.grad(lambda x: skip_connection(x).sum())(x)


def an_accumulator(x):
    state = np.zeros(6, np.float32)
    for row in x:
        state += np.tanh(row + state)
    return state


def a_changing_constant(x):
    mask, total = np.zeros(6), 0
    for column in range(3):
        mask[column] = 1
        total = total + x * mask + np.maximum(mask, x) + x.clip(mask) + x.dot(mask).sum()
    return total


def small_integers(x):
    return np.cumsum((abs(x) * 60).astype(np.uint8))


@pytest.mark.parametrize(
    "function", [rebinding, disjoint_parts, copies, an_accumulator, a_changing_constant, small_integers]
)
def test_other_changes_give_numpys_result_and_no_warning(function):
    with warnings.catch_warnings(action="error"):
        assert_allclose(kl.compile(function, X)(X), function(X.copy()), rtol=1e-5, atol=1e-6)


def test_arrays_that_would_be_jaxs_never_warn():
    with warnings.catch_warnings(action="error"):
        kl.compile(jax_arrays, X)
        kl.compile(skip_connection, jnp.asarray(X))


@pytest.mark.parametrize("multiply", [np.multiply, jnp.multiply, lambda x, w: x * w])
def test_compiling_again_sees_a_change_to_a_float64_array(multiply):
    weights = np.ones(6)
    first = kl.compile(lambda x: multiply(x, weights), X)
    weights += 1
    assert_array_equal([first(X), kl.compile(lambda x: multiply(x, weights), X)(X)], [X, 2 * X])


@pytest.mark.parametrize(
    "function",
    [
        lambda i: i + HUGE,
        lambda i: HUGE[0] * i,
        lambda i: np.where(i > 0, HUGE + 1, 0),
        lambda i: jnp.asarray(HUGE)[i],
        jax.jit(lambda i: jnp.where(i > 0, HUGE[:1], 0)),
    ],
)
def test_a_constant_that_does_not_fit_in_32_bits_is_refused(function):
    with refused("bad-argument", "10995116278", "does not fit in int32"):
        kl.compile(function, np.int32([0, 1]))


def test_a_large_constant_that_only_numpy_uses_is_no_error():
    i = np.int32([0, 1])
    assert_array_equal(kl.compile(lambda i: i + HUGE % 1000, i)(i), i + HUGE % 1000)


@pytest.mark.parametrize(
    "function", [lambda i: i * i, lambda i: i[::-1].prod(), lambda i: (i + 1) ** 2, lambda i: i @ i]
)
def test_arithmetic_on_an_int64_argument_may_not_wrap(function):
    small, large = np.int64([3, -40_000]), np.int64([70_000, 70_000])
    compiled = kl.compile(function, small)
    assert_array_equal(compiled(small), function(small))
    with refused("bad-argument", "does not fit"):
        compiled(large)
    narrow = jnp.asarray(large, np.int32)
    assert_array_equal(kl.compile(function, narrow)(narrow), function(narrow))


def test_an_object_that_raises_on_any_attribute_may_be_within_reach():
    class Proxy:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise RuntimeError(name)

    held, i = (Proxy(), np.int32([5, 6])), np.int32([0, 1])
    assert_array_equal(kl.compile(lambda i: i + held[1], i)(i), [5, 7])
