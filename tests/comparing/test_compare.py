import functools
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels import gemv
from tests.tiles import normal, refused, stored

X = normal(2, 8, 16)


@kl.jit
def squares(x, fault=0.0):
    core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    tile = nl.square(nl.load(x[core]))
    if core:
        nisa.tensor_scalar(tile[:, 4:8], tile[:, 4:8], nl.add, fault)
    nisa.dma_copy(out[core], tile)
    return out


def test_a_right_kernel_passes_on_every_target():
    comparison = kl.compare(squares[2], X, reference=jnp.square, targets=["trn2", "trn3", "jax"])
    comparison.assert_ok()
    assert comparison and [row.target for row in comparison.rows] == ["trn2", "trn3", "jax"]
    assert "targets agree" not in str(comparison)


@pytest.mark.parametrize("target", ["trn3", "jax"])
def test_without_a_reference_two_different_targets_are_compared_and_the_table_says_so(target):
    comparison = kl.compare(squares[2], X, target=target, kwargs={"fault": 1.0})
    assert comparison.ok and "only that the targets agree" in str(comparison)
    assert [row.target for row in comparison.rows] == ["trn3"]


def test_a_mismatch_names_its_range_its_worst_element_and_who_wrote_it():
    comparison = kl.compare(functools.partial(squares[2], fault=0.5), X, reference=lambda x: x * x)
    wrong = comparison.rows[0].mismatch
    assert not comparison and (wrong.count, wrong.ranges, wrong.core) == (32, "[1:2, 0:8, 4:8]", 1)
    assert wrong.got == pytest.approx(X[wrong.index] ** 2 + 0.5)
    assert "nisa.dma_copy(out[core], tile)" in linecache.getline(wrong.file, wrong.line)
    with pytest.raises(AssertionError, match=r"32 of 256 elements are wrong, within \[1:2, 0:8, 4:8\]"):
        comparison.assert_ok()
    assert kl.compare(squares[2], X, 0.5, reference=lambda x: x * x, atol=0.6)


@pytest.mark.parametrize(
    ("got", "expected", "ok"),
    [
        (np.nan, 1, False),
        (1, np.nan, False),
        (np.nan, np.nan, True),
        (np.inf, np.inf, True),
        (1, np.inf, False),
        (np.inf, -np.inf, False),
    ],
)
def test_nan_and_infinity_match_only_their_like(got, expected, ok):
    x, wanted = np.float32([[got, 2]]), np.float32([[expected, 2]])
    assert kl.compare(lambda x: stored(nl.load(x)), x, reference=wanted, atol=1e9).ok is ok


def test_the_default_tolerance_follows_what_the_kernel_rounds_to():
    def through(dtype, scale=1.0):
        return lambda x: stored(nl.multiply(nl.load(x, dtype), scale, nl.float32))

    x = X[0]
    assert kl.compare(through(nl.bfloat16), x, reference=x)
    assert not kl.compare(through(nl.bfloat16, 1.1), x, reference=x)
    assert not kl.compare(through(nl.float32, 1.001), x, reference=x)
    eights = x.astype(nl.float8_e5m2.numpy)
    assert not kl.compare(through(None, 1.001), eights, reference=eights.astype(np.float32))


def test_small_values_and_values_beside_a_mask_are_held_to_their_own_scale():
    copy, x = (lambda x: stored(nl.load(x))), X[0]
    assert not kl.compare(copy, x * 1e-9, reference=x * 2e-9)
    assert not kl.compare(copy, np.where(x > 0, x, -1e30), reference=np.where(x > 0, 2 * x, -1e30))
    assert not kl.compare(copy, np.int32([[2**30]]), reference=np.int32([[2**30 + 1]]))


def double_in_place(x):
    nl.store(x, nl.multiply(nl.load(x), 2.0))


def test_changed_arguments_are_compared_and_the_callers_stay_as_they_were():
    x = X[0].copy()
    assert kl.compare(double_in_place, x, reference=lambda x: np.multiply(x, 2, out=x))
    assert kl.compare(double_in_place, x, reference=lambda x: 2 * x)
    assert not kl.compare(double_in_place, x, reference=lambda x: 3 * x)
    assert kl.compare(double_in_place, x)
    assert kl.compare(lambda x: double_in_place(x) or x, x, reference=lambda x: 2 * x)
    clobbers = kl.compare(lambda x: double_in_place(x) or stored(nl.load(x)), x, reference=lambda x: 2 * x)
    assert [(row.name, row.ok) for row in clobbers.rows] == [("result", True), ("argument x", False)]
    assert np.array_equal(x, X[0])


@pytest.mark.parametrize(
    ("kernel", "reference", "words"),
    [
        (squares[2], lambda x: x[0], "(8, 16) was expected"),
        (squares[2], lambda x: (x * x, x), "the reference gives it and the kernel does not"),
        (kl.jit(lambda x: None), lambda x: None, "nothing to compare"),
    ],
)
def test_results_that_cannot_be_paired_fail(kernel, reference, words):
    comparison = kl.compare(kernel, X, reference=reference)
    assert not comparison and words in str(comparison)


def test_targets_that_disagree_are_followed_to_the_first_instruction():
    def kernel(x):
        tile = nl.add(nl.load(x), 256.0)
        narrow = nl.copy(tile, nl.bfloat16)
        return stored(nl.subtract(narrow, 256.0, nl.float32))

    targets = [kl.target("trn3", precise=False), "jax"]
    comparison = kl.compare(kernel, X[0], reference=lambda x: x, targets=targets, rtol=1e-4)
    parting = comparison.first_divergence()
    assert [row.ok for row in comparison.rows] == [True, False]
    assert parting.name == "nl.copy" and "narrow = " in linecache.getline(parting.file, parting.line)
    assert "first part at nl.copy" in str(comparison)
    assert kl.compare(squares[2], X, 1.0, reference=jnp.square, targets=["trn3", "jax"]).first_divergence() is None


def test_a_function_that_launches_kernels_is_compared_whole():
    def twice(x):
        return squares[2](squares[2](x), 1.0)

    wrong = kl.compare(twice, X, reference=lambda x: x**4, targets=["jax"]).rows[0].mismatch
    assert (wrong.ranges, wrong.core) == ("[1:2, 0:8, 4:8]", 1) and kl.compare(twice, X)
    for function in (jnp.square, jax.jit(twice)):
        assert "against itself, run natively" in str(comparison := kl.compare(function, X)) and comparison


def test_an_added_mask_does_not_widen_the_tolerance():
    mask = np.triu(np.full(X[0].shape, -30000, np.float32))
    assert not kl.compare(lambda x: stored(nl.load(x)), X[0] / 2 + mask, reference=X[0] / 8 + mask)


def test_a_narrow_type_widens_the_tolerance_only_of_what_it_went_into():
    def kernel(x):
        return stored(nl.load(x, nl.float8_e5m2)), stored(nl.multiply(nl.load(x), 1.01))

    assert [row.ok for row in kl.compare(kernel, X[0], reference=(X[0], X[0])).rows] == [True, False]


def test_two_views_of_the_same_elements_stay_one_tensor():
    x, kernel = X[0].copy(), kl.jit(lambda first, second: double_in_place(first) or stored(nl.load(second)))
    assert kl.compare(kernel, x, x[:], reference=lambda first, second: np.multiply(first, 2, out=first))


@pytest.mark.parametrize("rtol", [np.nan, -1, "1e-3"])
def test_a_tolerance_that_is_no_number_is_refused(rtol):
    with refused("bad-option", "rtol is"):
        kl.compare(squares[2], X, rtol=rtol)


def test_a_target_that_rounds_the_operands_of_a_product_is_allowed_that():
    def gram(x):
        return stored(nl.matmul(nl.load(x), nl.load(x), transpose_x=True))

    comparison = kl.compare(
        gram,
        normal(64, 16, dtype=nl.bfloat16.numpy),
        reference=lambda x: x.T.astype("f") @ x.astype("f"),
        targets=["trn3", "spatial"],
    )
    assert comparison.ok and comparison.rows[1].max_error > 0.01


def test_under_tracers_the_spatial_target_warns_once_that_no_emulator_ran():
    with kl.target("spatial"):
        with pytest.warns(kl.KernelWarning, match="emulator of spatial does not run"):
            jax.jit(squares[2])(X)
        np.testing.assert_array_equal(jax.vmap(squares[2])(X[None])[0], X * X)


def test_rounding_before_a_squashing_function_is_no_mismatch_on_pim():
    w, x = normal(256, 256), normal(256, seed=1)
    assert kl.compare(gemv, w, x, None, "tanh", reference=np.tanh(w @ x), target="pim")
    assert not kl.compare(gemv, w, x, None, "tanh", reference=np.tanh(w[:, 1:] @ x[1:]), target="pim")


def test_a_result_in_place_of_the_kernel_is_explained():
    with refused("unsupported", "is given a result", "pass the kernel and its arguments"):
        kl.compare(squares[2](X), np.square(X))


def test_a_target_with_too_few_cores_gets_advice_that_fits():
    with refused("too-many-cores", "targets other than trn1"):
        kl.compare(squares[2], X, targets=["trn1", "trn3"])


def test_a_compiled_kernel_is_titled_with_its_cores():
    assert kl.compare(kl.compile(squares[2], X), X).title.startswith("squares[2] against")


def test_both_keywords_for_targets_are_refused():
    with refused("bad-option", "both target= and targets="):
        kl.compare(squares[2], X, target="pim", targets=["trn3"])


def test_a_row_names_the_target_that_ran():
    compiled = kl.compile(squares[2], X, target="trn2")
    model = kl.compile(lambda x: x * x, X, target="trn2")

    def elsewhere(x):
        with kl.target("trn2"):
            return squares[2](x)

    for function in (lambda x: compiled(x), lambda x: model(x), elsewhere):
        assert [row.target for row in kl.compare(function, X, reference=np.square).rows] == ["trn2"]
        with refused("bad-option", "is for pim", "runs everything on trn2"):
            kl.compare(function, X, reference=np.square, targets=["pim"])
        with refused("bad-option", "no second target"):
            kl.compare(function, X)
    both = kl.compare(lambda x: squares[2](elsewhere(x)), X, reference=lambda x: x**4, target="jax")
    assert both and both.rows[0].target == "trn2+jax"


@pytest.mark.parametrize("convert", [np.float32, float, int, bool, jnp.asarray])
def test_scalars_are_compared(convert):
    def with_loss(x):
        return {"y": (y := squares[2](x)), "loss": convert(y.max() > 1)}

    assert kl.compare(with_loss, X, reference=lambda x: {"y": x * x, "loss": convert(1)})
    wrong = kl.compare(with_loss, X, reference=lambda x: {"y": x * x, "loss": convert(0)})
    assert [row.ok for row in wrong.rows] == [True, False]
    assert "the kernel gives it" in str(kl.compare(with_loss, X, reference=lambda x: {"y": x * x}))


def test_a_scalar_matches_a_tensor_of_one_element_and_a_kernels_constants_need_no_reference():
    kernel = kl.jit(lambda x: (stored(nl.sum(nl.load(x), axis=1)), 128))
    assert kl.compare(kernel, X[0, :1], reference=lambda x: float(x.sum()))
    assert not kl.compare(kernel, X[0, :1], reference=lambda x: float(x.max()))
    assert not kl.compare(kernel, X[0, :1], reference=lambda x: (x.sum(), 64))


def test_the_imaginary_part_counts():
    assert not kl.compare(lambda x: squares[2](x) + 1j, X, reference=lambda x: x * x + 2j)


def test_a_result_of_nothing_but_nan_is_not_ok():
    comparison = kl.compare(squares[2], X * np.nan, reference=np.sqrt)
    assert not comparison and "nothing but NaN" in str(comparison)
    assert not kl.compare(squares[2], X * np.nan)


def test_given_tolerances_keep_their_meaning():
    copy, x = (lambda x: stored(nl.load(x))), X[0]
    assert kl.compare(copy, x, reference=x * 1.009, rtol=0.01, atol=0)
    assert not kl.compare(copy, x, reference=x * 1.011, rtol=0.01, atol=0)
    assert not kl.compare(copy, x, reference=x * 1.03, rtol=0.01)
    assert not kl.compare(copy, x, reference=np.nextafter(x, 9), rtol=0)
    assert kl.compare(copy, x, reference=x + 0.1, atol=0.11) and not kl.compare(copy, x, reference=x + 0.1, atol=0.09)
    assert "rtol" in str(kl.compare(copy, x, reference=x, rtol=0.5)) and "rtol" not in str(kl.compare(copy, x))
