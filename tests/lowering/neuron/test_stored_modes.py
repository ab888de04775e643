"""What only the timing model asks of a program passes through folding, functions and binaries."""

from pathlib import Path

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang import older
from kernellang.ir.inline import inline

SAMPLE = Path(__file__).parents[2] / "binary" / "binaries" / "ir3-modes-trn2.klb"
X = np.ones((128, 64), np.float32)


@older.compiler.skip_middle_end_transformations
@older.jit
def as_written(x):
    out, tile = older.language.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), older.language.load(x)
    older.isa.dma_copy(dst=out, src=older.isa.tensor_copy(tile, engine=nisa.engine.vector), dge_mode=nisa.dge_mode.none)
    return out


def modes_of(program):
    return [op.instruction.mode for op in inline(program).schedule if op.instruction.name != "nl.ndarray"]


@pytest.mark.parametrize("is_new", [True, False])
def test_a_binary_keeps_the_compiler_and_the_modes(tmp_path, is_new):
    kl.compile(as_written, X, target="trn2").save(tmp_path / "new.klb")
    program = kl.load(tmp_path / "new.klb" if is_new else SAMPLE).trace.program
    assert program.compiler == "older without its middle end"
    assert modes_of(program) == ["", "named", "none"]


def test_folding_keeps_the_modes_of_one_line_apart():
    modes = [nisa.dge_mode.hwdge, nisa.dge_mode.unknown, nisa.dge_mode.swdge] * 2000

    @kl.jit
    def loads(x):
        tile = nl.ndarray(x.shape, x.dtype)
        for mode in modes:
            nisa.dma_copy(tile, x, dge_mode=mode)

    program = kl.trace(loads, X, target="trn2")
    assert len(program.schedule) < 100 and program.compiler == "current"
    assert modes_of(program) == ["hwdge", "", "swdge"] * 2000
