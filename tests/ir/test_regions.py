import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernellang.callsite import user_site
from kernellang.ir import regions
from kernellang.ir.dtypes import uint8, uint16
from kernellang.ir.memory import SBUF, SHARED_HBM, Buffer, View, extent, reshaped_strides

SHAPE = (6, 4, 10)


def addresses(shape, strides, offset=0):
    return offset + np.tensordot(strides, np.indices(shape), 1)


def bytes_of(view):
    return set(
        (
            addresses(view.shape, view.strides, view.offset)[..., None] * view.dtype.itemsize
            + np.arange(view.dtype.itemsize)
        ).ravel()
    )


def members_of(buffer, region):
    width = regions.row_bytes(buffer)
    pairs = ((regions.members(rows), regions.members(columns)) for columns, rows in region.items())
    return {row * width + column for rows, columns in pairs for row in rows for column in columns}


@st.composite
def patterns(draw):
    pairs = draw(
        st.lists(
            st.tuples(st.integers(1, 5), st.sampled_from([0, 1, 2, 3, 10, 13, 40, -1, -10])), min_size=1, max_size=3
        )
    )
    shape, strides = zip(*pairs, strict=True)
    low, high = extent(shape, strides)
    return shape, strides, draw(st.integers(-low, max(-low, 239 - high)))


@settings(max_examples=200)
@given(st.sampled_from([SBUF, SHARED_HBM]), st.lists(patterns(), min_size=3, max_size=3))
def test_regions_behave_as_sets_of_bytes(space, three):
    buffer = Buffer(SHAPE, uint16, space, user_site(), 0)
    views = [View(buffer, uint16, *pattern) for pattern in three]
    (first, second, third), sets = [regions.footprint(view, 1) for view in views], list(map(bytes_of, views))
    joined = regions.union(first, second)
    rest = regions.subtract(joined, third)
    assert members_of(buffer, rest) == (sets[0] | sets[1]) - sets[2]
    assert members_of(buffer, regions.intersect(joined, third)) == (sets[0] | sets[1]) & sets[2]
    pieces = [bytes_of(regions.block_view(buffer, uint8, block)) for block in regions.blocks(rest)]
    assert set().union(*pieces) == members_of(buffer, rest) and sum(map(len, pieces)) == regions.count(rest)


@settings(max_examples=200)
@given(patterns(), st.data())
def test_a_reshape_is_found_exactly_when_numpy_needs_no_copy(pattern, data):
    shape, strides, offset = pattern
    size = int(np.prod(shape))
    rows = data.draw(st.sampled_from([count for count in range(1, size + 1) if size % count == 0]))
    wanted = addresses(shape, strides).reshape(rows, 1, size // rows)
    found = reshaped_strides(shape, strides, wanted.shape)
    array = np.ndarray(shape, np.uint8, bytes(1000), offset, strides)
    assert (found is not None) == np.shares_memory(array, array.reshape(wanted.shape))
    assert found is None or np.array_equal(addresses(wanted.shape, found), wanted)


@pytest.mark.parametrize("shape", [(128, 533_336), (128, 533_337), (7, 524_287), (3, 10_000_019), (5, 2, 400_001)])
def test_column_slices_of_a_very_wide_tensor_are_exact_and_stay_in_a_few_pieces(shape):
    buffer, joined, wanted = Buffer(shape, uint16, SHARED_HBM, user_site(), 0), regions.EMPTY, set()
    for start in (0, 8, 16, 4890, shape[-1] - 8):
        view = View(buffer, uint16, (*shape[:-1], 8), buffer.whole().strides, start)
        region = regions.footprint(view, 1)
        assert len(region) <= 8 and members_of(buffer, region) == bytes_of(view)
        joined, wanted = regions.union(joined, region), wanted | bytes_of(view)
    assert members_of(buffer, joined) == wanted


@pytest.mark.parametrize("shape", [(4096, 2003), (2003, 50_257), (8, 3, 225, 225)])
def test_a_tile_of_a_tensor_with_rows_of_odd_length_is_exact_and_stays_in_a_few_pieces(shape):
    buffer = Buffer(shape, uint16, SHARED_HBM, user_site(), 0)
    view = View(buffer, uint16, (128, 40), (shape[-1], 1), 3 * shape[-1] + 7)
    region = regions.footprint(view, 1)
    assert len(region) <= 3 and members_of(buffer, region) == bytes_of(view)


def test_the_row_tiles_of_a_very_tall_tensor_stay_in_a_few_pieces():
    tensor = Buffer((4_000_001, 1027), uint16, SHARED_HBM, user_site(), 0)
    union = regions.EMPTY
    for tile in range(200):
        view = View(tensor, tensor.dtype, (128, 1024), (1027, 1), tile * 128 * 1027 + 1)
        union = regions.union(union, regions.footprint(view, 1))
    assert regions.count(union) == 200 * 128 * 1024 * 2 and len(union) <= 4
