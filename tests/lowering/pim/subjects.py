"""Kernels for the PIM's tests, and values whose products BF16 holds exactly."""

import itertools

import jax
import ml_dtypes
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

BF16 = ml_dtypes.bfloat16


def small(*shape, seed=0, dtype=np.float32):
    """Mostly zeros, and ones of either sign: sums stay below 256, so that no order or rounding changes them."""
    return np.random.default_rng(seed).choice([-1.0, 0, 0, 0, 1], shape).astype(dtype)


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def tiles(size, step=128):
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def length(span):
    return span.stop - span.start


def products_of(compiled):
    """The heading of each recovered product, without its source line."""
    return [line.split(": ", 1)[1] for line in compiled.stages["products"].splitlines() if not line.startswith(" ")]


@kl.jit
def linear(w, x, bias=None, activation=None):
    """`activation(w @ x + bias)` for w [outputs, inputs], x [inputs, batch] and bias [outputs, 1]."""
    out = nl.ndarray((w.shape[0], x.shape[1]), nl.float32, buffer=nl.shared_hbm)
    for rows in tiles(w.shape[0])[nl.program_id(0) :: nl.num_programs(0)]:
        total = nl.ndarray((length(rows), x.shape[1]), nl.float32, buffer=nl.psum)
        for inputs in tiles(w.shape[1]):
            nisa.nc_matmul(total, nl.load(w.permute((1, 0))[inputs, rows]), nl.load(x[inputs]))
        result = nl.ndarray(total.shape, nl.float32)
        nisa.activation(result, activation or nl.copy, total, bias=None if bias is None else nl.load(bias[rows]))
        nl.store(out[rows], result)
    return out


@kl.jit
def tiled(left, right, order="mnk", steps=(128, 128, 128), in_sbuf=False):
    """`left.T @ right` with its loops in any order. The sums grow in PSUM, or else in SBUF."""
    (depth, rows), columns = left.shape, right.shape[1]
    spans = dict(zip("mnk", map(tiles, (rows, columns, depth), steps), strict=True))
    out, sums = nl.ndarray((rows, columns), nl.float32, buffer=nl.shared_hbm), {}
    for chosen in itertools.product(*map(spans.get, order)):
        m, n, k = (chosen[order.index(axis)] for axis in "mnk")
        shape, key = (length(m), length(n)), (m.start, n.start)
        if key not in sums:
            sums[key] = nl.zeros(shape, nl.float32) if in_sbuf else nl.ndarray(shape, nl.float32, buffer=nl.psum)
        part = nl.ndarray(shape, nl.float32, buffer=nl.psum) if in_sbuf else sums[key]
        nisa.nc_matmul(part, nl.load(left[k, m]), nl.load(right[k, n]))
        if in_sbuf:
            nisa.tensor_tensor(sums[key], sums[key], part, nl.add)
        if k.stop == depth:
            nl.store(out[m, n], nl.copy(sums[key]))
    return out


@kl.jit
def attend(keys, values, query, key, value, position, live):
    """Appends a token to caches of [heads, capacity, size], then gives `values.T @ (keys @ query)` over a prefix."""
    heads, _, size = keys.shape
    out, where = nl.ndarray((heads, size, 1), nl.float32, buffer=nl.shared_hbm), nl.load(position)
    for head in range(heads):
        for cache, new in ((keys, key), (values, value)):
            row = cache.ap(
                [[size, 1], [1, size]], offset=head * cache.size // heads, scalar_offset=where, indirect_dim=1
            )
            nisa.dma_copy(row, nl.load(new[head : head + 1]))
    for head in range(heads):
        total = nl.ndarray((size, 1), nl.float32, buffer=nl.psum)
        for tokens in tiles(live):
            scores = nl.ndarray((length(tokens), 1), nl.float32, buffer=nl.psum)
            nisa.nc_matmul(scores, nl.load(keys[head, tokens].permute((1, 0))), nl.load(query[head]))
            nisa.nc_matmul(total, nl.load(values[head, tokens]), nl.sign(scores, values.dtype))
        nl.store(out[head], nl.copy(total))
    return out


@kl.jit
def two_layers(first, second, x):
    """`second.T @ maximum(first.T @ x, 0)`, for matrices of one tile."""
    hidden = nl.ndarray((first.shape[1], x.shape[1]), nl.float32, buffer=nl.psum)
    nisa.nc_matmul(hidden, nl.load(first), nl.load(x))
    total = nl.ndarray((second.shape[1], x.shape[1]), nl.float32, buffer=nl.psum)
    nisa.nc_matmul(total, nl.load(second), nl.maximum(hidden, 0))
    out = nl.ndarray(total.shape, nl.float32, buffer=nl.shared_hbm)
    nl.store(out, nl.copy(total))
    return out
