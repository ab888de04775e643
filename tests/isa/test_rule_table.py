"""Every row of the table fires on a wrong example, and none on a right one."""

import functools
from unittest import mock

import numpy as np
import pytest

import kernellang as kl
import kernellang.collectives as ncc
import kernellang.language as nl
from kernellang.isa import operands
from kernellang.isa.rules import collectives, table
from kernellang.releases import RELEASES
from tests.collectives.test_faults import MISTAKES, PAIR
from tests.isa.rule_examples import CALLS, DATED, FUNCTIONS, RIGHT, WRONG, hbm


def cases(examples):
    return [
        pytest.param(key, change, id=f"{key}-{place}")
        for key, changes in examples.items()
        for place, change in enumerate(changes)
    ]


def checked(kernel, *args, **settings):
    """The rows that fire in the kernel, and the findings that the user gets."""
    fired = []

    def noting(*args):
        found = table.broken(*args)
        fired.extend(found)
        return found

    with mock.patch.multiple(operands, broken=noting, _verdicts={}):
        return fired, kl.check(kernel, *args, **settings)


@functools.cache
def outcome(key, change, release=None):
    name, _, target = key.partition(" ")

    def kernel():
        FUNCTIONS[name](**(CALLS[name]() | change()))

    cores = 2 if name in ("core_barrier", "sendrecv", "sendrecv_compute") and target != "trn1" else 1
    with kl.options(nki=release):
        return checked(kl.jit(kernel)[cores], target=target or "trn3")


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
    assert not [(rule.subjects, rule.constraint.text) for rule in {*table.RULES} - {*collectives.ROWS} - fired]


def test_every_row_of_the_collectives_has_an_example_that_fires_it(monkeypatch):
    """Their right calls, and what the user is told, are in tests/collectives."""
    monkeypatch.setenv("NKI_LNC1_SHARED_HBM", "1")
    calls = [
        lambda x: ncc.all_reduce([x], [hbm()], PAIR, nl.add, priority=4),
        lambda x: ncc.all_reduce([nl.ndarray(x.shape, x.dtype, nl.shared_hbm)], [hbm()], PAIR, nl.add),
        lambda x: ncc.all_gather_v([hbm()], [hbm()], PAIR, hbm(3, 2, dtype=nl.int32)),
        lambda x: ncc.all_to_all_v_prepare([hbm()], [hbm()], PAIR, hbm(3, 2, dtype=nl.uint32)),
        lambda x: ncc.all_to_all_v([hbm()], [hbm()], PAIR, hbm(3, 2)),
        lambda x: ncc.all_to_all_v([hbm()], [hbm()], PAIR, hbm(2, 3, 2, dtype=nl.uint32)[ncc.rank_id()]),
        lambda x: ncc.collective_permute([hbm()], [hbm()], [(0, 1)]),
    ]
    outcomes = [checked(call, np.ones((32, 16), np.float32), ranks=2) for call in calls]
    outcomes += [checked(call, ranks=2, target="trn2") for call in MISTAKES.values()]
    fired = {rule for rows, _ in outcomes for rule, _ in rows}
    assert not [(rule.subjects, rule.constraint.text) for rule in {*collectives.ROWS} - fired]


def test_every_subject_is_a_function_or_a_topic():
    subjects = {subject.removeprefix("nl.") for rule in table.RULES for subject in rule.subjects.split()}
    assert subjects - {f"ncc.{name}" for name in dir(ncc)} == {*CALLS, *table.TOPICS}
