"""The keywords and operand forms of NKI 0.7 and 0.8 compute what NumPy does, and sums that the chip leaves undefined
are found in long traces and across functions too."""

import numpy as np
import pytest
import scipy.special

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.isa import reduce_cmd
from tests.tiles import integers, into, normal, on_tiles, stored

X, Y = normal(32, 16), normal(32, 16, seed=1)
every_machine = pytest.mark.parametrize("target", ["trn3", "jax", "spatial", "pim"])


@pytest.mark.parametrize(
    ("op", "reference"), [(nl.log1p, np.log1p), (nl.log, np.log), (nl.sqrt, np.sqrt), (nl.sigmoid, scipy.special.expit)]
)
def test_gpsimd_activates_beyond_the_domain_of_the_scalar_engine(op, reference):
    x = np.logspace(-36, 36, 512, dtype=np.float32).reshape(32, 16)

    def both(tile):
        first = into(x.shape, nl.float32, nisa.activation, op, tile, scale=2.0, engine=nisa.engine.gpsimd)
        stages = 2.0, 0.0, nl.multiply, nl.bypass
        return first, into(x.shape, nl.float32, nisa.activate2, op, tile, *stages, engine=nisa.engine.gpsimd)

    for result in on_tiles(both, x):
        np.testing.assert_allclose(result, reference(2 * x.astype(np.float64)), rtol=1e-6)


def test_a_name_is_still_taken_where_it_came_before_the_new_keywords():
    def named(x, y):
        first = into(X.shape, nl.float32, nisa.activation, nl.exp, x, None, 1.0, None, None, reduce_cmd.idle, "first")
        return into(X.shape, nl.float32, nisa.scalar_tensor_tensor, first, nl.add, 1.0, nl.add, y, False, False, "sum")

    np.testing.assert_allclose(on_tiles(named, X, Y), np.exp(X) + 1 + Y, rtol=1e-5, atol=1e-6)


@every_machine
def test_scalar_tensor_tensor_sums_its_rows_in_the_shared_accumulator(target):
    def chain(x, y):
        out, first, total = nl.empty_like(x), nl.ndarray((32, 1), nl.float32), nl.ndarray((32, 1), nl.float32)
        nisa.scalar_tensor_tensor(out, x, nl.multiply, 2.0, nl.add, y, reduce_res=first)
        nisa.scalar_tensor_tensor(out, x, nl.add, 5.0, nl.add, y)
        nisa.tensor_scalar_reduce(out, y, nl.multiply, 3.0, nl.add, reduce_cmd=reduce_cmd.reduce)
        nisa.scalar_tensor_tensor(out, x, nl.add, 0.0, nl.multiply, y, reduce_cmd=reduce_cmd.reduce, reduce_res=total)
        return out, first, total

    x, y = np.round(4 * X), np.round(4 * Y)
    with kl.target(target):
        out, first, total = on_tiles(chain, x, y)
    assert np.array_equal(out, x * y)
    assert np.array_equal(first, (2 * x + y).sum(1, keepdims=True))
    assert np.array_equal(total, (2 * x + 4 * y + x * y).sum(1, keepdims=True))


@every_machine
@pytest.mark.parametrize("load", [nisa.register_alloc, nisa.scalar_load])
def test_iota_and_affine_select_take_an_offset_at_run_time(target, load):
    def shifted(x, start):
        offset, pattern = load(start), [[-1, 16]]
        positions = into(X.shape, nl.int32, nisa.iota, pattern, offset, 1)
        return positions, into(X.shape, nl.float32, nisa.affine_select, pattern, 1, x, 9.0, nl.greater_equal, offset)

    with kl.target(target):
        positions, kept = on_tiles(shifted, X, np.array([[-5]], np.int32))
    expected = np.arange(32)[:, None] - np.arange(16) - 5
    assert np.array_equal(positions, expected)
    assert np.array_equal(kept, np.where(expected >= 0, X, 9))


@pytest.mark.parametrize("target", ["trn3", "jax", "pim"])
def test_a_gather_reads_its_indices_down_the_columns_and_fills_dst_in_row_major_order(target):
    @kl.jit
    def gather(table, indices):
        rows = table.ap([[16, 3 * 128], [1, 16]], vector_offset=nl.load(indices))
        return stored(into((128, 3, 16), nl.float32, nisa.dma_copy, rows))

    indices = integers(0, 32, 128, 3)
    with kl.target(target):
        assert np.array_equal(gather(X, indices), X[indices.T.flatten()].reshape(128, 3, 16))


@every_machine
def test_partitions_reduce_by_xor_into_the_first_partition_of_dst(target):
    def reduced(bits):
        dst = nl.ones(bits.shape, nl.int32)
        nisa.tensor_partition_reduce(dst, nl.bitwise_xor, bits)
        return dst

    bits, expected = integers(-(2**31), 2**31, 32, 16), np.ones((32, 16), np.int32)
    expected[0] = np.bitwise_xor.reduce(bits)
    with kl.target(target):
        assert np.array_equal(on_tiles(reduced, bits), expected)


def test_fewer_dma_engines_move_the_same_data_in_proportion_to_their_number():
    @kl.jit
    def copy(x, count):
        return stored(into(x.shape, x.dtype, nisa.dma_copy, x, dma_engines=count))

    x = normal(128, 2048)
    assert np.array_equal(copy(x, 2), x)
    plain, sixteen, four, two = (kl.profile(copy, x, count, target="trn2").seconds for count in (None, 16, 4, 2))
    both = kl.profile(lambda x: (copy(x, None), copy(x, 2)), x, target="trn2").seconds
    assert plain == sixteen < four < two < both
    assert two - four == pytest.approx(x.nbytes * (1 / 2 - 1 / 4) / 26e9, rel=0.01)  # 26 GB/s an engine


def test_an_activation_on_gpsimd_takes_about_four_times_as_long():
    def seconds(engine, columns):
        kernel = kl.jit(lambda x: nisa.activation(tile := nl.load(x), nl.exp, tile, engine=engine) and stored(tile))
        return kl.profile(kernel, normal(128, columns), target="trn3").seconds

    extra = [seconds(nisa.engine.gpsimd, columns) - seconds(nisa.engine.scalar, columns) for columns in (1024, 2048)]
    assert extra[1] - extra[0] == pytest.approx(3 * 1024 / 1.2e9, rel=0.01)  # both engines run at 1.2 GHz


def refill(sums):
    nisa.memset(sums, 1.0)


def add_product(sums, tile):
    nisa.nc_matmul(sums, tile, tile)


def idle(tile):
    nisa.exponential(nl.empty_like(tile), tile)


def summing(tile, command):
    nisa.tensor_scalar_reduce(nl.empty_like(tile), tile, nl.add, 1.0, nl.add, reduce_cmd=command)


def refilled_sums(x, passes, spoiled, wrap):
    tile, fill, add = nl.load(x), wrap(refill), wrap(add_product)
    for step in range(passes):
        sums, other = (nl.ndarray((16, 16), nl.float32, nl.psum) for _ in range(2))
        for each in (sums, other):
            add(each, tile)
        fill(sums if step == spoiled else other)
        add(sums, tile)


def interrupted_sums(x, passes, spoiled, wrap):
    tile, wait, add = nl.load(x), wrap(idle), wrap(summing)
    for step in range(passes):
        add(tile, reduce_cmd.reset_reduce)
        for place in (step == spoiled, None, step != spoiled):
            if place is None:
                add(tile, reduce_cmd.reduce)
            elif place:
                wait(tile)


@pytest.mark.parametrize(("kernel", "target"), [(refilled_sums, "trn2"), (interrupted_sums, "trn3")])
@pytest.mark.parametrize(("passes", "wrap"), [(3, lambda f: f), (3, kl.function), (1200, lambda f: f)])
def test_an_undefined_sum_is_found_on_the_one_pass_that_has_it(kernel, target, passes, wrap):
    for spoiled, codes in ((None, []), (passes - 1, ["unsafe-accumulate"])):
        findings = kl.check(lambda x, spoiled=spoiled: kernel(x, passes, spoiled, wrap), X, target=target)
        assert [finding.code for finding in findings] == codes
