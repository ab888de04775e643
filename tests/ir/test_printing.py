import jax
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl


def make(size):
    return nl.ndarray((4, size), nl.float32)


def test_the_ir_prints_each_core_with_its_source_lines():
    @kl.jit
    def scale(x, factor):
        out = nl.ndarray(x.shape, nl.bfloat16, buffer=nl.shared_hbm)
        columns = slice(nl.program_id(0), None, 2)
        tile = nl.load(x[:, columns])
        nisa.activation(tile, nl.exp, tile, scale=factor)
        nisa.dma_copy(out[:, columns], tile)
        return out

    lines = str(kl.trace(scale[2], jax.ShapeDtypeStruct((4, 6), np.float32), kwargs={"factor": 2})).splitlines()
    assert lines[2].endswith("  tile = nl.load(x[:, columns])") and "test_printing.py:18" in lines[2]
    assert [line for line in lines if not line.startswith("  #")][:9] == [
        "kernel scale(x: float32[4, 6] in shared_hbm)",
        "core 0:",
        "  tile: float32[4, 3] in sbuf",
        "  tile = copy x[0:4, 0:5:2]",
        "  tile = map exp(multiply(tile, 2.0))",
        "  out: bfloat16[4, 6] in shared_hbm",
        "  out[0:4, 0:5:2] = copy tile",
        "core 1:",
        "  tile#1: float32[4, 3] in sbuf",
    ]


def test_a_tile_goes_by_the_variable_that_takes_it():
    def kernel():
        left, right = make(1), nl.ndarray((4, 2), nl.float32).reshape((4, 1, 2))
        several = [make(size) for size in (3, 4)]
        several.append(nl.ndarray((4, 5), nl.float32))
        named = nl.ndarray((4, 6), nl.float32, name="given")
        return [tile.storage.label for tile in (left, right, *several, named, nl.exp(left))]

    assert kl.jit(kernel)() == ["left", "right", "several", "several", "several", "given", "tile"]
