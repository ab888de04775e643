"""What overlaps and what waits. Expected times are sums of AWS's published costs, in nanoseconds on trn1."""

import numpy as np
import pytest
from hypothesis import given, settings

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from backends.neuron.engines import DMA, RELOAD, SPILL
from tests.kernel_strategies import cases
from tests.lowering.neuron.timelines import shaped, spans, timeline

DMA_START = 1300
WIDE = 8192
TRANSFER = 8 * 4 * WIDE / 17
ACTIVATION = WIDE / 1.4
USABLE = 192 * 1024 - 16392


def tile(length=WIDE, **keywords):
    return nl.ndarray((128, length), nl.float32, **keywords)


def stream(x, next_tile):
    for rows in range(0, x.shape[0], 128):
        data = next_tile()
        nisa.dma_copy(data, x[rows : rows + 128])
        nisa.activation(data, nl.exp, data)


def streamed(next_tile, **overrides):
    return timeline(lambda x: stream(x, next_tile()), shaped(20 * 128, WIDE), **overrides).nanoseconds


SERIAL = pytest.approx(20 * (DMA_START + TRANSFER + ACTIVATION), rel=0.01)
OVERLAPPED = pytest.approx(DMA_START + 20 * TRANSFER + ACTIVATION, rel=0.01)


def test_tiles_made_in_a_loop_are_buffered_as_far_as_sbuf_allows():
    assert streamed(lambda: tile) == OVERLAPPED
    assert streamed(lambda: tile, sbuf_bytes=4 * WIDE, sbuf_reserved_bytes=0) == SERIAL


def test_one_tile_used_again_is_not_buffered():
    assert streamed(lambda: iter([tile()] * 20).__next__) == SERIAL


@pytest.mark.parametrize(("addresses", "expected"), [((0, 4 * WIDE), OVERLAPPED), ((0, 4 * WIDE - 4), SERIAL)])
def test_placed_tiles_wait_for_each_other_where_they_overlap(addresses, expected):
    assert streamed(lambda: (tile(address=(0, address)) for address in addresses * 10).__next__) == expected


def test_reading_a_placed_tile_through_another_costs_no_copy():
    def kernel():
        nisa.memset(tile(address=(0, 0)), 1.0)
        nisa.activation(tile(512), nl.exp, tile(address=(0, 0))[:, :512])

    timed = timeline(kernel)
    (_, filled), (start, end) = spans(timed, "nisa.memset")[0], spans(timed, "nisa.activation")[0]
    assert start > filled and end - start == pytest.approx(512 / 1.4)


def test_a_ready_instruction_overtakes_one_that_waits():
    def kernel(x):
        nl.exp(nl.load(x))
        nl.tanh(tile(64))

    timed = timeline(kernel, shaped(128, WIDE))
    assert spans(timed, "nl.tanh")[0, 1] < DMA_START < spans(timed, "nl.exp")[0, 0]


def test_dependent_scalar_instructions_issue_about_as_far_apart_as_aws_measured():
    def kernel():
        value = tile(1)
        for _ in range(3):
            value = nl.exp(value)

    assert np.diff(spans(timeline(kernel), "nl.exp")[:, 0]) == pytest.approx([189, 189], rel=0.16)


@pytest.mark.parametrize(("target", "overlaps"), [("trn1", False), ("trn2", True)])
def test_vector_and_gpsimd_share_a_port_on_trn1_only(target, overlaps):
    def kernel():
        nisa.memset(tile(), 1.0)
        nisa.iota(tile(), [[1, WIDE]])

    timed = timeline(kernel, target=target)
    assert (timed.start[-2:].max() < timed.end[-2:].min()) == overlaps


def test_narrow_transfers_overlap_only_on_different_partitions():
    def kernel(x, step):
        data = tile()
        for number in range(4):
            nisa.dma_copy(data[step * number : step * number + 2], x[:2])

    timed = (timeline(kernel, shaped(2, WIDE), step, dma_issue_nanoseconds=0) for step in (32, 2))
    apart, together = (each.nanoseconds - DMA_START for each in timed)
    assert (apart, together) == pytest.approx((TRANSFER / 4, TRANSFER))


def test_a_load_waits_for_the_store_of_its_own_rows_only():
    def kernel():
        spare = nl.ndarray((256, WIDE), nl.float32, nl.hbm)
        nl.store(spare[:128], tile())
        nl.store(spare[128:], nl.reciprocal(nl.exp(nl.exp(nl.exp(nl.exp(nl.exp(nl.exp(tile()))))))))
        nl.load(spare[:128])
        nl.load(spare[128:])

    timed = timeline(kernel)
    stores, loads = spans(timed, "nl.store"), spans(timed, "nl.load")
    assert stores[0, 1] < loads[0, 0] < stores[1, 0] and stores[1, 1] + DMA_START <= loads[1, 0] + 1e-6


def holding(count, buffer=nl.sbuf, length=WIDE):
    tiles = [tile(length, buffer=buffer) for _ in range(count)]
    for each in tiles:
        nisa.memset(each, 1.0)
    for each in tiles:
        nisa.activation(each, nl.exp, each)


@pytest.mark.parametrize(("count", "spilled"), [(5, 0), (6, 1), (9, 4)])
def test_only_the_tiles_that_do_not_fit_are_spilled_and_reloaded(count, spilled):
    timed = timeline(holding, count)
    for purpose in (SPILL, RELOAD):
        assert timed.hbm_bytes[timed.purpose == purpose].sum() == spilled * 128 * 4 * WIDE
    assert timed.sbuf[0].bytes.max() <= 128 * USABLE and timed.sbuf[0].bytes[-1] == 0


@pytest.mark.parametrize(("count", "spills"), [(8, False), (9, True)])
def test_psum_spills_past_its_eight_banks(count, spills):
    timed = timeline(holding, count, nl.psum, 100)
    assert bool(timed.spilled) == spills and not timed.hbm_bytes.any()


def test_a_tile_that_is_next_overwritten_is_not_spilled():
    def kernel():
        kept = tile()
        nisa.memset(kept, 1.0)
        holding(5)
        nisa.memset(kept, 2.0)

    assert not timeline(kernel).spilled


def looped(x, trips, inner=1):
    def body(_):
        nl.fori_loop(0, inner, lambda _: nl.exp(nl.load(x)))

    nl.fori_loop(0, trips, body)


@pytest.mark.parametrize(("trips", "inner"), [(1, 1), (7, 3), (10**6, 10**3), (0, 5)])
def test_a_device_loop_costs_its_body_for_each_pass(trips, inner):
    timed = timeline(looped, shaped(128, WIDE), trips, inner, sequencer_nanoseconds=0, dependence_cycles=0)
    assert timed.nanoseconds == pytest.approx(trips * inner * (DMA_START + TRANSFER + ACTIVATION))
    assert timed.hbm_bytes @ timed.passes == trips * inner * 128 * 4 * WIDE


def test_what_a_loop_spills_is_back_for_its_next_pass():
    def kernel():
        kept = tile()
        nisa.memset(kept, 1.0)
        for _ in nl.dynamic_range(10):
            nisa.activation(kept, nl.exp, kept)
            holding(5)

    timed = timeline(kernel)
    assert [timed.passes[timed.purpose == purpose].sum() for purpose in (SPILL, RELOAD)] == [10, 10]


def test_two_cores_share_the_bandwidth_of_hbm():
    kernel = kl.jit(lambda x: stream(x, tile))
    one, two = (
        timeline(kernel[cores], shaped(20 * 128, WIDE), target="trn2", hbm_bytes_per_nanosecond=400).nanoseconds
        for cores in (1, 2)
    )
    size = 20 * 128 * 4 * WIDE
    assert (one, two) == pytest.approx((size / 400, 2 * size / 400), rel=0.05)


def test_a_barrier_holds_back_the_shared_accesses_after_it():
    @kl.jit
    def kernel(x):
        shared = nl.ndarray((128, WIDE), nl.float32, nl.shared_hbm)
        if nl.program_id(0) == 0:
            nl.store(shared, nl.exp(nl.load(x)))
        nisa.core_barrier(shared, (0, 1))
        if nl.program_id(0) == 1:
            nl.store(shared, nl.tanh(tile()))

    timed = timeline(kernel[2], shaped(128, WIDE), target="trn2")
    first, second = spans(timed, "nl.store")
    assert spans(timed, "nl.tanh")[0, 1] < first[1] < second[0]


def test_a_receiver_waits_for_the_sender():
    @kl.jit
    def kernel():
        core, received = nl.program_id(0), tile()
        nisa.sendrecv(nl.tanh(tile()) if core else tile(), received, 1 - core, 1 - core, 0)
        nl.exp(received)

    timed = timeline(kernel[2], target="trn2")
    (early, late), uses = spans(timed, "nisa.sendrecv"), np.sort(spans(timed, "nl.exp")[:, 0])
    assert early[0] == DMA_START and early[1] < uses[0] < late[1] < uses[1]


@settings(max_examples=25)
@given(cases(extremes=False))
def test_no_engine_does_two_things_at_once_even_when_tiles_spill(case):
    timed = timeline(case.kernel(), *case.inputs(), target="trn3", sbuf_bytes=512, sbuf_reserved_bytes=0)
    for core, engine in set(zip(timed.core, timed.engine, strict=True)):
        mine = (timed.core == core) & (timed.engine == engine)
        starts, ends = np.sort(timed.start[mine]), np.sort(timed.end[mine])
        assert engine == DMA or (starts[1:] >= ends[:-1]).all()
    assert timed.end.max() == timed.nanoseconds
    assert sum(instruction.name == "nl.store" for instruction in set(timed.instructions)) == len(case.steps) * -(
        -case.rows // case.height
    )
