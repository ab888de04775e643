"""The survey of a program with calls and repeats, against that of its inlined form."""

import collections

import pytest

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels
from benchmarks.workloads import matmul_kernel
from kernellang.ir.inline import has_calls, inline
from kernellang.profiling.survey import Survey
from tests.lowering.neuron.timelines import shaped


@kl.jit
def rereading(x, passes):
    """Each pass loads a tile of `x` that it loaded before, and one of `y` that has changed since."""
    y = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(y, nl.load(x))
    for _ in range(passes):
        nl.store(y, nl.add(nl.load(x), nl.load(y)))
    return y


KERNELS = {
    "matmul": (matmul_kernel, [shaped(1024, 1024), shaped(1024, 4096)], {}),
    "rereading": (rereading, [shaped(128, 64)], {"passes": 20}),
    "attention": (stdlib_kernels.attention[2], [shaped(4, 1024, 64)] * 3, {"causal": True}),
    "gather": (stdlib_kernels.gather, [shaped(1000, 64), shaped(2048, dtype=nl.int32)], {}),
}


@pytest.mark.usefixtures("fold_everything")
@pytest.mark.parametrize("name", KERNELS)
def test_calls_and_repeats_are_surveyed_as_if_inlined(name):
    kernel, arguments, keywords = KERNELS[name]
    program = kl.trace(kernel, *arguments, kwargs=keywords, target="trn2")
    assert has_calls(program.schedule)
    charges = collections.UserDict()
    charges.get = lambda call, default: 1.0
    found = [
        (survey.operations, survey.loops, survey.products, survey.repeated_loads(charges, 1.0))
        for survey in (Survey(program), Survey(inline(program)))
    ]
    assert found[0] == found[1]
    assert found[0][3] or name not in ("matmul", "rereading")
