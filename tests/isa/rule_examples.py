"""One right call of each instruction, and changes to it that keep or break the operand rules."""

# ruff: noqa: C408 (the examples are keyword arguments)
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.isa import dge_mode, oob_mode, reduce_cmd
from kernellang.language import bfloat16 as bf16
from kernellang.language import float8_e4m3 as fp8
from kernellang.language import float8_e5m2_x4 as x4
from kernellang.language import float32, int32, uint8, uint16, uint32

VECTOR, SCALAR, GPSIMD, TENSOR = nisa.engine.vector, nisa.engine.scalar, nisa.engine.gpsimd, nisa.engine.tensor


def tile(*shape, dtype=float32, buffer=nl.sbuf):
    return nl.ndarray(shape or (32, 16), dtype, buffer)


def of(dtype, *shape):
    return tile(*shape, dtype=dtype)


def psum(*shape, dtype=float32):
    return tile(*shape, dtype=dtype, buffer=nl.psum)


def hbm(*shape, dtype=float32):
    return tile(*shape, dtype=dtype, buffer=nl.private_hbm)


def column(dtype=float32):
    return of(dtype, 32, 1)


def at(start, columns=16, dtype=float32, height=128):
    """32 partitions of a taller tile."""
    return of(dtype, height, columns)[start : start + 32]


def ragged(dimensions, elements=16, dtype=float32, rows=32, buffer=nl.sbuf):
    """That many free dimensions, of which no two merge."""
    sizes = (*[2] * (dimensions - 1), elements >> dimensions - 1)
    whole = tile(rows, *(size + 1 for size in sizes), dtype=dtype, buffer=buffer)
    return whole[(slice(None), *map(slice, sizes))]


def indirect(source=None, count=16, index=None):
    source = tile() if source is None else source
    return source.indirect(of(uint16, source.shape[0], 2) if index is None else index, count)


def offset(source):
    return source[:, nl.ds(of(int32, 1, 1), 16)]


def rows(count=32, index=None, columns=16, dtype=float32, step=1):
    """Rows of a tensor in HBM, by a vector offset."""
    index = of(uint32, count, 1) if index is None else index
    return hbm(512, columns * step, dtype=dtype).ap([[columns * step, count], [step, columns]], vector_offset=index)


def alike(names, make):
    return {name: make() for name in names.split()}


def adding(dst, other):
    return dict(dst=dst, srcs=[dst, other])


def indexed_mx():
    index = of(uint16, 32, 1)
    return dict(moving=indirect(of(x4), index=index), moving_scale=indirect(of(uint8), index=index))


def matmul_of(stationary, moving, dtype=float32, **more):
    dst = psum(stationary.shape[-1], moving.shape[-1], dtype=dtype)
    return dict(dst=dst, stationary=stationary, moving=moving, **more)


def mx_of(partitions):
    inputs = alike("stationary moving", lambda: of(x4, partitions, 16))
    return inputs | alike("stationary_scale moving_scale", lambda: of(uint8, partitions, 16))


def refilled():
    sums = psum(16, 16)
    nisa.nc_matmul(sums, tile(), tile())
    nisa.memset(sums[:, :4], 1.0)
    return dict(dst=sums)


def after_idle(**changes):
    nisa.select_reduce(tile(), of(uint8), tile(), 0.0)
    return changes


def two(*names):
    return alike(" ".join(names), tile)


DOUBLE = dict(perf_mode=nisa.matmul_perf_mode.double_row)
BITS = dict(op0=nl.bitwise_and, operand0=1)

CALLS = {
    "activate2": lambda: two("dst", "data") | dict(op=nl.exp, imm0=2.0, imm1=1.0, op0=nl.multiply, op1=nl.add),
    "activation": lambda: two("dst", "data") | dict(op=nl.exp),
    "affine_select": lambda: (
        two("dst", "on_true_tile") | dict(pattern=[[1, 16]], channel_multiplier=1, on_false_value=0)
    ),
    "bn_aggr": lambda: dict(dst=tile(32, 2), data=tile(32, 6)),
    "bn_stats": lambda: dict(dst=tile(32, 6), data=tile()),
    "core_barrier": lambda: dict(data=tile(buffer=nl.shared_hbm), cores=(0, 1)),
    "dma_compute": lambda: dict(dst=tile(), srcs=[tile(), hbm()], reduce_op=nl.add),
    "dma_copy": lambda: dict(dst=tile(), src=hbm()),
    "dma_transpose": lambda: dict(dst=of(bf16, 128, 16), src=hbm(16, 128, dtype=bf16)),
    "dropout": lambda: two("dst", "data") | dict(prob=0.5),
    "exponential": lambda: two("dst", "src"),
    "iota": lambda: dict(dst=tile(), pattern=[[1, 16]]),
    "local_gather": lambda: two("dst", "src_buffer") | dict(index=column(uint16)),
    "max8": lambda: dict(dst=tile(32, 8), src=tile()),
    "memset": lambda: dict(dst=tile(), value=1),
    "nc_find_index8": lambda: dict(dst=of(uint32, 32, 8), data=tile(), vals=tile(32, 8)),
    "nc_match_replace8": lambda: two("dst", "data") | dict(vals=tile(32, 8), imm=0.0),
    "nc_matmul": lambda: matmul_of(tile(), tile()),
    "nc_matmul_mx": lambda: dict(dst=psum(16, 16)) | mx_of(32),
    "nc_n_gather": lambda: two("dst", "data") | dict(indices=of(uint32)),
    "nc_stream_shuffle": lambda: two("dst", "src") | dict(shuffle_mask=[0] * 32),
    "nc_transpose": lambda: dict(dst=psum(16, 32), data=tile()),
    "nonzero_with_count": lambda: dict(dst=of(int32, 32, 17), src=tile()),
    "quantize_mx": lambda: dict(dst=of(x4, 32, 4), src=of(bf16), dst_scale=of(uint8, 32, 4)),
    "rand2": lambda: dict(dst=tile(), min=0.0, max=1.0),
    "rand_get_state": lambda: dict(dst=of(uint32, 32, 6)),
    "rand_set_state": lambda: dict(src_seeds=of(uint32, 32, 6)),
    "range_select": lambda: (
        two("dst", "on_true_tile") | alike("bound0 bound1", column) | dict(comp_op0=nl.less, comp_op1=nl.greater)
    ),
    "reciprocal": lambda: two("dst", "data"),
    "register_load": lambda: dict(dst=nisa.register_alloc(), src=of(int32, 1, 1)),
    "register_store": lambda: dict(dst=hbm(1, 1, dtype=int32), src=nisa.register_alloc(0)),
    "rms_norm": lambda: two("x", "w") | dict(axis=1, n=16),
    "rng": lambda: dict(dst=of(uint8)),
    "scalar_tensor_tensor": lambda: two("dst", "data", "operand1") | dict(op0=nl.add, operand0=1.0, op1=nl.add),
    "select_reduce": lambda: two("dst", "on_true") | dict(predicate=of(uint8), on_false=0.0),
    "sendrecv": lambda: (
        two("src", "dst") | dict(send_to_rank=1 - nl.program_id(0), recv_from_rank=1 - nl.program_id(0))
    ),
    "sendrecv_compute": lambda: CALLS["sendrecv"]() | dict(reduce_op=nl.add),
    "sequence_bounds": lambda: dict(dst=tile(1, 2, 16), segment_ids=tile(1, 16)),
    "set_rng_seed": lambda: dict(src_seeds=of(int32, 1, 1)),
    "tensor_copy": lambda: two("dst", "src"),
    "tensor_copy_predicated": lambda: two("dst", "src") | dict(predicate=of(uint8)),
    "tensor_partition_reduce": lambda: dict(dst=tile(1, 16), op=nl.add, data=tile()),
    "tensor_reduce": lambda: dict(dst=column(), op=nl.add, data=tile(), axis=1),
    "tensor_scalar": lambda: two("dst", "data") | dict(op0=nl.add, operand0=1.0),
    "tensor_scalar_cumulative": lambda: two("dst", "src") | dict(op0=nl.add, op1=nl.add, imm0=1.0),
    "tensor_scalar_reduce": lambda: CALLS["tensor_scalar"]() | dict(reduce_op=nl.add, reduce_res=column()),
    "tensor_tensor": lambda: two("dst", "data1", "data2") | dict(op=nl.add),
    "tensor_tensor_scan": lambda: two("dst", "data0", "data1") | dict(initial=0.0, op0=nl.add, op1=nl.add),
    "topk": lambda: dict(val_dst=of(bf16, 32, 4), idx_dst=of(uint32, 32, 4), src=of(bf16), n=16),
    "where": lambda: two("condition", "x", "y"),
}
FUNCTIONS = {name: getattr(kl.lnc, name, None) or getattr(nisa, name, None) or getattr(nl, name) for name in CALLS}

# Each entry gives the arguments that differ from the right call. A key may name a target other than trn3.
WRONG = {
    "reciprocal": [
        lambda: dict(data=hbm()),
        lambda: dict(data=of(x4)),
        lambda: dict(data=tile(32, 8)),
        lambda: dict(data=tile(64, 16)[::2]),
        lambda: dict(data=at(16)),
        lambda: dict(dst=tile(32, 32), data=ragged(5, 32)),
        lambda: dict(dst=column().broadcast(1, 16)),
        lambda: dict(data=offset(tile(32, 32))),
        lambda: dict(data=indirect()),
    ],
    "reciprocal trn2": [
        lambda: alike("dst data", lambda: of(uint8, 1, 65536)),
        lambda: dict(dst=tile(32, 2), data=of(uint8, 32, 2, 32768)[:, :, 0]),
    ],
    "tensor_copy": [
        lambda: dict(src=psum(), engine=GPSIMD),
        lambda: dict(engine=TENSOR),
        lambda: dict(src=tile(16, 32)),
        lambda: dict(src=of(x4)),
        lambda: dict(src=indirect(index=of(uint16, 64, 1))),
        lambda: dict(src=indirect(index=at(16, 1, uint16))),
        lambda: dict(src=indirect(index=at(32, 1, uint16))),
        lambda: dict(dst=indirect(index=at(32, 1, uint16))),
        lambda: dict(dst=indirect(psum()), engine=SCALAR),
        lambda: dict(src=indirect(), engine=GPSIMD),
    ],
    "tensor_copy trn1": [lambda: dict(engine=SCALAR), lambda: dict(src=of(uint8).view(nl.float8_e4m3fn))],
    "tensor_copy trn2": [lambda: dict(src=indirect())],
    "memset": [
        lambda: dict(dst=hbm()),
        lambda: dict(engine=SCALAR),
        lambda: dict(dst=of(x4)),
        lambda: dict(dst=of(int32), value=1.5),
        lambda: dict(dst=of(uint8), value=256),
    ],
    "tensor_tensor": [
        lambda: dict(op=nl.exp),
        lambda: dict(op=nl.divide),
        lambda: dict(op=nl.power, engine=VECTOR),
        lambda: dict(engine=SCALAR),
        lambda: alike("dst data1 data2", lambda: of(int32)) | dict(op=nl.bitwise_or, engine=GPSIMD),
        lambda: dict(op=nl.maximum, engine=GPSIMD),
        lambda: dict(op=nl.bitwise_or),
        lambda: dict(data2=column()),
        lambda: alike("data1 data2", psum),
        lambda: dict(data1=at(0), data2=at(32)),
        lambda: dict(data2=at(32)),
        lambda: dict(data2=indirect()),
        lambda: dict(dst=indirect(), data1=at(32), data2=at(32)),
        lambda: dict(data1=ragged(4)),
    ],
    "tensor_tensor trn2": [lambda: dict(op=nl.abs_max)],
    "scalar_tensor_tensor": [
        lambda: dict(op1=nl.bitwise_or),
        lambda: dict(op1=nl.power),
        lambda: dict(operand1=column()),
        lambda: alike("data operand1", psum),
        lambda: dict(data=at(0), operand1=at(64)),
        lambda: dict(data=psum(), operand0=at(32, 1)),
        lambda: dict(reduce_op=nl.maximum),
        lambda: dict(reduce_cmd=reduce_cmd.idle),
        lambda: dict(reduce_res=tile(32, 2)),
        lambda: dict(data=ragged(3)),
        lambda: after_idle(reduce_cmd=reduce_cmd.reduce),
    ],
    "where": [lambda: dict(y=column()), lambda: dict(x=at(32))],
    "register_load": [lambda: dict(src=psum(1, 1, dtype=int32))],
    "register_store": [lambda: dict(dst=psum(1, 1, dtype=int32))],
    "rms_norm": [lambda: dict(w=column()), lambda: dict(w=at(32))],
    "tensor_scalar": [
        lambda: dict(op0=nl.exp),
        lambda: dict(operand1=1.0),
        lambda: dict(operand0=tile()),
        lambda: dict(operand0=at(32, 1)),
        lambda: dict(op1=nl.left_shift, operand1=1),
        lambda: BITS,
        lambda: dict(op0=nl.abs),
        lambda: dict(engine=TENSOR),
        lambda: dict(op0=nl.rsqrt, operand0=0.0, engine=VECTOR),
        lambda: dict(op0=nl.power, engine=VECTOR),
        lambda: dict(op1=nl.power, operand1=2.0, engine=VECTOR),
        lambda: dict(op0=nl.power, data=psum()),
        lambda: dict(op0=nl.maximum, engine=GPSIMD),
        lambda: dict(engine=GPSIMD),
        lambda: dict(operand0=column(bf16)),
        lambda: dict(operand0=indirect(count=1)),
        lambda: dict(dst=indirect(), data=at(32)),
        lambda: dict(dst=of(int32), data=ragged(3, dtype=int32), operand0=column(int32)),
        lambda: dict(dst=of(int32), data=indirect(of(int32)), operand0=column(int32)),
        lambda: dict(data=ragged(4)),
    ],
    "tensor_scalar trn1": [lambda: dict(engine=SCALAR)],
    "tensor_scalar trn2": [lambda: dict(op0=nl.maximum, engine=SCALAR), lambda: dict(op0=nl.relu, operand0=None)],
    "activation": [
        lambda: dict(engine=nisa.engine.unknown),
        lambda: dict(op=nl.add),
        lambda: dict(op=nl.tanh, engine=GPSIMD),
        lambda: dict(op=nl.log1p),
        lambda: dict(engine=GPSIMD, reduce_res=column()),
        lambda: dict(reduce_cmd=reduce_cmd.load_reduce),
        lambda: dict(scale=column(bf16)),
        lambda: dict(bias=column(nl.tfloat32)),
    ],
    "activation trn1": [lambda: dict(bias=1.0), lambda: dict(op=nl.reciprocal, bias=column())],
    "activation trn2": [lambda: dict(engine=GPSIMD)],
    "activate2": [
        lambda: dict(op0=nl.maximum),
        lambda: dict(op0=nl.add),
        lambda: dict(op1=nl.bypass, reverse1=True),
        lambda: dict(imm0=column(), relu_param=column(bf16)),
        lambda: dict(reduce_op=nl.multiply),
        lambda: dict(data=ragged(3)),
    ],
    "exponential": [
        lambda: dict(src=column()),
        lambda: dict(reduce_cmd=reduce_cmd.reset),
        lambda: dict(max_value=column(bf16)),
        lambda: dict(dst=of(uint32)),
        lambda: dict(src=of(nl.tfloat32)),
        lambda: dict(reduce_res=column(int32), reduce_cmd=reduce_cmd.reset_reduce),
        lambda: dict(reduce_init=1.0),
        lambda: dict(max_value=indirect(count=1)),
        lambda: dict(src=ragged(4)),
    ],
    "exponential trn2": [dict],
    "tensor_reduce": [
        lambda: dict(axis=0),
        lambda: dict(data=tile(32, 4, 4)),
        lambda: dict(op=nl.less),
        lambda: dict(dst=tile(32, 2)),
        lambda: dict(op=nl.bitwise_or, negate=True),
        lambda: dict(op=nl.bitwise_or),
    ],
    "tensor_partition_reduce": [
        lambda: dict(op=nl.minimum),
        lambda: dict(dst=tile(1, 8)),
        lambda: dict(dst=indirect()),
    ],
    "tensor_scalar_reduce": [
        lambda: BITS,
        lambda: dict(reduce_op=nl.subtract),
        lambda: dict(dst=column()),
        lambda: dict(operand0=column(bf16)),
        lambda: dict(reduce_cmd=reduce_cmd.reset),
        lambda: dict(reverse0=True),
    ],
    "tensor_tensor_scan": [
        lambda: dict(data1=column()),
        lambda: alike("data0 data1", psum),
        lambda: dict(data1=at(32)),
        lambda: dict(data1=ragged(3)),
    ],
    "tensor_scalar_cumulative": [
        lambda: dict(op0=nl.bitwise_or),
        lambda: dict(op1=nl.less),
        lambda: dict(src=column()),
        lambda: dict(reduce_cmd=reduce_cmd.idle),
        lambda: dict(src=of(int32)),
        lambda: dict(imm1=column(bf16), reduce_cmd=reduce_cmd.load_reduce),
    ],
    "bn_stats": [lambda: dict(dst=tile()), lambda: dict(data=tile(32, 513))],
    "bn_aggr": [lambda: dict(dst=tile()), lambda: dict(data=tile())],
    "iota": [lambda: dict(pattern=[[1, 8]]), lambda: dict(pattern=[[1, 2]] * 4 + [[0, 1]])],
    "affine_select": [lambda: dict(cmp_op=nl.add), lambda: dict(on_true_tile=column())],
    "range_select": [
        lambda: dict(comp_op1=nl.not_equal),
        lambda: dict(reduce_op=nl.add),
        lambda: dict(reduce_cmd=reduce_cmd.load_reduce),
        lambda: dict(on_true_tile=of(int32)),
        lambda: dict(bound1=column(int32)),
        lambda: dict(bound1=3.0),
        lambda: dict(on_false_value=0.0),
        lambda: dict(range_start=2**24),
        lambda: dict(dst=ragged(3)),
    ],
    "range_select trn1": [dict],
    "select_reduce": [
        lambda: dict(predicate=column(uint8)),
        lambda: dict(on_true=psum(), predicate=psum(dtype=uint8)),
        lambda: dict(on_true=at(32)),
        lambda: dict(predicate=of(int32)),
        lambda: dict(on_true=of(int32)),
        lambda: dict(on_true=ragged(3)),
        lambda: dict(reduce_res=column()),
    ],
    "tensor_copy_predicated": [
        lambda: dict(src=column()),
        lambda: dict(predicate=tile()),
        lambda: dict(src=of(bf16)),
        lambda: dict(src=psum(), predicate=psum(dtype=uint8)),
        lambda: dict(src=at(32)),
        lambda: dict(src=indirect()),
        lambda: dict(dst=indirect(), src=0.0, predicate=at(32, dtype=uint8)),
        lambda: dict(src=ragged(4)),
    ],
    "max8": [lambda: dict(src=tile(32, 7)), lambda: dict(dst=tile()), lambda: dict(dst=ragged(3, 8))],
    "nc_find_index8": [
        lambda: dict(vals=tile()),
        lambda: dict(dst=tile(32, 8)),
        lambda: dict(data=at(32)),
        lambda: dict(vals=ragged(3, 8)),
    ],
    "nc_match_replace8": [
        lambda: dict(dst_idx=of(uint32)),
        lambda: dict(dst_idx=tile(32, 8)),
        lambda: dict(dst=column()),
        lambda: dict(vals=ragged(3, 8)),
    ],
    "topk": [
        lambda: dict(src=tile()),
        lambda: dict(idx_dst=of(int32, 32, 4)),
        lambda: dict(val_dst=indirect(of(bf16), 4)),
        lambda: dict(idx_dst=of(uint32)),
        lambda: dict(src=of(bf16, 16, 16)),
        lambda: dict(n=257),
        lambda: dict(n=7),
    ],
    "nonzero_with_count": [
        lambda: dict(src=of(bf16)),
        lambda: dict(dst=tile(32, 17)),
        lambda: dict(dst=indirect(of(int32), 17)),
        lambda: dict(dst=of(int32)),
    ],
    "sequence_bounds": [
        lambda: dict(segment_ids=tile()),
        lambda: dict(dst=tile(1, 16)),
        lambda: dict(segment_ids=of(uint8, 1, 16)),
    ],
    "nc_n_gather": [
        lambda: dict(data=of(x4)),
        lambda: dict(data=of(bf16)),
        lambda: dict(indices=of(int32)),
        lambda: dict(indices=column(uint32)),
        lambda: dict(data=tile(16, 16)),
        lambda: dict(data=at(32)),
    ],
    "local_gather": [
        lambda: dict(index=column(uint32)),
        lambda: dict(src_buffer=of(x4)),
        lambda: dict(src_buffer=of(bf16)),
        lambda: dict(index=of(uint16, 16, 1)),
        lambda: dict(num_elem_per_idx=32),
        lambda: dict(dst=tile(32, 48), num_elem_per_idx=3),
        lambda: dict(dst=column()),
        lambda: dict(src_buffer=at(32)),
    ],
    "nc_stream_shuffle": [
        lambda: dict(src=of(x4)),
        lambda: dict(src=column()),
        lambda: dict(shuffle_mask=[32] * 32),
        lambda: dict(src=indirect()),
        lambda: dict(dst=tile(64, 16), src=at(32)),
    ],
    "rng": [lambda: dict(dst=tile())],
    "rng trn1": [lambda: dict(engine=GPSIMD)],
    "rand2": [lambda: dict(min=column(bf16)), lambda: dict(min=1.0), lambda: dict(dst=ragged(4))],
    "rand2 trn2": [dict],
    "dropout": [lambda: dict(dst=of(int32), data=of(int32), prob=column(bf16)), lambda: dict(prob=column(int32))],
    "set_rng_seed": [lambda: dict(src_seeds=column()), lambda: dict(src_seeds=of(uint8, 1, 1))],
    "rand_set_state": [
        lambda: dict(src_seeds=psum(32, 24, dtype=uint32), engine=VECTOR),
        lambda: dict(engine=VECTOR),
        lambda: dict(src_seeds=tile(32, 6)),
    ],
    "rand_get_state": [lambda: dict(engine=VECTOR), lambda: dict(dst=tile(32, 6))],
    "rand_get_state trn1": [dict],
    "rand_get_state trn2": [lambda: dict(dst=of(uint32, 32, 24), engine=VECTOR)],
    "nc_matmul": [
        lambda: dict(dst=tile(16, 16)),
        lambda: dict(moving=psum()),
        lambda: dict(moving=tile(16, 16)),
        lambda: alike("stationary moving", lambda: of(int32)),
        lambda: dict(moving=of(bf16)),
        lambda: matmul_of(of(fp8, 32, 2, 16), of(fp8, 32, 2, 16), **DOUBLE, is_transpose=True),
        lambda: matmul_of(tile(32, 2, 16), tile(32, 2, 16), **DOUBLE),
        lambda: matmul_of(of(fp8), of(fp8), **DOUBLE),
        lambda: dict(stationary=tile(32, 129)),
        lambda: dict(dst=psum()),
        lambda: dict(dst=psum(16, 16, dtype=nl.float16)),
        lambda: matmul_of(tile(), tile(32, 4097)),
        lambda: dict(moving=at(32)),
        lambda: matmul_of(of(fp8), of(fp8), fp8, is_transpose=True),
        lambda: matmul_of(tile(), tile(), int32, is_transpose=True),
        lambda: dict(tile_size=(64, 128)),
        lambda: dict(tile_size=(64, 128), tile_position=(32, 0)),
        lambda: matmul_of(of(bf16), indirect(of(bf16)), tile_size=(64, 128), tile_position=(64, 0)),
        lambda: matmul_of(of(bf16), indirect(of(bf16)), is_transpose=True),
        lambda: dict(moving=indirect()),
        lambda: dict(dst=indirect(psum(16, 16)), stationary=at(32), moving=at(32)),
        lambda: dict(moving=ragged(4)),
    ],
    "nc_matmul trn1": [
        lambda: matmul_of(of(fp8, 32, 2, 16), of(fp8, 32, 2, 16), **DOUBLE),
        lambda: matmul_of(of(bf16), of(bf16), bf16, is_transpose=True),
        lambda: dict(tile_size=(32, 128), tile_position=(0, 0)),
    ],
    "nc_matmul trn2": [
        lambda: dict(dst=psum(16, 16, dtype=bf16)),
        lambda: matmul_of(tile(), tile(32, 513)),
        lambda: dict(dst=psum(16, 1024)[:, 497:513]),
        refilled,
    ],
    "nc_matmul_mx": [
        lambda: dict(moving_scale=psum(dtype=uint8)),
        lambda: dict(moving=tile()),
        lambda: mx_of(16),
        lambda: mx_of(96),
        lambda: dict(moving_scale=tile()),
        lambda: dict(moving_scale=column(uint8)),
        lambda: dict(moving=of(x4, 32, 32)[:, ::2]),
        lambda: dict(dst=psum(15, 16), stationary=of(x4, 32, 15), stationary_scale=of(uint8, 32, 15)),
        lambda: dict(tile_size=(32, 64), tile_position=(0, 0)),
        lambda: dict(moving=indirect(of(x4))),
        lambda: dict(dst=indirect(psum(16, 16), index=of(uint16, 128, 1)[32:48])),
    ],
    "quantize_mx": [
        lambda: dict(src=psum(dtype=bf16)),
        lambda: dict(src=tile()),
        lambda: dict(dst=of(uint32, 32, 4)),
        lambda: dict(dst=of(x4, 16, 4)),
        lambda: dict(src=of(bf16, 32, 4)),
        lambda: dict(dst_scale=indirect(of(uint8), 4)),
        lambda: dict(dst_scale=tile(32, 4)),
        lambda: dict(dst_scale=of(uint8, 32, 4)[16:20]),
        lambda: dict(dst_scale=at(32, 4, uint8)),
        lambda: dict(dst=of(x4, 32, 8)[:, ::2]),
        lambda: dict(src=ragged(4, dtype=bf16)),
    ],
    "quantize_mx trn2": [dict],
    "nc_transpose": [
        lambda: dict(engine=SCALAR),
        lambda: dict(dst=tile(16, 32), engine=TENSOR),
        lambda: dict(data=psum(), engine=TENSOR),
        lambda: dict(dst=tile(16, 64), data=tile(64, 16)),
        lambda: dict(dst=psum()),
        lambda: dict(data=of(x4)),
        lambda: dict(data=of(bf16)),
        lambda: dict(data=ragged(4)),
        lambda: dict(dst=ragged(2, 32, rows=16, buffer=nl.psum)),
        lambda: dict(dst=psum(16, 32, dtype=fp8), data=of(fp8)),
    ],
    "core_barrier": [lambda: dict(engine=nisa.engine.dma)],
    "core_barrier trn1": [dict],
    "sendrecv": [
        lambda: dict(src=hbm()),
        lambda: dict(src=column()),
        lambda: dict(src=of(x4)),
        lambda: alike("src dst", lambda: tile(32, 257)) | dict(dma_engine=nisa.dma_engine.gpsimd_dma),
        lambda: dict(dma_engine=nisa.dma_engine.gpsimd_dma, priority=1),
    ],
    "sendrecv_compute": [lambda: dict(src=hbm()), lambda: dict(reduce_op=nl.multiply), lambda: dict(src=of(bf16))],
    "dma_copy": [
        lambda: dict(dst=psum()),
        lambda: dict(dst=nl.shared_constant(np.ones((32, 16), np.float32))),
        lambda: dict(src=indirect()),
        lambda: dict(priority=4),
        lambda: dict(dst=of(bf16), dge_mode=dge_mode.hwdge),
        lambda: dict(engine=SCALAR),
        lambda: dict(src=rows(), dge_mode=dge_mode.hwdge),
        lambda: dict(src=offset(hbm(32, 32)), dge_mode=dge_mode.none),
        lambda: dict(dst=column()),
        lambda: dict(dst=of(x4)),
        lambda: dict(dst=offset(tile(32, 32)), src=rows(), oob_mode=oob_mode.skip),
        lambda: dict(dst=rows(256, of(uint32, 128, 2)), src=tile(128, 32)),
        lambda: dict(dst=tile(64, 32), src=rows(128, of(uint32, 64, 2))),
        lambda: dict(dst=tile(128, 32), src=rows(256, of(uint32, 128, 2), step=2)),
        lambda: dict(dma_engines=17),
        lambda: dict(dst_rmw_op=nl.maximum),
        lambda: dict(dst=rows(), src=tile(), dst_rmw_op=nl.add, unique_indices=False),
    ],
    "dma_copy trn1": [lambda: dict(dge_mode=dge_mode.hwdge)],
    "dma_copy trn2": [lambda: dict(priority=0)],
    "dma_transpose": [
        lambda: dict(dst=hbm(128, 16, dtype=bf16)),
        lambda: dict(dst=tile(128, 16)),
        lambda: dict(axes=(0, 1)),
        lambda: dict(dst=of(bf16, 128, 1, 16)),
        lambda: dict(dst=of(fp8, 128, 16), src=hbm(16, 128, dtype=fp8)),
        lambda: dict(dst=of(bf16, 128, 32)[:, 8:24]),
        lambda: dict(dge_mode=dge_mode.swdge),
        lambda: dict(oob_mode=oob_mode.skip),
        lambda: dict(dst=of(bf16, 128, 8), src=hbm(8, 128, dtype=bf16), dge_mode=dge_mode.hwdge),
        lambda: dict(src=rows(16, of(int32, 16, 1), 128, bf16)),
        lambda: dict(dst=tile(128, 16), src=rows(16, columns=128)),
        lambda: dict(
            dst=of(bf16, 128, 2, 2, 16), src=hbm(64, 2, 2, 128, dtype=bf16).vector_select(0, of(uint32, 16, 1))
        ),
        lambda: dict(src=rows(16, of(uint32, 8, 2), 128, bf16)),
    ],
    "dma_transpose trn1": [lambda: dict(src=rows(16, None, 128, bf16))],
    "dma_compute": [
        lambda: dict(reduce_op=nl.maximum),
        lambda: dict(srcs=[tile()] * 17),
        lambda: dict(scales=[1.0, 2.0]),
        lambda: dict(srcs=[tile(), offset(hbm(32, 32))]),
        lambda: dict(srcs=[tile(), rows()]),
        lambda: adding(rows(), hbm()),
        lambda: adding(tile(), rows()) | dict(unique_indices=False),
    ],
}

# Forms that keep the rules, and that only some releases take.
DATED = {
    "tensor_copy": [lambda: dict(src=indirect()), lambda: alike("dst src", lambda: of(nl.float8_e8m0fnu))],
    "tensor_tensor": [lambda: dict(op=nl.abs_min)],
    "scalar_tensor_tensor": [lambda: dict(reduce_res=column())],
    "tensor_scalar": [lambda: dict(op0=nl.square, operand0=None)],
    "activate2": [dict],
    "activation": [lambda: dict(op=nl.log1p, engine=GPSIMD)],
    "tensor_partition_reduce": [
        lambda: dict(dst=of(int32, 1, 16), data=of(int32), op=nl.bitwise_xor),
        lambda: dict(op=nl.average),
    ],
    "tensor_scalar_reduce": [
        lambda: dict(reduce_res=None),
        lambda: dict(reduce_cmd=reduce_cmd.load_reduce, reduce_init=1.0),
        lambda: dict(reduce_res_negate=True),
    ],
    "affine_select": [lambda: dict(channel_multiplier=0, on_true_tile=1, on_false_value=tile(), cmp_op=0.0)],
    "tensor_copy_predicated": [lambda: dict(reverse_pred=True), lambda: dict(src=1)],
    "topk": [dict, lambda: dict(sorted=True)],
    "nc_matmul": [
        lambda: dict(accumulate=False),
        lambda: matmul_of(of(bf16), of(bf16, 32, 4097), bf16),
        lambda: alike("stationary moving", lambda: of(nl.float8_e4m3fn)),
    ],
    "dma_copy": [
        lambda: dict(priority=3),
        lambda: dict(priority=oob_mode.error),
        lambda: dict(dst=tile(128, 32), src=rows(256, of(uint32, 128, 2))),
        lambda: dict(dma_engines=16),
        lambda: dict(dst_rmw_op=nl.add),
        lambda: dict(dge_mode=dge_mode.hwdge, engine=SCALAR),
        lambda: dict(dge_mode=0),
    ],
    "dma_transpose": [
        lambda: dict(dst=of(bf16, 64, 16), src=hbm(16, 64, dtype=bf16), dge_mode=dge_mode.hwdge),
        lambda: dict(src=hbm(2, 16, 128, dtype=bf16).select(0, of(int32, 1, 1)), oob_mode=oob_mode.skip),
        lambda: dict(dst=of(bf16, 64, 16), src=rows(16, None, 64, bf16)),
    ],
    "dma_compute": [
        lambda: dict(reduce_op=[1.0, 1.0], scales=nl.add),
        lambda: adding(tile(), rows()) | dict(oob_mode=oob_mode.skip),
    ],
}

# The nearest forms that keep the rules.
RIGHT = {
    "reciprocal": [
        lambda: dict(data=at(96)),
        lambda: dict(data=ragged(4)),
        lambda: dict(dst=tile(32, 2, 2, 2, 2, 1), data=column().broadcast(1, 16)),
    ],
    "reciprocal trn2": [
        lambda: alike("dst data", lambda: of(uint8, 1, 65535)),
        lambda: dict(dst=tile(32, 2), data=of(uint8, 32, 2, 32767)[:, :, 0]),
    ],
    "tensor_copy": [
        lambda: dict(src=offset(tile(32, 32))),
        lambda: dict(src=indirect(at(32), index=at(32, 1, uint16))),
        lambda: dict(src=tile().indirect(of(uint16, 32, 1))),
        lambda: dict(dst=indirect(psum())),
    ],
    "tensor_tensor": [
        lambda: alike("data1 data2", lambda: at(64)),
        lambda: dict(data1=psum(), data2=at(64)),
        lambda: dict(dst=at(32)),
        lambda: dict(op=nl.multiply, engine=GPSIMD),
        lambda: alike("dst data1 data2", lambda: of(int32)) | dict(op=nl.subtract, engine=GPSIMD),
        lambda: dict(data1=ragged(3), data2=tile(32, 2, 2, 2, 2)),
    ],
    "scalar_tensor_tensor": [lambda: dict(data=ragged(2)), lambda: after_idle(reduce_res=column())],
    "tensor_scalar": [lambda: dict(data=at(32), operand0=at(32, 1)), lambda: dict(op0=nl.maximum, engine=SCALAR)],
    "tensor_scalar trn2": [lambda: dict(op0=nl.multiply, op1=nl.add, operand1=1.0, engine=SCALAR)],
    "tensor_scalar_reduce": [lambda: dict(op0=nl.square, operand0=None), lambda: dict(dst=column().broadcast(1, 16))],
    "activation": [lambda: after_idle(reduce_cmd=reduce_cmd.reduce), lambda: dict(bias=column(bf16))],
    "tensor_partition_reduce": [lambda: dict(dst=tile())],
    "range_select": [lambda: dict(range_start=2**24 - 15)],
    "nc_stream_shuffle": [lambda: dict(dst=tile(64, 16), src=at(64)), lambda: dict(src=at(96))],
    "nc_matmul": [
        lambda: dict(dst=psum(16, 1024)[:, 497:513]),
        lambda: matmul_of(of(bf16), of(bf16, 32, 64).indirect(of(uint16, 32, 1))),
        lambda: matmul_of(at(64), at(64), tile_size=(32, 128), tile_position=(64, 0)),
        refilled,
    ],
    "nc_matmul trn2": [lambda: dict(dst=psum(16, 1024)[:, 496:512]), lambda: refilled() | dict(accumulate=False)],
    "nc_matmul_mx": [indexed_mx, lambda: mx_of(64)],
    "quantize_mx": [lambda: dict(dst_scale=of(uint8, 32, 4)[12:16])],
    "nc_transpose": [lambda: dict(dst=psum(16, 64, dtype=fp8)[:, ::2], data=of(fp8))],
    "dma_copy": [
        lambda: dict(src=rows(), dge_mode=dge_mode.swdge),
        lambda: dict(src=offset(hbm(32, 32)), dge_mode=dge_mode.hwdge),
        lambda: dict(dst=at(3)),
    ],
    "dma_transpose": [lambda: dict(dst=of(bf16, 128, 32)[:, 16:]), lambda: dict(dge_mode=dge_mode.hwdge)],
    "dma_compute": [lambda: adding(rows(), tile())],
}
