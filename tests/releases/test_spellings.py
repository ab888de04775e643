import pickle
import threading

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
import stdlib_kernels
from kernellang import older
from kernellang.releases import RELEASES
from tests.checks.findings import codes, lines_of, only
from tests.tiles import refused, stored

X = np.arange(128 * 8, dtype=np.float32).reshape(128, 8) / 64


def with_tile(line, buffer=nl.shared_hbm):
    """A kernel that every release takes, around one line."""

    def kernel(x):
        tile, out = nl.ndarray(x.shape, x.dtype), nl.ndarray(x.shape, x.dtype, buffer=buffer)
        nisa.dma_copy(tile, x)
        line(tile)
        nisa.dma_copy(out, tile)
        return out

    return kernel


def old_loop(tile):
    for _ in nl.dynamic_range(2):
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)


def old_while(tile):
    register = nisa.register_alloc(0)
    while register:
        nisa.register_move(register, 0)


def scalar():
    cell = nl.ndarray((1, 1), nl.int32)
    nisa.memset(cell, 1)
    return nisa.scalar_load(cell)


# The first and last release of each, from the release notes.
LINES = {
    "nothing": (lambda t: None, "0.2", "0.8"),
    "a token": (lambda t: nisa.activation(t, nl.exp, t), "0.2", "0.8"),
    "its function": (lambda t: nl.exp(t), "0.3", "0.8"),
    "one that calls others": (lambda t: nl.softmax(t), "0.3", "0.8"),
    "one that calls a newer method": (lambda t: nl.expand_dims(t, 1), "0.3", "0.8"),
    "a property": (lambda t: nl.tile_size.sbuf_fmax, "0.4", "0.8"),
    "its older name": (lambda t: nl.tile_size.psum_fmax, "0.2", "0.8"),
    "an operator of trn3": (lambda t: nl.abs_max(t, t), "0.4", "0.8"),
    "a method": (lambda t: t.reshape_dim(1, (2, 4)), "0.5", "0.8"),
    "a name in a variable": (lambda t: getattr(nl, "fori" + "_loop")(0, 2, lambda i: None), "0.6", "0.8"),
    "a branch not taken": (lambda t: t.ndim > 2 and nl.log1p(t), "0.2", "0.8"),
    "a new keyword": (lambda t: nl.empty_like(t, transpose_axes=(1, 0)), "0.7", "0.8"),
    "a removed keyword": (lambda t: nisa.register_move(nisa.register_alloc(), imm=1), "0.2", "0.2"),
    "a grid": (lambda t: nl.tiles(t, tile_shape=(128, 4))[0, 1].data, "0.7", "0.8"),
    "a window": (lambda t: t[:, nl.ds(nisa.register_alloc(1), 2)], "0.7", "0.8"),
    "a column": (lambda t: nl.add(t, t[:, :1]), "0.7", "0.8"),
    "a removed keyword of a DMA": (lambda t: nisa.dma_copy(t, t, dst_rmw_op=nl.add), "0.2", "0.2"),
    "a scalar": (lambda t: scalar() + 1, "0.7", "0.8"),
    "a branch": (lambda t: nl.if_else(scalar(), lambda: None), "0.8", "0.8"),
    "a removed instruction": (lambda t: nisa.tensor_copy_dynamic_src(t, t), "0.2", "0.3"),
    "a written index": (lambda t: [nisa.register_move(i, 9) for i in nl.dynamic_range(2)], "0.2", "0.3"),
    "rsqrt of PSUM": (lambda t: nl.rsqrt(nl.transpose(t)), "0.3", "0.4"),
    "dynamic_range": (old_loop, "0.2", "0.6"),
    "while": (old_while, "0.2", "0.6"),
    "the library": (lambda t: stdlib_kernels.softmax(nl.shared_constant(X)), "0.2", "0.8"),
}


@pytest.mark.parametrize("name", LINES)
def test_the_releases_that_take_a_line(name):
    line, first, last = LINES[name]
    assert kl.nki_releases(with_tile(line), X).taking == [each for each in RELEASES if first <= each <= last]
    assert codes(with_tile(line), X) == []


@pytest.mark.parametrize(
    "line", [lambda t: nl.divide(t, t), lambda t: nl.power(t, 2.0), lambda t: nl.matmul(t[:8], t[:8])]
)
def test_no_release_compiles_what_only_the_simulator_runs(line):
    assert kl.nki_releases(with_tile(line), X).taking == []
    assert "nki-release" not in codes(with_tile(line), X)


def test_a_launch_stops_at_the_line_and_says_what_to_write():
    kernel = kl.jit(with_tile(old_loop))
    np.testing.assert_array_equal(kernel(X), X + 2)
    with kl.options(nki="0.7"), refused("nki-release", "NKI 0.7", "0.2 to 0.6", "fori_loop", at="nl.dynamic_range(2)"):
        kernel(X)
    with kl.options(nki="0.7", checks={"nki-release": "warn"}), pytest.warns(kl.KernelWarning, match="fori_loop"):
        kernel(X)


def test_removed_forms_still_compute():
    @kl.jit
    def kernel(x):
        roots, picked = nl.rsqrt(nl.transpose(nl.load(x))), nl.ndarray((8, 2), x.dtype)
        nisa.tensor_copy_dynamic_src(picked, roots[:, nl.ds(nisa.register_alloc(5), 2)])
        nisa.tensor_copy_dynamic_dst(roots[:, nl.ds(nisa.register_alloc(1), 2)], picked)
        return stored(roots)

    np.testing.assert_allclose(kernel(X + 1)[:, 1:3], (X[5:7].T + 1) ** -0.5, rtol=1e-6)


def test_a_private_result_is_refused_at_its_allocation_and_raises_no_alarm_by_default():
    kernel = with_tile(lambda t: nl.fori_loop(0, 1, lambda i: None), nl.hbm)
    assert codes(kernel, X) == []
    with kl.options(nki="0.8"):
        assert "buffer=buffer" in lines_of(only(kl.check(kernel, X), "nki-release"))[0]


def test_each_line_is_one_finding_however_long_the_trace(fold_everything):
    @kl.function
    def helper(tile):
        nl.log1p(tile)

    @kl.jit
    def kernel(x):
        for _ in range(20):
            helper(nl.load(x))
            with kl.options(checks={"nki-release": "off"}):
                nl.log1p(nl.load(x[:1]))
            nl.log1p(nl.load(x))

    with kl.options(nki="0.6"):
        assert [lines_of(each)[0] for each in kl.check(kernel[2], X)] == ["nl.log1p(tile)", "nl.log1p(nl.load(x))"]


def test_a_kernel_that_fits_no_release_is_warned_of_by_default():
    def both(tile):
        tile.permute((0, 1))
        nl.log1p(tile)
        old_loop(tile)

    finding = only(kl.check(with_tile(both), X), "nki-release")
    assert finding.severity == "warning"
    assert lines_of(finding)[:2] == ["for _ in nl.dynamic_range(2):", "nl.log1p(tile)"]
    with pytest.warns(kl.KernelWarning, match="no release of NKI"):
        np.testing.assert_array_equal(kl.jit(with_tile(both))(X), X + 2)


def test_a_silenced_line_clashes_with_nothing():
    quiet = kl.options(checks={"nki-release": "off"})(old_loop)
    assert codes(with_tile(lambda t: (quiet(t), nl.log1p(t))), X) == []
    assert codes(with_tile(lambda t: (quiet(t), nl.log1p(t), old_loop(t))), X) == ["nki-release"]


def test_the_parser_of_07_takes_the_old_loops_and_no_scalars(monkeypatch):
    kernel = kl.jit(with_tile(old_loop))
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    assert kl.nki_releases(with_tile(lambda t: scalar()), X).taking == ["0.8"]
    with kl.options(nki="0.7"):
        kernel(X)
        monkeypatch.delenv("NKI_COMPILER_FRONTEND")
        with refused("nki-release"):
            kernel(X)


def test_a_model_is_judged_by_the_users_kernels_alone():
    kernel = kl.jit(with_tile(old_loop))
    with kl.options(nki="0.2"):
        np.testing.assert_allclose(
            kl.compile(lambda x: np.exp(kernel(x)).sum(1), X, cores=1)(X), np.exp(X + 2).sum(1), 1e-5
        )
    with kl.options(nki="0.8"), refused("nki-release", at="nl.dynamic_range(2)"):
        kl.compile(lambda x: np.exp(kernel(x)), X)


def test_a_kernel_of_the_older_api_fits_only_that():
    @older.jit
    def kernel(x):
        out = older.language.ndarray(x.shape, x.dtype, buffer=older.language.hbm)
        older.language.store(out, sum([older.language.load(x) for _ in range(2)]))
        return out

    np.testing.assert_array_equal(kernel(X), 2 * X)
    assert [len(found) for found in kl.nki_releases(kernel, X).findings.values()] == [1] * len(RELEASES)
    with kl.options(nki="0.3"), refused("nki-release", "neuronxcc.nki", at="@older.jit"):
        kernel(X)


def test_the_fit_prints_its_reasons_and_raises_what_is_no_matter_of_release():
    text = str(kl.nki_releases(with_tile(old_loop), X))
    assert "NKI 0.2 to 0.6: taken\nNKI 0.7 to 0.8: refused\n" in text and "use nl.fori_loop" in text
    with refused("out-of-bounds"):
        kl.nki_releases(with_tile(lambda t: t[:, 9]), X)


@pytest.mark.parametrize("name", ["0.7", "0.7.0", "v0.7", "0.7.0b1", "0.7.0+2394.gabc", 0.7])
def test_a_release_has_several_names(name):
    with kl.options(nki=name), refused("nki-release", "NKI 0.7 "):
        kl.jit(with_tile(old_loop))(X)


@pytest.mark.parametrize("name", ["0.1", "0.9", "0.70", "2.33", "", "latest", 7, True])
def test_any_other_is_refused(name):
    with refused("bad-option", '"0.2" to "0.8"'):
        kl.options(nki=name)


def test_the_variable_reaches_every_thread(monkeypatch):
    monkeypatch.setenv("KERNELLANG_NKI", "0.8")
    found = []
    thread = threading.Thread(target=lambda: found.extend(codes(with_tile(old_loop), X)))
    thread.start()
    thread.join()
    assert found == ["nki-release"]


def test_a_dated_function_still_pickles():
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (nl.exp, nl.load, nl.fori_loop))
