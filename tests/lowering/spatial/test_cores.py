import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from benchmarks.spatial_kernels import matmul, silu, softmax
from tests.tiles import normal

pytestmark = pytest.mark.usefixtures("detector")


def like(x):
    return nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)


def test_two_cores_write_alternate_elements():
    @kl.jit
    def kernel(x):
        core, out = nl.program_id(0), like(x)
        nl.store(out[:, core::2], nl.add(nl.load(x[:, core::2]), float(core)))
        return out

    x = normal(30, 51)
    assert_array_equal(kernel[2](x), x + np.arange(51, dtype=np.float32) % 2)


def test_cores_that_share_a_page_of_dram_update_it_in_turn():
    @kl.jit
    def kernel(x):
        core, out = nl.program_id(0), like(x)
        if core == 0:
            nl.store(out, nl.load(x))
        nisa.core_barrier(out, tuple(range(3)))
        nl.store(out[core::4], nl.negative(nl.load(out[core::4])))
        return out

    x = normal(16, 9)
    assert_array_equal(kernel[3](x), np.where(np.arange(16)[:, None] % 4 < 3, -x, x))


@pytest.mark.parametrize("cores", [3, 8])
def test_cores_with_unequal_work_keep_their_own_sums(cores):
    @kl.jit
    def kernel(x):
        core, out = nl.program_id(0), like(x[:cores])
        total = nl.zeros(x.shape[1:], nl.float32)
        for number in range(core + 1):
            nisa.tensor_tensor(total, total, nl.load(x[number]), nl.add)
        nl.store(out[core], total)
        return out

    x = normal(8, 10, 20)
    assert_array_equal(kernel[cores](x), np.cumsum(x, axis=0)[:cores])


def test_a_ring_of_cores_exchanges_tiles():
    @kl.jit
    def kernel(x):
        core, out = nl.program_id(0), like(x)
        received = nl.ndarray(x.shape[1:], x.dtype)
        nisa.sendrecv(nl.load(x[core]), received, (core + 1) % 5, (core - 1) % 5, 0)
        nl.store(out[core], received)
        return out

    x = normal(5, 6, 7)
    assert_array_equal(kernel[5](x), np.roll(x, 1, axis=0))


@pytest.mark.parametrize(("column_shares", "broadcast"), [(1, "mvb/"), (2, "mvb2/")])
def test_shared_operands_are_broadcast(column_shares, broadcast):
    left, right = normal(128, 1024, dtype=ml_dtypes.bfloat16), normal(128, 256, seed=1, dtype=ml_dtypes.bfloat16)
    compiled = kl.compile(matmul[8], left, right, kwargs={"width": 128, "column_shares": column_shares})
    expected = left.astype(np.float32).T @ right.astype(np.float32)
    result = np.asarray(compiled(left, right)).astype(np.float32)
    assert_allclose(result, expected, rtol=0, atol=1e-2 * np.abs(expected).max())
    assert broadcast in compiled.assembly


class Shaped:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, np.dtype(dtype)


def test_a_large_matmul_reaches_a_quarter_of_peak_with_its_power_ramp():
    operand = Shaped((2048, 2048), ml_dtypes.bfloat16)
    profile = kl.profile(matmul[8], operand, operand)
    assert profile.cycles <= 131_000
    assert profile.peak_share == pytest.approx(32_768 / profile.cycles)
    assert profile.breakdown["power ramp"] > 0
    assert sum(profile.breakdown.values()) == sum(line.cycles for line in profile.lines) == profile.cycles


@pytest.mark.parametrize(("kernel", "share"), [(silu, 0.8), (softmax, 0.6)])
def test_kernels_that_stream_rows_keep_the_dram_links_busy(kernel, share):
    profile = kl.profile(kernel[8], Shaped((2048, 2048), np.float32))
    long_words, link_rate = 2 * 2048 * 2048 // 2, 64
    assert long_words / link_rate / profile.cycles >= share
    assert profile.limit.startswith("dram")
