"""Cuts an ONNX model into pieces that run one after the other, each as a model of its own."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from kernellang.frontends.onnx_file import STANDARD_DOMAINS, make_dense, opset_of, read_onnx

# The types that the device has and that ONNX Runtime exchanges as NumPy arrays.
_CARRIED = {"float32", "float16", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_MASKED = "not.in.this.opset"


@dataclass(frozen=True, eq=False)
class PieceNode:
    """`reads` includes what its subgraphs take from outside. `obstacle` keeps it off the device for any input."""

    proto: onnx.NodeProto
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    obstacle: str | None


@dataclass(frozen=True)
class OnnxPiece:
    nodes: tuple[PieceNode, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Pieces:
    """A model's nodes, in order. `Constant` nodes count as weights, of which each piece gets those that it reads."""

    def __init__(self, source: Any, data_folder: str) -> None:
        """`data_folder` holds the external data, if that is not beside the model."""
        self._model, self._types = _read(source, data_folder)
        graph = self._model.graph
        self._initializers = {each.name: each for each in graph.initializer}
        self._constants = {node.output[0]: node for node in graph.node if _is_constant(node)}
        self.nodes = [self._node(node) for node in graph.node if not _is_constant(node)]

    def _node(self, proto: onnx.NodeProto) -> PieceNode:
        reads, writes = tuple(dict.fromkeys(_reads(proto))), tuple(filter(None, proto.output))
        computed = [name for name in (*reads, *writes) if name in self._types and not self.is_weight(name)]
        obstacles = ["it has a subgraph" for _ in _subgraphs(proto)]
        if proto.domain == _MASKED:
            proto.domain = ""
            obstacles.append(f"the model's opset has no operator {proto.op_type}")
        obstacles += filter(None, (_type_obstacle(self._types[name]) for name in computed))
        return PieceNode(proto, reads, writes, next(iter(obstacles), None))

    def is_weight(self, name: str) -> bool:
        return name in self._initializers or name in self._constants

    def reread_weights(self, open_model: Callable[[onnx.ModelProto], Any]) -> None:
        """Takes each weight as a session sees it. Its options can replace one, and do not tell which."""
        names = [name for name, each in self._initializers.items() if _is_carried(each.data_type)]
        names += [name for name in self._constants if name in self._types and not _type_obstacle(self._types[name])]
        for name in names:
            (array,) = open_model(self.as_model(OnnxPiece((), (), (name,)), {})).run(None, {})
            self._constants.pop(name, None)
            self._initializers.setdefault(name, onnx.TensorProto()).CopyFrom(onnx.numpy_helper.from_array(array, name))

    def holds(self, name: str, array: Any) -> bool:
        """Whether the initializer has these very contents."""
        own = onnx.numpy_helper.to_array(self._initializers[name])
        return bool(np.array_equal(own, array, equal_nan=own.dtype.kind == "f"))

    def echo_of(self, names: Sequence[str]) -> onnx.ModelProto:
        """A model whose outputs are a constant, since it must have one, and then these initializers, overridable."""
        model = self.as_model(OnnxPiece((), (), tuple(names)), {})
        graph, first = model.graph, "".join(["_", *names])
        graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, None) for w in graph.initializer)
        graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.float32), first))
        graph.output.insert(0, onnx.ValueInfoProto(name=first))
        return model

    def needed_for(self, outputs: Collection[str]) -> list[PieceNode]:
        wanted, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.writes):
                nodes.append(node)
                wanted.update(node.reads)
        return nodes[::-1]

    def next_piece(
        self,
        left: Sequence[PieceNode],
        values: Collection[str],
        outputs: Collection[str],
        takes: Callable[[PieceNode], bool],
    ) -> OnnxPiece:
        """All the nodes that `takes` accepts, and that wait for no other kind. It has none if there are none."""
        made, nodes, read_later = set[str](), [], set(outputs)
        for node in left:
            if all(name in made or name in values or self.is_weight(name) for name in node.reads) and takes(node):
                nodes.append(node)
                made.update(node.writes)
            else:
                read_later.update(node.reads)
        inputs = dict.fromkeys(name for node in nodes for name in node.reads if name in values)
        return OnnxPiece(
            tuple(nodes), tuple(inputs), tuple(n for node in nodes for n in node.writes if n in read_later)
        )

    def as_model(self, piece: OnnxPiece, values: Mapping[str, Any]) -> onnx.ModelProto:
        """Its inputs have no shapes and its outputs no types, so that it serves for any shapes."""
        whole = self._model
        model = onnx.ModelProto(
            ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import, functions=whole.functions
        )
        reads = dict.fromkeys([*(name for node in piece.nodes for name in node.reads), *piece.outputs])
        weights = [name for name in reads if name not in piece.inputs]
        graph = model.graph
        graph.name = whole.graph.name or "model"
        graph.initializer.extend(self._initializers[name] for name in weights if name in self._initializers)
        graph.node.extend(self._constants[name] for name in weights if name in self._constants)
        graph.node.extend(node.proto for node in piece.nodes)
        graph.input.extend(onnx.helper.make_value_info(name, self._type(name, values[name])) for name in piece.inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in piece.outputs)
        return model

    def _type(self, name: str, value: Any) -> onnx.TypeProto:
        """ONNX cannot infer the types that follow from another vendor's operators."""
        known = self._types.get(name, onnx.TypeProto())
        if known.WhichOneof("value") not in (None, "tensor_type"):
            return known
        if isinstance(value, list):
            return onnx.helper.make_sequence_type_proto(self._type("", value[0]))
        element = known.tensor_type.elem_type or onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return onnx.helper.make_tensor_type_proto(element, None)


def _read(source: bytes | str | os.PathLike[str], folder: str) -> tuple[onnx.ModelProto, dict[str, onnx.TypeProto]]:
    """The model with its nodes sorted and named, and the types of its values where ONNX can infer them."""
    if isinstance(source, bytes):
        proto = onnx.load_from_string(source)
    else:
        proto, folder = onnx.load(source, "protobuf", load_external_data=False), folder or os.path.dirname(source)
    make_dense(proto.graph)
    typed = onnx.shape_inference.infer_shapes(proto).graph
    types = {each.name: copy.deepcopy(each.type) for each in (*typed.value_info, *typed.input, *typed.output)}
    for each in (*proto.graph.value_info, *proto.graph.input, *proto.graph.output):
        each.ClearField("type")  # the reader has no maps, which scikit-learn's classifiers give
    for node in proto.graph.node:
        if node.domain in STANDARD_DOMAINS and not onnx.defs.has(node.op_type, opset_of(proto)):
            node.domain = _MASKED  # ONNX Runtime's optimizer writes LayerNormalization into any opset
    onnx.load_external_data_for_model(proto, folder)
    return ir.to_proto(read_onnx(proto)[1]), types


def value_obstacle(value: Any) -> str | None:
    """Why the device cannot be given this value."""
    if not isinstance(value, np.ndarray):
        return "only tensors go to the device"
    if value.dtype.name not in _CARRIED:
        return f"it works on {'string' if value.dtype.kind in 'OUS' else value.dtype.name} values"
    if value.itemsize == 8 and (value.astype(f"{value.dtype.kind}4") != value).any():
        return "it reads integers that do not fit in the device's 32 bits"
    return None


def _type_obstacle(known: onnx.TypeProto) -> str | None:
    if known.WhichOneof("value") not in (None, "tensor_type"):
        return value_obstacle(None)
    element = known.tensor_type.elem_type
    return value_obstacle(np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(element))) if element else None


def _is_carried(element: int) -> bool:
    return not _type_obstacle(onnx.helper.make_tensor_type_proto(element, None))


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in STANDARD_DOMAINS


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in _reads(inner)), *(each.name for each in graph.output)]
        yield from (name for name in used if name not in own)
