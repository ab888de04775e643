"""Every row of the table fires on a wrong example, and none on a right one."""

import functools
from unittest import mock

import pytest

import kernellang as kl
from kernellang.isa import operands
from kernellang.isa.rules import table
from kernellang.releases import RELEASES
from tests.isa.rule_examples import CALLS, DATED, FUNCTIONS, RIGHT, WRONG


def cases(examples):
    return [
        pytest.param(key, change, id=f"{key}-{place}")
        for key, changes in examples.items()
        for place, change in enumerate(changes)
    ]


@functools.cache
def outcome(key, change, release=None):
    """The rows that fire for that call, and the findings that the user gets."""
    name, _, target = key.partition(" ")
    fired = []

    def kernel():
        FUNCTIONS[name](**(CALLS[name]() | change()))

    def noting(*args):
        found = table.broken(*args)
        fired.extend(found)
        return found

    cores = 2 if name in ("core_barrier", "sendrecv", "sendrecv_compute") and target != "trn1" else 1
    with mock.patch.multiple(operands, broken=noting, _verdicts={}), kl.options(nki=release):
        return fired, kl.check(kl.jit(kernel)[cores], target=target or "trn3")


def rules_broken(key, change):
    return [(rule, breach) for rule, breach in outcome(key, change)[0] if rule.level != "release"]


@pytest.mark.parametrize(("key", "change"), cases({name: [dict] for name in CALLS}) + cases(RIGHT) + cases(DATED))
def test_a_right_call_breaks_no_rule(key, change):
    assert not rules_broken(key, change)
    assert not outcome(key, change)[1]


@pytest.mark.parametrize(("key", "change"), cases(WRONG))
def test_a_wrong_call_is_reported_at_its_line_as_its_row_says(key, change):
    (rule, breach), *_ = rules_broken(key, change)
    finding = next(each for each in outcome(key, change)[1] if each.message.endswith(breach.message))
    assert (finding.code, finding.help) == (rule.code, breach.help)
    assert finding.severity == ("warning" if rule.level == "warning" else "error")
    assert finding.file == __file__


@pytest.mark.parametrize(("key", "change"), cases(DATED))
def test_a_dated_form_is_refused_by_a_release_that_lacks_it_and_by_no_other(key, change):
    fired, _ = outcome(key, change)
    assert fired
    for rule, breach in fired:
        taking = rule.spelling(breach).releases()
        for release in (*taking[:1], next(each for each in RELEASES if each not in taking)):
            refusals = [each.message for each in outcome(key, change, release)[1] if each.code == "nki-release"]
            assert any(breach.message in each for each in refusals) == (release not in taking)


def test_every_row_has_an_example_that_fires_it():
    examples = cases(WRONG) + cases(DATED)
    fired = {rule for example in examples for rule, _ in outcome(*example.values)[0]}
    assert not [(rule.subjects, rule.constraint.text) for rule in table.RULES if rule not in fired]


def test_every_subject_is_an_instruction_or_a_topic():
    subjects = {subject.removeprefix("nl.") for rule in table.RULES for subject in rule.subjects.split()}
    assert subjects == {*CALLS, *table.TOPICS}
