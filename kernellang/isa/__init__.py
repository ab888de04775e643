"""The instructions of a NeuronCore, as in `nki.isa`. Each writes its result to `dst`."""

from kernellang.errors import KernelError as NkiValidationError
from kernellang.isa import constants
from kernellang.isa.activations import activate2, activation, activation_reduce, exponential
from kernellang.isa.constants import dge_mode, dma_engine, engine, matmul_perf_mode, nc_version, oob_mode, reduce_cmd
from kernellang.isa.cores import core_barrier, get_nc_sub_version, get_nc_version, sendrecv, sendrecv_compute
from kernellang.isa.dma import dma_compute, dma_copy, dma_transpose
from kernellang.isa.elementwise import (
    memset,
    reciprocal,
    scalar_tensor_tensor,
    tensor_copy,
    tensor_copy_dynamic_dst,
    tensor_copy_dynamic_src,
    tensor_scalar,
    tensor_tensor,
)
from kernellang.isa.gather import local_gather, nc_n_gather, nc_stream_shuffle
from kernellang.isa.handle import NkiInstruction
from kernellang.isa.matmul import nc_matmul, nc_transpose
from kernellang.isa.mx import nc_matmul_mx, quantize_mx
from kernellang.isa.random import dropout, rand2, rand_get_state, rand_set_state, rng, set_rng_seed
from kernellang.isa.reductions import (
    bn_aggr,
    bn_stats,
    tensor_partition_reduce,
    tensor_reduce,
    tensor_scalar_cumulative,
    tensor_scalar_reduce,
    tensor_tensor_scan,
)
from kernellang.isa.registers import VirtualRegister, register_alloc, register_load, register_move, register_store
from kernellang.isa.scalars import NkiScalar, scalar_alu, scalar_load, scalar_store
from kernellang.isa.search import max8, nc_find_index8, nc_match_replace8, nonzero_with_count, sequence_bounds, topk
from kernellang.isa.selection import affine_select, iota, range_select, select_reduce, tensor_copy_predicated

unknown_engine = engine.unknown
tensor_engine = engine.tensor
scalar_engine = engine.scalar
gpsimd_engine = engine.gpsimd
vector_engine = engine.vector

__all__ = [
    "NkiInstruction",
    "NkiScalar",
    "NkiValidationError",
    "VirtualRegister",
    "activate2",
    "activation",
    "activation_reduce",
    "affine_select",
    "bn_aggr",
    "bn_stats",
    "constants",
    "core_barrier",
    "dge_mode",
    "dma_compute",
    "dma_copy",
    "dma_engine",
    "dma_transpose",
    "dropout",
    "engine",
    "exponential",
    "get_nc_sub_version",
    "get_nc_version",
    "gpsimd_engine",
    "iota",
    "local_gather",
    "matmul_perf_mode",
    "max8",
    "memset",
    "nc_find_index8",
    "nc_match_replace8",
    "nc_matmul",
    "nc_matmul_mx",
    "nc_n_gather",
    "nc_stream_shuffle",
    "nc_transpose",
    "nc_version",
    "nonzero_with_count",
    "oob_mode",
    "quantize_mx",
    "rand2",
    "rand_get_state",
    "rand_set_state",
    "range_select",
    "reciprocal",
    "reduce_cmd",
    "register_alloc",
    "register_load",
    "register_move",
    "register_store",
    "rng",
    "scalar_alu",
    "scalar_engine",
    "scalar_load",
    "scalar_store",
    "scalar_tensor_tensor",
    "select_reduce",
    "sendrecv",
    "sendrecv_compute",
    "sequence_bounds",
    "set_rng_seed",
    "tensor_copy",
    "tensor_copy_dynamic_dst",
    "tensor_copy_dynamic_src",
    "tensor_copy_predicated",
    "tensor_engine",
    "tensor_partition_reduce",
    "tensor_reduce",
    "tensor_scalar",
    "tensor_scalar_cumulative",
    "tensor_scalar_reduce",
    "tensor_tensor",
    "tensor_tensor_scan",
    "topk",
    "unknown_engine",
    "vector_engine",
]
