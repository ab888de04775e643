import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang import lnc
from tests.tiles import normal, refused

X = normal(2, 8, 12)


def on_two_cores(exchange, source=nl.sbuf, target=nl.sbuf):
    """Each core hands `exchange` its half of the argument, and stores what it gets."""

    @kl.jit
    def kernel(x):
        me, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        mine, result = nl.ndarray(x.shape[1:], x.dtype, source), nl.ndarray(x.shape[1:], x.dtype, target)
        nisa.dma_copy(mine, x[me])
        exchange(mine, result, 1 - me, 1 - me)
        nisa.dma_copy(out[me], result)
        return out

    return kernel[2]


@pytest.mark.parametrize("target", ["trn2", "jax", "spatial", "pim"])
@pytest.mark.parametrize("memory", [nl.sbuf, nl.private_hbm])
def test_sendrecv_compute_gives_both_cores_the_sum(target, memory):
    with kl.target(target):
        kernel = on_two_cores(lambda *ends: nisa.sendrecv_compute(*ends, nl.add), memory, memory)
        assert_array_equal(kernel(X), [X[0] + X[1]] * 2)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_sendrecv_compute_may_write_over_its_source(name):
    def in_place(mine, result, *peers):
        lnc.sendrecv_compute(mine, mine, *peers, getattr(nl, name), priority=1)
        nisa.tensor_copy(result, mine)

    expected = [getattr(np, name)(*X)] * 2
    assert_array_equal(on_two_cores(in_place)(X), expected)
    with kl.options(eager=True):
        assert_array_equal(on_two_cores(in_place)(X), expected)


def test_sendrecv_compute_takes_at_least_the_time_of_sendrecv():
    plain = kl.profile(on_two_cores(lnc.sendrecv), X)
    reducing = kl.profile(on_two_cores(lambda *ends: lnc.sendrecv_compute(*ends, nl.add)), X)
    assert plain.seconds <= reducing.seconds < 2 * plain.seconds


def test_lnc_swaps_tiles_and_orders_shared_memory():
    def through_memory(mine, result, other, _):
        between = nl.ndarray(X.shape, nl.float32, nl.shared_hbm)
        nl.store(between[1 - other], mine)
        lnc.core_barrier(between, (0, 1))
        nisa.dma_copy(result, between[other])

    assert_array_equal(on_two_cores(through_memory)(X), X[::-1])
    assert_array_equal(on_two_cores(lambda *ends: lnc.sendrecv(*ends, priority=3))(X), X[::-1])


@pytest.mark.parametrize(
    ("exchange", "memories", "words"),
    [
        (lambda *ends: nisa.sendrecv_compute(*ends, nl.multiply), (), "nl.add, nl.maximum, nl.minimum"),
        (lambda *ends: nisa.sendrecv_compute(*ends, nl.add), (nl.sbuf, nl.private_hbm), "both in nl.private_hbm"),
        (lambda *ends: nisa.sendrecv_compute(*ends, nl.add), (nl.shared_hbm,) * 2, "is in shared_hbm"),
        (lambda *ends: lnc.sendrecv(*ends, priority=4), (), "priority"),
        (lambda *ends: lnc.sendrecv(*ends, nisa.dma_engine.gpsimd_dma, priority=0), (), "takes no priority"),
    ],
)
def test_a_wrong_operand_is_refused(exchange, memories, words):
    with refused("illegal-operand", words, at="lambda"):
        on_two_cores(exchange, *memories)(X)


def test_a_priority_needs_trn3_and_a_reduction_two_cores():
    with kl.target("trn2"), refused("unsupported", "priority"):
        on_two_cores(lambda *ends: lnc.sendrecv(*ends, priority=0))(X)
    with refused("deadlock", "no other core"):
        on_two_cores(lambda mine, result, *_: nisa.sendrecv_compute(mine, result, 0, 0, nl.add))[1](X)
