import linecache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal, refused, stored

X = normal(4, 8, 16)


@kl.jit
def centre(x):
    for block in range(nl.program_id(0), x.shape[0], nl.num_programs(0)):
        tile = nl.load(x[block])
        means = nl.ndarray((x.shape[1], 1), nl.float32, name=f"means{block}")
        nisa.tensor_reduce(means, nl.add, tile, axis=1)
        nisa.tensor_scalar(means, means, nl.multiply, 1 / x.shape[2])
        nl.store(x[block], nl.subtract(tile, means))


@pytest.mark.parametrize("target", ["trn3", "jax", "spatial", "pim"])
def test_each_instance_comes_with_its_last_values_its_core_and_its_line(target):
    x = X.copy()
    found = kl.capture(centre[2], x, names=["means", "tile", "means3"], target=target)
    assert_allclose(found["means"], X.mean(2, keepdims=True)[[0, 2, 1, 3]], atol=1e-6)
    assert_array_equal(found["tile"], X[[0, 2, 1, 3]])
    assert [each.core for each in found["tile"]] == [0, 0, 1, 1] and len(found["means3"]) == 1
    assert "tile = nl.load" in linecache.getline(found["tile"][0].file, found["tile"][0].line)
    assert_array_equal(x, X)


def test_functions_compiled_kernels_device_loops_and_narrow_types(capsys):
    @kl.jit
    def doubled(x):
        total = nl.load(x, dtype=nl.bfloat16)
        nl.fori_loop(0, 3, lambda i: nisa.tensor_tensor(total, total, total, nl.add))
        nl.device_print("shown once", total[:1, :1])
        return stored(total)

    x = X[0].astype(nl.bfloat16.numpy)
    compiled = kl.compile(doubled, x)
    first, second = kl.capture(lambda x: compiled(doubled(x)), x, names="total")["total"]
    assert first.dtype == x.dtype and capsys.readouterr().out.count("shown once") == 2
    assert_array_equal([first.astype("f"), second.astype("f")], [8 * x.astype("f"), 64 * x.astype("f")])


def test_an_unknown_name_and_a_function_without_kernels_are_refused():
    with refused("bad-option", "no tile named 'mean'", "did you mean 'means'"):
        kl.capture(centre, X, names=["mean"])
    with refused("unsupported", "launches no kernel"):
        kl.capture(np.tanh, X, names=["tile"])
