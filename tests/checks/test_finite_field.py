"""The arithmetic of fingerprints against Python's integers, and the small differences that it has to show."""

import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
from kernellang.checks.races import finite_field
from kernellang.checks.races.finite_field import MODULUS
from tests.checks.findings import codes

VALUES = np.random.default_rng(0).integers(0, MODULUS, (128, 128))
VALUES[:2, :4] = [0, 1, MODULUS - 1, MODULUS // 2]
EXACT = VALUES.astype(object)


def test_sums_and_products_are_those_of_integers():
    assert (finite_field.add(VALUES, VALUES.T) == (EXACT + EXACT.T) % MODULUS).all()
    assert (finite_field.multiply(VALUES, VALUES.T) == EXACT * EXACT.T % MODULUS).all()
    assert (finite_field.fold("add", VALUES, (1,))[:, 0] == EXACT.sum(1) % MODULUS).all()
    assert (finite_field.product(VALUES[:8], VALUES[:, :8]) == EXACT[:8] @ EXACT[:, :8] % MODULUS).all()


def test_a_maximum_does_not_depend_on_its_tiling():
    halves = [finite_field.fold("maximum", half, (1,)) for half in np.split(VALUES, 2, 1)]
    assert (
        finite_field.apply("maximum", [finite_field.apply("maximum", halves), finite_field.number(-np.inf)])
        == finite_field.fold("maximum", VALUES, (1,))
    ).all()


def through(dtype):
    return lambda x: nl.copy(nl.copy(x, dtype=dtype), dtype=x.dtype)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        *(("float32", through(dtype)) for dtype in (nl.bfloat16, nl.float16, nl.tfloat32, nl.float8_e5m2, nl.int32)),
        ("float32", lambda x: nl.subtract(nl.add(x, 2.0**23), 2.0**23)),
        ("float32", lambda x: nl.multiply(x, 1 + 2.0**-23)),
        ("float32", nl.negative),
        ("float16", through(nl.bfloat16)),
        ("float16", lambda x: nl.add(x, 1.0)),
        ("int32", through(nl.float32)),
        ("int32", lambda x: nl.multiply(x, 1)),
        ("int32", through(nl.int16)),
        ("int8", lambda x: nl.add(x, 1)),
    ],
)
def test_one_element_that_differs_a_little_is_a_race_wherever_it_lies(dtype, change):
    def kernel(x, place):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
        if nl.program_id(0):
            tile[:, place : place + 1] = change(tile[:, place : place + 1])
        nl.store(out, tile)
        return out

    assert all(codes(kl.jit(kernel)[2], np.ones((1, 24), dtype), place) == ["race"] for place in range(24))
