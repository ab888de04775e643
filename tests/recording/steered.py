"""Kernels whose work depends on their arguments' values."""

import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

X = np.ones((128, 512), np.float32)


def numbers(*values):
    return np.array([values], np.int32)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm)
    nl.store(out, tile)
    return out


def scalar(given, place=0):
    return nisa.scalar_load(nl.load(given[:, nl.ds(place, 1)]))


def add_one(tile, times=1):
    for _ in range(times):
        nisa.tensor_scalar(tile, tile, nl.add, 1.0, engine=nisa.engine.vector)


@kl.jit
def double(x):
    return stored(nl.multiply(nl.load(x), 2.0))


@kl.jit
def repeat(x, count):
    tile = nl.load(x)
    nl.fori_loop(0, scalar(count), lambda _: add_one(tile))
    return stored(tile)


@kl.jit
def repeat_and_clear(x, count):
    tile = nl.load(x)
    nl.fori_loop(0, scalar(count), lambda _: add_one(tile))
    nl.device_print("count", nl.load(count))
    nl.store(count, nl.zeros(count.shape, count.dtype))
    return stored(tile)
