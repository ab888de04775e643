"""What the sections of a binary must hold, so that a senseless one is refused when it is loaded and not when it runs.

Each check raises a ValueError, a TypeError or a LookupError, as `json` and the reader of the IR do.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from kernellang.ir import ops
from kernellang.ir.dtypes import float32, int32, uint32
from kernellang.ir.memory import Shape, View
from kernellang.ir.program import Program
from kernellang.ir.scalars import FUNCTIONS, Expr
from kernellang.targets.container import require
from kernellang.targets.device import Hint
from kernellang.tracing.trace import Output, Trace
from kernellang.tracing.trees import replace_leaves

_FARTHEST = 1 << 40  # elements: no machine has a memory that large
_Count = Annotated[int, pydantic.Field(strict=True, ge=0, lt=_FARTHEST)]
_Line = Annotated[int, pydantic.Field(strict=True, ge=0, lt=1 << 31)]
_Shape = Annotated[list[_Count], pydantic.Field(min_length=1)]
_FOLDS = {float32: ("add", "multiply", "maximum", "minimum"), uint32: ("bitwise_and", "bitwise_or", "bitwise_xor")}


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
    require(len({each.name for each in program.arguments}) == len(program.arguments), "two arguments have one name")
    require(all(each in program.outputs for each in program.arguments if each.written), "an output is missing")
    for op in {op for body in (program.schedule, *program.cores) for op in ops.walk(body)}:
        is_sound = all(map(_is_view, (*op.reads(), *op.writes()))) and _obeys_its_rule(op)
        if not is_sound or op.instruction.core >= len(program.cores):
            raise ValueError(f"the operands of {op.instruction.name} do not fit together")
    require(not any(type(op) is ops.Exchange for op in ops.walk(program.schedule)), "the schedule has an exchange")

    def check_output(leaf: Any, path: str) -> None:
        if type(leaf) is Output:
            holds = 0 <= leaf.number < len(model["plan"].results) if model else _fits(program, leaf.number, leaf.shape)
            require(_are_whole(leaf.number) and holds, f"{path} is no output")

    replace_leaves(trace.result, "result", check_output)
    if model:
        _check_model(trace, model)


def _fits(program: Program, number: int, shape: Shape) -> bool:
    return _is_shape(shape) and math.prod(shape) == program.outputs[number].size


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
    require(all(_is_shape(port.shape) for port in inputs.values()), "an input is malformed")
    flags = [each.number for each in plan.requirements]
    require(_are_whole(*flags) and all(0 <= number < len(program.outputs) for number in flags), "an output is missing")
    for result in plan.results:
        is_empty = _is_shape(result.shape) and 0 in result.shape
        require(is_empty or _fits(program, result.number, result.shape), "a result is no output")


def _are_whole(*numbers: Any) -> bool:
    return all(type(number) is int and -_FARTHEST < number < _FARTHEST for number in numbers)


def _is_shape(shape: Shape) -> bool:
    return all(type(size) is int and 0 <= size < _FARTHEST for size in shape)


def _is_view(view: View) -> bool:
    if not (_is_shape(view.shape) and _are_whole(*view.strides, view.offset) and view.ndim == len(view.strides)):
        return False
    if (index := view.index) is None:
        return True
    return (
        _are_whole(index.scale, index.limit) and index.values.dtype.kind == "int" and index.values.shape == view.shape
    )


def _is_expression(expr: Expr, operands: int, domain: str) -> bool:
    if isinstance(expr, int):
        return 0 <= expr < operands
    name, *arguments = expr
    if name == "const":
        return len(arguments) == 1 and _is_number(arguments[0], domain)
    fits = FUNCTIONS[name].arity == len(arguments) and FUNCTIONS[name].domain in (domain, "both")
    return fits and all(_is_expression(each, operands, domain) for each in arguments)


def _is_number(value: Any, domain: str) -> bool:
    return isinstance(value, int | float) and (domain == "float" or -_FARTHEST < value < _FARTHEST)


def _is_operand(operand: ops.Operand, dst: View, domain: str) -> bool:
    if isinstance(operand, ops.Iota):
        return _are_whole(*operand.strides, operand.offset) and len(operand.strides) == dst.ndim
    return operand.shape == dst.shape if isinstance(operand, View) else _is_number(operand, domain)


def _obeys_its_rule(op: ops.Op) -> bool:
    """The rules are those of `kernellang/ir/ops.py`."""
    match op:
        case ops.Copy():
            return op.dst.shape == op.src.shape
        case ops.Map():
            domain = {float32: "float", int32: "int", uint32: "int"}[op.compute]
            fit = all(_is_operand(each, op.dst, domain) for each in op.operands)
            return fit and _is_expression(op.expr, len(op.operands), domain)
        case ops.Reduce():
            sizes = zip(op.dst.shape, op.src.shape, strict=True)
            return op.function in _FOLDS[op.compute] and all(kept in (1, size) for kept, size in sizes)
        case ops.Scan():
            rows, _ = op.dst.shape
            return op.dst.shape == op.first.shape == op.second.shape and op.initial.shape == (rows, 1)
        case ops.Matmul():
            (depth, rows), (_, columns) = op.stationary.shape, op.moving.shape
            return (op.moving.shape[0], *op.dst.shape) == (depth, rows, columns)
        case ops.Sort():
            (rows, count), (_, length) = op.dst.shape, op.src.shape
            return rows == op.src.shape[0] and count <= length
        case ops.Loop():
            return bool(op.conditions) and all(each.size == 1 for each in op.conditions)
        case ops.Print():
            return isinstance(op.sink, ops.Printer) and isinstance(op.sink.label, str) and bool(op.values)
    return True
