import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from lowering.spatial.layout.lanes import LANES
from lowering.spatial.layout.layouts import parse_layout, places
from tests.tiles import normal, refused, stored

X = normal(3, 4)


@kl.jit
def doubled(x):
    tile = nl.ndarray(x.shape, x.dtype, name="small")
    nisa.dma_copy(tile, x)
    return stored(nl.add(tile, tile))


def hinted(**hint):
    return kl.compile(doubled, X, hints=[{"trigger": "small", **hint}])


def test_the_notation_places_elements_as_published():
    row, lane = np.divmod(places(parse_layout("((16:2), (2:1, 4_PE:1, 2_W:1))", (16, 16))).reshape(16, 16), LANES)
    i, j = np.indices((16, 16))
    assert_array_equal(row, 2 * (2 * i + j // 8) + j % 2)
    assert_array_equal(lane, j // 2 % 4)


@pytest.mark.parametrize("layout", ["((3:4), (4:1))", "((3_L1B:2), (2_MAB:5, 2_W:1))", "((4_PE:1), (4:300))"])
def test_a_hinted_layout_is_used_and_shown_and_changes_no_result(layout):
    compiled = hinted(layout=layout)
    assert_array_equal(np.asarray(compiled(X)), 2 * X)
    assert layout in compiled.stages["layouts"]
    assert compiled.placement[0].layout == layout


def test_a_tile_can_be_kept_in_dram():
    compiled = hinted(location="dram")
    assert_array_equal(np.asarray(compiled(X)), 2 * X)
    assert compiled.placement[0].location == "dram" and "spills" in compiled.stages["relocations"]


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("((2:4),(4:1))", "cover 2 of the 3"),
        ("((3:2),(4:1))", "two elements in one place"),
        ("((3:4),(4_PE:2))", "reaches PE 6"),
        ("((3_L2B:1),(4:1))", "within one L2B"),
        ("((12:1))", "1 brackets"),
        ("3:4", "not a list of brackets"),
    ],
)
def test_an_impossible_layout_says_why(layout, reason):
    with refused("bad-hint", reason, at='name="small"'):
        hinted(layout=layout)


def test_a_hint_that_matches_nothing_lists_the_names():
    with refused("bad-hint", "'large'", "small"):
        kl.compile(doubled, X, hints=[{"trigger": "large", "layout": "row"}])


def test_the_assembly_quotes_the_source():
    assert "nl.add(tile, tile)" in kl.compile(doubled, X).assembly
