"""What a binary holds of a model besides its program: the plan, the weights and the texts of the first stages."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernellang.binary.upgrade import upgraded_model, upgraded_stages
from kernellang.compilation.compiled_model import CompiledModel
from kernellang.frontends.model import LaunchRecord, PlannedModel, Requirement, Result
from kernellang.ir.program import Program
from kernellang.runtime.ports import Port
from kernellang.targets.container import unpacked
from kernellang.targets.device import Placement, Section

VERSIONS = {"model": 2, "model-stages": 2, "model-weights": 1}


def model_sections(compiled: CompiledModel) -> dict[str, Section]:
    plan = compiled.plan
    about = {
        "inputs": [[name, port.shape, port.dtype.name] for name, port in compiled.inputs.items()],
        "by_name": compiled.by_name,
        "replaced": list(compiled.replaced.items()),
        "contiguous": dict(compiled.contiguous),
        "precision": compiled.precision,
        "fixed": [[name, array.tolist(), array.dtype.name] for name, array in plan.fixed.items()],
        "results": [[each.number, each.shape, np.dtype(each.dtype).name] for each in plan.results],
        "requirements": [dataclasses.asdict(record) for record in plan.requirements],
        "placement": [dataclasses.asdict(record) for record in plan.placement],
    }
    texts = {
        "onnx": compiled.onnx_text(),
        "nodes": plan.node_texts(),
        "summary": plan.summary,
        "launches": [dataclasses.asdict(record) for record in plan.launches],
    }
    contents = {
        "model": json.dumps(about).encode(),
        "model-stages": zlib.compress(json.dumps(texts).encode()),
        "model-weights": b"".join(array.reshape(-1).view(np.uint8).data for _, array in compiled.host_weights()),
    }
    return {name: Section(VERSIONS[name], contents[name]) for name in VERSIONS}


def model_fields(program: Program, sections: Mapping[str, Section]) -> dict[str, Any]:
    """The fields that `CompiledModel` adds to `Compiled`. Senseless contents raise what `json` and `zlib` do."""
    about = json.loads(sections["model"].contents)
    texts = json.loads(unpacked(sections["model-stages"]))
    if sections["model"].version == 1:
        about = upgraded_model(about)
    if sections["model-stages"].version == 1:
        texts = upgraded_stages(texts, about)
    inputs = {name: Port(tuple(shape), np.dtype(dtype)) for name, shape, dtype in about["inputs"]}
    weights, stored, start = {}, sections["model-weights"].contents, 0
    for buffer in program.arguments:
        if buffer.name not in inputs:
            buffer.is_weight = True
            weights[buffer.name] = np.frombuffer(stored, buffer.dtype.numpy, buffer.size, start).reshape(buffer.shape)
            start += buffer.nbytes
    if start != len(stored):
        raise ValueError("the weights are not those of the program")
    plan = PlannedModel(
        program=program,
        weights=weights,
        fixed={name: np.array(values, dtype) for name, values, dtype in about["fixed"]},
        results=[Result(number, tuple(shape), np.dtype(dtype)) for number, shape, dtype in about["results"]],
        exposed={},
        requirements=[Requirement(**record) for record in about["requirements"]],
        summary=texts["summary"],
        launches=[LaunchRecord(**record) for record in texts["launches"]],
        node_texts=dict(texts["nodes"]).copy,
        placement=[Placement(**record) for record in about["placement"]],
        tile_hints=(),
    )
    return {
        "plan": plan,
        "inputs": inputs,
        "by_name": bool(about["by_name"]),
        "replaced": dict(about["replaced"]),
        "contiguous": dict(about.get("contiguous", {})),
        "precision": about["precision"],
        "onnx_text": texts["onnx"].__str__,
    }
