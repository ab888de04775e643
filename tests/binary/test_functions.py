"""Version 2 of the section `ir`: functions, calls and repeats."""

import json
import random
import zlib
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.language as nl
from kernellang.ir.functions import Call, Repeat, stored_ops
from kernellang.targets.container import read_sections, unpacked, write_sections
from kernellang.targets.device import Section
from tests.damage import damaged_tree
from tests.tiles import refused
from tests.with_calls import EXPECTED, X, blocks

SAMPLE = Path(__file__).with_name("binaries") / "ir2-trn3.klb"
PASSES, SERIES, CALLEE, BINDINGS = 4, 5, 2, 4  # places in the row of a repeat or a call


def kinds(compiled):
    return {type(op) for op in stored_ops(compiled.trace.program.schedule)}


@pytest.mark.parametrize("target", ["trn3", "jax", "spatial", "pim"])
def test_calls_and_repeats_are_saved_as_they_are(target, fold_everything, tmp_path):
    kl.clear_cache()
    kl.compile(blocks, X, target=target).save(tmp_path / "new.klb")
    for loaded in (kl.load(tmp_path / "new.klb"), kl.load(SAMPLE).for_target(target)):
        assert {Call, Repeat} <= kinds(loaded)
        assert_array_equal(loaded(X), EXPECTED)


def changed(path, change):
    sections = read_sections(SAMPLE)
    plain = json.loads(unpacked(sections["ir"]))
    plain = change(plain) or plain
    write_sections(path, sections | {"ir": Section(2, zlib.compress(json.dumps(plain).encode()))})
    return path


def row(plain, name):
    return next(each for each in plain["ops"] if each[0] == name)


def with_passes(passes, moves=True):
    def change(plain):
        repeat = row(plain, "repeat")
        repeat[PASSES] = passes
        repeat[SERIES] = [[table, step * moves] for table, step in repeat[SERIES]]

    return change


def with_series(edit):
    def change(plain):
        series = row(plain, "repeat")[SERIES]
        series[:] = edit(*series)

    return change


def nested(depth, width):
    """Around the sample's repeat stand that many functions, each of which calls the next `width` times."""

    def change(plain):
        (inner,), operations = plain["schedule"], plain["ops"]
        instruction = operations[inner][1]
        outermost = bound = [table[0][0] for table, _ in operations[inner][SERIES]]
        for level in range(depth + 1):
            params = outermost if level == depth else [len(plain["buffers"]) + place for place in range(len(bound))]
            plain["buffers"] += [plain["buffers"][each] for each in outermost]
            if level:
                bindings = [[each, 0] for each in params]
                operations.append(["call", instruction, len(plain["functions"]) - 1, None, bindings])
            else:
                for series, param in zip(operations[inner][SERIES], params, strict=True):
                    series[0][0][0] = param
            body = [len(operations) - 1 if level else inner]
            plain["functions"].append(["outer", params, body * width, None])
        plain["schedule"], plain["cores"] = body, [body]

    return change


def calling_itself(plain):
    call = row(plain, "call")
    plain["functions"][call[CALLEE]][2].append(plain["ops"].index(call))


def aliased(plain):
    bindings = row(plain, "call")[BINDINGS]
    bindings[1] = bindings[0]


def emptied(plain):
    with_passes(1 << 40, moves=False)(plain)
    plain["functions"][row(plain, "repeat")[CALLEE]][2].clear()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_passes(0), "repeated 0 times"),
        (with_passes(None), ""),
        (with_passes(13), "reaches outside"),
        (with_passes(1 << 40), "reaches outside"),
        (with_passes(1 << 70, moves=False), "is repeated"),
        (with_passes(1 << 41, moves=False), "its calls make"),
        (with_series(lambda first, second: [first]), ""),
        (with_series(lambda first, second: [first, first]), "an output is missing"),
        (aliased, "two of its parameters"),
        (with_series(lambda first, second: [[[], 0], second]), ""),
        (with_series(lambda first, second: [[first[0] * 2, 0], second]), "does not cover"),
        (with_series(lambda first, second: [[[[None, 0]], 0], second]), "does not fit a parameter"),
        (with_series(lambda first, second: [[[[first[0][0][0], 1]], 0], second]), "reaches outside"),
        (with_series(lambda first, second: [[first[0], 0.5], second]), "no whole number"),
        (calling_itself, ""),
        (emptied, "has 0 instructions"),
        (nested(60, 2), "instructions"),
        (nested(150, 1), "nest more than 100 deep"),
        (nested(3000, 1), ""),
    ],
)
def test_a_damaged_table_of_functions_is_refused(tmp_path, change, words):
    with pytest.raises(kl.KernelError, match=f"bad-binary.*{words}"):
        kl.load(changed(tmp_path / "bad.klb", change))


@pytest.mark.parametrize("target", ["trn3", "jax", "spatial", "pim"])
def test_the_deepest_nesting_that_a_binary_may_hold_runs(tmp_path, target):
    compiled = kl.load(changed(tmp_path / "deep.klb", nested(97, 1))).for_target(target)
    assert_array_equal(compiled(X), EXPECTED)
    assert compiled.stages["ir"] and compiled.placement and str(compiled.profile())
    compiled.save(tmp_path / "again.klb")


def test_a_trace_that_could_not_be_loaded_is_not_saved(tmp_path):
    @kl.function
    def deep(x, depth):
        return deep(x, depth - 1) if depth else nl.store(x, nl.load(x))

    with refused("too-many-instructions", "nest more than 100 deep"):
        kl.compile(kl.jit(lambda x: deep(x, 100)), X).save(tmp_path / "deep.klb")


def test_a_file_cannot_lift_the_limit_on_inlining(tmp_path):
    path = changed(tmp_path / "bad.klb", lambda plain: plain | {"max_instructions": 1 << 60})
    loaded = kl.load(path)
    assert loaded.trace.program.max_instructions == loaded.options.max_instructions == 10_000_000


@pytest.mark.parametrize("target", ["spatial", "pim"])
def test_a_machine_that_unrolls_refuses_a_vast_repeat_from_its_count(tmp_path, target):
    vast = read_sections(changed(tmp_path / "vast.klb", with_passes(1 << 36, moves=False)))["ir"]
    write_sections(tmp_path / "vast.klb", kl.load(SAMPLE).for_target(target).to_sections() | {"ir": vast})
    with pytest.raises(kl.KernelError, match="too-many-instructions"):
        kl.load(tmp_path / "vast.klb")


def test_random_damage_to_a_program_with_calls_is_refused_or_harmless(tmp_path):
    draw = random.Random(0)

    def damage(plain):
        table = draw.choice(["functions", "ops"])
        return plain | {table: damaged_tree(draw, plain[table])}

    for _ in range(150):
        try:
            compiled = kl.load(changed(tmp_path / "bad.klb", damage))
        except kl.KernelError as error:
            assert error.code == "bad-binary"
        else:
            compiled(X.copy())
