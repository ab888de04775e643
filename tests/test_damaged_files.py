"""Whatever is wrong with a file, reading it either works or raises a `KernelError`."""

import contextlib
import json
import random
import re
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import kernellang as kl
from docs.generate.operators import MODELS, small_model
from kernellang.cli.inspect import describe
from kernellang.cli.main import app
from kernellang.targets import container
from kernellang.targets.device import Section
from stdlib_kernels import gemv
from tests.damage import damaged_bytes, damaged_text, damaged_tree
from tests.frontends.test_onnx import SAMPLE, lookup

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
HINTS = [{"trigger": "Softmax", "location": "dram"}, {"trigger": "Mul", "layout": "((5:1), (3:5))"}]


def survives(read, path, damage, count):
    """Most damage is refused, and the rest leaves a file that is still valid."""
    refusals = 0
    for seed in range(count):
        path.write_bytes(damage(random.Random(seed)))
        try:
            read(path)
        except (kl.KernelError, kl.KernelWarning):
            refusals += 1
        except Exception as problem:
            problem.add_note(f"with the damage of seed {seed}")
            raise
    assert refusals > count // 4


def command(*arguments):
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize("shipped", ["neuron/trn3", "jax/jax", "spatial/spatial", "pim/pim"])
def test_a_machine_file(tmp_path, shipped):
    text = re.sub("#.*", "", (TESTS.parent / "backends" / f"{shipped}.toml").read_text())
    w, x = np.ones((16, 16), np.float32), np.ones(16, np.float32)

    def read(path):
        kl.profile(gemv, w, x, target=path).to_dict()

    survives(read, tmp_path / "machine.toml", lambda draw: damaged_text(draw, text), 40)


def test_a_file_of_hints(tmp_path):
    onnx.save(lookup(), tmp_path / "lookup.onnx")

    def read(path):
        command("compile", tmp_path / "lookup.onnx", "--shape=x=5x3", "--hints", path, "-o", tmp_path / "lookup.klb")

    survives(read, tmp_path / "hints.json", lambda draw: damaged_text(draw, json.dumps(HINTS)), 60)


@pytest.mark.parametrize("sample", ["spatial/every_form.vsm", "pim/traces/gemv_col_256x256_c1.trace"])
def test_a_machines_program(tmp_path, sample):
    path = TESTS / "backends" / sample
    text = path.read_text()
    survives(lambda path: command("emulate", path), tmp_path / path.name, lambda draw: damaged_text(draw, text), 60)


def damaged_section(draw, section):
    contents, packed = section.contents, False
    with contextlib.suppress(zlib.error):
        contents, packed = zlib.decompress(contents), True
    try:
        contents = json.dumps(damaged_tree(draw, json.loads(contents))).encode()
    except ValueError:
        contents = damaged_bytes(draw, contents or b"\0")
    return Section(section.version, zlib.compress(contents) if packed else contents)


@pytest.mark.parametrize("sample", ["format1-trn3", "model1-trn3", "map2-spatial", "format1-pim"])
def test_a_binary_whose_checksum_is_right(tmp_path, sample):
    whole = TESTS / "binary" / "binaries" / f"{sample}.klb"
    sections = container.read_sections(whole)
    arguments = {name: np.ones(port.shape, port.dtype) for name, port in kl.load(whole).convention.inputs.items()}

    def damage(draw):
        name = draw.choice([*sections, "ir"])
        container.write_sections(tmp_path / "draft", sections | {name: damaged_section(draw, sections[name])})
        return (tmp_path / "draft").read_bytes()

    def read(path):
        compiled = kl.load(path)
        json.dumps([describe(compiled), dict(compiled.stages)])
        compiled.run_named(arguments)

    survives(read, tmp_path / "damaged.klb", damage, 60)


def test_an_onnx_file(tmp_path):
    whole = lookup().SerializeToString()

    def read(path):
        kl.compile(path, SAMPLE)(SAMPLE)

    survives(read, tmp_path / "model.onnx", lambda draw: damaged_bytes(draw, whole), 200)


def test_onnx_files_of_many_operators(tmp_path):
    models = [small_model(name).SerializeToString() for name in MODELS]
    survives(kl.compile, tmp_path / "model.onnx", lambda draw: damaged_bytes(draw, draw.choice(models)), 300)
