"""The expected work is counted in Python, and priced by a kernel that has no run-time decision."""

import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.collectives as ncc
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.recording import as_run
from tests.recording.steered import X, add_one, numbers, repeat, repeat_and_clear, scalar, stored


@pytest.fixture(autouse=True)
def on_trn2():
    with kl.target("trn2"):
        yield


def vector_seconds(profile):
    return profile.busy["vector engine"] * profile.seconds


def additions(profile):
    return vector_seconds(profile) / vector_seconds(kl.profile(repeat, X, numbers(1)))


def hbm_bytes(profile):
    return round(profile.busy["HBM"] * profile.seconds * 1e9 * kl.target().machine.description.hbm_bytes_per_nanosecond)


def shaped(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@pytest.mark.parametrize("count", [0, 1, 7, 600])
def test_a_loop_takes_the_time_of_its_passes(count):
    profile = kl.profile(repeat, X, numbers(count))
    assumed = kl.profile(repeat, X, shaped(numbers(0)), target=kl.target("trn2", run_time_trips=count))
    assert profile.seconds == pytest.approx(assumed.seconds)
    assert f"as it ran: {count} pass" in str(profile) and "run-time bounds" not in str(profile)
    assert "run-time bounds" in str(assumed) and "as it ran" not in str(assumed)


def test_only_the_arrays_that_steer_have_to_be_real():
    assert kl.profile(repeat, shaped(X), numbers(9)).seconds == kl.profile(repeat, X, numbers(9)).seconds


@kl.jit
def ragged(x, counts):
    tile = nl.load(x)
    nl.fori_loop(0, counts.shape[1], lambda row: nl.fori_loop(0, scalar(counts, row), lambda _: add_one(tile)))
    return stored(tile)


@pytest.mark.parametrize("cores", [1, 2])
def test_an_inner_loop_may_differ_from_pass_to_pass(cores):
    counts = numbers(3, 0, 11, 3, 40)
    profile = kl.profile(ragged[cores], X, counts)
    assert additions(profile) == pytest.approx(counts.sum()) and "57 passes in its 5 runs" in str(profile)


def test_passes_that_differ_in_too_many_ways_are_timed_in_groups(monkeypatch):
    monkeypatch.setattr(as_run, "_MOST_OPERATIONS", 200)
    counts = numbers(*range(60), 900)
    profile = kl.profile(ragged, X, counts)
    assert additions(profile) == pytest.approx(counts.sum(), rel=0.03) and "similar ones count as one" in str(profile)


def test_the_tiles_of_passes_that_differ_do_not_crowd_each_other_out():
    @kl.jit
    def kernel(x, counts):
        def row(number):
            tiles = [nl.load(x) for _ in range(3)]
            nl.fori_loop(0, scalar(counts, number), lambda _: [add_one(each) for each in tiles])

        nl.fori_loop(0, counts.shape[1], row)

    profile = kl.profile(kernel, np.ones((128, 16384), np.float32), numbers(1, 2, 3))
    assert "spills" not in profile.breakdown


def test_a_branch_counts_the_arm_that_ran():
    @kl.jit
    def kernel(x, flags):
        tile = nl.load(x)

        def step(place):
            nl.if_else(scalar(flags, place), lambda: add_one(tile, 5), lambda: add_one(tile, 2))
            nl.if_else(scalar(flags, place), lambda: add_one(tile))

        step(0)
        nl.fori_loop(1, flags.shape[1], step)
        return stored(tile)

    for flags in ([0, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0, 0]):
        profile = kl.profile(kernel, X, numbers(*flags))
        assert additions(profile) == pytest.approx(sum(6 if flag else 2 for flag in flags))
        assert "larger arm" not in str(profile)
    assert "larger arm" in str(kl.profile(kernel, X, shaped(numbers(0, 0))))


def test_a_loop_that_ends_on_computed_values_is_followed():
    @kl.jit
    def halve(x):
        tile, flag = nl.load(x), nl.ndarray((1, 1), nl.int32)

        def step(_):
            nisa.tensor_scalar(tile, tile, nl.multiply, 0.5)
            nisa.tensor_scalar(flag, tile[:1, :1], nl.greater, 1.0)
            return nisa.scalar_load(flag)

        nl.while_loop(1, step)
        return stored(tile)

    assert "as it ran: 10 passes" in str(kl.profile(halve, X * 1024))


@kl.jit
def gather(table, rows, scatters=False):
    out = nl.ndarray(table.shape, table.dtype, buffer=nl.shared_hbm)
    for block in range(rows.shape[1]):
        tile, index = nl.zeros((128, table.shape[1]), table.dtype), nl.load(rows[:, block : block + 1])
        if scatters:
            nisa.dma_copy(table.vector_select(0, index), tile, oob_mode=nisa.oob_mode.skip)
        else:
            nisa.dma_copy(tile, table.vector_select(0, index), oob_mode=nisa.oob_mode.skip)
            nl.store(out[:1, :1], tile[:1, :1])


@pytest.mark.parametrize("scatters", [False, True])
def test_rows_that_are_skipped_are_not_moved(scatters):
    table, rows = np.ones((128, 4096), np.float32), np.arange(128, dtype=np.int32)[:, None].repeat(6, 1)
    whole, assumed = (kl.profile(gather, table, each, scatters) for each in (rows, shaped(rows)))
    assert whole.seconds == assumed.seconds and "as if it moved all" in str(assumed)
    spread = kl.profile(gather, table, np.where(rows % 4, -1, rows), scatters)
    assert hbm_bytes(whole) - hbm_bytes(spread) == 6 * 96 * 4096 * 4
    assert spread.busy["DMA"] * spread.seconds == pytest.approx(whole.busy["DMA"] * whole.seconds / 4, rel=0.1)
    none = kl.profile(gather, table, rows + 128, scatters)
    assert none.seconds <= spread.seconds < whole.seconds and "moved 0 of" in str(none)


@pytest.mark.parametrize(("rows", "columns", "step"), [(128, 2048, 1), (32, 100, 1), (64, 256, 4)])
def test_a_run_time_pattern_costs_what_the_same_fixed_one_does(rows, columns, step):
    @kl.jit
    def window(x, given, is_fixed):
        sizes = [scalar(given, place) for place in range(3)]
        height, width, stride = (rows, columns, step) if is_fixed else sizes
        tile = nl.zeros((128, 2048), x.dtype)
        nisa.dma_copy(tile.ap([[2048, height], [1, width]]), x.ap([[2048, height], [stride, width]]))

    found, fixed = (
        kl.profile(window, np.ones((128, 2048), np.float32), numbers(rows, columns, step), each) for each in (0, 1)
    )
    assert hbm_bytes(found) == hbm_bytes(fixed)
    assert found.busy["DMA"] * found.seconds == pytest.approx(fixed.busy["DMA"] * fixed.seconds, rel=0.02)


def test_profiling_changes_no_array_and_prints_nothing(capsys):
    count = numbers(30)
    assert additions(kl.profile(repeat_and_clear, X, count)) > 29
    assert count.item() == 30 and not capsys.readouterr().out


def test_a_compiled_and_a_loaded_kernel_follow_their_arguments(tmp_path):
    kl.compile(repeat, X, numbers(1)).save(tmp_path / "repeat.klb")
    loaded = kl.load(tmp_path / "repeat.klb")
    assert additions(loaded.profile(X, kl.device_put(numbers(12)))) == pytest.approx(12)
    assert "run-time bounds" in str(loaded.profile())


def test_a_run_that_would_fail_is_timed_as_from_shapes_with_the_reason():
    with kl.options(max_trips=10):
        profile = kl.profile(repeat, X, numbers(11))
    assert "error[too-many-trips]" in str(profile) and additions(profile) == pytest.approx(1)


def test_a_sweep_does_not_take_its_stand_ins_for_values():
    (row,) = kl.sweep(repeat, X, numbers(*[3] * 2000), grid={"run_time_trips": [50]}).rows
    assert row["seconds"] == pytest.approx(kl.profile(repeat, X, numbers(50)).seconds)


def test_pim_counts_the_passes_too():
    few, more, most = (kl.profile(repeat, X, numbers(count), target="pim") for count in (2000, 3000, 4000))
    assert most.seconds - more.seconds == pytest.approx(more.seconds - few.seconds) and more.seconds > few.seconds
    assert "counts as one pass" not in str(few)


def test_of_several_ranks_the_one_with_the_most_passes_is_timed():
    profile = kl.profile(repeat, per_rank_inputs=[((X, numbers(count)), {}) for count in (2, 9, 4, 2)])
    assert additions(profile) == pytest.approx(9) and "that of rank 1" in profile.notes[0]


def test_a_count_that_the_ranks_agree_on_is_followed_through_the_collective():
    @kl.jit
    def agreed(x, count):
        own, total = (nl.ndarray((1, 1), nl.int32, buffer=nl.private_hbm) for _ in range(2))
        nl.store(own, nl.load(count))
        ncc.all_reduce([own], [total], ncc.ReplicaGroup([[0, 1]]), nl.add)
        return repeat(x, total)

    assert "as it ran: 11 passes" in str(kl.profile(agreed, per_rank_inputs=[((X, numbers(n)), {}) for n in (4, 7)]))


def test_a_collective_of_varying_length_moves_what_its_counts_say():
    @kl.jit
    def exchange(counts):
        sent, received = (nl.ndarray((128, 8192), nl.float32, buffer=nl.private_hbm) for _ in range(2))
        table = nl.ndarray(counts.shape, nl.uint32, buffer=nl.private_hbm)
        nl.store(sent, nl.zeros(sent.shape, sent.dtype))
        nl.store(table, nl.load(counts))
        ncc.all_to_all_v([sent], [received], ncc.ReplicaGroup([[0, 1]]), table)

    full, little = (np.array([[n, n], [0, n], [0, 0]], np.uint32) for n in (128 * 4096, 16))
    with kl.options(checks={"unsupported": "off"}):
        assumed, whole, part = (kl.profile(exchange, each, ranks=2) for each in (shaped(full), full, little))
    assert part.seconds < whole.seconds == assumed.seconds


def test_pim_counts_only_the_products_of_the_arms_that_ran():
    @kl.jit
    def kernel(vector, matrix, flags):
        out = nl.ndarray((1, 16), nl.float32, buffer=nl.shared_hbm)

        def product():
            nl.store(out, nl.copy(nl.matmul(nl.load(vector), nl.load(matrix), transpose_x=True)))

        nl.fori_loop(0, flags.shape[1], lambda place: nl.if_else(scalar(flags, place), product))
        return out

    vector, matrix = np.ones((128, 1), "bfloat16"), np.ones((128, 16), "bfloat16")
    profile = kl.profile(kernel, vector, matrix, numbers(0, 1, 1, 0, 1), target="pim")
    assert profile.device_multiply_adds == 3 * matrix.size and "held 3 of 5 times" in str(profile)
