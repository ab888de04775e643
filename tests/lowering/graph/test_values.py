import numpy as np
import pytest

from lowering.graph.builder import Graph


def random_view(rng, array, value):
    for _ in range(3):
        kind, axis = rng.integers(4), int(rng.integers(array.ndim))
        if kind == 0:
            order = rng.permutation(array.ndim).tolist()
            array, value = array.transpose(order), value.transpose(order)
        elif kind == 1:
            key = (
                *[slice(None)] * axis,
                slice(int(rng.integers(array.shape[axis])), None, int(rng.choice([1, 2, -1]))),
            )
            array, value = array[key], value[key]
        elif kind == 2:
            array, value = np.broadcast_to(array, (2, *array.shape)), value.broadcast_to((2, *value.shape))
        elif (merged := value.viewed_as((array.size // array.shape[0], array.shape[0]))) is not None:
            array, value = array.reshape(merged.shape), merged
    return array, value


@pytest.mark.parametrize("seed", range(5))
def test_a_view_of_a_view_has_the_elements_that_numpy_gives(seed):
    rng, graph, composed = np.random.default_rng(seed), Graph(), 0
    for _ in range(200):
        numbers = np.arange(4 * 6 * 4).reshape(4, 6, 4)
        inner, inner_value = random_view(rng, numbers, graph.constant(numbers))
        np.testing.assert_array_equal(inner_value.data, inner)
        between = inner.copy()
        outer, outer_value = random_view(rng, between, graph.constant(between))
        if outer_value.tensor.shape == inner.shape and (view := outer_value.through(inner_value)) is not None:
            np.testing.assert_array_equal(view.data, outer)
            composed += 1
    assert composed > 100
