"""The older compiler's rewrites: what is timed changes, the profile says so, and values stay."""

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


@pytest.mark.parametrize(("shape", "issued"), [((128, 2), 2), ((1, 2), 21), ((128, 512), 21)])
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
