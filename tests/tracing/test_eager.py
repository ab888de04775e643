import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import refused, stored

X = np.float32([[1, 2], [3, 4]])


@kl.jit
def swap(x, look):
    core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    tile = nl.multiply(nl.load(x[core : core + 1]), 10.0)
    look(core, tile)
    nisa.sendrecv(tile, tile, 1 - core, 1 - core, 0)
    look(core, tile)
    nl.store(out[core : core + 1], tile)
    nisa.core_barrier(out, (0, 1))
    look(core, out)
    return out


def test_each_core_sees_real_values_across_exchanges_and_barriers(every_target):
    seen = {0: [], 1: []}
    with kl.options(eager=True):
        result = swap[2](X, lambda core, tensor: seen[core].append(np.asarray(tensor).tolist()))
    assert_array_equal(result, 10 * X[::-1])
    assert seen == {0: [[[10, 20]], [[30, 40]], result.tolist()], 1: [[[30, 40]], [[10, 20]], result.tolist()]}


def test_print_shows_values_only_in_eager_mode_and_then_on_every_launch(capsys):
    kernel = kl.jit(lambda x: print(nl.load(x).view(nl.bfloat16)[:, 1::2]))
    kernel(X)
    assert "bfloat16[2, 2] in sbuf>" in capsys.readouterr().out
    with kl.options(eager=True):
        for x in (X, X + 1):
            kernel(x)
            assert capsys.readouterr().out.endswith(f"=\n{x}\n")


def test_a_breakpoint_stops_in_the_kernels_own_frame_on_both_cores(monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(np.asarray(sys._getframe(1).f_locals["tile"])))

    @kl.jit
    def kernel(x):
        tile = nl.add(nl.load(x), nl.program_id(0))  # noqa: F841
        breakpoint()

    with kl.options(eager=True):
        kernel[2](X)
    assert_array_equal(stops, [X, X + 1])


def test_a_tile_can_be_viewed_as_another_type_after_it_was_looked_at():
    def kernel(x):
        tile = nl.load(x, nl.float16)
        return np.asarray(tile).tolist(), np.asarray(tile.view(nl.uint16)).tolist()

    with kl.options(eager=True):
        assert kl.jit(kernel)(X) == (X.tolist(), X.astype(np.float16).view(np.uint16).tolist())


def test_device_print_prints_once(capsys):
    with kl.options(eager=True):
        kl.jit(lambda x: (nl.device_print("once", x), repr(x)))(X)
    assert capsys.readouterr().out.count("once") == 1


def test_an_exception_on_the_second_core_reaches_the_caller():
    def look(core, tensor):
        repr(tensor)
        assert core == 0, "second core"

    with kl.options(eager=True), pytest.raises(AssertionError, match="second core"):
        swap[2](X, look)


def test_eager_mode_is_refused_under_tracers():
    with kl.options(eager=True), pytest.raises(kl.KernelError, match="tracers have none"):
        jax.jit(kl.jit(lambda x: stored(nl.load(x))))(X)


def test_a_tile_in_an_if_is_an_error_in_eager_mode_too():
    with kl.options(eager=True), refused("traced-value"):
        kl.jit(lambda x: 1 if nl.load(x)[0, 0] else 0)(X)
