"""The frame that most tests put around a few instructions."""

import contextlib
import linecache

import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, seed=0, dtype=np.int32):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.copy(tile) if tile.buffer is nl.psum else tile)
    return out


def on_tiles(body, *arrays):
    """Loads the arrays into SBUF, and returns the tile or tiles that `body` makes of them."""

    def kernel(*tensors):
        result = body(*map(nl.load, tensors))
        return tuple(map(stored, result)) if isinstance(result, tuple) else stored(result)

    return kl.jit(kernel)(*arrays)


def into(shape, dtype, instruction, *args, buffer=nl.sbuf, **kwargs):
    """A new tile, written by an instruction whose destination comes first."""
    tile = nl.ndarray(shape, dtype, buffer=buffer)
    instruction(tile, *args, **kwargs)
    return tile


@contextlib.contextmanager
def refused(code, *words, at=None):
    """Expects an error with that code and those words, in a test's own file, on a line that holds the text `at`."""
    with pytest.raises(kl.KernelError) as caught:
        yield
    error = caught.value
    assert error.code == code, error
    assert "tests" in error.file and "help:" in str(error), error
    for word in words:
        assert word in str(error)
    if at is not None:
        assert at in linecache.getline(error.file, error.line), error
