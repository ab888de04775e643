"""The older compiler's rewrites: what is timed changes, the profile says so, and values stay."""

import dataclasses
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
from backends.neuron.engines import SCALAR, TENSOR, VECTOR
from kernellang import older
from kernellang.older import isa as nisa
from kernellang.older import language as nl
from tests.lowering.neuron.timelines import shaped, spans, timeline
from tests.tiles import normal

as_written = older.compiler.skip_middle_end_transformations


def stored(tile):
    nl.store(out := nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm), tile)
    return out


@older.jit
def reloading(w, passes=4, changes=False):
    total = nl.zeros(w.shape[1:], w.dtype)
    for _ in nl.affine_range(passes):
        for k in nl.affine_range(w.shape[0]):
            tile = nl.load(w[k])
            if changes:
                tile *= 2
            total += tile
    return stored(total)


@pytest.mark.parametrize(
    ("kernel", "tiles", "changes", "loads"),
    [
        (reloading, 3, False, 3),
        (as_written(reloading), 3, False, 12),
        (reloading, 3, True, 12),
        (reloading, 30, False, 120),
    ],
)
def test_a_load_is_hoisted_if_its_tiles_stay_the_same_and_fit(kernel, tiles, changes, loads):
    timed = timeline(kernel, shaped(tiles, 128, 1024), 4, changes)
    assert len(spans(timed, "nisa.dma_copy")) == loads + 1 and not timed.spilled


def test_a_profile_names_the_pass_and_the_values_stay(tmp_path):
    w = normal(3, 128, 64)
    kl.compile(reloading, w, target="trn1").save(tmp_path / "kernel")
    for profile in (kl.profile(reloading, w, target="trn1"), kl.profile(kl.load(tmp_path / "kernel"))):
        assert "hoisting loads: 9 instruction(s) at" in profile.notes[0] and "test_middle_end.py" in profile.notes[0]
    assert not kl.profile(as_written(reloading), w, target="trn1").notes
    assert_allclose(reloading(w), 4 * w.sum(axis=0), atol=1e-5)


@pytest.mark.parametrize(("varies", "count"), [("nothing", 1), ("the tile", 5), ("the factor", 5)])
def test_arithmetic_is_hoisted_only_if_its_operands_stay_the_same(varies, count):
    def kernel(x):
        tile, total = nl.load(x), nl.zeros(x.shape, x.dtype)
        for step in nl.sequential_range(5):
            total += nisa.activation(nl.exp, tile, scale=1.0 + step * (varies == "the factor"))
            if varies == "the tile":
                tile[...] = nl.add(tile, total)
        return stored(total)

    assert len(spans(timeline(older.jit(kernel), shaped(128, 64)), "nisa.activation")) == count


@pytest.mark.parametrize(("engine", "moves"), [(nisa.unknown_engine, True), (nisa.vector_engine, False)])
def test_a_copy_goes_to_the_idle_engine_unless_the_kernel_names_one(engine, moves):
    def kernel(x):
        total = nl.zeros(x.shape[1:], x.dtype)
        for k in nl.affine_range(x.shape[0]):
            total += nisa.tensor_copy(nl.load(x[k]), engine=engine)
        return stored(total)

    timed = timeline(older.jit(kernel), shaped(6, 128, 512))
    engines = timed.engine[[each.name == "nisa.tensor_copy" for each in timed.instructions]]
    assert engines.tolist() == [SCALAR if moves else VECTOR] * 6


@pytest.mark.parametrize(("shape", "issued"), [((128, 2), 3), ((1, 2), 21), ((128, 512), 21)])
def test_narrow_transfers_on_all_partitions_are_issued_together(shape, issued):
    assert np.count_nonzero(timeline(reloading, shaped(20, *shape), 1).issue_nanoseconds) == issued


@pytest.mark.parametrize(("dtype", "transposes"), [(kl.language.float32, 1), (kl.language.bfloat16, 0)])
def test_a_transposing_load_of_wide_values_uses_the_tensor_engine(dtype, transposes):
    timed = timeline(older.jit(lambda x: stored(nl.load_transpose2d(x))), shaped(128, 64, dtype=dtype), target="trn2")
    assert (timed.engine == TENSOR).sum() == transposes


def test_the_vector_engine_transposes_a_large_tile_in_pieces():
    kernel, x = older.jit(lambda x: stored(nisa.nc_transpose(nl.load(x), engine=nisa.vector_engine))), normal(128, 80)
    assert_array_equal(kernel(x), x.T)
    assert len(spans(timeline(kernel, x), "nisa.nc_transpose")) == 12


@pytest.mark.parametrize("passes", [2, 3])
@pytest.mark.parametrize(("resident", "lines"), [(1, 1), (30_000, 0)])
def test_hoisting_keeps_to_its_share_and_to_the_room_that_is_left(passes, resident, lines):
    """The tiles of each load take 40% of SBUF, and the kernel's own up to 70%."""

    def kernel(a, b, c):
        kept, total = nisa.memset((128, resident), 1.0, a.dtype), nl.zeros(a.shape[1:], a.dtype)
        for _ in nl.affine_range(passes):
            for k in nl.affine_range(a.shape[0]):
                total += nl.load(a[k])
                total += nl.load(b[k])
                total += nl.load(c[k])
        return stored(total), stored(kept)

    timed = timeline(older.jit(kernel), *[shaped(18, 128, 1024)] * 3)
    assert not timed.spilled and len(timed.rewrites.get("hoisting loads", ())) == lines * 18 * (passes - 1)


def test_the_gain_of_vectorising_fades_as_the_tiles_widen():
    times = [timeline(reloading, shaped(200, 128, width), 1, target="trn2").nanoseconds for width in range(14, 36, 3)]
    assert all(1 <= wider / narrower < 1.25 for narrower, wider in itertools.pairwise(times))


def test_a_kernel_too_large_to_rewrite_says_that_it_is_timed_as_written():
    machine = kl.target("trn1", exact_instructions=100)
    program = kl.trace(reloading, shaped(8, 128, 2048), 600, target=machine)
    profile = machine.machine.profile(dataclasses.replace(program, max_instructions=8000))
    assert "timed as written" in profile.notes[-1]
    assert profile.outside_evidence == ["the older compiler without its rewrites"]


def test_the_help_for_a_long_trace_leaves_out_what_the_older_api_cannot_use():
    with kl.options(max_instructions=100), pytest.raises(kl.KernelError, match="use larger tiles, or raise"):
        kl.profile(reloading, shaped(8, 128, 64), 100)


def test_no_free_resource_is_said_to_slow_a_kernel_down():
    """List scheduling takes longer here with a free vector engine."""

    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        for row in nl.affine_range(4):
            for k in nl.affine_range(512):
                tile = nl.load(x[nl.ds(row * 128, 128), nl.ds(k * 16, 16)])
                nl.store(out[nl.ds(row * 128, 128), nl.ds(k * 16, 16)], tile * nl.sigmoid(tile))
        return out

    profile = kl.profile(older.jit(kernel), shaped(512, 8192, dtype=kl.language.bfloat16), target="trn1")
    assert profile.without["vector engine"] == profile.seconds
