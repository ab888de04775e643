"""What the sections of a binary must hold, so that a senseless one is refused when it is loaded and not when it runs.

Each check raises a ValueError, a TypeError or a LookupError, as `json` and the reader of the IR do.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from kernellang.ir import ops
from kernellang.ir.memory import Shape
from kernellang.ir.program import Program
from kernellang.ir.verify import FARTHEST, are_whole, is_shape, verify
from kernellang.targets.container import require
from kernellang.targets.device import Hint
from kernellang.tracing.trace import Output, Trace
from kernellang.tracing.trees import replace_leaves

_Count = Annotated[int, pydantic.Field(strict=True, ge=0, lt=FARTHEST)]
_Line = Annotated[int, pydantic.Field(strict=True, ge=0, lt=1 << 31)]
_Shape = Annotated[list[_Count], pydantic.Field(min_length=1)]


class _StoredInterface(pydantic.BaseModel):
    positional: list[str]
    constants: dict[str, str]
    donated: list[str]
    target: str
    checks: list[tuple[str, Literal["error", "warn", "off"]]]
    max_trips: Annotated[int, pydantic.Field(strict=True, ge=1)]
    hints: list[Hint] = []


class _Tables(pydantic.BaseModel):
    name: str
    max_instructions: Annotated[int, pydantic.Field(strict=True, ge=1)]
    functions: list[tuple[str, list[_Count], list[_Count], _Count | None]]
    sites: list[tuple[str, str, _Line | None, _Count | None]]
    instructions: list[tuple[str, str, _Count, _Count]]
    buffers: list[tuple[_Shape, str, str, _Count, _Count | None, str, tuple[_Count, _Count] | None, _Count | None]]


def check_types(interface: Any, ir: Any) -> None:
    """Of the JSON of those two sections."""
    for schema, plain in ((_StoredInterface, interface), (_Tables, ir)):
        try:
            schema.model_validate(plain)
        except pydantic.ValidationError as problem:
            detail = problem.errors()[0]
            raise ValueError(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None


def check_trace(trace: Trace, model: Mapping[str, Any]) -> None:
    """`model` has the fields that a model adds, and is empty for a kernel."""
    program = trace.program
    verify(program)
    prints = (op.sink for op in ops.walk(program.schedule) if type(op) is ops.Print)
    require(
        all(isinstance(sink, ops.Printer) and isinstance(sink.label, str) for sink in prints),
        "a print has no label",
    )

    def check_output(leaf: Any, path: str) -> None:
        if type(leaf) is Output:
            holds = 0 <= leaf.number < len(model["plan"].results) if model else _fits(program, leaf.number, leaf.shape)
            require(are_whole(leaf.number) and holds, f"{path} is no output")

    replace_leaves(trace.result, "result", check_output)
    if model:
        _check_model(trace, model)


def _fits(program: Program, number: int, shape: Shape) -> bool:
    return is_shape(shape) and math.prod(shape) == program.outputs[number].size


def _check_model(trace: Trace, model: Mapping[str, Any]) -> None:
    program, plan, inputs = trace.program, model["plan"], model["inputs"]
    if model["by_name"]:
        require(all(type(each) is Output for each in trace.result.values()), "a result is no output")
    texts = (
        plan.text,
        model["onnx_text"](),
        *inputs,
        *(text for each in plan.placement for text in (each.node, each.op)),
        *(node for launch in plan.launches for node in launch.nodes),
        *plan.node_texts().values(),
    )
    require(all(isinstance(text, str) for text in texts), "a name is not text")
    require({*plan.fixed, *model["replaced"].values()} <= inputs.keys(), "an input is missing")
    require(all(is_shape(port.shape) for port in inputs.values()), "an input is malformed")
    flags = [each.number for each in plan.requirements]
    require(are_whole(*flags) and all(0 <= number < len(program.outputs) for number in flags), "an output is missing")
    for result in plan.results:
        is_empty = is_shape(result.shape) and 0 in result.shape
        require(is_empty or _fits(program, result.number, result.shape), "a result is no output")
