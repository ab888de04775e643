"""From a model's wrong result back to the first node that departs from the reference."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang.errors import KernelError
from kernellang.frontends.model import Result
from kernellang.ir.dtypes import float32
from kernellang.ir.memory import Shape
from kernellang.runtime.arrays import dtype_of
from kernellang.runtime.compiled_model import CompiledModel
from kernellang.tools import tolerance

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "RNN", "GRU", "LSTM")
_MOST_PRODUCTS = 25


@dataclass(frozen=True, kw_only=True)
class Departure:
    """A node, and the worst element of its result `value`. `file` and `line` are its source, where it has one."""

    target: str
    node: str
    op: str
    value: str
    count: int
    index: Shape
    got: float
    expected: float
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return (
            f"on {self.target}, the first node that departs from the reference is {self.node} ({self.op})\n"
            f"  {self.count} elements of its result are wrong; the worst is {list(self.index)}: "
            f"got {self.got:.8g}, expected {self.expected:.8g}"
        )


def default_tolerances(
    compiled: CompiledModel, results: Mapping[str, Result]
) -> tuple[dict[str, float], dict[str, float]]:
    """For each, `rtol` and `of_largest`, from the coarsest rounding on the way to it.

    The errors of a model's products add up as a random walk. A network magnifies them at single elements, which
    may therefore stray by `of_largest`.
    """
    program, target = compiled.trace.program, compiled.target
    errors = tolerance.relative_errors(program, target)
    products = sum(record.op in _PRODUCTS for record in compiled.plan.placement)
    growth = math.sqrt(min(max(products, 1), _MOST_PRODUCTS))

    def rtol(result: Result) -> float:
        on_the_way = errors[program.outputs[result.number]] if math.prod(result.shape) else 0.0
        return max(on_the_way, tolerance.relative((dtype_of(np.dtype(result.dtype)), float32), target))

    rtols = {name: 0.0 if np.dtype(each.dtype).kind in "iub" else rtol(each) for name, each in results.items()}
    return {name: growth * each for name, each in rtols.items()}, rtols if products > 1 else {}


def first_departure(
    compiled: CompiledModel, feeds: Mapping[str, Any], rtol: float | None, atol: float | None
) -> Departure | str:
    """Compiles the model again with every node's result as an output. Gives the reason where no node can be named."""
    if compiled.origin is None:
        return "No node is named, since a binary does not hold the source model."
    imported, exposing = compiled.origin.imported, compiled.origin.recompile(expose=True)
    try:
        expected = imported.inner_values(feeds, exposing.plan.exposed.keys())
    except KernelError as error:
        return f"No node is named, since {error.finding.message}"
    _, values = exposing.run_exposed({name: np.array(array) for name, array in feeds.items()})
    rtols, of_largest = default_tolerances(exposing, exposing.plan.exposed)
    nodes = {value.name: node for node in imported.model.onnx.graph for value in node.outputs}
    for name in (name for name in values if name in expected and name in nodes):
        got, wanted = np.asarray(values[name], np.float64), expected[name].astype(np.float64)
        wanted = wanted.reshape(got.shape)
        if rtol is None or not rtols[name]:
            strays = name in of_largest and tolerance.close_as_a_whole(got, wanted, rtols[name])
            allowed = tolerance.choose(wanted, rtols[name], atol, of_largest[name] if strays else 0.0)
        else:
            allowed = tolerance.choose(wanted, rtol, atol)
        errors, wrong = tolerance.excess(got, wanted, allowed)
        if wrong.any():
            node, index = nodes[name], tolerance.worst(errors, wrong)
            return Departure(
                target=compiled.target.name,
                node=str(node.name),
                op=node.op_type,
                value=name,
                count=int(wrong.sum()),
                index=index,
                got=float(got[index]),
                expected=float(wanted[index]),
                file=node.metadata_props.get("file") if "line" in node.metadata_props else None,
                line=int(line) if (line := node.metadata_props.get("line", "")).isdecimal() else None,
            )
    return (
        "Taken a node at a time, the compiled model agrees with its source. Either the reference is another function, "
        "or rounding has tipped a near tie, as in an argmax or a comparison."
    )
