import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.language as nl
from kernellang.compiler import AddressRotation, Allocation, CompileConfig, OptLevel, SpecializationConfig
from tests.tiles import normal, refused, stored

X = normal(4, 8)
PLAIN, TUNED = CompileConfig(), CompileConfig(address_rotation=AddressRotation.DISABLE, non_ssa_legalization=True)


def double(x, factor=2.0):
    return stored(nl.multiply(nl.load(x), factor))


@pytest.mark.parametrize(
    "keywords",
    [
        {"compile_config": TUNED, "specialization_config": SpecializationConfig()},
        {"compile_config": CompileConfig(allocation=Allocation.LINEAR, scheduling=True, opt_level=OptLevel.O2)},
        {"enable_cache": True, "mode": "trace"},
    ],
)
def test_no_keyword_changes_a_result_or_a_time(keywords):
    kernel = kl.jit(**keywords)(double)
    assert_array_equal(kernel(X), 2 * X)
    assert kl.profile(kernel[1], X).seconds == kl.profile(kl.jit(double), X).seconds
    assert kernel.__name__ == "double"


def test_a_configured_kernel_is_traced_again_when_a_variable_changes():
    factor = 2.0
    kernel = kl.jit(compile_config=TUNED)(lambda x: double(x, factor))
    assert_array_equal(kernel(X), 2 * X)
    factor = 3.0
    assert_array_equal(kernel(X), 3 * X)


@pytest.mark.parametrize(
    ("kind", "make", "words"),
    [
        (TypeError, lambda: CompileConfig(address_rotation=False), "AddressRotation.AUTO"),
        (TypeError, lambda: SpecializationConfig(allow_nested_config_override="yes"), "True, False"),
        (ValueError, lambda: CompileConfig(scheduling=True), "Allocation.LINEAR"),
        (TypeError, lambda: kl.jit(compile_config={"barrier_check": True}), "pass a CompileConfig"),
    ],
)
def test_a_wrong_config_is_refused_at_its_line(kind, make, words):
    with refused("bad-launch", words, at="lambda"):
        make()
    with pytest.raises(kind):
        make()


def outer_of(inner_config, **keywords):
    inner = kl.jit(compile_config=inner_config)(double)
    return kl.jit(**keywords)(lambda x: inner(x))[2]


@pytest.mark.parametrize("inner", [TUNED, None])
def test_a_nested_kernel_may_have_the_same_config_or_none(inner):
    assert [each.code for each in kl.check(outer_of(inner, compile_config=TUNED), X) if each.code != "race"] == []


@pytest.mark.parametrize("keywords", [{}, {"compile_config": PLAIN}])
def test_a_nested_kernel_with_another_config_is_refused(keywords):
    with refused("bad-launch", "differs in address_rotation, non_ssa_legalization", at="inner(x)"):
        outer_of(TUNED, **keywords)(X)


def test_the_override_makes_another_config_a_warning():
    kernel = outer_of(TUNED, specialization_config=SpecializationConfig(allow_nested_config_override=True))
    with pytest.warns(kl.KernelWarning, match="double is inlined"):
        assert_array_equal(kernel(X), 2 * X)


def test_the_methods_that_came_before_the_config_keep_the_kernel():
    kernel = kl.jit(double).disable_address_rotation().enable_core_barrier_checker()
    assert isinstance(kernel, kl.Kernel)
    assert_array_equal(kernel(X), 2 * X)


def test_execute_runs_a_kernel_or_a_plain_function():
    assert_array_equal([kl.execute(double, X), kl.execute(kl.jit(double), X, factor=3.0)], np.stack([2 * X, 3 * X]))
