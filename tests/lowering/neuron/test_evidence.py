"""The range of a modelled time, and what lies outside the measurements."""

from pathlib import Path

import pytest

import kernellang as kl
import kernellang.language as nl
from benchmarks import neuron_calibration as calibration
from lowering.neuron.evidence import MEASURED_LIMITS, RATIOS
from tests.lowering.neuron.test_profiles import OPERANDS, products
from tests.lowering.neuron.timelines import shaped
from tests.tiles import stored


def test_the_ranges_and_the_plot_are_those_of_the_measured_points():
    measured = calibration.points()
    assert calibration.ranges(measured) == RATIOS and {each["limit"] for each in measured} == set(MEASURED_LIMITS)
    assert calibration.PLOT.read_text() == calibration.plot(measured)


def test_the_table_in_the_docs_is_that_of_the_measured_points(capsys):
    calibration.report(calibration.points())
    page = (Path(__file__).parents[3] / "docs" / "neuron-timing.md").read_text()
    assert [row in page for row in capsys.readouterr().out.splitlines()[:11]] == [True] * 11


def test_a_number_is_fitted_without_the_problem_that_is_left_out():
    key = "trn1", "dma_issue_nanoseconds"
    measured, errors = [{"problem": "a"}, {"problem": "b"}], [{key: [0.9, 0.0, 0.9]}, {key: [0.2, 0.2, 0.1]}]
    chosen = [calibration.fitted(measured, errors, left_out)["trn1"][key[1]] for left_out in (None, "a", "b")]
    assert chosen == [350, 600, 350]


def test_a_profile_has_the_range_of_its_limit():
    profile = kl.profile(products, *OPERANDS, target="trn2")
    assert profile.seconds_range == pytest.approx([ratio * profile.seconds for ratio in RATIOS["tensor engine"]])
    assert "likely on the chip" in str(profile) and "outside" not in str(profile) and not profile.outside_evidence


@kl.jit
def copy(x):
    return stored(nl.load(x))


@kl.jit
def powers(x):
    tile = nl.load(x)
    for _ in range(50):
        tile = nl.exp(tile)
    return stored(tile)


@kl.jit
def idle(x):
    nl.load(x)


@pytest.mark.parametrize(
    ("kernel", "target", "outside"),
    [
        (copy, kl.target("trn1", precise=False), []),
        (copy, "trn3", ["trn3"]),
        (idle[2], kl.target("trn2"), ["two cores"]),
        (powers, "trn2", ["scalar engine as the limit"]),
        (copy, kl.target("trn2", dma_engines=8), ["a changed machine (dma_engines)"]),
    ],
)
def test_a_profile_says_what_no_measured_kernel_had(kernel, target, outside):
    profile = kl.profile(kernel, shaped(128, 4096), target=target)
    assert profile.outside_evidence == outside and ", ".join(outside) in str(profile)


def test_a_device_loop_is_outside_the_measurements():
    assert kl.profile(products, *OPERANDS, 100, 3, target="trn1").outside_evidence == ["device loops"]
