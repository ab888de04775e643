import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels import matmul
from tests.tiles import normal, refused, stored

X = np.full((1, 2), 257, np.float32)
ROUNDED = X.astype(ml_dtypes.bfloat16).astype(np.float32)


@kl.jit
def grid(x):
    return nl.num_programs(0), nl.program_ndim()


@kl.jit
def through_bfloat16(x):
    return stored(nl.copy(nl.copy(nl.load(x), dtype=nl.bfloat16), dtype=nl.float32))


def test_a_launch_without_brackets_follows_the_logical_core_variable_as_it_changes(monkeypatch):
    for value, expected in (("2", (2, 1)), ("1", (1, 0)), ("2", (2, 1)), ("", (1, 0))):
        monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", value)
        assert grid(X) == kl.simulate(grid.func)(X) == kl.compile(grid, X)(X) == expected
        assert len(kl.trace(grid, X).cores) == kl.profile(through_bfloat16, X).report.cores == expected[0]
        assert (grid[1](X), grid[2](X), kl.compile(grid, X, cores=1)(X)) == ((1, 0), (2, 1), (1, 0))


def test_the_checks_see_the_cores_of_the_variable(monkeypatch):
    def doubled_in_place(x):
        nl.store(x, nl.multiply(nl.load(x), 2.0))

    assert kl.check(doubled_in_place, X) == []
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert {finding.code for finding in kl.check(doubled_in_place, X)} == {"race"}


def test_two_cores_on_trn1_are_refused_by_the_variable_s_name(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    with kl.target("trn1"), refused("too-many-cores", "NEURON_LOGICAL_NC_CONFIG"):
        grid(X)
    assert "2 cores" in kl.profile(through_bfloat16, X, targets=["trn1", "trn2"])["trn1"].notes[0]


def test_precise_fp_is_obeyed_as_it_changes(monkeypatch, every_target):
    for value, expected in (("0", X), ("1", ROUNDED), ("false", X)):
        monkeypatch.setenv("NKI_PRECISE_FP", value)
        assert_array_equal(through_bfloat16(X), expected)
        assert_array_equal(through_bfloat16(kl.device_put(X)), expected)
        assert_array_equal(kl.compile(through_bfloat16, X)(X), expected)
        with kl.options(eager=True):
            assert_array_equal(through_bfloat16(X), expected)


def test_a_target_that_sets_precise_and_a_model_keep_their_rounding(monkeypatch):
    earlier = kl.compile(through_bfloat16, X)
    monkeypatch.setenv("NKI_PRECISE_FP", "0")
    assert_array_equal(earlier(X), ROUNDED)
    with kl.target(kl.target("trn2", precise=True), logical_cores=1):
        assert_array_equal(through_bfloat16(X), ROUNDED)
    with kl.target(kl.target("trn2"), logical_cores=1):
        assert_array_equal(through_bfloat16(X), X)
    assert_array_equal(kl.compile(lambda x: x.astype(ml_dtypes.bfloat16).astype(np.float32) + 1, X)(X), ROUNDED + 1)


@pytest.mark.parametrize("target", ["pim", "spatial"])
def test_precise_fp_is_refused_where_the_arithmetic_is_the_chip_s_own(monkeypatch, target):
    monkeypatch.setenv("NKI_PRECISE_FP", "0")
    with kl.target(target), refused("unsupported", "NKI_PRECISE_FP"):
        through_bfloat16(X)


def test_transposes_on_the_tensor_engine_reserve_a_psum_bank_from_trn2_on(monkeypatch):
    @kl.jit
    def in_last_bank(x):
        tile = nl.ndarray(x.shape, nl.float32, nl.psum, address=(0, 7 * 2048))
        nisa.tensor_copy(tile, nl.load(x))
        return stored(tile)

    assert_array_equal(in_last_bank(X), X)
    monkeypatch.setenv("NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE", "true")
    assert nl.tile_size.psum_num_banks == 7
    with refused("out-of-bounds", "psum"):
        in_last_bank(X)
    with kl.target("trn1"):
        assert nl.tile_size.psum_num_banks == 8
        assert_array_equal(in_last_bank(X), X)
    notes = kl.profile(kl.jit(lambda x: stored(nl.load_transpose2d(x))), X).notes
    assert "NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE" in notes[0]


def test_the_library_and_models_are_right_under_all_the_variables(monkeypatch):
    monkeypatch.setenv("NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE", "true")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    monkeypatch.setenv("NKI_PRECISE_FP", "0")
    a, b = normal(1024, 128), normal(128, 1024, seed=1)
    assert_allclose(matmul(a, b), a @ b, atol=1e-4)
    assert_allclose(kl.compile(lambda a: a @ b, a)(a), a @ b, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NEURON_LOGICAL_NC_CONFIG", "4"),
        ("NEURON_LOGICAL_NC_CONFIG", "two"),
        ("NKI_PRECISE_FP", "maybe"),
        ("NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE", "2"),
        ("NKI_SIMULATOR", "cpu"),
        ("NKI_COMPILER_FRONTEND", "parser"),
    ],
)
def test_a_bad_value_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with refused("bad-option", name, value):
        kl.jit(lambda x: None)(X)


def test_an_unknown_platform_is_refused_by_the_variable_s_name(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn9")
    with refused("bad-machine", "NEURON_PLATFORM_TARGET_OVERRIDE", "trn9"):
        grid(X)


def test_a_folder_for_artifacts_is_warned_of(monkeypatch, tmp_path):
    monkeypatch.setenv("NKI_ARTIFACTS_DIR", str(tmp_path))
    with pytest.warns(kl.KernelWarning, match="NKI_ARTIFACTS_DIR"):
        kl.jit(lambda x: None)(X)
