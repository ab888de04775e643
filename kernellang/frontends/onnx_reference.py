"""What an ONNX model should give, according to ONNX Runtime."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from kernellang.callsite import refuse
from kernellang.errors import first_line
from kernellang.targets.arrays import Array, to_numpy


def run_onnx(model: ir.Model, feeds: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Array]:
    """The outputs by name, and `also` the values of those names."""
    import onnxruntime

    model = model.clone()
    graph = model.graph
    inner = [value for node in graph for value in node.outputs if value.name in also and not value.is_graph_output()]
    graph.outputs.extend(inner)
    types = {value.name: value.dtype.numpy() for value in graph.inputs if value.dtype}
    given = {name: to_numpy(array).astype(types[name]) for name, array in feeds.items()}
    names = list(dict.fromkeys(str(value.name) for value in graph.outputs))
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model.ir_version = max(model.ir_version, 4)  # before it, every initializer had to be an input
    try:
        contents = ir.to_proto(model).SerializeToString()
        session = onnxruntime.InferenceSession(contents, settings, providers=["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, given), strict=True))
    except Exception as problem:  # its errors have no base class of their own
        reason = first_line(problem)
    refuse("unsupported", f"ONNX Runtime cannot run the model: {reason}", "give kl.compare a reference= of your own")
