"""What ONNX itself says of a node: its operator's version, its defaults, its type rules and its function body."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from kernellang.frontends.onnx_file import OLDEST_OPSET
from kernellang.targets.arrays import Array
from lowering.graph.builder import Like, Unsupported
from lowering.graph.values import Value

NEWEST_OPSET = 29
"""The rules were written for the opsets up to this. A later version of an operator may mean something else."""


def find(node: ir.Node, opsets: Mapping[str, int]) -> OpSchema:
    """The version of the node's operator that its opset selects."""
    opset = opsets.get(node.domain)
    if not node.domain:
        opset = opset or opsets.get("ai.onnx")
        if opset is not None and opset > NEWEST_OPSET:
            raise Unsupported(f"opset {opset} is newer than {NEWEST_OPSET}, the last that is known")
    schema = None if opset is None else _schema(node.op_type, opset, node.domain)
    if schema is None:
        raise Unsupported(no_rule(node))
    if not node.domain and schema.since_version < OLDEST_OPSET:
        oldest = _schema(node.op_type, OLDEST_OPSET, "")
        if oldest is None or oldest.since_version != schema.since_version:
            raise Unsupported(f"version {schema.since_version} of {node.op_type} is older than opset {OLDEST_OPSET}")
    return schema


@functools.cache
def _schema(name: str, opset: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def no_rule(node: ir.Node) -> str:
    return f"there is no rule for the operator {node.op_type}" + (f" of {node.domain}" if node.domain else "")


def check(schema: OpSchema, operands: Sequence[Any], attributes: Mapping[str, ir.Attr]) -> None:
    """Raises ValueError where the node is not of the form that its operator has."""
    formals, names, required, allowed = _form(schema)
    if unknown := attributes.keys() - names:
        raise ValueError(f"version {schema.since_version} of {schema.name} has no attribute {min(unknown)}")
    if missing := required - attributes.keys():
        raise ValueError(f"{schema.name} needs the attribute {min(missing)}")
    if not schema.min_input <= len(operands) <= schema.max_input:
        raise ValueError(f"{schema.name} cannot take {len(operands)} inputs")
    bound: dict[str, Any] = {}
    for place, operand in enumerate(operands):
        formal = formals[min(place, len(formals) - 1)]
        only_passes_on = schema.name.startswith(("Optional", "Identity")) or (schema.name == "Loop" and place > 1)
        if operand is None and formal.option != OpSchema.FormalParameterOption.Optional and not only_passes_on:
            raise ValueError(f"{schema.name} needs its input {formal.name}")
        if isinstance(operand, list) and "seq" not in allowed.get(formal.type_str, ()) and not only_passes_on:
            raise ValueError(f"the input {formal.name} of {schema.name} cannot be a sequence")
        if isinstance(operand, Value) and formal.is_homogeneous and formal.type_str in allowed:
            if bound.setdefault(formal.type_str, operand.dtype) != operand.dtype:
                raise ValueError(f"{schema.name} cannot mix {bound[formal.type_str]} and {operand.dtype}")
            if _kind(operand.dtype.name) not in allowed[formal.type_str]:
                raise ValueError(f"the input {formal.name} of {schema.name} cannot be {operand.dtype}")


@functools.cache
def _form(schema: OpSchema) -> tuple[list[Any], set[str], set[str], dict[str, set[str]]]:
    """Only the kind of a type is held to: exporters use widths that their opset does not list, to no harm."""
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    allowed = {each.type_param_str: set(map(_kind, each.allowed_type_strs)) for each in schema.type_constraints}
    return list(schema.inputs), set(schema.attributes), required, allowed


def _kind(type_name: str) -> str:
    return next((kind for kind in ("seq", "int", "bool", "string") if kind in type_name), "float")


@functools.cache
def default_attributes(schema: OpSchema) -> dict[str, ir.Attr]:
    given = (each.default_value for each in schema.attributes.values())
    return {each.name: ir.serde.deserialize_attribute(each) for each in given if each.name}


@functools.cache
def defaults(schema: OpSchema) -> dict[str, Any]:
    return {name: plain(attribute) for name, attribute in default_attributes(schema).items()}


def resolved(node: ir.Node, callers: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    """The node's attributes, with references to those of its function's caller followed."""
    found = {
        name: callers.get(str(each.ref_attr_name)) if each.is_ref() else each for name, each in node.attributes.items()
    }
    return {name: each for name, each in found.items() if each is not None}


def plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.SPARSE_TENSOR:
        raise Unsupported("the device has no sparse tensors")
    return array_of(attribute.value) if attribute.type == ir.AttributeType.TENSOR else attribute.value


def array_of(tensor: ir.TensorProtocol) -> Array:
    if tensor.dtype == ir.DataType.STRING:
        raise Unsupported("the device has no strings")
    return np.asarray(tensor.numpy())


def declared(value: ir.Value) -> Like:
    """The shape and dtype that the model records."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None or not value.shape.is_static():
        raise Unsupported("it is no tensor of a fixed shape")
    return value.shape.numpy(), value.type.dtype.numpy()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs = (each for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)
    return [each.as_graph() for each in graphs if not each.is_ref()]


def is_random(schema: OpSchema) -> bool:
    return "seed" in schema.attributes


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def body(
    node: ir.Node, schema: Any, opsets: Mapping[str, int], operands: Sequence[Any], attributes: Mapping[str, ir.Attr]
) -> ir.Function:
    """ONNX's definition of the node in terms of other operators. It names the opset that it is written in."""
    if not has_body(schema):
        raise Unsupported(no_rule(node))
    versions = (
        schema.function_opset_versions if schema.has_function else schema.context_dependent_function_opset_versions
    )
    opset = opsets.get(node.domain, NEWEST_OPSET)
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_function:
        return _parsed(schema.get_function_with_opset_version(version))
    proto = _detached(node, operands, attributes)
    types = [_type(each).SerializeToString() for each in operands]
    try:
        text = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    except (RuntimeError, onnx.shape_inference.InferenceError) as problem:
        raise ValueError(str(problem)) from None
    if not text:
        raise Unsupported(f"ONNX gives no definition of {node.op_type} for these operands and attributes")
    return _parsed(text)


def evaluated(
    node: ir.Node, opsets: Mapping[str, int], operands: Sequence[Value | None], attributes: Mapping[str, ir.Attr]
) -> list[Any]:
    """The results of a node of constants, by ONNX's reference."""
    from onnx.reference import ReferenceEvaluator

    proto = _detached(node, operands, attributes)
    feeds = {name: np.array(each.data) for name, each in zip(proto.input, operands, strict=True) if each is not None}
    try:
        return list(ReferenceEvaluator(proto, opsets=dict(opsets)).run(None, feeds))
    except (RuntimeError, TypeError, ImportError) as problem:
        raise Unsupported(f"{no_rule(node)}, and ONNX cannot fold it: {problem}") from None


def _detached(node: ir.Node, operands: Sequence[Any], attributes: Mapping[str, ir.Attr]) -> onnx.NodeProto:
    inputs = ["" if each is None else f"input{place}" for place, each in enumerate(operands)]
    outputs = [f"output{place}" if value.name else "" for place, value in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    for name, attribute in attributes.items():
        proto.attribute.append(ir.serde.serialize_attribute(attribute))
        proto.attribute[-1].name = name
    return proto


def _type(operand: Any) -> onnx.TypeProto:
    if isinstance(operand, list) and operand:
        return onnx.helper.make_sequence_type_proto(_type(operand[0]))
    if not isinstance(operand, Value):
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(operand.dtype), operand.shape)


@functools.lru_cache(maxsize=64)
def _parsed(text: bytes) -> ir.Function:
    proto = onnx.FunctionProto.FromString(text)
    made = {*proto.input, *(name for node in proto.node for name in node.output)}
    proto.input.extend(name for name in proto.output if name not in made)  # so that an output left out is absent
    return ir.serde.deserialize_function(proto)
