"""The checks of library kernels and of models follow their structure: they pass with next to nothing inlined."""

import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels as sk
from kernellang.checks import find_faults
from kernellang.ir.functions import stored_ops
from kernellang.ir.inline import Inliner
from kernellang.targets.options import current_options

TARGET = kl.target("trn3", logical_cores=8)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


X, ROW, IMAGE = shaped(2100, 1100), shaped(1100), shaped(3, 20, 37, 41)
ROWS, START, HEADS = shaped(1300, dtype=np.int32), shaped(1, dtype=np.int32), shaped(3, 1100, 72)
STEPS = shaped(9, 10, 150)
ARGUMENTS = {
    "argmax": (X,),
    "attention": (HEADS, HEADS, HEADS),
    "attention causal": (HEADS, HEADS, HEADS, True),
    "average_pool": (IMAGE, 3, 2, 1),
    "batch_norm": (IMAGE, *[shaped(20)] * 4),
    "concatenate": ([X, shaped(2100, 70)], 1),
    "conv": (IMAGE, shaped(140, 20, 3, 3), shaped(140), 1, 1),
    "conv_transpose": (IMAGE, shaped(20, 14, 3, 3), None, 2),
    "copy": (X,),
    "cross_entropy": (X, shaped(2100, dtype=np.int32)),
    "cumsum": (X,),
    "dynamic_slice": (X, START, 700),
    "dynamic_update": (X, shaped(700, 1100), START),
    "elementwise": (nl.add, X, ROW),
    "fill": (1.0, (2100, 1100), np.float32),
    "gather": (X, ROWS),
    "gemv": (X, ROW),
    "gru": (STEPS, shaped(420, 150), shaped(420, 140)),
    "layer_norm": (X, ROW, ROW),
    "lstm": (STEPS, shaped(560, 150), shaped(560, 140)),
    "matmul": (X, shaped(1100, 1300), shaped(1300), "gelu"),
    "max_pool": (IMAGE, 3, 2, 1),
    "pad": (X, ((1, 2), (3, 0))),
    "reduce": (X, "sum", 0),
    "rms_norm": (X, ROW),
    "rnn": (STEPS, shaped(140, 150), shaped(140, 140)),
    "rotary_embedding": (HEADS, shaped(1100, 36), shaped(1100, 36)),
    "rowwise": (nl.softmax, X),
    "scatter": (X, ROWS, shaped(1300, 1100)),
    "scatter_add": (X, ROWS, shaped(1300, 1100)),
    "slice": (X, (3, 1), (2000, 1099), (2, 1)),
    "softmax": (X,),
    "top_k": (X, 11),
    "transpose": (X,),
}


@pytest.fixture
def inlined(monkeypatch):
    """The length of each body that is inlined from here on."""
    lengths, body = [], Inliner.body
    monkeypatch.setattr(Inliner, "body", lambda self, call: lengths.append(len(call.function.body)) or body(self, call))
    return lengths


def assert_is_clean_by_its_structure(program, inlined):
    inlined.clear()
    assert find_faults(program, TARGET.machine.rules, current_options()) == []
    assert program.inlined is None
    assert sum(inlined) <= len(program.cores) * sum(1 for _ in stored_ops(program.schedule))


def test_every_library_kernel_has_a_case():
    assert {name.split()[0] for name in ARGUMENTS} == set(sk.__all__) - {"ROW_LIMIT"}


@pytest.mark.parametrize("cores", [1, 2, 8])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_library_kernel_is_clean_by_its_structure(name, cores, inlined):
    program = kl.trace(getattr(sk, name.split()[0])[cores], *ARGUMENTS[name], target=TARGET)
    assert_is_clean_by_its_structure(program, inlined)
