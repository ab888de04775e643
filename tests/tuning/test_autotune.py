import functools

import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal

X = normal(128, 3072)


@kl.jit
def row_sums(x, width, gain=1.0):
    """Right only where the width divides the row."""
    assert width != 96, "not this one"
    out, total = nl.ndarray((128, 1), x.dtype, buffer=nl.shared_hbm), nl.zeros((128, 1), nl.float32)
    for start in range(0, max(x.shape[1] - width, 0) + 1, width):
        nisa.tensor_tensor(total, total, nl.sum(nl.load(x[:, start : start + width]), 1, keepdims=True), nl.add)
    if nl.program_id(0) == 0:
        nl.store(out, nl.multiply(total, gain))
    return out


def reference(x):
    return x.sum(1, keepdims=True)


def test_the_winner_is_the_fastest_and_is_ready_to_launch():
    widths = [16, 128, 1024]
    tuned = kl.autotune(row_sums, {"width": widths}, X)
    times = [kl.profile(row_sums, X, width).seconds for width in widths]
    assert tuned.best == {"width": widths[np.argmin(times)]}
    assert tuned.seconds == min(times) == kl.profile(tuned, X).seconds
    for result in (tuned(X), tuned[2](X), kl.compile(tuned, X)(X), jax.jit(tuned)(X), tuned(X, width=16)):
        np.testing.assert_allclose(result, reference(X), atol=1e-3)


@pytest.mark.parametrize("given", [None, reference])
def test_candidates_that_fail_a_check_or_give_wrong_values_are_dropped(given):
    tuned = kl.autotune(row_sums, {"width": [2048, 16, 96, 4096, 32, 64]}, X, reference=given)
    problems = {trial.values["width"]: trial.problem for trial in tuned.trials}
    assert tuned.best == {"width": 64}
    assert problems[2048].startswith("wrong values")
    assert problems[4096].startswith("error[out-of-bounds]")
    assert problems[96].startswith("AssertionError: not this one")
    assert "chosen" in str(tuned)


def test_shapes_will_do_and_other_constants_are_kept():
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    tuned = kl.autotune(functools.partial(row_sums[2], gain=3.0), {"width": np.array([64, 512])}, shape, target="trn2")
    assert tuned.grid == 2
    np.testing.assert_allclose(tuned(X), 3 * reference(X), atol=1e-3)


@pytest.mark.parametrize(
    ("space", "keywords", "said"),
    [
        ({"width": [4096, 8192]}, {}, "none of the 2 candidates works"),
        ({"width": [2048, 2000]}, {"reference": reference}, "none of the 2 candidates works.*wrong values"),
        ({"width": [2048, 64]}, {}, "give different values"),
        ({"wide": [64]}, {}, "do not fit the kernel"),
        ({"width": 64}, {}, "not a list"),
        ({"width": []}, {}, "no candidates"),
        ({"width": range(10**12)}, {}, "more than 100,000"),
        ({"width": [64]}, {"target": "jax"}, "no timing model"),
    ],
)
def test_a_search_that_cannot_succeed_says_why(space, keywords, said):
    with pytest.raises(kl.KernelError, match=said):
        kl.autotune(row_sums, space, X, **keywords)
