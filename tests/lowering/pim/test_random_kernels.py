import pytest
from hypothesis import given, settings

import kernellang as kl
from tests.kernel_strategies import Case, Step, cases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked_values")]


def check(case, channels):
    kernel, target = case.kernel(), kl.target("pim", channels=channels)
    case.check(kernel, target)
    compiled = kl.compile(kernel, *case.inputs(), target=target)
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
