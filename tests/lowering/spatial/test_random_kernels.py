import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
from tests.kernel_strategies import cases

pytestmark = pytest.mark.usefixtures("unchecked_values")


@settings(max_examples=10)
@given(cases(max_cores=8, extremes=False))
def test_random_kernels_match_jax_and_write_only_their_own_memory(case):
    kernel, inputs = case.kernel(), case.inputs()
    with kl.target("jax"):
        references = kernel(*inputs)
    with kl.options(checks={"overwrite": "error"}):
        results = kernel(*inputs)
    for step, result, reference in zip(case.steps, results, references, strict=True):
        result, reference = result.astype(np.float64), reference.astype(np.float64)
        if step.exact:
            assert_array_equal(result, reference, str(step))
        else:
            in_halves = step.name == "matmul" and step.choice % 3
            bound = (1e-2 if in_halves else 1e-4) * np.abs(reference[np.isfinite(reference)]).max(initial=0)
            assert_allclose(result, reference, rtol=0, atol=bound, err_msg=str(step))
