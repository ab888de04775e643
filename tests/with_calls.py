"""A small kernel whose trace has calls and a repeat."""

import numpy as np

import kernellang as kl
import kernellang.language as nl

X = np.arange(48 * 8, dtype=np.float32).reshape(48, 8)
EXPECTED = 2 * X + 1


@kl.function
def twice(tile):
    doubled = nl.add(tile, tile)
    return nl.add(doubled, 1.0)


@kl.function
def block(x, out):
    nl.store(out, twice(nl.load(x)))


@kl.jit
def blocks(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for start in range(0, 48, 4):
        block(x[start : start + 4], out[start : start + 4])
    return out
