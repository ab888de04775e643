"""Kernels into which `benchmarks.compare` puts faults, each beside the same computation in NumPy.

A fault is an array of factors, mostly ones, for one intermediate value. Both forms multiply that value by it, so
NumPy in float64 says how much a fault changes the exact result, and one trace serves every fault at a site.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

TILE = 128


@dataclass
class Subject:
    """`sites` gives the shape of each intermediate value. `whole(at, *arrays)` passes those through `at`."""

    inputs: Callable
    kernel: Callable
    whole: Callable
    sites: dict


def spoiler(factors, chosen):
    def at(site, tile, start=0):
        if site == chosen:
            nisa.tensor_tensor(tile, tile, nl.load(factors[start : start + tile.shape[0]]), nl.multiply)
        return tile

    return at


def result(tile, dtype):
    out = nl.ndarray(tile.shape, dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.copy(tile, dtype=dtype))
    return out


def product(a, b, at):
    total = nl.ndarray((a.shape[1], b.shape[1]), nl.float32, buffer=nl.psum)
    for k in range(0, a.shape[0], TILE):
        nisa.nc_matmul(total, at("left", nl.load(a[k : k + TILE]), k), at("right", nl.load(b[k : k + TILE]), k))
    return at("sums", nl.copy(total, dtype=nl.float32))


@kl.jit
def matmul(a, b, factors, site):
    return result(product(a, b, spoiler(factors, site)), a.dtype)


def matmul_whole(at, a, b):
    return at("sums", at("left", a).T @ at("right", b))


@kl.jit
def layer(a, b, factors, site):
    at = spoiler(factors, site)
    return result(at("active", nl.tanh(product(a, b, at), dtype=a.dtype)), a.dtype)


def layer_whole(at, a, b):
    return at("active", np.tanh(matmul_whole(at, a, b)))


@kl.jit
def softmax(x, factors, site):
    at = spoiler(factors, site)
    tile = at("scores", nl.load(x))
    powers = at("powers", nl.exp(nl.subtract(tile, nl.max(tile, axis=1), dtype=nl.float32), dtype=x.dtype))
    return result(nl.multiply(powers, nl.reciprocal(at("totals", nl.sum(powers, axis=1, dtype=nl.float32)))), x.dtype)


def softmax_whole(at, x):
    x = at("scores", x)
    powers = at("powers", np.exp(x - x.max(1, keepdims=True)))
    return powers / at("totals", powers.sum(1, keepdims=True))


@kl.jit
def layer_norm(x, gain, factors, site):
    at, width = spoiler(factors, site), x.shape[1]
    tile = nl.load(x)
    mean = nl.multiply(nl.sum(at("terms", nl.copy(tile)), axis=1, dtype=nl.float32), 1 / width)
    centred = nl.subtract(tile, mean, dtype=x.dtype)
    variance = nl.multiply(nl.sum(at("squares", nl.square(centred, dtype=nl.float32)), axis=1), 1 / width)
    unit = at("unit", nl.multiply(centred, nl.rsqrt(nl.add(variance, 1e-5)), dtype=x.dtype))
    return result(nl.multiply(unit, nl.load(gain), dtype=nl.float32), x.dtype)


def layer_norm_whole(at, x, gain):
    centred = x - at("terms", x).mean(1, keepdims=True)
    return at("unit", centred / np.sqrt(at("squares", centred * centred).mean(1, keepdims=True) + 1e-5)) * gain


@kl.jit
def attention(q, k, v, factors, site):
    at, scores = spoiler(factors, site), nl.ndarray((k.shape[1], q.shape[1]), nl.float32, buffer=nl.psum)
    nisa.nc_matmul(scores, at("keys", nl.load(k)), nl.load(q))
    powers = at("powers", nl.exp(nl.multiply(scores, q.shape[0] ** -0.5, dtype=nl.float32), dtype=q.dtype))
    mixed = nl.ndarray((q.shape[1], v.shape[1]), nl.float32, buffer=nl.psum)
    totals = nl.ndarray((q.shape[1], 1), nl.float32, buffer=nl.psum)
    nisa.nc_matmul(mixed, powers, at("values", nl.load(v)))
    nisa.nc_matmul(totals, powers, nl.full((k.shape[1], 1), 1.0, q.dtype))
    return result(nl.multiply(nl.copy(mixed), nl.reciprocal(totals)), q.dtype)


def attention_whole(at, q, k, v):
    powers = at("powers", np.exp(at("keys", k).T @ q * q.shape[0] ** -0.5))
    return powers.T @ at("values", v) / powers.sum(0)[:, None]


@kl.jit
def row_sums(x, factors, site):
    return result(nl.sum(spoiler(factors, site)("terms", nl.load(x)), axis=1, dtype=nl.float32), x.dtype)


def row_sums_whole(at, x):
    return at("terms", x).sum(1, keepdims=True)


def normal(rng, *shape, scale=1.0):
    return scale * rng.standard_normal(shape)


def with_small_columns(rng, rows, columns):
    """Every eighth column is a hundred times smaller."""
    return normal(rng, rows, columns) * np.where(np.arange(columns) % 8, 1, 0.01)


_PRODUCT = {"left": (512, 32), "right": (512, 64), "sums": (32, 64)}
SUBJECTS = {
    "matmul": Subject(
        lambda rng: [normal(rng, 512, 32), with_small_columns(rng, 512, 64)], matmul, matmul_whole, _PRODUCT
    ),
    "matmul of positives": Subject(
        lambda rng: [rng.random((512, 32)), rng.random((512, 64))], matmul, matmul_whole, _PRODUCT
    ),
    "tanh layer": Subject(
        lambda rng: [normal(rng, 512, 32, scale=0.1), normal(rng, 512, 64)],
        layer,
        layer_whole,
        _PRODUCT | {"active": (32, 64)},
    ),
    "softmax": Subject(
        lambda rng: [normal(rng, 32, 64)],
        softmax,
        softmax_whole,
        {"scores": (32, 64), "powers": (32, 64), "totals": (32, 1)},
    ),
    "layer norm": Subject(
        lambda rng: [1 + normal(rng, 32, 96), with_small_columns(rng, 32, 96)],
        layer_norm,
        layer_norm_whole,
        dict.fromkeys(("terms", "squares", "unit"), (32, 96)),
    ),
    "attention": Subject(
        lambda rng: [normal(rng, 32, 48), normal(rng, 32, 96), with_small_columns(rng, 96, 32)],
        attention,
        attention_whole,
        {"keys": (32, 96), "powers": (96, 48), "values": (96, 32)},
    ),
    "row sums": Subject(lambda rng: [rng.random((32, 256))], row_sums, row_sums_whole, {"terms": (32, 256)}),
}
