import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
from kernellang.extend import ProductRounding, Profile, Traits
from kernellang.ir.inline import has_calls
from kernellang.runtime.host_device import device_of
from kernellang.targets.selection import Target, every_target
from tests.with_calls import EXPECTED, X, blocks


class Outsider:
    """A machine that hands its work to trn3, and notes whether each program that it is given has calls."""

    precise, max_cores = True, 1

    def __init__(self, **members):
        self.inner, self.seen = kl.target("trn3"), []
        self.rules = self.inner.machine.rules
        self.description = self.inner.machine.description.model_copy(update={"base": f"outsider {id(self)}"})
        vars(self).update(members)

    def given(self, program):
        self.seen.append(has_calls(program.schedule))
        return program

    def compile(self, program, options):
        return self.inner.compile(self.given(program), options)

    def profile(self, program):
        self.given(program)
        return Profile(target="outsider", seconds=1.0)


class OutsideDevice:
    def __init__(self, machine):
        self.machine, self.inner = machine, device_of(machine.inner)
        self.put = self.inner.put

    def build(self, program, options, hints):
        built = self.inner.build(self.machine.given(program), options, hints)
        built.profile = lambda: Profile(target="outsider", seconds=2.0)
        return built

    def load(self, program, sections, options):
        return self.build(program, options, ())


@pytest.fixture(autouse=True)
def _no_trace_of_an_earlier_machine():
    kl.clear_cache()


@pytest.mark.parametrize("takes_calls", [None, False, True])
def test_a_machine_is_given_calls_only_if_it_declares_that_it_takes_them(takes_calls):
    declared = (
        {"takes_jax": False}
        if takes_calls is None
        else {"traits": Traits(takes_calls=takes_calls, has_timing_model=True)}
    )
    machine = Outsider(**declared)
    with Target("outsider", machine):
        assert kl.profile(blocks, X).seconds == 1.0
        assert machine.seen == [bool(takes_calls)]
        assert_array_equal(blocks(X), EXPECTED)
        assert_array_equal(kl.compile(blocks, X)(X), EXPECTED)
    assert any(machine.seen) == bool(takes_calls)


def test_a_machine_that_declares_no_traits_has_those_of_its_members():
    products = ProductRounding(results=0.5)
    machine = Outsider(takes_jax=False, products=products, gains_from_edges_on_chip=False)
    machine.device = OutsideDevice(machine)
    target = Target("outsider", machine)
    assert target.traits == Traits(
        has_device=True, has_timing_model=True, products=products, gains_from_edges_on_chip=False
    )
    compiled = kl.compile(blocks, X, target=target)
    assert_array_equal(compiled(kl.device_put(X, target=target)), EXPECTED)
    assert compiled.profile(X).seconds == 2.0
    device_of(target).load(compiled.trace.program, {}, compiled.options)
    assert machine.seen == [False, False]


def test_traits_follow_the_machine_and_not_its_name(tmp_path):
    (tmp_path / "trn3.toml").write_text('base = "spatial"')
    assert kl.target(tmp_path / "trn3.toml").traits.one_stream
    assert all(each.traits.takes_calls for each in every_target())
