import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal, refused, stored

X = normal(2, 4, 6)


def shared(*shape, name=""):
    return nl.ndarray(shape or X.shape, nl.float32, buffer=nl.shared_hbm, name=name)


@kl.jit
def reciprocals(tiles):
    out = nl.ndarray(tiles.shape, tiles.dtype, nl.shared_hbm)
    for which in range(len(tiles)) if nl.num_programs() == 1 else [nl.program_id(0)]:
        tile = nl.ndarray(tiles[which].shape, tiles.dtype, nl.sbuf)
        nisa.dma_copy(tile, tiles[which])
        nisa.reciprocal(tile, tile)
        nisa.dma_copy(out[which], tile)
    return out


def test_one_core_loops_and_two_take_a_tile_each(every_target):
    x = normal(2, 128, 128)
    for launch in (reciprocals, reciprocals[1], reciprocals[2], kl.simulate(reciprocals[2])):
        assert_allclose(launch(x), 1 / x, rtol=1e-6)


def test_the_jax_target_has_eight_cores():
    x = normal(8, 4, 4)
    with kl.target("jax"):
        assert_allclose(reciprocals[8](x), 1 / x, rtol=1e-6)


@pytest.mark.parametrize(("name", "cores", "limit"), [("trn3", 8, 2), ("trn1", 2, 1), ("jax", 9, 8)])
def test_too_many_cores_names_the_limit(name, cores, limit):
    with kl.target(name), refused("too-many-cores", f"{name} has at most {limit}", at="reciprocals[cores]"):
        reciprocals[cores](X)


@pytest.mark.parametrize("grid", [0, -1, 2.0, True, (2, 1), "2", None, slice(2)])
def test_the_brackets_hold_one_positive_integer(grid):
    with refused("bad-launch", "one positive integer", at="reciprocals[grid]"):
        reciprocals[grid]


def test_jit_takes_nkis_keywords_and_no_others():
    assert kl.jit(mode="trace", debug_kernel=True)(lambda: 5)() == 5
    with refused("bad-launch", "'mood'"):
        kl.jit(mood="trace")


def test_a_barrier_makes_the_other_cores_writes_visible(every_target):
    @kl.jit
    def swap(x):
        core, staged, out = nl.program_id(0), shared(), shared()
        own = nl.ndarray(x[0].shape, nl.float32, buffer=nl.private_hbm)
        nisa.dma_copy(own, x[core])
        nisa.dma_copy(staged[core], own)
        nisa.core_barrier(staged, (0, 1))
        nisa.dma_compute(out[core], [staged[1 - core], own, own], nl.add)
        return out

    assert_allclose(swap[2](X), X[::-1] + X + X, rtol=1e-6)


@pytest.mark.parametrize("crossed", [False, True])
def test_sendrecv_pairs_messages_by_pipe(every_target, crossed):
    @kl.jit
    def exchange(x):
        core, out = nl.program_id(0), shared()
        tiles = [nl.load(x[core]), nl.multiply(nl.load(x[core]), 10.0)]
        for pipe in (1, 0) if crossed and core else (0, 1):
            nisa.sendrecv(tiles[pipe], tiles[pipe], 1 - core, 1 - core, pipe)
        nl.store(out[core], nl.subtract(*tiles))
        return out

    assert_allclose(exchange[2](X), -9 * X[::-1], rtol=1e-6)


def only_core_0_waits(x):
    if nl.program_id(0) == 0:
        nisa.core_barrier(x, (0, 1))


def waits_in_different_orders(x):
    tile = nl.load(x[0])
    waits = [lambda: nisa.core_barrier(x, (0, 1)), lambda: nisa.sendrecv(tile, tile, 1 - core, 1 - core, 0)]
    core = nl.program_id(0)
    waits[core]()
    waits[1 - core]()


def uses_different_pipes(x):
    tile, core = nl.load(x[0]), nl.program_id(0)
    nisa.sendrecv(tile, tile, 1 - core, 1 - core, pipe_id=core)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (kl.jit(only_core_0_waits)[2], "core 1 runs to its end"),
        (kl.jit(only_core_0_waits), "has 1 core"),
        (kl.jit(waits_in_different_orders)[2], "waits to receive from core 0"),
        (kl.jit(uses_different_pipes)[2], "on pipe 1"),
    ],
)
def test_waits_that_cannot_meet_are_a_deadlock(launch, words, eager):
    with kl.options(eager=eager), refused("deadlock", words, at="nisa."):
        launch(X)


def test_both_sides_of_a_sendrecv_need_one_shape():
    def kernel(x):
        core = nl.program_id(0)
        tile = nl.load(x[0, :, : 2 + core])
        nisa.sendrecv(tile, tile, 1 - core, 1 - core, 0)

    with refused("illegal-operand", "float32[4, 3]", "float32[4, 2]"):
        kl.jit(kernel)[2](X)


def test_a_core_may_have_nothing_to_do():
    assert_array_equal(kl.jit(lambda x: None if nl.program_id(0) else stored(nl.load(x[0])))[2](X), X[0])


def test_shared_tensors_pair_by_name_in_any_order():
    @kl.jit
    def kernel(x):
        core = nl.program_id(0)
        made = {name: shared(name=name) for name in ("ab", "ba")[core]}
        for name, source in (("a", core), ("b", 1 - core)):
            nisa.dma_copy(made[name][core], x[source])
        return made["a"], made["b"]

    assert_array_equal(kernel[2](X), [X, X[::-1]])


def skips_an_allocation():
    if nl.program_id(0) == 0:
        shared(4)
    shared(4)


@pytest.mark.parametrize(
    ("kernel", "code", "words"),
    [
        (lambda: shared(1 + nl.program_id(0)), "shared-mismatch", "core 1 allocates float32[2]"),
        (skips_an_allocation, "shared-mismatch", "2 and 1 unnamed"),
        (lambda: nl.shared_constant(X + nl.program_id(0)), "shared-mismatch", "other contents"),
        (lambda: shared()[nl.program_id(0)], "bad-result", "return different things"),
        (lambda: nl.ndarray((4,), nl.float32, buffer=nl.hbm), "bad-result", "each core has its own"),
        (lambda: nl.zeros((4, 4), nl.float32), "bad-result", "a tile in sbuf"),
    ],
)
def test_cores_that_disagree_on_what_they_share_are_refused(kernel, code, words):
    with refused(code, words):
        kl.jit(kernel)[2]()


def test_a_kernel_that_calls_a_kernel_inlines_it(every_target):
    @kl.jit
    def twice(x):
        once = reciprocals(x)
        return reciprocals[2](once)

    assert_allclose(twice[2](X), X, rtol=1e-6)
    with refused("bad-launch", "cannot launch another on 2"):
        twice(X)


def test_print_runs_once_per_core_per_trace(capsys):
    kernel = kl.jit(lambda x: print("core", nl.program_id(0), x.shape))
    for x in (X, X + 1, X[0]):
        kernel[2](x)
    assert capsys.readouterr().out.splitlines() == [
        f"core {core} {shape}" for shape in (X.shape, X[0].shape) for core in (0, 1)
    ]


def test_an_error_in_a_helper_names_the_calls_and_hides_our_frames():
    def helper(x):
        return x[5]

    with pytest.raises(kl.KernelError) as caught:
        kl.jit(lambda x: helper(x))(X)
    assert "return x[5]" in str(caught.value) and "note: called from <lambda>" in str(caught.value)
    assert {entry.path.name for entry in caught.traceback} == {"test_cores.py"}
    assert isinstance(caught.value, nisa.NkiValidationError)


def test_cores_may_return_equal_python_arrays():
    assert_array_equal(kl.jit(lambda: np.arange(3))[2](), [0, 1, 2])
    with refused("bad-result", "return different things"):
        kl.jit(lambda: np.arange(3) * nl.program_id(0))[2]()
