"""Throttling, activation tables and descriptor modes. Expected times are AWS's figures for trn2, in nanoseconds."""

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from backends.neuron.engines import GPSIMD
from tests.lowering.neuron.timelines import shaped, spans, timeline
from tests.tiles import stored

MATMUL = 512 / 2.4


def multiply(rows, count, ready):
    total = nl.ndarray((128, 512), nl.float32, nl.psum)
    for _ in range(count):
        nisa.nc_matmul(total, ready[:rows, :128], ready[:rows, :512])
    return total


def after_a_pause(rows):
    nisa.memset(ready := nl.ndarray((128, 32768), nl.bfloat16), 1.0)
    multiply(rows, 100, ready)


@pytest.mark.parametrize(("rows", "last"), [(128, MATMUL), (64, 2 * MATMUL)])
def test_the_tensor_engine_starts_at_half_rate_after_a_pause_and_only_deep_matmuls_release_it(rows, last):
    lengths = np.diff(spans(timeline(after_a_pause, rows, target="trn2"), "nisa.nc_matmul"))[:, 0]
    assert lengths[:7] == pytest.approx(2 * MATMUL) and lengths[20:] == pytest.approx(last)


def test_trn1_is_not_throttled():
    assert np.diff(spans(timeline(after_a_pause, 64), "nisa.nc_matmul")) == pytest.approx(512 / 2.8)


def test_a_profile_says_that_throttling_costs_time():
    kernel = kl.jit(lambda x, rows: stored(multiply(rows, 2000, nl.load(x))))
    shallow, deep = (kl.profile(kernel, shaped(128, 512, dtype=nl.bfloat16), rows, target="trn2") for rows in (8, 128))
    assert "Throttling" in shallow.notes[0] and not deep.notes


def alternate(x, functions):
    tile = nl.load(x)
    for function in functions * 10:
        nisa.activation(tile, function, tile)
    return stored(tile)


@pytest.mark.parametrize(
    ("functions", "loads"),
    [
        ((nl.exp, nl.log), 0),
        ((nl.tanh, nl.sigmoid, nl.relu), 0),
        ((nl.exp, nl.square, nl.rsqrt), 19),
        ((nl.log, nl.exp, nl.tanh), 19),
    ],
)
def test_functions_of_different_sets_load_tables(functions, loads):
    slow, free = (
        kl.profile(kl.jit(alternate), shaped(128, 64), functions, target=kl.target("trn2", table_load_nanoseconds=time))
        for time in (1283, 0)
    )
    assert (slow.seconds - free.seconds) * 1e9 == pytest.approx(loads * 1283, abs=1e-3)
    assert any("tables" in note for note in slow.notes) == bool(loads)


@pytest.mark.parametrize(("mode", "apart"), [("hwdge", 600), ("unknown", 600), ("none", 360), ("swdge", 600)])
def test_small_transfers_issue_as_fast_as_their_descriptors_are_made(mode, apart):
    def kernel(x):
        for _ in range(8):
            nisa.dma_copy(nl.ndarray(x.shape, x.dtype), x, dge_mode=nisa.dge_mode[mode])

    timed = timeline(kernel, shaped(2, 8), target="trn2")
    on_gpsimd = timed.engine == GPSIMD
    assert np.diff(timed.start[timed.moved_bytes > 0]) == pytest.approx(apart + 50 * (mode == "swdge"))
    assert on_gpsimd.sum() == 8 * (mode == "swdge")
