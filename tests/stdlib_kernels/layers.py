"""Runs a kernel of a neural network behind random views, and holds it against its JAX reference."""

import os

import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels
from stdlib_kernels import reference
from tests.stdlib_kernels.layouts import FLOATS, launch, pick, values

# Against the largest result. The spatial chip's products keep 18 or 9 bits, and a PIM's are bfloat16.
_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_OF_PRODUCTS = {"spatial": (1e-4, 2e-2), "pim": (2e-2, 2e-2)}
_SLOW_MACHINES = (("jax", 3), ("pim", 2), ("spatial", 8))
_WITH_EPILOGUE = (
    "softmax",
    "layer_norm",
    "rms_norm",
    "batch_norm",
    "conv",
    "conv_transpose",
    "max_pool",
    "average_pool",
)


def cases(quick, *slow):
    """Seeds on random trn targets, with sizes beyond a tile, and a small case on each `slow` target.

    KERNELLANG_SEEDS multiplies their number, and then takes in every target.
    """
    times = int(os.environ.get("KERNELLANG_SEEDS", "1"))
    machines = [machine for machine in _SLOW_MACHINES * times if times > 1 or machine[0] in slow]
    listed = [*((seed, None) for seed in range(quick * times)), *enumerate(machines, 100)]
    return pytest.mark.parametrize(("seed", "machine"), listed, ids=str)


def maybe(random, value):
    return value if random.random() < 0.6 else None


def check(random, name, *args, machine=None, **kwargs):
    """Half of the launches write to `out`, and some of those that can take one get an epilogue."""
    expected = jax.tree.map(np.asarray, _evaluate(getattr(reference, name), args, kwargs))
    narrow = [np.dtype(x.dtype).name for x in jax.tree.leaves((expected, args)) if getattr(x, "dtype", 0) in FLOATS]
    tolerance = max((_TOLERANCES[dtype] for dtype in (*narrow, kwargs.get("operand_dtype")) if dtype), default=0)
    if machine and machine[0] in _OF_PRODUCTS and tolerance:
        tolerance = max(tolerance, _OF_PRODUCTS[machine[0]][tolerance > _TOLERANCES["float32"]])
    out = jax.tree.map(np.zeros_like, expected) if random.random() < 0.5 else None
    if name in _WITH_EPILOGUE and tolerance and random.random() < 0.4:
        extra = values(random, [pick(random, (1, size, size)) for size in expected.shape])
        kwargs |= {"epilogue": lambda tile, other: nl.multiply(tile, nl.sigmoid(other)), "extras": (extra,)}
        expected = (expected / (1 + np.exp(-extra))).astype(expected.dtype)
    actual = launch(random, getattr(stdlib_kernels, name), *args, out=out, machine=machine, **kwargs)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


def _evaluate(function, args, kwargs):
    """As one XLA program, which compiles faster than its operations one by one."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def of_arrays(arrays):
        args, kwargs = tree.unflatten([arrays.get(place, leaf) for place, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    return jax.jit(of_arrays)({place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)})


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_refused(text, kernel, *args, **kwargs):
    with pytest.raises(kl.KernelError, match=text) as caught:
        kl.trace(kernel, *args, kwargs=kwargs)
    assert caught.value.code == "bad-argument"


def assert_legal(kernel, *args, **kwargs):
    """No finding, not even a spill, on the chip with the least memory and the strictest rules."""
    assert kl.check(kernel, *args, kwargs=kwargs, target="trn1") == []
