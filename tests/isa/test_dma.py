import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import integers, into, normal, refused, stored

pytestmark = pytest.mark.usefixtures("every_target")
TABLE = normal(10, 6)
SKIP = nisa.oob_mode.skip


def rows_of(table, indices):
    return table.ap([[6, indices.shape[0]], [1, 6]], vector_offset=nl.load(indices))


def test_dma_copy_needs_only_equal_counts_and_converts():
    result = kl.jit(lambda x: stored(into((4, 5, 3), nl.bfloat16, nisa.dma_copy, x.permute((1, 0)))))(TABLE)
    assert_array_equal(result, TABLE.T.reshape(4, 5, 3).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16])
def test_a_gather_that_skips_leaves_those_rows_alone(dtype):
    @kl.jit
    def gather(table, indices):
        tile = nl.full((4, 6), 7.0, dtype)
        nisa.dma_copy(tile, rows_of(table, indices), oob_mode=SKIP)
        return stored(tile)

    expected = np.stack([TABLE[9], np.full(6, 7), TABLE[0], np.full(6, 7)]).astype(dtype.numpy)
    assert_array_equal(gather(TABLE, np.int32([[9], [-1], [0], [10]])), expected)


def test_a_scatter_writes_in_place_and_the_last_repeat_wins():
    @kl.jit
    def scatter(table, indices, rows):
        nisa.dma_copy(rows_of(table, indices), nl.load(rows), oob_mode=SKIP)

    table, rows = TABLE.copy(), normal(4, 6, seed=1)
    scatter(table, np.uint32([[3], [2**32 - 1], [0], [3]]), rows)
    expected = TABLE.copy()
    expected[[0, 3]] = rows[[2, 3]]
    assert_array_equal(table, expected)


def test_an_index_out_of_range_names_itself_and_changes_nothing():
    @kl.jit
    def scatter(table, indices):
        nisa.dma_copy(table[0:2], nl.zeros((2, 6), nl.float32))
        nisa.dma_copy(rows_of(table, indices), nl.zeros((2, 6), nl.float32))

    table = TABLE.copy()
    with refused("out-of-bounds", "index 10", "table", at="rows_of(table, indices)"):
        scatter(table, np.int32([[1], [10]]))
    assert_array_equal(table, TABLE)
    scatter(table, np.int32([[1], [9]]))
    assert not table[[0, 1, 9]].any()


def test_a_scalar_offset_steps_along_the_dimension_of_the_tensor_it_was_called_on():
    @kl.jit
    def pick(table, position):
        index = nl.load(position)
        by_pattern = table.reshape((2, 5, 6)).ap([[30, 2], [1, 4]], offset=1, scalar_offset=index, indirect_dim=1)
        on_chip = nl.load(table).ap([[6, 10], [1, 2]], scalar_offset=index, indirect_dim=1)
        views = (by_pattern, table.select(0, index).reshape((1, 6)), table[:, nl.ds(index, 2)])
        return *(stored(nl.load(view)) for view in views), stored(into((10, 2), nl.float32, nisa.tensor_copy, on_chip))

    expected = [TABLE.reshape(2, 5, 6)[:, 3, 1:5], TABLE[3:4], TABLE[:, 3:5], TABLE[:, 3:5]]
    for result, wanted in zip(pick(TABLE, np.int32([[3]])), expected, strict=True):
        assert_array_equal(result, wanted)


def test_a_scalar_offset_cannot_run_past_the_end_of_a_partition():
    @kl.jit
    def pick(table, position):
        window = nl.load(table).ap([[6, 5], [1, 2]], scalar_offset=nl.load(position), indirect_dim=1)
        return stored(nl.copy(window))

    with refused("out-of-bounds", "index 5", "0 to 4"):
        pick(TABLE, np.int32([[5]]))


def test_vector_select_can_be_sliced_on_its_other_dimensions():
    result = kl.jit(lambda x, i: stored(nl.load(x.vector_select(0, nl.load(i))[:, 1::2])))(TABLE, np.int32([[4], [2]]))
    assert_array_equal(result, TABLE[[4, 2], 1::2])


@pytest.mark.parametrize("axes", [(1, 0), (2, 1, 0), (3, 1, 2, 0)])
def test_dma_transpose_permutes_by_rank(axes):
    x = normal(*range(2, 2 + len(axes)))
    shape = x.transpose(axes).shape
    assert_array_equal(kl.jit(lambda a: stored(into(shape, a.dtype, nisa.dma_transpose, a)))(x), x.transpose(axes))


def test_a_gathering_transpose_reads_its_indices_down_the_columns():
    @kl.jit
    def gather(table, indices):
        rows = table.ap([[6, 144], [1, 6]], vector_offset=nl.load(indices))
        return stored(into((6, 144), table.dtype, nisa.dma_transpose, rows))

    table, indices = TABLE.astype(np.float16), integers(0, 10, 128, 2, dtype=np.uint32)
    assert_array_equal(gather(table, indices), table[indices.T.reshape(-1)[:144]].T)


def test_dma_compute_sums_tensors_in_both_spellings():
    @kl.jit
    def total(x, y):
        current = into(x.shape, nl.float32, nisa.dma_compute, [x, nl.load(y), x], nl.add)
        return stored(current), stored(into(x.shape, nl.float32, nisa.dma_compute, [x, y, x], [1.0] * 3, nl.add))

    other = normal(10, 6, seed=1)
    assert_array_equal(total(TABLE, other), [TABLE + other + TABLE] * 2)


def test_dma_compute_adds_through_a_scatter_and_a_gather():
    @kl.jit
    def update(table, indices, rows):
        tile, chosen = nl.load(rows), rows_of(table, indices)
        nisa.dma_compute(chosen, [chosen, tile], nl.add, oob_mode=SKIP)
        nisa.dma_compute(tile, [tile, chosen], nl.add, oob_mode=SKIP)
        return stored(tile)

    table, rows, expected = TABLE.copy(), normal(3, 6, seed=1), TABLE.copy()
    result = update(table, np.int32([[7], [-1], [2]]), rows)
    expected[[7, 2]] += rows[[0, 2]]
    assert_array_equal(table, expected)
    assert_array_equal(result, [rows[0] + expected[7], rows[1], rows[2] + expected[2]])


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2", "float8_e4m3", "float8_e4m3fn"])
def test_any_bits_survive_a_trip_through_float_tiles(name):
    @kl.jit
    def carry(words):
        floats = nl.copy(nl.load(words.view(getattr(nl, name))))
        return stored(floats).view(nl.uint16)

    words = np.arange(65536, dtype=np.uint16).reshape(128, 512)
    assert_array_equal(carry(words), words)


def test_a_scatter_add_that_repeats_an_index_warns():
    @kl.jit
    def update(table, indices):
        chosen = rows_of(table, indices)
        nisa.dma_compute(chosen, [chosen, nl.ones((4, 6), nl.float32)], nl.add, oob_mode=SKIP)

    update(TABLE.copy(), np.int32([[3], [-1], [-1], [1]]))
    with pytest.warns(kl.KernelWarning, match="index 3 of table occurs more than once"):
        update(TABLE.copy(), np.int32([[3], [0], [3], [1]]))


def test_with_nan_on_the_rows_that_no_scatter_wrote_are_found():
    @kl.jit
    def spread(indices):
        out = nl.ndarray((3, 6), nl.float32, buffer=nl.shared_hbm)
        nisa.dma_copy(rows_of(out, indices), nl.ones((3, 6), nl.float32))
        return out

    with kl.options(nan=True):
        assert spread(np.int32([[2], [0], [1]])).all()
        with refused("unwritten-output", "1:2", at="out = nl.ndarray"):
            spread(np.int32([[2], [0], [0]]))


def test_cores_that_zero_all_of_a_tensor_and_scatter_to_different_rows_race():
    @kl.jit
    def spread(indices):
        out = nl.ndarray((10, 6), nl.float32, buffer=nl.shared_hbm)
        nl.store(out, nl.zeros((10, 6), nl.float32))
        nisa.dma_copy(rows_of(out, indices[nl.program_id(0)]), nl.ones((2, 6), nl.float32))
        return out

    assert [finding.code for finding in kl.check(spread[2], np.zeros((2, 2, 1), np.int32))] == ["race"]


def test_a_run_time_offset_may_count_backwards_as_far_as_the_tensors_start():
    @kl.jit
    def mark(x, start):
        rows = x.ap([[-4500, 5], [1, 4500]], 4 * 4500)
        nl.store(rows[nl.ds(nl.load(start), 1), nl.ds(8 * nl.program_id(0), 8)], nl.ones((1, 8), nl.float32))
        return x

    @kl.jit
    def read(x, start):
        rows = x.ap([[-6, 10], [1, 6]], 54)
        return stored(nl.load(rows.ap([[-6, 2], [1, 6]], scalar_offset=nl.load(start))))

    marked = mark[2](np.zeros((5, 4500), np.float32), np.int32([[1]]))
    assert_array_equal(np.argwhere(marked), [[3, column] for column in range(16)])
    assert_array_equal(read(TABLE, np.int32([[8]])), TABLE[1::-1])
    with refused("out-of-bounds", "0 to 8", at="return stored"):
        read(TABLE, np.int32([[9]]))
