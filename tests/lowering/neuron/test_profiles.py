import json
import linecache
from pathlib import Path

import jax.numpy as jnp
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.lowering.neuron.timelines import shaped
from tests.tiles import stored

OPERANDS = shaped(128, 128, dtype=nl.bfloat16), shaped(128, 512, dtype=nl.bfloat16)


@kl.jit
def products(left, right, count=1000, trips=1):
    left, right, total = nl.load(left), nl.load(right), nl.ndarray((128, 512), nl.float32, nl.psum)
    for _ in nl.dynamic_range(trips):
        for _ in range(count):
            nisa.nc_matmul(total, left, right)
    return stored(total)


@pytest.mark.parametrize(("target", "teraflops"), [("trn1", 92), ("trn2", 79), ("trn3", 79)])
def test_a_chain_of_matmuls_runs_at_the_published_peak(target, teraflops):
    profile = kl.profile(products, *OPERANDS, 1000, 100, target=target)
    assert 1e5 * 2 * 128 * 128 * 512 / profile.seconds == pytest.approx(teraflops * 1e12, rel=0.01)
    assert profile.limit == "tensor engine" and 0.99 < profile.peak_share < 1
    assert profile.busy["tensor engine"] == pytest.approx(profile.peak_share)


def test_the_breakdown_and_the_lines_each_divide_the_cycles():
    profile = kl.profile(products, *OPERANDS, 1000, 3, target="trn1")
    assert profile.cycles == round(profile.seconds * 2.8e9)
    assert sum(profile.breakdown.values()) == sum(line.cycles for line in profile.lines) == profile.cycles
    costliest = max(profile.lines, key=lambda line: line.cycles)
    assert "nc_matmul" in linecache.getline(costliest.file, costliest.line)
    assert [costliest.cycles, profile.breakdown["tensor engine"]] == pytest.approx([3000 * 512] * 2, abs=1)
    assert profile.breakdown["start-up and tear-down"] == pytest.approx(22_000 * 2.8, abs=1)
    assert not profile.nodes and not profile.notes and json.loads(json.dumps(profile.to_dict()))["cycles"]


def test_an_idle_core_halves_the_share_of_peak():
    @kl.jit
    def kernel(left, right):
        if nl.program_id(0):
            nl.matmul(nl.load(left), nl.load(right), transpose_x=True)

    profile = kl.profile(kernel[2], *OPERANDS, target="trn2")
    assert profile.peak_share == pytest.approx(profile.busy["tensor engine"] / 2)


def test_a_kernel_that_does_nothing_takes_only_its_launch():
    assert kl.profile(kl.jit(lambda: None)).seconds == pytest.approx(22e-6)
    profile = kl.profile(kl.jit(lambda: None), target=kl.target("trn1", launch_nanoseconds=0))
    assert (profile.cycles, profile.limit, profile.breakdown) == (0, None, {})


def test_a_loop_with_run_time_bounds_is_named_and_counted_as_the_target_says():
    @kl.jit
    def kernel(left, right, count):
        return products(left, right, trips=nisa.register_alloc(count))

    arguments = (*OPERANDS, shaped(1, 1, dtype=nl.int32))
    once, often = (kl.profile(kernel, *arguments, target=kl.target("trn1", run_time_trips=n)) for n in (1, 9))
    assert "run-time bounds" in str(once) and "test_profiles.py:" in once.notes[0]
    assert often.breakdown["tensor engine"] == pytest.approx(9 * 1000 * 512, abs=1)


def test_spills_are_charged_apart_and_name_their_tiles():
    @kl.jit
    def kernel(x):
        powers = [nl.exp(nl.load(x)) for _ in range(8)]
        return [stored(each) for each in powers]

    with pytest.warns(kl.KernelWarning, match="spill"):
        profile = kl.profile(kernel, shaped(128, 8192), target="trn1")
    assert profile.breakdown["spills"] > 0 and "powers" in profile.notes[0]


def test_a_models_time_is_divided_among_its_nodes():
    profile = kl.profile(lambda x, w: jnp.cumsum(x @ w, axis=1), shaped(256, 2048), shaped(2048, 256), target="trn2")
    assert len(profile.nodes) >= 3 and sum(profile.nodes.values()) == pytest.approx(profile.seconds)
    assert max(profile.nodes.values()) > 2 * 256 * 2048 * 4 / 750e9


def test_a_binary_and_a_machine_file_from_before_the_timing_model_are_timed(tmp_path):
    loaded = kl.load(Path(__file__).parents[2] / "binary" / "binaries" / "format1-trn3.klb")
    assert loaded.target == kl.target("trn3") and kl.profile(loaded).seconds > 22e-6
    (tmp_path / "old.toml").write_text('format = 1\nbase = "trn2"\ngeneration = 3\npsum_banks = 4\nprecise = true\n')
    seconds = [kl.profile(products, *OPERANDS, target=each).seconds for each in (tmp_path / "old.toml", "trn2")]
    assert seconds[0] == seconds[1]


def test_a_saved_kernel_has_the_same_profile(tmp_path):
    compiled = kl.compile(products, *OPERANDS, 10, 4, target="trn1")
    compiled.save(tmp_path / "products")
    assert kl.profile(kl.load(tmp_path / "products")) == kl.profile(compiled)


@pytest.mark.parametrize("wrong", [{"tensor_gigahertz": 0}, {"dma_engines": 3}, {"dma_full_run_bytes": 1024}])
def test_an_impossible_timing_parameter_is_refused(wrong):
    with pytest.raises(kl.KernelError, match=next(iter(wrong))):
        kl.target("trn1", **wrong)
