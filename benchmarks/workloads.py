"""Four workloads, each as a tile kernel, as whole-array code, and as a Pallas kernel with the same tiling."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.experimental import pallas as pl

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

TILE, WIDE = 128, 512
EPSILON = 1e-6


@dataclass
class Workload:
    """`whole(xp, *arrays)` takes `numpy` or `jax.numpy`. `inputs(small)` gives the full size, or a tiny one."""

    name: str
    inputs: Callable
    kernel: Callable
    whole: Callable
    pallas: Callable
    tolerance: float
    differentiable: bool = False


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@kl.jit
def matmul_kernel(left_t, right):
    (depth, rows), columns = left_t.shape, right.shape[1]
    out = nl.ndarray((rows, columns), left_t.dtype, buffer=nl.shared_hbm)
    for row in range(0, rows, TILE):
        for column in range(0, columns, WIDE):
            total = nl.ndarray((TILE, WIDE), nl.float32, buffer=nl.psum)
            for start in range(0, depth, TILE):
                stationary = nl.ndarray((TILE, TILE), left_t.dtype)
                moving = nl.ndarray((TILE, WIDE), right.dtype)
                nisa.dma_copy(stationary, left_t[start : start + TILE, row : row + TILE])
                nisa.dma_copy(moving, right[start : start + TILE, column : column + WIDE])
                nisa.nc_matmul(total, stationary, moving)
            result = nl.ndarray((TILE, WIDE), out.dtype)
            nisa.tensor_copy(result, total)
            nisa.dma_copy(out[row : row + TILE, column : column + WIDE], result)
    return out


def matmul_whole(xp, left_t, right):
    return (left_t.astype(np.float32).T @ right.astype(np.float32)).astype(left_t.dtype)


def matmul_pallas(left_t, right):
    def body(left_tile, right_tile, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += jnp.dot(left_tile[...].T, right_tile[...], preferred_element_type=jnp.float32)

    (depth, rows), columns = left_t.shape, right.shape[1]
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((rows, columns), jnp.float32),
        grid=(rows // TILE, columns // WIDE, depth // TILE),
        in_specs=[
            pl.BlockSpec((TILE, TILE), lambda row, column, step: (step, row)),
            pl.BlockSpec((TILE, WIDE), lambda row, column, step: (step, column)),
        ],
        out_specs=pl.BlockSpec((TILE, WIDE), lambda row, column, step: (row, column)),
        interpret=True,
    )(left_t, right).astype(left_t.dtype)


@kl.jit
def attention_kernel(queries_t, keys_t, values):
    heads, size, tokens = queries_t.shape
    out = nl.ndarray(values.shape, values.dtype, buffer=nl.shared_hbm)
    for head in range(heads):
        for row in range(0, tokens, TILE):
            query = nl.multiply(nl.load(queries_t[head, :, row : row + TILE]), 1 / math.sqrt(size))
            peak = nl.full((TILE, 1), -1e30, nl.float32)
            weight = nl.zeros((TILE, 1), nl.float32)
            mixed = nl.zeros((TILE, size), nl.float32)
            for start in range(0, tokens, WIDE):
                keys, block = keys_t[head, :, start : start + WIDE], values[head, start : start + WIDE]
                attend_to_block(query, nl.load(keys), block, peak, weight, mixed)
            nl.store(out[head, row : row + TILE], nl.multiply(mixed, nl.reciprocal(weight)))
    return out


def attend_to_block(query, keys, values, peak, weight, mixed):
    scores = nl.ndarray((TILE, WIDE), nl.float32, buffer=nl.psum)
    nisa.nc_matmul(scores, query, keys)
    new_peak = nl.maximum(peak, nl.max(scores, axis=1))
    shift = nl.negative(new_peak)
    powers, added = nl.ndarray((TILE, WIDE), nl.float32), nl.ndarray((TILE, 1), nl.float32)
    nisa.activation_reduce(powers, nl.exp, scores, nl.add, added, bias=shift)
    fade = nl.exp(nl.subtract(peak, new_peak))
    nisa.tensor_copy(peak, new_peak)
    nisa.scalar_tensor_tensor(weight, weight, nl.multiply, fade, nl.add, added)
    update = nl.ndarray(mixed.shape, nl.float32, buffer=nl.psum)
    for start in range(0, WIDE, TILE):
        turned = nl.copy(nl.transpose(powers[:, start : start + TILE]))
        nisa.nc_matmul(update, turned, nl.load(values[start : start + TILE]))
    nisa.scalar_tensor_tensor(mixed, mixed, nl.multiply, fade, nl.add, update)


def attention_whole(xp, queries_t, keys_t, values):
    scores = (queries_t * (1 / math.sqrt(queries_t.shape[1]))).swapaxes(1, 2) @ keys_t
    powers = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers @ values / powers.sum(axis=-1, keepdims=True)


def attention_pallas(queries_t, keys_t, values):
    heads, size, tokens = queries_t.shape

    def body(query, keys, block, mixed, peak, weight):
        @pl.when(pl.program_id(2) == 0)
        def _():
            mixed[...], weight[...] = jnp.zeros_like(mixed), jnp.zeros_like(weight)
            peak[...] = jnp.full_like(peak, -1e30)

        scores = (query[...] * (1 / math.sqrt(size))).T @ keys[...]
        new_peak = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
        powers, fade = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
        peak[...] = new_peak
        weight[...] = weight[...] * fade + powers.sum(axis=1, keepdims=True)
        mixed[...] = mixed[...] * fade + powers @ block[...]

    column = jax.ShapeDtypeStruct((heads, tokens, 1), jnp.float32)
    mixed, _, weight = pl.pallas_call(
        body,
        (jax.ShapeDtypeStruct(values.shape, jnp.float32), column, column),
        grid=(heads, tokens // TILE, tokens // WIDE),
        in_specs=[
            pl.BlockSpec((None, size, TILE), lambda head, row, step: (head, 0, row)),
            pl.BlockSpec((None, size, WIDE), lambda head, row, step: (head, 0, step)),
            pl.BlockSpec((None, WIDE, size), lambda head, row, step: (head, step, 0)),
        ],
        out_specs=[pl.BlockSpec((None, TILE, width), lambda head, row, step: (head, row, 0)) for width in (size, 1, 1)],
        interpret=True,
    )(queries_t, keys_t, values)
    return mixed / weight


@kl.jit
def rms_norm_kernel(x, gain):
    rows, width = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    gains = nl.broadcast_to(nl.load(gain), (TILE, width))
    for row in range(0, rows, TILE):
        tile = nl.load(x[row : row + TILE])
        squares, factor = nl.ndarray(tile.shape, nl.float32), nl.ndarray((TILE, 1), nl.float32)
        nisa.activation_reduce(squares, nl.square, tile, nl.add, factor)
        nisa.activation(factor, nl.rsqrt, factor, bias=EPSILON, scale=1 / width)
        nisa.scalar_tensor_tensor(tile, tile, nl.multiply, factor, nl.multiply, gains)
        nl.store(out[row : row + TILE], tile)
    return out


def rms_norm_whole(xp, x, gain):
    return x * (1 / xp.sqrt((x * x).mean(axis=1, keepdims=True) + EPSILON)) * gain


def by_rows(whole, x, *shared):
    """A Pallas kernel that applies whole-array code to each tile of rows."""

    def body(*refs):
        refs[-1][...] = whole(jnp, *(ref[...] for ref in refs[:-1]))

    tile = pl.BlockSpec((TILE, x.shape[1]), lambda row: (row, 0))
    others = [pl.BlockSpec(array.shape, lambda row: (0, 0)) for array in shared]
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = pl.pallas_call(
        body, result, grid=(len(x) // TILE,), in_specs=[tile, *others], out_specs=tile, interpret=True
    )
    return call(x, *shared)


@kl.jit
def tiny_tiles_kernel(x):
    """Ten instructions a tile: a polynomial by Horner's rule."""
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for row in range(0, x.shape[0], TILE):
        tile = nl.ndarray((TILE, x.shape[1]), x.dtype)
        nisa.dma_copy(tile, x[row : row + TILE])
        value = tile
        for coefficient in (0.5, -0.25, 0.125, 2.0):
            shifted, product = nl.ndarray(tile.shape, x.dtype), nl.ndarray(tile.shape, x.dtype)
            nisa.tensor_scalar(shifted, value, nl.add, coefficient)
            nisa.tensor_tensor(product, shifted, tile, nl.multiply)
            value = product
        nisa.dma_copy(out[row : row + TILE], value)
    return out


def tiny_tiles_whole(xp, x):
    return ((((x + 0.5) * x - 0.25) * x + 0.125) * x + 2.0) * x


def matmul_inputs(small):
    return [normal(seed, *[WIDE if small else 2048] * 2, dtype=ml_dtypes.bfloat16) for seed in (0, 1)]


def attention_inputs(small):
    heads, tokens = (1, WIDE) if small else (4, 2048)
    return [normal(0, heads, TILE, tokens), normal(1, heads, TILE, tokens), normal(2, heads, tokens, TILE)]


WORKLOADS = {
    "matmul": Workload("matmul 2048^3 bf16", matmul_inputs, matmul_kernel, matmul_whole, matmul_pallas, 1e-2, True),
    "attention": Workload(
        "flash attention 4x2048x128", attention_inputs, attention_kernel, attention_whole, attention_pallas, 1e-4, True
    ),
    "rms_norm": Workload(
        "RMSNorm 8192x2048",
        lambda small: [normal(0, 256 if small else 8192, 2048), normal(1, 1, 2048)],
        rms_norm_kernel,
        rms_norm_whole,
        functools.partial(by_rows, rms_norm_whole),
        1e-5,
    ),
    "tiny_tiles": Workload(
        "50,000 instructions on [128, 8]",
        lambda small: [normal(0, TILE * (2 if small else 5000), 8)],
        tiny_tiles_kernel,
        tiny_tiles_whole,
        functools.partial(by_rows, tiny_tiles_whole),
        1e-5,
    ),
}
