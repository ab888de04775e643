import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import integers, refused, stored

X = integers(-9, 9, 6, 4, dtype=np.float32)


@pytest.fixture(params=["trn3", "jax", "eager"])
def every_mode(request):
    with kl.options(eager=True) if request.param == "eager" else kl.target(request.param):
        yield


def loaded(tensor):
    register = nisa.register_alloc()
    nisa.register_load(register, tensor)
    return register


def add_row(total, x, row):
    nisa.tensor_tensor(total, total, nl.load(x[nl.ds(row, 1)]), nl.add)


def count_down(cell, register):
    nisa.tensor_scalar(cell, cell, nl.subtract, 1)
    nisa.register_load(register, cell)
    return register


@kl.jit
def by_dynamic_range(x, count):
    total = nl.zeros((1, 4), nl.float32)
    for row in nl.dynamic_range(loaded(count)):
        add_row(total, x, row)
    return stored(total)


@kl.jit
def by_fori_loop(x, count):
    total = nl.zeros((1, 4), nl.float32)
    for first in (0, 1):
        nl.fori_loop(nisa.register_alloc(first), loaded(count), lambda row: add_row(total, x, row), step=2)
    return stored(total)


@kl.jit
def by_while_statement(x, count):
    total, cell, left = nl.zeros((1, 4), nl.float32), nl.load(count), loaded(count)
    while left:
        add_row(total, x, count_down(cell, left))
    return stored(total)


@kl.jit
def by_while_loop(x, count):
    total, cell = nl.zeros((1, 4), nl.float32), nl.ndarray((1, 1), nl.int32)

    def body(left):
        nisa.register_store(cell, left)
        add_row(total, x, count_down(cell, left))
        return left

    nl.while_loop(loaded(count), body)
    return stored(total)


@pytest.mark.parametrize("kernel", [by_dynamic_range, by_fori_loop, by_while_statement, by_while_loop])
def test_a_loop_runs_as_often_as_the_data_says(every_mode, kernel):
    for count in (0, 1, 5):
        assert_array_equal(kernel(X, np.int32([[count]])), X[:count].sum(0, keepdims=True))


def test_loops_nest_and_their_bounds_are_read_once(every_mode):
    @kl.jit
    def triangle(x):
        total, end = nl.zeros((1, 4), nl.float32), nisa.register_alloc(4)
        for outer in nl.dynamic_range(1, end):
            nisa.register_move(end, 0)
            for inner in nl.dynamic_range(outer):
                add_row(total, x, inner)
        return stored(total)

    assert_array_equal(triangle(X), np.float32([[3, 2, 1]]) @ X[:3])


def test_cores_exchange_inside_a_loop(every_mode):
    @kl.jit
    def swap_and_double(x):
        core = nl.program_id(0)
        out, mine = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x[core : core + 1])
        for _ in nl.dynamic_range(3):
            nisa.sendrecv(nl.multiply(mine, 2.0 + core), mine, 1 - core, 1 - core, pipe_id=0)
        nl.store(out[core : core + 1], mine)
        return out

    assert_array_equal(swap_and_double[2](X[:2]), [X[1] * 18, X[0] * 12])


def test_a_loop_that_never_ends_hits_the_limit(every_mode):
    @kl.jit
    def forever():
        going = nisa.register_alloc(1)
        while going:
            nisa.register_move(going, 2)

    with kl.options(max_trips=50), refused("too-many-trips", "50 passes", at="while going"):
        forever()


def test_bounds_that_differ_between_cores_are_an_error_at_run_time(every_mode):
    @kl.jit
    def uneven(counts):
        nl.fori_loop(0, loaded(counts[nl.program_id(0)]), lambda i: None)

    uneven[2](np.int32([[2], [2]]))
    with refused("divergent-control-flow", at="fori_loop"):
        uneven[2](np.int32([[2], [3]]))


@pytest.mark.parametrize("trips", [(2, 3), (2, None)])
def test_loops_that_differ_between_cores_are_an_error_while_tracing(trips):
    @kl.jit
    def uneven():
        if trips[nl.program_id(0)]:
            nl.fori_loop(0, trips[nl.program_id(0)], lambda i: None)

    with refused("divergent-control-flow", "2 trips", at="fori_loop"):
        kl.trace(uneven[2])


def branches_on_a_register():
    register = nisa.register_alloc(1)
    for _ in range(2):
        if register:
            nisa.register_move(register, 0)


def breaks_out():
    for _ in nl.dynamic_range(4):
        break


def lets_a_tile_escape():
    for _ in nl.dynamic_range(4):
        tile = nl.zeros((1, 1), nl.float32)
    nl.exp(tile)


def loops_in_a_pinned_region():
    with nl.no_reorder():
        nl.fori_loop(0, 4, lambda i: None)


@pytest.mark.parametrize(
    ("kernel", "code", "line"),
    [
        (branches_on_a_register, "traced-value", "if register"),
        (breaks_out, "unsupported", "dynamic_range"),
        (lets_a_tile_escape, "outside-kernel", "nl.exp"),
        (loops_in_a_pinned_region, "unsupported", "fori_loop"),
        (lambda: nl.fori_loop(0, nisa.register_alloc(4), lambda i: i + 1), "traced-value", "i + 1"),
        (lambda: range(nisa.register_alloc(3)), "traced-value", "range("),
    ],
)
def test_misuse_is_refused(kernel, code, line):
    with refused(code, at=line):
        kl.trace(kernel)
