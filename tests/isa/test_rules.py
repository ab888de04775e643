"""Each broken rule is refused at the user's line, with its code."""

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import normal, refused, stored

X = normal(256, 64)


def sbuf(*shape, dtype=nl.float32):
    return nl.zeros(shape or (128, 64), dtype)


def psum(*shape, dtype=nl.float32):
    return nl.zeros(shape or (128, 64), dtype, buffer=nl.psum)


def indirect(tile):
    return tile.indirect(sbuf(128, 4, dtype=nl.uint16), tile.shape[1])


def quantize(scale):
    nisa.quantize_mx(sbuf(128, 16, dtype=nl.float8_e5m2_x4), sbuf(dtype=nl.bfloat16), scale)


ILLEGAL = {
    "256 partitions": lambda x: nl.ndarray(x.shape, nl.float32),
    "needs 256 partitions": lambda x: nl.load(x),
    "cannot have shape": lambda x: nl.ndarray((0, 4), nl.float32),
    "use // to divide": lambda x: nl.ndarray((x.shape[0] / 2, 4), nl.float32),
    "no dtype float64": lambda x: nl.ndarray((4, 4), np.float64),
    "is not a memory": lambda x: nl.ndarray((4, 4), nl.float32, buffer="sbuf"),
    "start of a PSUM bank": lambda x: nl.ndarray((4, 4), nl.float32, buffer=nl.psum, address=(0, 512)),
    "engines cannot see HBM": lambda x: nisa.reciprocal(sbuf(), x[0:128]),
    "src is in psum": lambda x: nisa.dma_copy(x[0:128], psum()),
    "value is in psum": lambda x: nl.store(x[0:128], psum()),
    "src is in sbuf": lambda x: nl.load(sbuf()),
    "must be in psum": lambda x: nisa.nc_matmul(sbuf(64, 64), sbuf(), sbuf()),
    "moving is in psum": lambda x: nisa.nc_matmul(psum(64, 64), sbuf(), psum()),
    "gpsimd engine cannot use PSUM": lambda x: nisa.iota(psum(), [[1, 64]]),
    "both in PSUM": lambda x: nisa.tensor_tensor(sbuf(), psum(), psum(), nl.add),
    "equal element counts": lambda x: nisa.dma_copy(sbuf(), x[0:100]),
    "agree in partitions": lambda x: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(128, 1), nl.add),
    "has shape (64, 128)": lambda x: nisa.tensor_copy(sbuf(), sbuf(64, 128)),
    "number or a column": lambda x: nisa.tensor_scalar(sbuf(), sbuf(), nl.add, sbuf()),
    "contraction runs over": lambda x: nisa.nc_matmul(psum(64, 64), sbuf(), sbuf(64, 64)),
    "give [M, N]": lambda x: nisa.nc_matmul(psum(), sbuf(), sbuf()),
    "gemm_stationary_fmax": lambda x: nisa.nc_matmul(psum(), sbuf(128, 256), sbuf()),
    "pairs only with float32": lambda x: nisa.nc_matmul(psum(64, 64), sbuf(), sbuf(dtype=nl.bfloat16)),
    "stationary is int32": lambda x: nisa.nc_matmul(psum(64, 64), sbuf(dtype=nl.int32), sbuf(dtype=nl.int32)),
    "dst is float16": lambda x: nisa.nc_matmul(psum(64, 64, dtype=nl.float16), sbuf(), sbuf()),
    "come together": lambda x: nisa.nc_matmul(psum(64, 64), sbuf(), sbuf(), tile_size=(128, 64)),
    "does not convert": lambda x: nisa.nc_transpose(psum(64, 128), sbuf(dtype=nl.bfloat16)),
    "takes 32x32": lambda x: nisa.nc_transpose(sbuf(64, 128), sbuf()),
    "works on integers": lambda x: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(), nl.bitwise_and),
    "one op is bitwise": lambda x: nisa.tensor_scalar(sbuf(), sbuf(), nl.add, 1, op1=nl.left_shift, operand1=1),
    "write it as an int": lambda x: nisa.memset(sbuf(dtype=nl.int32), 1.5),
    "does not fit in uint8": lambda x: nisa.memset(sbuf(dtype=nl.uint8), 300),
    "cannot be nl.exp": lambda x: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(), nl.exp),
    "op cannot be 'exp'": lambda x: nisa.activation(sbuf(), "exp", sbuf()),
    "cannot be reduced": lambda x: nl.sum(sbuf(), axis=0),
    "not the last dimensions": lambda x: nl.sum(sbuf(4, 4, 4), axis=1),
    "starts at partition 8": lambda x: nisa.memset(sbuf()[8:16], 0.0),
    "may start only at 0, 64": lambda x: nisa.memset(sbuf()[32:96], 0.0),
    "skips or repeats partitions": lambda x: nisa.memset(sbuf()[0:8:2], 0.0),
    "writes some elements twice": lambda x: nisa.memset(sbuf().ap([[64, 128], [2, 3], [1, 3]]), 0.0),
    "dge_mode cannot be 7": lambda x: nisa.dma_copy(sbuf(), x[0:128], dge_mode=7),
    "cannot run on the tensor engine": lambda x: nisa.tensor_copy(sbuf(), sbuf(), nisa.engine.tensor),
    "must be a tensor, not ndarray": lambda x: nisa.dma_copy(sbuf(), X[:128]),
    "must be a tensor, not float": lambda x: nisa.tensor_tensor(sbuf(), sbuf(), 2.0, nl.add),
    "is a constant": lambda x: nisa.dma_copy(nl.shared_constant(X), x),
    "pattern makes 32 elements": lambda x: nisa.iota(sbuf(), [[1, 32]]),
    "limit is 512": lambda x: nisa.bn_stats(sbuf(4, 6), sbuf(4, 600)),
    "has no arithmetic": lambda x: nl.exp(sbuf(dtype=nl.float8_e5m2_x4)),
    "indices are integers": lambda x: nl.load(x.select(0, sbuf(1, 1))),
    "more than 32 bits": lambda x: nisa.iota(sbuf(), [[1, 64]], offset=2**40),
    "dst has a run-time": lambda x: nisa.nonzero_with_count(indirect(sbuf(128, 9, dtype=nl.int32)), sbuf(128, 8)),
    "would reach 2147483648": lambda x: nl.fori_loop(0, 2**31 - 1, print, step=2**30),
    "would reach 3000000000": lambda x: nl.fori_loop(0, 3 * 10**9, print),
    "step cannot be 0": lambda x: nl.affine_range(0, 4, 0),
}

LACKING = [
    ("trn2", "this instruction needs trn3", lambda x: nisa.exponential(sbuf(), sbuf())),
    ("trn2", "float8_e4m3fn needs trn3", lambda x: nl.copy(sbuf(), nl.float8_e4m3fn)),
    ("trn2", "over 512", lambda x: nisa.nc_matmul(psum(64, 1024), sbuf(), sbuf(128, 1024))),
    ("trn2", "into bfloat16", lambda x: nisa.nc_matmul(psum(64, 64, dtype=nl.bfloat16), sbuf(), sbuf())),
    ("trn2", "nl.abs_max", lambda x: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(), nl.abs_max)),
    ("trn1", "bias that is a number", lambda x: nisa.activation(sbuf(), nl.exp, sbuf(), bias=1.0)),
    ("trn1", "hwdge", lambda x: nisa.dma_copy(sbuf(), x[0:128], dge_mode=nisa.dge_mode.hwdge)),
    ("trn1", "scalar engine", lambda x: nisa.tensor_copy(sbuf(), sbuf(), nisa.scalar_engine)),
]


@pytest.mark.parametrize("words", ILLEGAL)
def test_an_illegal_operand_is_refused(words):
    with refused("illegal-operand", words, at=words):
        kl.trace(ILLEGAL[words], X)


@pytest.mark.parametrize(("target", "words", "body"), LACKING)
def test_what_a_generation_lacks_is_refused_there_and_allowed_on_trn3(target, words, body):
    def kernel(x):
        body(x)

    with refused("unsupported", words, target, at=words):
        kl.trace(kernel, X, target=target)
    kl.trace(kernel, X, target="trn3")


def test_division_is_an_error_as_an_operator_and_a_warning_as_a_function():
    with refused("unsupported", "nisa.reciprocal"):
        kl.trace(lambda: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(), nl.divide))
    with pytest.warns(kl.KernelWarning, match="cannot divide"):
        assert np.array_equal(kl.jit(lambda x: stored(nl.divide(nl.load(x), 3.0)))(X[:4]), X[:4] / 3)


def test_a_run_time_index_is_refused_where_it_would_be_lost():
    def transpose_into_chosen_columns(x):
        position = sbuf(1, 1, dtype=nl.int32)
        nisa.dma_transpose(sbuf()[:64, nl.ds(position, 4)], x[nl.ds(position, 4)], oob_mode=nisa.oob_mode.skip)

    with refused("illegal-operand", "dst_scale has a run-time index"):
        kl.trace(lambda: quantize(indirect(sbuf(128, 16, dtype=nl.uint8))))
    with refused("unsupported", "both sides have a run-time index"):
        kl.trace(transpose_into_chosen_columns, X)


def test_check_lists_every_broken_rule_once():
    def kernel(x):
        for _ in range(3):
            nisa.reciprocal(sbuf(), x[0:128])
            nisa.memset(sbuf()[8:16], 0.0)
        x[0:300]

    findings = kl.check(kernel, X)
    assert [finding.code for finding in findings] == ["illegal-operand", "illegal-operand", "out-of-bounds"]
    assert [finding.line - findings[0].line for finding in findings] == [0, 1, 2]


def test_a_rule_can_be_made_a_warning_or_silenced():
    kernel = kl.jit(lambda x: stored(nl.exp(nl.load(x)[8:16])))
    with kl.options(checks={"illegal-operand": "warn"}), pytest.warns(kl.KernelWarning, match="partition 8"):
        kernel(X[:16])
    with kl.options(checks={"illegal-operand": "off"}):
        np.testing.assert_allclose(kernel(X[:16]), np.exp(X[8:16]), rtol=1e-6)
    with refused("illegal-operand"):
        kernel(X[:16])


def test_an_instruction_outside_a_kernel_is_refused():
    with refused("outside-kernel", "nisa.memset", at="nisa.memset"):
        nisa.memset(X, 0)
    with refused("outside-kernel", "nl.ndarray"):
        nl.ndarray((4, 4), nl.float32)


def test_a_tile_from_another_launch_is_refused():
    kept = []
    kl.trace(lambda: kept.append(sbuf()))
    with refused("outside-kernel", "another launch"):
        kl.trace(lambda: nl.exp(kept[0]))
