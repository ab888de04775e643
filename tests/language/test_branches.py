import functools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import integers, normal, refused, stored

X = normal(8, 16)


@pytest.fixture(params=["trn3", "jax", pytest.param("pim", marks=pytest.mark.slow), "eager"])
def every_way(request):
    with kl.options(eager=True) if request.param == "eager" else kl.target(request.param):
        yield


def flags(*values):
    return np.array([values], np.int32)


def flag(tensor, column=0):
    return nisa.scalar_load(nl.load(tensor[:, nl.ds(column, 1)]))


def step(tile, op, number):
    return lambda: nisa.tensor_scalar(tile, tile, op, number)


@kl.jit
def nested(x, given):
    tile = nl.load(x)

    def otherwise():
        nl.if_else(flag(given, 1) > 2, step(tile, nl.multiply, 3.0))
        nl.fori_loop(0, flag(given, 1), lambda i: step(tile, nl.add, 1.0)())

    nl.if_else(flag(given), lambda: nisa.tensor_tensor(tile, tile, tile, nl.multiply), otherwise)
    return stored(tile)


NESTED = [((-1, 5), X * X, 2 * X), ((0, 3), X * 3 + 3, X * 0 + 3), ((0, 1), X + 1, X * 0 + 1)]


def test_one_arm_runs(every_way):
    for given, expected, _ in NESTED:
        np.testing.assert_allclose(nested(X, flags(*given)), expected, atol=1e-6)


def test_a_gradient_follows_the_arm_that_ran():
    with kl.options(max_trips=8):
        gradient = jax.jit(jax.grad(lambda x, given: nested(x, given).sum()))
        for given, _, expected in NESTED:
            np.testing.assert_allclose(gradient(X, flags(*given)), expected, rtol=1e-6)


def test_a_saved_binary_keeps_its_branches(tmp_path):
    kl.compile(nested, X, flags(0, 0)).save(tmp_path / "kernel")
    np.testing.assert_allclose(kl.load(tmp_path / "kernel")(X, flags(1, 0)), X * X)


def test_a_python_condition_calls_only_its_arm():
    called = []

    @kl.jit
    def kernel():
        for condition in (True, 0, np.int32(-2)):
            nl.if_else(condition, lambda: called.append("then"), lambda: called.append("else"))
        nl.if_else(False, lambda: called.append("then"))

    kernel()
    assert called == ["then", "else", "then"]


def test_a_while_loop_counts_the_steps_of_collatz(every_way):
    @kl.jit
    def collatz(start):
        value, steps = nl.load(start), nl.zeros((1, 1), nl.int32)

        def body(going):
            n = nisa.scalar_load(value)
            nl.if_else(n % 2, lambda: nisa.scalar_store(value, 3 * n + 1), lambda: nisa.scalar_store(value, n // 2))
            nisa.scalar_store(steps, nisa.scalar_load(steps) + going)
            return nisa.scalar_load(value) != 1

        nl.while_loop(nisa.scalar_load(value) > 1, body)
        return stored(steps)

    assert [collatz(flags(start)).item() for start in (1, 6, 7)] == [0, 8, 16]


@kl.jit
def differences(x):
    """The first pass has no earlier row, and the branch keeps it from reading one."""
    total, earlier = nl.zeros((1, 16), nl.float32), nl.ndarray((1, 16), nl.float32)

    def row(i):
        tile = nl.load(x[nl.ds(i, 1)])
        nl.if_else((i > 0) * (i % 3 != 1), lambda: nisa.tensor_tensor(total, total, nl.subtract(tile, earlier), nl.add))
        nl.fori_loop(0, i // 4, lambda j: step(total, nl.add, 1.0)(), unroll=True)
        nisa.tensor_copy(earlier, tile)

    nl.fori_loop(0, 8, row, unroll=True)
    return stored(total)


@pytest.mark.parametrize("target", ["trn3", "jax", "spatial", "pim"])
def test_conditions_and_bounds_that_follow_from_a_counter_run_on_every_target(target):
    with kl.target(target):
        result = differences(X)
    np.testing.assert_allclose(result[0], sum(X[i] - X[i - 1] for i in (2, 3, 5, 6)) + 4, atol=1e-5)


def test_spatial_refuses_a_branch_on_data():
    with kl.target("spatial"), refused("unsupported", "no branches", at="nl.if_else"):
        nested(X, flags(1, 1))


@kl.jit
def fills(x, given, both):
    tile = nl.ndarray(x.shape, x.dtype)
    nl.if_else(flag(given), lambda: nisa.dma_copy(tile, x), (lambda: nisa.memset(tile, 2.0)) if both else None)
    return stored(tile)


def test_a_tile_is_defined_by_the_arm_that_ran(every_target):
    np.testing.assert_array_equal(fills(X, flags(0), True), np.full_like(X, 2))
    np.testing.assert_array_equal(fills(X, flags(1), False), X)
    with refused("uninitialized-read", "tile"):
        fills(X, flags(0), False)


@pytest.mark.slow
def test_a_model_on_two_cores_calls_a_kernel_that_branches_on_one():
    model = kl.compile(lambda x, given: fills(x + 1, given, True) * 2, X, flags(0), cores=2)
    np.testing.assert_allclose([model(X, flags(0)), model(X, flags(1))], [np.full_like(X, 4), 2 * X + 2], atol=1e-6)


def test_a_condition_that_nothing_wrote_is_found():
    with refused("uninitialized-read", "decides which branch runs"):
        kl.jit(lambda: nl.if_else(nisa.scalar_load(nl.ndarray((1, 1), nl.int32)), lambda: None))()


def test_a_tile_does_not_outlive_its_arm():
    @kl.jit
    def kernel(x, given):
        made = []
        nl.if_else(flag(given), lambda: made.append(nl.load(x)))
        return stored(made[0])

    with refused("outside-kernel", "branch that has ended"):
        kernel(X, flags(1))


A = integers(-3, 4, 3, 8, 8, dtype=np.float32)


@kl.jit
def chosen_products(a, given):
    tiles, total = [nl.load(each) for each in a], nl.ndarray((8, 8), nl.float32, nl.psum)
    for column, tile in enumerate(tiles):
        nl.if_else(flag(given, column), lambda tile=tile: nisa.nc_matmul(total, tile, tile))
    return stored(total)


def test_the_first_matmul_that_runs_starts_the_sum(every_way):
    for given in [(1, 1, 1), (0, 1, 0), (0, 0, 1), (1, 0, 1)]:
        expected = sum(each.T @ each for each, taken in zip(A, given, strict=True) if taken)
        np.testing.assert_array_equal(chosen_products(A, flags(*given)), expected)


def test_a_sum_that_no_arm_started_is_undefined():
    with refused("uninitialized-read", "total"):
        chosen_products(A, flags(0, 0, 0))


def test_placed_tiles_share_memory_across_a_branch(every_way):
    @kl.jit
    def kernel(x, given):
        first, second, third = (nl.ndarray(x.shape, x.dtype, address=(0, 0)) for _ in range(3))
        nisa.dma_copy(first, x)
        nl.if_else(flag(given), lambda: nisa.memset(second, 1.0), step(third, nl.multiply, 2.0))
        return stored(third)

    with kl.options(checks={"overwritten-tile": "off"}):
        np.testing.assert_array_equal([kernel(X, flags(given)) for given in (1, 0)], [np.ones_like(X), X * 2])


@kl.jit
def elected(x, given):
    """The cores whose flags are set store a tile of their own."""
    out, core = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.program_id(0)

    def store():
        nl.store(out, nl.add(nl.load(x), float(core)))

    nl.if_else(flag(given, core), store)
    return out


def test_cores_can_take_different_arms(every_way):
    np.testing.assert_array_equal([elected[2](X, flags(1, 0)), elected[2](X, flags(0, 1))], [X, X + 1])


def test_a_race_is_judged_by_the_arms_that_ran(every_target):
    @kl.jit
    def both_store(x, given):
        out, tile = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x)
        nl.if_else(flag(given, nl.program_id(0)), step(tile, nl.add, 1.0))
        nl.store(out, tile)
        return out

    with refused("race", at="nl.store"):
        elected[2](X, flags(1, 1))
    np.testing.assert_array_equal(both_store[2](X, flags(1, 1)), X + 1)
    with refused("race", at="nl.store"):
        both_store[2](X, flags(0, 1))


def test_cores_take_an_arm_with_a_barrier_together(every_target):
    @kl.jit
    def swapped(x, given):
        out, core = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.program_id(0)
        tile = nl.load(x[nl.ds(4 * core, 4)])
        nl.if_else(flag(given, core), lambda: nisa.sendrecv(nl.copy(tile), tile, 1 - core, 1 - core, 0))
        nl.store(out[nl.ds(4 * core, 4)], tile)
        return out

    np.testing.assert_array_equal([swapped[2](X, flags(1, 1)), swapped[2](X, flags(0, 0))], [np.roll(X, 4, 0), X])
    with refused("divergent-control-flow", "different branches", at="nl.if_else"):
        swapped[2](X, flags(1, 0))


def test_a_profile_from_shapes_counts_the_larger_arm_and_overlaps_the_cores():
    def work(tile, steps):
        return lambda: [step(tile, nl.add, 1.0)() for _ in range(steps)]

    @kl.jit
    def kernel(x, given, then_steps, else_steps):
        out, core = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.program_id(0)
        tile = nl.load(x[core])
        nl.if_else(flag(given), work(tile, then_steps), work(tile, else_steps))
        nl.store(out[core], tile)
        return out

    x = np.zeros((2, 128, 2048), np.float32)
    short, long, both, two = (
        kl.profile(kernel[cores], x[:cores], jax.ShapeDtypeStruct(flags(1).shape, "int32"), *steps)
        for cores, steps in [(1, (1, 0)), (1, (0, 40)), (1, (20, 40)), (2, (20, 40))]
    )
    assert both.seconds == long.seconds > 3 * short.seconds and two.seconds < 1.2 * both.seconds
    assert any("larger arm" in note for note in both.notes)


def statements(depth):
    """Steps on two tiles and a sum in PSUM, inside branches, device loops and Python loops."""
    simple = st.tuples(st.sampled_from(["add", "swap", "temporary", "matmul"]), st.integers(0, 1))
    if not depth:
        return st.lists(simple, max_size=2).map(tuple)
    inner = statements(depth - 1)
    branch = st.tuples(st.just("if"), st.integers(0, 3), inner, st.none() | inner)
    loop = st.tuples(st.sampled_from(["fori_loop", "for"]), st.integers(0, 3), inner)
    return st.lists(simple | branch | branch | loop, min_size=1, max_size=3).map(tuple)


@kl.jit
def steered(a, given, program):
    core = nl.program_id(0)
    out = nl.ndarray((nl.num_programs(), 3, 8, 8), a.dtype, nl.shared_hbm)
    tiles, factor, total = [nl.load(a[0]), nl.load(a[1])], nl.load(a[2]), nl.ndarray((8, 8), a.dtype, nl.psum)

    def run(body, index):
        for kind, number, *bodies in body:
            if kind == "if":
                arms = [None if each is None else functools.partial(run, each, index) for each in bodies]
                nl.if_else((flag(given[core : core + 1], number) + index) % 2, *arms)
            elif kind == "fori_loop":
                nl.fori_loop(0, number, functools.partial(run, bodies[0]))
            elif kind == "for":
                for each in range(number):
                    run(bodies[0], each)
            elif kind == "matmul":
                nisa.nc_matmul(total, factor, tiles[number])
            elif kind == "swap":
                nisa.tensor_scalar(tiles[number], tiles[1 - number], nl.multiply, -1.0)
            else:
                nisa.tensor_tensor(
                    tiles[number], tiles[number], nl.abs(factor) if kind == "temporary" else factor, nl.add
                )

    run((*program, ("matmul", 0)), 0)
    for place, tile in enumerate((*tiles, nl.copy(total))):
        nl.store(out[core, place], tile)
    return out


def in_python(body, given, index, state):
    for kind, number, *bodies in body:
        if kind == "if":
            in_python(bodies[1 - (given[number] + index) % 2] or (), given, index, state)
        elif kind in ("fori_loop", "for"):
            for each in range(number):
                in_python(bodies[0], given, each, state)
        elif kind == "matmul":
            state[2] += A[2].T @ state[number]
        elif kind == "swap":
            state[number] = -state[1 - number]
        else:
            state[number] += np.abs(A[2]) if kind == "temporary" else A[2]
    return state


@pytest.mark.parametrize(("target", "examples"), [("trn3", 15), pytest.param("jax", 20, marks=pytest.mark.slow)])
def test_random_nests_of_branches_and_loops_agree_with_python(target, examples):
    @settings(max_examples=examples)
    @hypothesis.given(statements(3), st.integers(0, 99), st.integers(1, 2))
    def agrees(program, seed, cores):
        given = integers(0, 2, cores, 4, seed=seed)
        if "fori_loop" in repr(program):  # the cores must run the same device loops
            given[:] = given[0]
        expected = [in_python((*program, ("matmul", 0)), each, 0, A * [[[1]], [[1]], [[0]]]) for each in given]
        np.testing.assert_array_equal(steered[cores](A, given, program), expected)

    with kl.target(target):
        agrees()


LEFT, RIGHT = normal(8, 4), normal(8, 16, seed=1)


def sum_of_products(x, y):
    return nl.load(x), nl.load(y), nl.ndarray((4, 16), nl.float32, nl.psum)


@pytest.mark.parametrize("taken", [0, 1])
def test_a_transpose_starts_a_sum_only_if_its_arm_runs(every_target, taken):
    @kl.jit
    def kernel(x, y, given):
        left, right, total = sum_of_products(x, y)
        nl.if_else(flag(given), lambda: nisa.nc_transpose(total, nl.ones((16, 4), nl.float32)))
        nisa.nc_matmul(total, left, right)
        return stored(total)

    np.testing.assert_allclose(kernel(LEFT, RIGHT, flags(taken)), LEFT.T @ RIGHT + taken, atol=1e-5)


def test_a_sum_whose_loop_makes_no_pass_stays_unwritten():
    @kl.jit
    def kernel(x, y, given):
        left, right, total = sum_of_products(x, y)
        nl.fori_loop(0, flag(given), lambda i: nisa.nc_matmul(total, left, right))
        return stored(total)

    np.testing.assert_allclose(kernel(LEFT, RIGHT, flags(3)), 3 * LEFT.T @ RIGHT, atol=1e-5)
    with refused("uninitialized-read"):
        kernel(LEFT, RIGHT, flags(0))


def test_what_one_arm_does_to_a_sum_or_an_accumulator_is_no_fault_of_the_other():
    def kernel(x, y, given, spoils):
        (left, right, total), rows = sum_of_products(x, y), nl.ndarray((8, 1), nl.float32)

        def reduce(command):
            nisa.tensor_scalar_reduce(nl.empty_like(right), right, nl.add, 0.0, nl.add, rows, reduce_cmd=command)

        def spoil():
            nisa.tensor_scalar(total, total, nl.multiply, 2.0)
            nisa.select_reduce(nl.empty_like(right), nl.ones(right.shape, nl.uint8), right, 0.0)

        def go_on():
            if spoils:
                spoil()
            nisa.nc_matmul(total, left, right)
            reduce(nisa.reduce_cmd.reduce)

        nisa.nc_matmul(total, left, right)
        reduce(nisa.reduce_cmd.reset_reduce)
        nl.if_else(flag(given), spoil, go_on)
        return stored(total), stored(rows)

    with kl.target("trn2"):
        assert kl.check(kernel, LEFT, RIGHT, flags(0), False) == []
        assert [each.code for each in kl.check(kernel, LEFT, RIGHT, flags(0), True)] == ["unsafe-accumulate"] * 2


def test_eager_mode_reports_a_never_written_condition():
    @kl.jit
    def kernel(x):
        tile = nl.load(x)
        nl.if_else(nisa.scalar_load(nl.ndarray((1, 1), nl.int32)), step(tile, nl.add, 1.0))
        return stored(tile)

    with kl.options(eager=True), refused("uninitialized-read", "which branch"):
        kernel(X)


def test_a_block_that_only_warns_hides_no_fault_of_an_arm():
    @kl.jit
    def kernel(x, given):
        with kl.options(checks={"uninitialized-read": "warn"}):
            padding = nl.copy(nl.ndarray(x.shape, x.dtype))
        tile = nl.ndarray(x.shape, x.dtype)
        nl.if_else(flag(given), lambda: nisa.dma_copy(tile, x))
        return stored(padding), stored(nl.exp(tile))

    with pytest.warns(kl.KernelWarning) as caught:
        np.testing.assert_allclose(kernel(X, flags(1))[1], np.exp(X), rtol=1e-6)
        assert len(caught) == 1
        with refused("uninitialized-read", at="nl.exp(tile)"):
            kernel(X, flags(0))


@pytest.mark.parametrize(
    "line",
    [
        lambda: nl.if_else(True, lambda carried: None),
        lambda: nl.fori_loop(0, 2, lambda i, carried: None),
        lambda: nl.while_loop(1, lambda: 0),
    ],
)
def test_a_callback_with_other_parameters_is_refused(line):
    with refused("illegal-operand", "cannot be called with", at="lambda: nl."):
        kl.jit(line)()


def test_a_scalar_that_a_body_assigns_anew_is_a_warning():
    def kernel(x, given):
        start = flag(given)

        def body(i):
            nonlocal start
            nl.load(x[:, nl.ds(start, 4)])
            start = start + 4

        nl.fori_loop(0, 3, body)

    (finding,) = kl.check(kernel, X, flags(0))
    assert (finding.code, finding.severity) == ("traced-value", "warning") and "assigns to start" in finding.message


def test_an_unsigned_bound_is_never_negative(every_target):
    @kl.jit
    def passes(given):
        count = nl.zeros((1, 1), nl.float32)
        nl.fori_loop(flag(given), 3, lambda i: step(count, nl.add, 1.0)())
        return stored(count)

    assert [passes(np.uint32([[first]])).item() for first in (1, 2**32 - 1)] == [2, 0]


def test_a_slice_with_a_scalar_points_to_ds():
    with refused("traced-value", "nl.ds(", at="x[:, i : i + 1]"):
        kl.jit(lambda x: nl.fori_loop(0, 2, lambda i: x[:, i : i + 1]))(X)
