"""`kl.options(checks=...)` inside a kernel."""

import contextlib
import inspect
import warnings
from pathlib import Path

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import refused

X = np.arange(128 * 8, dtype=np.float32).reshape(128, 8) / 64
SAMPLE = Path(__file__).parents[1] / "binary" / "binaries" / "ir3-map4-spatial.klb"
MACHINES = ["trn3", "jax", "spatial", "pim"]


def block(code, level="off"):
    return contextlib.nullcontext() if level is None else kl.options(checks={code: level})


def result(*shape):
    return nl.ndarray(shape, nl.float32, buffer=nl.shared_hbm)


def half_written(x):
    tile = nl.ndarray(x.shape, x.dtype)
    nisa.dma_copy(tile[:, :4], x[:, :4])
    return tile


def give(tile):
    out = result(*tile.shape)
    nl.store(out, tile)
    return out


def found(kernel, *args):
    """Each finding's code and severity, and the comment on its line."""
    lines = inspect.getsource(inspect.getmodule(found)).splitlines()
    return [(each.code, each.severity, lines[each.line - 1].partition("# ")[2]) for each in kl.check(kernel, *args)]


@pytest.mark.parametrize("target", MACHINES)
def test_a_silenced_read_runs_and_is_traced_once(target):
    traces = []

    @kl.jit
    def padded(x):
        traces.append(1)
        tile = half_written(x)
        with kl.options(checks={"uninitialized-read": "off"}):
            return give(tile)

    with kl.target(target):
        for _ in range(2):
            np.testing.assert_array_equal(padded(X)[:, :4], X[:, :4])
    assert len(traces) == 1


def test_a_silenced_read_hides_no_other_in_the_same_elements():
    def kernel(x):
        first, second = half_written(x), half_written(x)
        with block("uninitialized-read"):
            first = nl.exp(first)
        return give(nl.add(first, second))  # reported

    assert found(kernel, X) == [("uninitialized-read", "error", "reported")]


@pytest.mark.parametrize("wrap", [lambda helper: helper, kl.function])
@pytest.mark.parametrize("levels", [("off", None), (None, "off"), ("off", "off", "warn", "off")])
def test_one_line_is_judged_by_the_block_of_each_pass(wrap, levels):
    @wrap
    def helper(out, x):
        nl.store(out, half_written(x))  # reads
        nl.divide(nl.load(x), 2.0)  # divides

    def kernel(x):
        out = result(8 * len(levels), *x.shape)
        for number, level in enumerate(level for level in levels for _ in range(8)):
            with block("uninitialized-read", level), block("unsupported", level):
                helper(out[number], x)
        return out

    severity = "warning" if "warn" in levels else "error"
    assert found(kernel, X) == [("unsupported", "warning", "divides"), ("uninitialized-read", severity, "reads")]


def test_a_block_in_a_function_keeps_the_callers_of_each_call():
    @kl.function
    def helper(out, tile):
        with block("uninitialized-read", "warn"):
            nl.store(out, tile)

    def kernel(x):
        out = result(2, *x.shape)
        helper(out[0], nl.load(x))
        helper(out[1], half_written(x))
        return out

    (finding,) = kl.check(kernel, X)
    assert finding.severity == "warning"
    assert "helper(out[1]" in str(finding)
    assert "helper(out[0]" not in str(finding)


@pytest.mark.parametrize("order", [1, -1])
def test_it_decorates_a_helper(order):
    helper = give
    for decorator in [kl.function, block("uninitialized-read")][::order]:
        helper = decorator(helper)
    assert found(lambda x: helper(half_written(x)), X) == []
    assert len(found(lambda x: (helper(half_written(x)), give(half_written(x))), X)) == 1


def test_the_innermost_block_decides_and_a_block_ends_with_an_exception():
    def kernel(x):
        with block("unsupported"):
            with contextlib.suppress(ZeroDivisionError), block("unsupported", "error"):
                nl.divide(nl.load(x), 2.0)  # inner
                raise ZeroDivisionError
            nl.divide(nl.load(x), 2.0)
        nl.divide(nl.load(x), 2.0)  # after

    assert found(kernel, X) == [("unsupported", "error", "inner"), ("unsupported", "warning", "after")]


def test_a_block_turns_on_what_the_launch_turned_off():
    def kernel(x):
        first, second = nl.exp(half_written(x)), half_written(x)
        with block("uninitialized-read", "warn"):
            second = nl.exp(second)  # on
        return give(nl.add(first, second))

    with kl.options(checks={"uninitialized-read": "off", "unwritten-output": "off"}):
        assert found(kernel, X) == [("uninitialized-read", "warning", "on")]


def test_an_unwritten_result_is_silenced_at_its_allocation():
    def kernel(x):
        with block("unwritten-output"):
            first = result(4, 4)
        return first, result(4, 4)

    assert [finding.code for finding in kl.check(kernel, X)] == ["unwritten-output"]


@pytest.mark.parametrize("side", [0, 1])
def test_either_access_silences_a_race(side):
    def kernel(x):
        out, core = result(*x.shape), nl.program_id(0)
        with block("race", "off" if core == side else None):
            nl.store(out, nl.full(x.shape, float(core), x.dtype))
        return out

    assert found(kl.jit(kernel)[2], X) == []


@pytest.mark.parametrize("level", ["off", "warn"])
def test_a_silenced_race_hides_no_other_on_its_tensor(level):
    @kl.jit
    def kernel(x):
        out, tile = result(6, *x.shape), nl.full(x.shape, float(nl.program_id(0)), x.dtype)
        for number in range(6):
            with block("race", level if number != 4 else None):
                nl.store(out[number], tile)
        return out

    (error,) = (finding for finding in kl.check(kernel[2], X) if finding.severity == "error")
    assert "[4" in error.message


def test_a_silenced_peak_hides_no_lower_one():
    def kernel(x):
        with block("capacity"):
            nl.zeros((128, 65000), nl.float32)
            for tile in [nl.zeros((128, 1 << 14), nl.float32) for _ in range(8)]:
                nl.exp(tile[:, :1])
        for tile in [nl.zeros((128, 1 << 14), nl.float32) for _ in range(5)]:
            nl.exp(tile[:, :1])  # reported

    assert found(kernel, X) == [("capacity", "warning", "reported")]


@kl.jit
def gathers(x, rows):
    out = nl.ndarray((3, 4, 8), x.dtype, buffer=nl.shared_hbm)
    for number, level in enumerate(("off", "warn", None)):
        tile = nl.zeros((4, 8), x.dtype)
        with block("out-of-bounds", level):
            nisa.dma_copy(tile, x.vector_select(0, nl.load(rows[number])))
        nl.store(out[number], tile)
    return out


def rows_with_a_fault_in(number):
    rows = np.arange(12, dtype=np.int32).reshape(3, 4, 1)
    rows[number, 1] = 500
    return rows


@pytest.mark.parametrize("target", [*MACHINES, "a released sample"])
def test_blocks_hold_in_the_runs_of_a_saved_binary(target, tmp_path):
    if target in MACHINES:
        kl.compile(gathers, X, rows_with_a_fault_in(0), target=target).save(tmp_path / "gathers")
    loaded = kl.load(tmp_path / "gathers" if target in MACHINES else SAMPLE)
    np.testing.assert_array_equal(loaded(X, rows_with_a_fault_in(0))[1:], X[4:12].reshape(2, 4, 8))
    with pytest.warns(kl.KernelWarning, match="index 500"):
        loaded(X, rows_with_a_fault_in(1))
    with refused("out-of-bounds", "index 500"):
        loaded(X, rows_with_a_fault_in(2))


@pytest.mark.parametrize("target", MACHINES)
def test_a_block_watches_for_nan(target):
    @kl.jit
    def kernel(x, y):
        first = nl.multiply(nl.load(x), 1e38)
        with kl.options(nan=True):
            second = nl.multiply(nl.load(y), 1e38)
        return give(first), give(second)

    with kl.target(target):
        assert np.isinf(kernel(X, X * 0)[0]).any()
        with refused("nan", "makes inf", at="second = "):
            kernel(X, X)


def test_a_block_silences_a_value_out_of_its_domain(every_target):
    @kl.jit
    def kernel(x, y):
        first, second = nl.load(x), nl.load(y)
        with block("out-of-domain"):
            nisa.activation(first, nl.sin, first)
        nisa.activation(second, nl.sin, second)
        return give(nl.add(first, second))

    np.testing.assert_allclose(kernel(X, X * 0), np.sin(X), atol=1e-5)
    with refused("out-of-domain", at="nisa.activation(second"):
        kernel(X, X)


def test_blocks_hold_in_a_model_and_in_eager_mode():
    @kl.jit
    def padded(x):
        with block("unwritten-output"):
            out = result(128, 16)
        with block("uninitialized-read"):
            nl.store(out[:, :8], half_written(x))
        return out

    np.testing.assert_array_equal(kl.compile(lambda x: padded(x + 1)[:, :4] * 2, X)(X), (X[:, :4] + 1) * 2)
    with kl.options(eager=True), warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(padded(X)[:, :4], X[:, :4])


@pytest.mark.parametrize(
    "setting",
    [{"zero_tiles": True}, {"eager": True}, {"max_trips": 5}, {"nki": "0.7"}, {"checks": {"relayout": "warn"}}],
)
def test_what_holds_for_a_whole_launch_cannot_change_inside_it(setting):
    @kl.jit
    def kernel(x):
        with kl.options(**setting):
            return give(nl.load(x))

    with refused("bad-option", "whole launch", at="with kl.options(**setting)"):
        kernel(X)
