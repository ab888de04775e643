import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
from tests.kernel_strategies import Case, Step, cases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked_values")]


def check(case, channels):
    kernel, inputs = case.kernel(), case.inputs()
    with kl.target("jax"):
        references = kernel(*inputs)
    compiled = kl.compile(kernel, *inputs, target=kl.target("pim", channels=channels))
    for step, result, reference in zip(case.steps, compiled(*inputs), references, strict=True):
        result, reference = np.asarray(result).astype(np.float64), reference.astype(np.float64)
        if step.exact:
            assert_array_equal(result, reference, str(step))
        else:
            largest = np.abs(np.nan_to_num(reference)).max()
            bound = (2**-6 if step.name == "matmul" else 1e-4) * largest
            assert_allclose(result, reference, rtol=0, atol=bound, err_msg=str(step))
    assert all(record.where == "device" for record in compiled.placement if record.op == "nisa.nc_matmul")


@settings(max_examples=4)
@given(cases(max_cores=5))
def test_random_kernels_match_jax(case):
    check(case, channels=5)


@pytest.mark.parametrize(("channels", "cores"), [(1, 1), (5, 3), (64, 7)])
def test_their_matmuls_run_in_the_banks(channels, cores):
    float32 = kl.language.float32
    steps = tuple(Step("matmul", float32, view, 0, 1, choice) for choice, view in enumerate(["whole", "reversed"]))
    check(Case(cores, 75, 16, 12, (float32, float32), steps, seed=0, extremes=False), channels)
