import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.checks.findings import codes, lines_of, only
from tests.tiles import stored

X = np.ones((128, 64), np.float32)
ROWS = np.zeros((128, 1), np.int32)


def partly_loaded(x, rows=128, columns=64):
    tile = nl.ndarray(x.shape, x.dtype)
    nisa.dma_copy(tile[:rows, :columns], x[:rows, :columns])
    return tile


def test_a_leak_names_the_first_read_the_allocation_and_the_store():
    def kernel(x):
        scores = nl.ndarray(x.shape, x.dtype)
        nisa.dma_copy(scores[:, :60], x[:, :60])
        nl.tanh(scores)
        weights = nl.exp(scores)
        out = nl.ndarray((128, 1), x.dtype, buffer=nl.shared_hbm)
        nl.store(out, nl.sum(weights, axis=1, keepdims=True))
        return out

    finding = only(kl.check(kernel, X), "uninitialized-read")
    assert lines_of(finding) == [
        "weights = nl.exp(scores)",
        "scores = nl.ndarray(x.shape, x.dtype)",
        "nl.store(out, nl.sum(weights, axis=1, keepdims=True))",
    ]
    assert "scores[0:128, 60:64]" in finding.message
    assert "out[0:128, 0:1]" in finding.message
    with pytest.raises(kl.KernelError, match="uninitialized-read"):
        kl.jit(kernel)(X)


def product(stationary, moving):
    result = nl.ndarray((stationary.shape[1], moving.shape[1]), nl.float32, buffer=nl.psum)
    nisa.nc_matmul(result, stationary, moving)
    return nl.copy(result)


def largest(tile):
    result = nl.ndarray((128, 8), tile.dtype)
    nisa.max8(result, tile)
    return result


def running_sum(tile):
    result = nl.ndarray(tile.shape, tile.dtype)
    nisa.tensor_tensor_scan(result, nl.ones(tile.shape, tile.dtype), tile, 0.0, nl.multiply, nl.add)
    return result


def through_hbm(tile):
    spare = nl.ndarray((512, 4096), tile.dtype, buffer=nl.private_hbm)
    nisa.dma_copy(spare[100:228, 4000:4064], tile)
    return nl.load(spare[100:228, 4000:4064])


def masked_from(limit):
    def mask(tile):
        nisa.affine_select(tile, [[-1, 64]], 0, tile, 0.0, nl.greater, limit)
        return tile

    return mask


def predicated_from(limit):
    def mask(tile):
        positions, outside = nl.ndarray(tile.shape, nl.int32), nl.ndarray(tile.shape, nl.uint8)
        nisa.iota(positions, [[1, 64]])
        nisa.tensor_scalar(outside, positions, nl.greater_equal, limit)
        nisa.tensor_copy_predicated(tile, 0.0, outside)
        return tile

    return mask


COMPUTATIONS = {
    "map": nl.exp,
    "sum": lambda tile: nl.sum(tile, axis=1, keepdims=True),
    "scan": running_sum,
    "sort": largest,
    "stationary": lambda tile: product(tile, nl.ones(tile.shape, tile.dtype)),
    "moving": lambda tile: product(nl.ones(tile.shape, tile.dtype), tile),
    "hbm": through_hbm,
    "select": masked_from(50),
    "short select": masked_from(51),
    "predicate": predicated_from(50),
    "short predicate": predicated_from(51),
}


@pytest.mark.parametrize("computation", COMPUTATIONS)
@pytest.mark.parametrize("loaded", [(50, 64), (128, 50)])
@pytest.mark.parametrize("kept", [np.s_[:, :], np.s_[:50, :], np.s_[:, :50], np.s_[:51, :], np.s_[:, :51]])
def test_padding_is_a_fault_exactly_when_a_run_lets_its_nan_out(computation, loaded, kept):
    def kernel(x):
        result = COMPUTATIONS[computation](partly_loaded(x, *loaded))
        rows, columns = (slice(*part.indices(size)) for part, size in zip(kept, result.shape, strict=True))
        return stored(result[rows, columns])

    # A sort passes over NaN, but on hardware the garbage may be the largest value.
    with kl.options(checks={"uninitialized-read": "off"}):
        leaks = np.isnan(kl.jit(kernel)(X)).any() or (computation == "sort" and loaded == (128, 50))
    assert codes(kernel, X) == ["uninitialized-read"] * int(leaks)


def test_garbage_that_is_viewed_as_bytes_does_not_spoil_a_known_predicate_of_that_shape():
    def kernel(x):
        nl.add(partly_loaded(x[:, :16], 100, 16).view(nl.uint8), 1)
        return stored(predicated_from(50)(partly_loaded(x, columns=50)))

    assert codes(kernel, X) == []


def test_a_fault_in_every_pass_of_a_loop_is_one_finding():
    def kernel(x):
        out = nl.ndarray((8, 128, 64), x.dtype, buffer=nl.shared_hbm)
        for index in range(8):
            nl.store(out[index], nl.exp(partly_loaded(x, columns=50 + index)))
        return out

    assert codes(kl.jit(kernel)[2], X) == ["uninitialized-read"]


def test_garbage_that_is_overwritten_or_not_returned_is_no_fault():
    def kernel(x):
        first, second = stored(partly_loaded(x, 100)), stored(partly_loaded(x, 100))
        nisa.dma_copy(first[100:], x[100:])
        return first, second[:100]

    assert codes(kernel, X) == []


def test_garbage_in_a_written_argument_is_a_fault():
    def kernel(x):
        nisa.dma_copy(x, partly_loaded(x, 100))

    assert "x[100:128, 0:64]" in only(kl.check(kernel, X), "uninitialized-read").message


def test_accumulating_onto_unwritten_psum_says_so():
    def kernel(x):
        tile, total = nl.load(x), nl.ndarray((64, 64), nl.float32, buffer=nl.psum)
        nisa.nc_matmul(total, tile, tile, accumulate=True)
        return stored(nl.copy(total))

    assert "accumulates onto total[0:64, 0:64]" in only(kl.check(kernel, X), "uninitialized-read").message


def test_an_accumulator_that_was_never_reset_says_so():
    def kernel(x, command):
        tile, total = nl.load(x), nl.ndarray((128, 1), nl.float32)
        nisa.activation(tile, nl.exp, tile, reduce_op=nl.add, reduce_res=total, reduce_cmd=command)
        return stored(total)

    assert "never reset" in only(kl.check(kernel, X, nisa.reduce_cmd.reduce), "uninitialized-read").message
    assert codes(kernel, X, nisa.reduce_cmd.reset_reduce) == []


def test_an_unset_register_that_bounds_a_loop_is_a_fault():
    def kernel(x):
        tile = nl.load(x)
        for _ in nl.dynamic_range(nisa.register_alloc()):
            nisa.activation(tile, nl.tanh, tile)
        return stored(tile)

    assert "how long a device loop runs" in only(kl.check(kernel, X), "uninitialized-read").message


def by_rows(tensor, indices):
    return tensor.ap([[tensor.shape[1], 128], [1, tensor.shape[1]]], vector_offset=indices)


@pytest.mark.parametrize(("kept", "expected"), [(100, []), (101, ["uninitialized-read"])])
def test_an_unwritten_index_spoils_the_rows_that_it_gathers(kept, expected):
    def kernel(x, rows):
        return stored(nl.load(by_rows(x, partly_loaded(rows, 100, 1)))[:kept])

    assert codes(kernel, X, ROWS) == expected


@pytest.mark.parametrize(("written", "expected"), [((1, 64), []), ((128, 63), ["uninitialized-read"])])
def test_a_gather_is_a_fault_only_if_it_is_for_every_index(written, expected):
    def kernel(x, rows):
        return stored(nl.load(by_rows(stored(partly_loaded(x, *written)), nl.load(rows))))

    assert codes(kernel, X, ROWS) == expected


@pytest.mark.parametrize(
    ("data_rows", "index_rows", "mode", "expected"),
    [
        (128, 128, nisa.oob_mode.error, []),
        (100, 128, nisa.oob_mode.skip, []),
        (100, 128, nisa.oob_mode.error, ["uninitialized-read"]),
        (128, 100, nisa.oob_mode.skip, ["uninitialized-read"]),
    ],
)
def test_a_scatter_is_a_fault_only_if_garbage_surely_lands_or_steers(data_rows, index_rows, mode, expected):
    def kernel(x, rows):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nisa.dma_copy(by_rows(out, partly_loaded(rows, index_rows, 1)), partly_loaded(x, data_rows), oob_mode=mode)
        return out

    assert codes(kernel, X, ROWS) == expected


@pytest.mark.parametrize(("kept", "expected"), [(60, []), (61, ["uninitialized-read"])])
def test_garbage_in_every_row_of_a_scatter_is_followed_onward(kept, expected):
    def kernel(x, rows):
        staged = stored(nl.zeros(x.shape, x.dtype))
        nisa.dma_copy(by_rows(staged, nl.load(rows)), partly_loaded(x, columns=60), oob_mode=nisa.oob_mode.skip)
        return stored(nl.load(staged[:, :kept]))

    assert codes(kernel, X, ROWS) == expected


def test_a_predicate_from_an_argument_gets_the_benefit_of_the_doubt():
    def kernel(x, mask):
        tile = nl.ndarray(x.shape, x.dtype)
        nisa.tensor_copy_predicated(tile, nl.load(x), nl.load(mask))
        return stored(tile)

    assert codes(kernel, X, np.ones(X.shape, np.uint8)) == []


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("zeroed", [True, False])
def test_a_sum_over_a_device_loop_needs_a_start(counted, zeroed):
    def kernel(x, rows):
        total, tile = (nl.zeros if zeroed else nl.ndarray)(x.shape, x.dtype), nl.load(x)
        bound = nisa.register_alloc()
        nisa.register_load(bound, rows[0:1, 0:1])
        for _ in nl.dynamic_range(1_000_000 if counted else bound):
            nisa.tensor_tensor(total, total, tile, nl.add)
        return stored(total)

    assert codes(kernel, X, ROWS) == ([] if zeroed else ["uninitialized-read"])


@pytest.mark.parametrize(("trips", "expected"), [(1, ["uninitialized-read"]), (2, []), (None, [])])
def test_a_pipeline_may_store_garbage_that_its_next_pass_replaces(trips, expected):
    def kernel(x, rows):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.ndarray(x.shape, x.dtype)
        bound = nisa.register_alloc()
        nisa.register_load(bound, rows[0:1, 0:1])
        for _ in nl.dynamic_range(trips or bound):
            nisa.dma_copy(out, tile)
            nisa.dma_copy(tile, x)
        return out

    assert codes(kernel, X, ROWS) == expected


def test_a_counted_device_loop_that_stops_short_leaves_a_gap():
    def kernel(x, stop):
        out = nl.ndarray((512, 64), x.dtype, buffer=nl.shared_hbm)
        for start in nl.dynamic_range(0, stop, 128):
            nisa.dma_copy(out[nl.ds(start, 128)], x)
        return out

    assert "out[384:512, 0:64]" in only(kl.check(kernel, X, 384), "unwritten-output").message
    assert codes(kernel, X, 512) == []


def test_a_scatter_by_iota_is_exact():
    def kernel(x):
        out, rows = nl.ndarray((256, 64), x.dtype, buffer=nl.shared_hbm), nl.ndarray((128, 1), nl.int32)
        nisa.iota(rows, [[0, 1]], channel_multiplier=2)
        nisa.dma_copy(by_rows(out, rows), nl.load(x))
        return out

    assert "out[1:256:2, 0:64]" in only(kl.check(kernel, X), "unwritten-output").message


@pytest.mark.parametrize(
    ("shape", "written", "gap"),
    [
        ((300, 1000), np.s_[:256], "result[256:300, 0:1000] (44,000 of its 300,000 elements)"),
        ((300, 1000), np.s_[:256, :512], "result[0:256, 512:1000] and result[256:300, 0:1000]"),
        ((4, 6, 8, 10), np.s_[:, :, :7], "result[0:4, 0:6, 7:8, 0:10]"),
        ((1_000_003,), np.s_[:1_000_000], "result[1000000:1000003]"),
        ((1 << 20, 1 << 13), np.s_[:128], "result[128:1048576, 0:8192]"),
        ((1 << 26,), np.s_[:128], "from result[128] to result[67108863]"),
    ],
)
def test_an_unwritten_output_is_given_as_index_ranges_at_its_allocation(shape, written, gap):
    def kernel(x):
        result = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nisa.dma_copy(result[written], x[written])
        return result

    finding = only(kl.check(kernel, jax.ShapeDtypeStruct(shape, np.float32)), "unwritten-output")
    assert gap in finding.message
    assert lines_of(finding) == ["result = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)"]


def test_options_make_a_code_a_warning_or_silent():
    kernel = kl.jit(lambda x: stored(partly_loaded(x, 100)))
    with kl.options(checks={"uninitialized-read": "warn"}), pytest.warns(kl.KernelWarning, match="nothing wrote"):
        np.testing.assert_array_equal(kernel(X)[:100], X[:100])
    with kl.options(checks={"uninitialized-read": "off"}):
        assert codes(kernel, X) == []
