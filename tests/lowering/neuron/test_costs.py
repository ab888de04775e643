"""Single instructions against AWS's published formulas and rates."""

import pytest

import kernellang.isa as nisa
import kernellang.language as nl
from tests.lowering.neuron.timelines import duration, shaped, timeline

GIGAHERTZ = {"trn1": (2.8, 1.12, 1.4, 1.4), "trn2": (2.4, 0.96, 1.2, 1.2), "trn3": (2.4, 1.2, 1.2, 1.2)}
TENSOR, VECTOR, SCALAR, GPSIMD = range(4)


def f32(length=512, rows=128):
    return nl.ndarray((rows, length), nl.float32)


def b16(length=512, rows=128):
    return nl.ndarray((rows, length), nl.bfloat16)


def psum(length=512, dtype=nl.float32):
    return nl.ndarray((128, length), dtype, nl.psum)


def doubled(length):
    return nl.ndarray((128, 2, length), nl.float8_e4m3)


def packed(length):
    return nl.ndarray((128, length), nl.float8_e4m3fn_x4)


def scales(length):
    return nl.ndarray((128, length), nl.uint8)


DOUBLE_ROW = nisa.matmul_perf_mode.double_row
FORMULAS = [
    ("trn1", TENSOR, 512, lambda: nisa.nc_matmul(psum(), b16(128), b16())),
    ("trn1", TENSOR, 512, lambda: nisa.nc_matmul(psum(), b16(128, 8), b16(512, 8))),
    ("trn1", TENSOR, 64, lambda: nisa.nc_matmul(psum(1), b16(128), b16(1))),
    ("trn2", TENSOR, 2048, lambda: nisa.nc_matmul(psum(), f32(128), f32())),
    ("trn2", TENSOR, 512, lambda: nisa.nc_matmul(psum(), doubled(128), doubled(512), perf_mode=DOUBLE_ROW)),
    ("trn1", TENSOR, 128, lambda: nisa.nc_transpose(psum(128), b16(128))),
    ("trn2", TENSOR, 128, lambda: nisa.nc_transpose(psum(128, nl.bfloat16), b16(128))),
    ("trn1", SCALAR, 512, lambda: nisa.activation(f32(), nl.exp, f32(), bias=f32(1))),
    ("trn1", SCALAR, 576, lambda: nisa.activation_reduce(b16(), nl.exp, f32(), nl.add, f32(1))),
    ("trn3", SCALAR, 256, lambda: nisa.tensor_copy(b16(), b16(), nisa.engine.scalar)),
    ("trn1", VECTOR, 64, lambda: nisa.tensor_copy(f32(3), f32(3))),
    ("trn1", VECTOR, 512, lambda: nisa.tensor_copy(b16(), b16())),
    ("trn2", VECTOR, 128, lambda: nisa.tensor_copy(b16(), b16())),
    ("trn2", VECTOR, 256, lambda: nisa.tensor_copy(b16(), b16(1024)[:, ::2])),
    ("trn2", VECTOR, 256, lambda: nisa.tensor_copy(b16(), psum(512, nl.bfloat16))),
    ("trn2", VECTOR, 512, lambda: nisa.tensor_copy(b16(), psum(1024, nl.bfloat16)[:, ::2])),
    ("trn2", VECTOR, 512, lambda: nisa.tensor_tensor(f32(), f32(), f32(), nl.add)),
    ("trn1", VECTOR, 4096 + 1024, lambda: nl.divide(f32(), f32())),
    ("trn1", VECTOR, 64 + 512, lambda: nl.divide(f32(), f32(1))),
    ("trn1", VECTOR, 512, lambda: nl.divide(f32(), 3.0)),
    ("trn1", VECTOR, 1024, lambda: nisa.tensor_copy(f32(), f32(4096)[:, ::8])),
    ("trn1", VECTOR, 600, lambda: nisa.tensor_copy(f32(8), f32()[:, nl.ds(nisa.register_alloc(), 8)])),
    ("trn1", VECTOR, 512, lambda: nisa.tensor_scalar(f32(), f32(), nl.add, f32(1))),
    ("trn1", VECTOR, 512, lambda: nl.add(f32(), f32(1))),
    ("trn1", VECTOR, 1024, lambda: nl.add(f32(), f32())),
    ("trn1", VECTOR, 1024, lambda: nisa.tensor_tensor(f32(), f32(), f32(), nl.add)),
    ("trn1", VECTOR, 512, lambda: nisa.tensor_tensor(f32(), psum(), f32(), nl.add)),
    ("trn1", VECTOR, 512, lambda: nisa.tensor_tensor(b16(), b16(), b16(), nl.add)),
    ("trn1", VECTOR, 1024, lambda: nisa.tensor_tensor(b16(), b16(), b16(), nl.maximum)),
    ("trn1", VECTOR, 1024, lambda: nisa.scalar_tensor_tensor(b16(), b16(), nl.add, 1.0, nl.add, b16())),
    ("trn1", VECTOR, 512, lambda: nisa.scalar_tensor_tensor(b16(), b16(), nl.subtract, 1.0, nl.multiply, b16())),
    ("trn1", VECTOR, 1024, lambda: nisa.tensor_tensor_scan(f32(), f32(), f32(), f32(1), nl.multiply, nl.add)),
    ("trn1", VECTOR, 4096, lambda: nisa.reciprocal(f32(), f32())),
    ("trn1", VECTOR, 512, lambda: nisa.tensor_reduce(f32(1), nl.add, f32(), 1)),
    ("trn1", VECTOR, 512, lambda: nisa.bn_stats(f32(6), f32())),
    ("trn1", VECTOR, 416, lambda: nisa.bn_aggr(f32(2), f32(96))),
    ("trn1", VECTOR, 256, lambda: nisa.memset(b16(), 0.0)),
    ("trn1", VECTOR, 512, lambda: nisa.memset(b16(), 1.0)),
    ("trn1", VECTOR, 512, lambda: nisa.max8(f32(8), f32())),
    ("trn1", VECTOR, 512, lambda: nisa.nc_find_index8(nl.ndarray((128, 8), nl.uint32), f32(), f32(8))),
    ("trn1", VECTOR, 512, lambda: nisa.nc_match_replace8(f32(), f32(), f32(8), 0.0)),
    ("trn1", VECTOR, 512, lambda: nisa.nc_stream_shuffle(f32(), f32(), list(range(31, -1, -1)))),
    ("trn1", VECTOR, 512, lambda: nisa.dropout(f32(), f32(), 0.5)),
    ("trn1", VECTOR, 576, lambda: nisa.tensor_scalar_reduce(f32(), f32(), nl.add, 1.0, nl.add, f32(1))),
    ("trn1", VECTOR, 1024, lambda: nisa.tensor_copy_predicated(f32(), f32(), nl.ndarray((128, 512), nl.uint8))),
    ("trn1", VECTOR, 64, lambda: nisa.nc_transpose(f32(32, 32), f32(32, 32))),
    ("trn2", VECTOR, 512, lambda: nisa.range_select(f32(), f32(), nl.greater, nl.less, f32(1), f32(1))),
    ("trn3", VECTOR, 128, lambda: nisa.exponential(f32(), f32())),
    ("trn3", VECTOR, 128, lambda: nisa.quantize_mx(packed(128), b16(), scales(128))),
    ("trn3", TENSOR, 512, lambda: nisa.nc_matmul_mx(psum(), packed(128), packed(512), scales(128), scales(512))),
    ("trn2", TENSOR, 128, lambda: nisa.nc_matmul(psum(128, nl.bfloat16), b16(128), b16(128), is_transpose=True)),
    ("trn1", GPSIMD, 662, lambda: nisa.affine_select(f32(), [[1, 512]], 1, f32(), 0.0)),
    ("trn1", GPSIMD, 662, lambda: nisa.iota(f32(), [[1, 512]])),
]


@pytest.mark.parametrize(("target", "engine", "cycles", "instruction"), FORMULAS)
def test_an_instruction_takes_its_published_cycles(target, engine, cycles, instruction):
    def kernel():
        instruction()

    timed = timeline(kernel, target=target)
    assert timed.engine[-1] == engine
    assert (timed.end - timed.start)[-1] * GIGAHERTZ[target][engine] == pytest.approx(cycles, rel=1e-3)


def test_one_line_costs_what_each_of_its_calls_does():
    def kernel():
        for source, value in ((b16(), 0.0), (b16(), 1.0), (f32(), 0.0), (psum(), 0.0)):
            nisa.memset(source, value)

    assert duration(timeline(kernel, dependence_cycles=0), "nisa.memset") * 1.12 == pytest.approx(256 + 3 * 512)


def test_a_busy_engine_cannot_hide_the_cycles_that_open_an_access():
    def kernel():
        for _ in range(5):
            nisa.memset(f32(), 1.0)

    assert duration(timeline(kernel), "nisa.memset") * 1.12 == pytest.approx(5 * 512 + 4 * 60)


def loading(*shape, key=(), dtype=nl.float32, target="trn1", load=nl.load, **overrides):
    def kernel(x):
        load(x[key])

    timed = timeline(kernel, shaped(*shape, dtype=dtype), target=target, **overrides)
    return timed.end[-1] - timed.start[-1]


def test_the_load_that_aws_timed_on_one_dma_engine_takes_as_long_at_aws_s_rate():
    assert loading(4, 4096, dtype=nl.bfloat16, target="trn2", dma_bytes_per_nanosecond=23) == pytest.approx(
        1416, rel=0.01
    )


@pytest.mark.parametrize(("target", "gigabytes_a_second"), [("trn1", 272), ("trn3", 528)])
def test_long_rows_on_all_partitions_reach_the_published_rate(target, gigabytes_a_second):
    assert 128 * 4096 / loading(128, 1024, target=target) == pytest.approx(gigabytes_a_second)


def test_long_rows_reach_the_rate_that_was_measured_on_trn2():
    assert 128 * 4096 / loading(128, 1024, target="trn2") == pytest.approx(413, rel=0.01)


def test_a_transfer_on_few_partitions_uses_few_engines():
    assert loading(8, 16384) == pytest.approx(16 * loading(128, 1024))


def test_short_runs_waste_the_dma_engines():
    whole = loading(128, 1024)
    assert whole < loading(128, 2, 1024, key=(..., slice(512))) < loading(128, 4, 1024, key=(..., slice(256)))
    assert loading(128, 2048, key=(..., slice(None, None, 2))) > 50 * whole
    assert loading(128, 8, 128) == whole


def test_a_transposing_dma_reaches_its_published_share_and_beats_a_strided_one():
    turned = loading(1024, 128, target="trn2", load=nl.load_transpose2d)
    assert turned == pytest.approx(loading(128, 1024, target="trn2") / 0.9)
    assert loading(1024, 128, target="trn2", load=lambda x: nl.load(x.permute((1, 0)))) > 10 * turned


def test_a_gather_moves_each_row_as_a_run():
    def kernel(x):
        nl.load(x.vector_select(0, nl.ndarray((128, 1), nl.int32)))

    assert duration(timeline(kernel, shaped(5000, 1024)), "nl.load") == pytest.approx(loading(128, 1024))
