"""A plan with calls and repeats gives the bits and the faults of the inlined program's, and does not grow with them."""

import warnings
import weakref

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
import stdlib_kernels as library
from kernellang.interpreter import calls, plan
from kernellang.interpreter.plan import NumpyPlan
from kernellang.interpreter.steps import StepWriter
from kernellang.ir.functions import Repeat
from kernellang.ir.inline import has_calls, inline
from kernellang.targets.machine import Exactness
from kernellang.targets.options import Options
from tests.checks.findings import lines_of
from tests.interpreter.nests import nests
from tests.kernel_strategies import cases
from tests.tiles import integers, normal, stored

pytestmark = pytest.mark.usefixtures("fold_everything")
GOING_ON = Options(checks=(("out-of-bounds", "warn"),))


def outcome(executable, inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [each.tobytes() for each in executable(inputs)], [str(each.message.finding) for each in caught]


def assert_as_inlined(program, inputs, precise=True, least_work=0):
    """Twice, since a plan keeps arrays and views from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "LEAST_WORK", least_work)
        structured, flat = (NumpyPlan(each, Exactness(precise), GOING_ON) for each in (program, inline(program)))
    for given_now in ([np.zeros_like(each) for each in inputs], inputs):
        assert outcome(structured, given_now) == outcome(flat, given_now)


@settings(max_examples=50)
@given(nests(), st.booleans(), st.sampled_from([0, 0, calls.LEAST_WORK]))
def test_random_nests_of_loops_and_helpers(nest, precise, least_work):
    assert_as_inlined(nest.trace(), nest.inputs(), precise, least_work)


@settings(max_examples=12)
@given(cases(), st.booleans())
def test_random_instructions_in_a_loop_over_rows(case, precise):
    assert_as_inlined(kl.trace(case.kernel(), *case.inputs()), case.inputs(), precise)


@kl.function
def scale(tile):
    nisa.tensor_scalar(tile, tile, nl.multiply, 1.003)


@pytest.mark.parametrize("precise", [True, False])
def test_a_table_of_tiles_of_which_one_is_also_viewed_as_another_type(precise):
    def kernel(x):
        tiles = [nl.load(x[number]) for number in range(6)]
        for tile in tiles:
            scale(tile)
        return [*(stored(nl.copy(tile, nl.float32)) for tile in tiles), stored(tiles[3].view(nl.uint8))]

    x = normal(6, 8, 8, dtype=ml_dtypes.bfloat16)
    program = kl.trace(kernel, x)
    tables = (table for op in program.schedule if type(op) is Repeat for table, _ in op.series)
    assert any({buffer.punned for buffer, _ in table} == {True, False} for table in tables)
    assert_as_inlined(program, [x], precise)


LIBRARY = {
    "matmul": (library.matmul, [(700, 300), (300, 1100)]),
    "attention": (lambda *args: library.attention(*args, causal=True), [(1, 2, 300, 64)] * 3),
    "softmax": (library.softmax, [(600, 40)]),
}


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize("name", LIBRARY)
def test_library_kernels(name, precise):
    kernel, shapes = LIBRARY[name]
    inputs = [normal(*shape, seed=seed, dtype=ml_dtypes.bfloat16) for seed, shape in enumerate(shapes)]
    program = kl.trace(kernel, *inputs)
    assert has_calls(program.schedule)
    assert_as_inlined(program, inputs, precise)


def test_a_model_of_equal_layers():
    def model(x, weights):
        return jax.lax.scan(lambda x, weight: (jax.nn.softmax(x @ weight) + x, None), x, weights)[0]

    inputs = normal(200, 96), normal(4, 96, 96)
    program = kl.compile(model, *inputs).trace.program
    assert has_calls(program.schedule)
    assert_as_inlined(program, inputs)


@kl.function
def layer(x, weight):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for start in range(0, x.shape[1], 512):
        product = nl.matmul(nl.load(weight), nl.load(x[:, start : start + 512]), transpose_x=True)
        nl.store(out[:, start : start + 512], nl.tanh(product))
    return out


def layers(x, weights):
    for number in range(weights.shape[0]):
        x = layer(x, weights[number])
    return x


def passes(x):
    total = nl.zeros((8, 8), x.dtype)
    for number in range(x.shape[0]):
        total = nl.add(nl.multiply(total, 0.5), nl.load(x[number]))
    return stored(total)


def steps_of(kernel, *shapes):
    """How many NumPy calls are planned."""
    program, counts = kl.trace(kernel, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)), []

    class Counting(StepWriter):
        def write(self, op):
            before = len(self.steps)
            super().write(op)
            counts.append(len(self.steps) - before)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "StepWriter", Counting)
        NumpyPlan(program, Exactness.PRECISE, Options())
    return sum(counts)


def test_the_plan_has_as_many_steps_for_any_number_of_layers_or_passes():
    assert 0 < steps_of(layers, (128, 2048), (2, 128, 128)) == steps_of(layers, (128, 2048), (32, 128, 128))
    assert 0 < steps_of(passes, (10, 8, 8)) == steps_of(passes, (1000, 8, 8))


def test_the_tensors_between_layers_are_freed_as_the_run_goes_on(monkeypatch):
    alive, counts, allocate = [], [], plan._allocate

    def counted(buffer, slot, fill):
        allocate(buffer, slot, fill)
        alive.append(weakref.ref(slot.array))
        counts.append(sum(each() is not None for each in alive))

    monkeypatch.setattr(plan, "_allocate", counted)
    kl.jit(layers)(normal(128, 2048), normal(12, 128, 128))
    assert len(counts) == 12 and max(counts) <= 4 and not any(each() is not None for each in alive)


def test_a_load_that_every_pass_repeats_is_made_once_in_each_run(monkeypatch):
    def kernel(left, right):
        out = nl.ndarray((4, 4, 64, 64), left.dtype, buffer=nl.shared_hbm)
        for row in range(4):
            for column in range(4):
                nl.store(out[row, column], nl.copy(nl.matmul(nl.load(left[row]), nl.load(right[column]), True)))
        return out

    loads, replay = [], calls.replay
    monkeypatch.setattr(calls, "replay", lambda steps: (loads.append(steps), replay(steps)))
    for seed in range(2):
        left, right = (integers(-3, 4, 4, 64, 64, seed=seed + each, dtype=np.float32) for each in (0, 5))
        np.testing.assert_array_equal(kl.jit(kernel)(left, right), np.einsum("rkm,ckn->rcmn", left, right))
    assert len(loads) == 2 * (4 + 4)


@kl.function
def fetch(table, index):
    rows = nl.ndarray((4, 4), table.dtype)
    nisa.dma_copy(rows, table.ap([[4, 4], [1, 4]], vector_offset=nl.load(index)))
    return rows


def test_an_index_out_of_range_names_the_call_the_core_and_the_tensor():
    def kernel(first, second, index):
        out = nl.ndarray((2, 4, 4), first.dtype, buffer=nl.shared_hbm)
        one = fetch(first, index[0, nl.program_id(0)])
        other = fetch(second, index[1, nl.program_id(0)])
        nl.store(out[nl.program_id(0)], nl.add(one, other))
        return out

    index = np.zeros((2, 2, 4, 1), np.int32)
    index[1, 1, 2] = 9
    with pytest.raises(kl.KernelError, match="on core 1, index 9 is out of range for second") as caught:
        kl.jit(kernel)[2](normal(5, 4), normal(5, 4), index)
    assert lines_of(caught.value.finding)[1].startswith("other = fetch(second")
    index[1, 1, 2] = 4
    first, second = normal(5, 4), normal(5, 4, seed=1)
    np.testing.assert_array_equal(kl.jit(kernel)[2](first, second, index)[1, 2], first[0] + second[4])
