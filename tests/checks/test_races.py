import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.checks.findings import codes, lines_of, only

X = np.ones((128, 64), np.float32)
ROWS = np.arange(128, dtype=np.int32).reshape(128, 1)
EIGHT_CORES = kl.target("trn3", logical_cores=8)


def shared(shape=X.shape):
    return nl.ndarray(shape, nl.float32, buffer=nl.shared_hbm)


def own_number(shape=X.shape):
    return nl.full(shape, nl.program_id(0), nl.float32)


def on_two(kernel, *args):
    return codes(kl.jit(kernel)[2], *args)


def test_two_writes_of_different_values_race():
    def kernel(x):
        out = shared()
        for start in range(0, 64, 16):
            nisa.dma_copy(out[:, start : start + 16], own_number((128, 16)))
        return out

    finding = only(kl.check(kl.jit(kernel)[2], X), "race")
    assert finding.message.startswith("cores 0 and 1 both write ")
    assert finding.message.endswith("[0:128, 0:16] with no barrier between them")
    with pytest.raises(kl.KernelError, match="race"):
        kl.jit(kernel)[2](X)


@pytest.mark.parametrize("writer", [0, 1])
def test_a_missing_barrier_is_one_finding_with_both_lines(writer):
    def kernel(x, wait):
        staged, out = shared(), shared()
        if nl.program_id(0) == writer:
            nisa.dma_copy(staged, x)
        if wait:
            nisa.core_barrier(staged, (0, 1))
        if nl.program_id(0) != writer:
            nisa.dma_copy(out, staged)
        return out

    finding = only(kl.check(kl.jit(kernel)[2], X, False), "race")
    assert lines_of(finding) == ["nisa.dma_copy(out, staged)", "nisa.dma_copy(staged, x)"]
    assert f"core {1 - writer} reads staged[0:128, 0:64] and core {writer} writes it" in finding.message
    assert on_two(kernel, X, True) == []


def test_interleaved_halves_do_not_race():
    def kernel(x):
        out = shared()
        nisa.dma_copy(out[:, nl.program_id(0) :: 2], own_number((128, 32)))
        return out

    assert on_two(kernel, X) == []


def softmax_in_pieces(x, out, width):
    pieces = [nl.load(x[:, start : start + width]) for start in range(0, 64, width)]
    peak, total = nl.full((128, 1), -np.inf, nl.float32), nl.zeros((128, 1), nl.float32)
    for piece in pieces:
        peak = nl.maximum(peak, nl.max(piece, axis=1, keepdims=True))
    for piece in pieces:
        nisa.tensor_scalar(piece, piece, nl.subtract, peak)
        nisa.activation(piece, nl.exp, piece)
        total = nl.add(total, nl.sum(piece, axis=1, keepdims=True))
    for number, piece in enumerate(pieces):
        nisa.tensor_scalar(piece, piece, nl.multiply, nl.reciprocal(total))
        nl.store(out[:, number * width : (number + 1) * width], piece)


def gram_in_pieces(x, out, depth):
    total = nl.ndarray((64, 64), nl.float32, buffer=nl.psum)
    for start in range(0, 128, depth):
        piece = nl.load(x[start : start + depth], dtype=nl.bfloat16)
        nisa.nc_matmul(total, piece, piece)
    for start in (0, 64):
        nl.store(out[start : start + 64], nl.copy(total))


def cumsum_in_pieces(x, out, width):
    carried = 0.0
    for start in range(0, 64, width):
        piece = nl.load(x[:, start : start + width])
        nisa.tensor_tensor_scan(piece, nl.ones(piece.shape, nl.float32), piece, carried, nl.multiply, nl.add)
        nl.store(out[:, start : start + width], piece)
        carried = piece[:, width - 1 : width]


@pytest.mark.parametrize("computation", [softmax_in_pieces, gram_in_pieces, cumsum_in_pieces])
@pytest.mark.parametrize("sizes", [(32, 32), (64, 16)])
@pytest.mark.parametrize("same_input", [True, False])
def test_one_computation_of_one_input_is_no_race_however_it_is_tiled(computation, sizes, same_input):
    def kernel(x, y):
        staged, out = shared(), shared()
        computation(x if same_input or nl.program_id(0) else y, staged, sizes[nl.program_id(0)])
        nl.store(out, nl.tanh(nl.load(staged)))
        return out

    assert set(on_two(kernel, X, X.copy())) == (set() if same_input else {"race"})


def test_one_differing_element_in_the_last_tile_is_a_race():
    def kernel(x):
        out = shared((8, 128, 64))
        for index in range(8):
            tile = nl.load(x)
            if index == 7 and nl.program_id(0):
                nisa.memset(tile[:1, 5:6], 0.0)
            nl.store(out[index], tile)
        return out

    assert on_two(kernel, X) == ["race"]


def test_cores_that_round_differently_race():
    def kernel(x):
        out = shared()
        nl.store(out, nl.load(x, dtype=(nl.float32, nl.bfloat16)[nl.program_id(0)]))
        return out

    assert on_two(kernel, X) == ["race"]


def test_both_cores_adding_in_place_race():
    def kernel(x):
        nl.store(x, nl.add(nl.load(x), 1.0))

    assert on_two(kernel, X) == ["race"]


@pytest.mark.parametrize(("operation", "expected"), [(nl.add, []), (nl.maximum, []), (nl.subtract, ["race"])])
def test_combining_mine_with_theirs_agrees_only_if_the_order_does_not_matter(operation, expected):
    def kernel(x):
        me, out = nl.program_id(0), shared((128, 32))
        mine, theirs = nl.load(x[:, 32 * me : 32 * me + 32]), nl.ndarray((128, 32), nl.float32)
        nisa.sendrecv(mine, theirs, 1 - me, 1 - me, 0)
        nl.store(out, operation(mine, theirs))
        return out

    assert on_two(kernel, X) == expected


@pytest.mark.parametrize(("read_back", "expected"), [(False, []), (True, ["race"])])
def test_both_cores_may_clear_and_then_fill_unless_they_read_it(read_back, expected):
    def kernel(x):
        out = shared()
        nl.store(out, nl.zeros(x.shape, x.dtype))
        nisa.dma_copy(out, x)
        if read_back:
            nl.load(out)
        return out

    assert on_two(kernel, X) == expected


@pytest.mark.parametrize(("hops", "expected"), [(6, ["race"]), (7, [])])
def test_messages_hand_order_round_a_ring_of_eight(hops, expected):
    def kernel(x):
        me, staged = nl.program_id(0), shared()
        token, received = own_number((1, 1)), own_number((1, 1))
        if me == 0:
            nisa.dma_copy(staged, x)
        for _ in nl.dynamic_range(hops):
            nisa.sendrecv(token, received, (me + 1) % 8, (me - 1) % 8, 0)
        if me == 7:
            nl.load(staged)

    assert codes(kl.jit(kernel)[8], X, target=EIGHT_CORES) == expected


@pytest.mark.parametrize(("reader", "expected"), [(1, []), (2, ["race"])])
def test_a_barrier_orders_only_its_own_cores(reader, expected):
    def kernel(x):
        me, staged = nl.program_id(0), shared()
        if me == 0:
            nisa.dma_copy(staged, x)
        nisa.core_barrier(staged, (0, 1) if me < 2 else (2, 3))
        if me == reader:
            nl.load(staged)

    assert codes(kl.jit(kernel)[4], X, target=EIGHT_CORES) == expected


@pytest.mark.parametrize(("trips", "barriers", "expected"), [(1, 1, []), (3, 1, ["race"]), (3, 2, [])])
def test_the_next_pass_of_a_device_loop_can_race_with_this_one(trips, barriers, expected):
    def kernel(x):
        staged, tile = shared(), nl.load(x)
        for _ in nl.dynamic_range(trips):
            if nl.program_id(0) == 0:
                nisa.activation(tile, nl.tanh, tile)
                nl.store(staged, tile)
            nisa.core_barrier(staged, (0, 1))
            if nl.program_id(0) == 1:
                nl.load(staged)
            if barriers == 2:
                nisa.core_barrier(staged, (0, 1))

    assert on_two(kernel, X) == expected


@pytest.mark.parametrize(("shift", "expected"), [(256, []), (128, ["race"])])
def test_offsets_from_a_counted_loop_are_exact(shift, expected):
    def kernel(x):
        me, out = nl.program_id(0), shared((512, 64))
        for start in nl.dynamic_range(me * shift, me * shift + 256, 128):
            nl.store(out[nl.ds(start, 128)], own_number())

    assert on_two(kernel, X) == expected


def by_rows(tensor, indices):
    return tensor.ap([[64, indices.shape[0]], [1, 64]], vector_offset=nl.load(indices))


def scatter_own_rows(x, rows, out):
    nl.store(by_rows(out, rows[nl.ds(64 * nl.program_id(0), 64)]), own_number((64, 64)))


def scatter_alike_and_read_back(x, rows, out):
    nl.store(by_rows(out, rows), nl.load(x))
    nl.load(by_rows(out, rows))
    nl.load(out)


def fill_alike_and_gather(x, rows, out):
    nisa.dma_copy(out, x)
    nl.load(by_rows(out, rows))


def scatter_unlike(x, rows, out):
    nl.store(by_rows(out, rows), own_number())


def add_at_the_same_rows(x, rows, out):
    nl.store(by_rows(x, rows), nl.add(nl.load(by_rows(x, rows)), 1.0))


def clear_while_the_other_scatters(x, rows, out):
    nl.store(by_rows(out, rows) if nl.program_id(0) else out, own_number())


def gather_what_the_other_fills(x, rows, out):
    columns = nl.ds(32 * nl.program_id(0), 32)
    nisa.dma_copy(out[:, columns], x[:, columns])
    nl.load(by_rows(out, rows))


@pytest.mark.parametrize("body", [scatter_own_rows, scatter_alike_and_read_back, fill_alike_and_gather])
def test_run_time_indices_give_no_false_alarm(body):
    assert on_two(lambda x, rows: body(x, rows, shared()), X, ROWS) == []


@pytest.mark.parametrize(
    "body", [scatter_unlike, add_at_the_same_rows, clear_while_the_other_scatters, gather_what_the_other_fills]
)
def test_run_time_indices_that_race_whatever_they_hold_are_found(body):
    assert on_two(lambda x, rows: body(x, rows, shared()), X, ROWS) == ["race"]


def test_loading_a_whole_cache_while_the_other_core_updates_a_slot_is_a_warning():
    def kernel(cache, slots):
        if nl.program_id(0):
            nl.store(by_rows(cache, slots[:1]), own_number((1, 64)))
        else:
            nl.load(cache)

    finding = only(kl.check(kl.jit(kernel)[2], X, ROWS), "race")
    assert finding.severity == "warning"
    assert "core 0 reads cache and core 1 writes it at a run-time index" in finding.message


@pytest.mark.parametrize(("source", "expected"), [("out", []), ("x", []), ("y", ["race"])])
def test_storing_again_what_a_tensor_holds_is_no_race(source, expected):
    def kernel(x, y):
        out, half = shared(), nl.ds(64 * nl.program_id(0), 64)
        nisa.dma_copy(out[half], x[half])
        nisa.core_barrier(out, (0, 1))
        nisa.dma_copy(out, {"out": out, "x": x, "y": y}[source if nl.program_id(0) else "out"])
        return out

    assert on_two(kernel, X, X.copy()) == expected
