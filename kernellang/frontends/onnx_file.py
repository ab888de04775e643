"""Reading an ONNX file, its bytes or a `ModelProto`, and naming what is wrong with it."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from kernellang.callsite import refuse
from kernellang.errors import Finding, KernelError, first_line
from kernellang.targets.container import MAGIC

OLDEST_OPSET = 9
STANDARD_DOMAINS = ("", "ai.onnx")
_MAX_BYTES = 1 << 31  # protobuf's limit; larger models keep their weights in external files
_AGAIN = "copy the file again, or export the model anew"


def read_onnx(source: Any) -> tuple[str, ir.Model]:
    """The model's name, and a copy of it with its weights in memory, its nodes in order and a name for each."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, ir.Model):
        model = source.clone()
    else:
        proto = _parse(source, path)
        _check_nodes(proto, path)
        make_dense(proto.graph, path)
        try:
            with _quietly():  # it logs the faults that the checks below report
                model = ir.from_proto(_at_a_known_opset(proto, path))
        except ir.serde.SerdeError as problem:
            if "not supported yet" in (reason := first_cause(problem)):
                refuse("unsupported", "the model has a map or a sparse tensor", "kl.InferenceSession runs such models")
            _corrupt(path, reason)
        ir.external_data.set_base_dir(model.graph, path.parent if path else Path.cwd())
    name_nodes(model)
    _check_edges(model, path)
    _load_tensors(model, path)
    return (path.stem if path else model.graph.name or "model"), model


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _bad_file(path: Path | None, message: str, help: str = _AGAIN) -> NoReturn:
    raise KernelError(Finding(code="bad-file", message=message, file=str(path) if path else None, help=help)) from None


def _corrupt(path: Path | None, reason: str) -> NoReturn:
    _bad_file(path, f"{path.name if path else 'the model'} is corrupt: {reason}")


def first_cause(problem: BaseException) -> str:
    while problem.__cause__ is not None:
        problem = problem.__cause__
    return first_line(problem)


def _parse(source: Any, path: Path | None) -> onnx.ModelProto:
    proto, label = onnx.ModelProto(), path.name if path else "what was given"
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
    else:
        contents = bytes(source) if path is None else _read(path)
        if b"git-lfs" in contents[:64]:
            _bad_file(path, f"{label} is a Git LFS pointer, not the model itself", "fetch it with `git lfs pull`")
        if contents.startswith(b"PK\3\4"):
            advice = "for a torch checkpoint, load it into its module and give that to kl.compile"
            _bad_file(path, f"{label} is a zip archive, not an ONNX model", advice)
        if contents.startswith(MAGIC[:4]):
            _bad_file(path, f"{label} is compiled already", "open it with kl.load")
        try:
            proto.ParseFromString(contents)
        except DecodeError:
            _bad_file(path, f"{label} is not an ONNX model, or is corrupt or cut short")
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        _bad_file(path, f"{label} is not an ONNX model, or is corrupt or cut short: it has no {missing}")
    return proto


def _read(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) >= _MAX_BYTES:
            message = f"{path.name} has {size:,} bytes, and no ONNX file can have 2 GiB"
            _bad_file(path, message, "save the model with its weights as external data")
        return path.read_bytes()
    except OSError as problem:
        _bad_file(path, f"cannot read {path}: {problem.strerror}", "give the path of an .onnx file")


def make_dense(graph: onnx.GraphProto, path: Path | None = None) -> None:
    """Turns the graph's sparse weights into ordinary ones."""
    for sparse in graph.sparse_initializer:
        try:
            values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
            if math.prod(sparse.dims) * values.itemsize >= _MAX_BYTES:
                refuse("unsupported", f"the sparse weight {sparse.values.name!r} would take 2 GiB or more when dense")
            array = np.zeros(sparse.dims, values.dtype)
            array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        except (ValueError, TypeError, LookupError) as problem:
            _corrupt(path, f"the sparse weight {sparse.values.name!r} cannot be read: {first_cause(problem)}")
        graph.initializer.append(onnx.numpy_helper.from_array(array, sparse.values.name))
    graph.ClearField("sparse_initializer")


def opset_of(proto: onnx.ModelProto) -> int:
    return next((entry.version for entry in proto.opset_import if entry.domain in STANDARD_DOMAINS), OLDEST_OPSET)


def _check_texts(graph: onnx.GraphProto, path: Path | None) -> None:
    for node in graph.node:
        if not all(isinstance(text, str) for text in (node.name, node.op_type, node.domain, *node.input, *node.output)):
            _corrupt(path, "a node has a name that is not text")
        for attribute in node.attribute:
            if attribute.type == attribute.UNDEFINED and attribute.HasField("g"):
                _corrupt(path, f"the attribute {attribute.name!r} of {node.op_type} has no type")
            if node.domain in STANDARD_DOMAINS and attribute.s != attribute.s.decode(errors="ignore").encode():
                _corrupt(path, f"the attribute {attribute.name!r} of {node.op_type} is not text")
            if attribute.HasField("g"):
                _check_texts(attribute.g, path)


def _check_nodes(proto: onnx.ModelProto, path: Path | None) -> None:
    """An operator that the opset does not have is left for the compiler, which lists all that it lacks."""
    if not all(
        0 <= version < 1 << 31 for version in (proto.ir_version, *(each.version for each in proto.opset_import))
    ):
        _corrupt(path, "it has an impossible version")
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = max(proto.ir_version, 3), {"": opset_of(proto)}
    _check_texts(proto.graph, path)
    for node in proto.graph.node:
        nested = any(each.HasField("g") or each.HasField("t") for each in node.attribute)
        if node.domain == "" and not nested and onnx.defs.has(node.op_type):
            try:
                onnx.checker.check_node(node, context)
            except (onnx.checker.ValidationError, UnicodeDecodeError) as problem:
                if "deprecated" not in str(problem) and onnx.defs.has(node.op_type, opset_of(proto)):
                    _corrupt(path, f"node {node.name or node.op_type!r}: {first_cause(problem)}")


def _at_a_known_opset(proto: onnx.ModelProto, path: Path | None) -> onnx.ModelProto:
    opset = opset_of(proto)
    if opset >= OLDEST_OPSET:
        return proto
    known = {node.op_type for node in proto.graph.node if onnx.defs.has(node.op_type, OLDEST_OPSET)}
    if all(onnx.defs.get_schema(name, OLDEST_OPSET).since_version <= opset for name in known):
        for entry in proto.opset_import:
            if entry.domain in STANDARD_DOMAINS:
                entry.version = OLDEST_OPSET
        return proto
    try:
        return onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        message = f"the model has opset {opset}, and ONNX cannot convert it to {OLDEST_OPSET}, the oldest that we read"
        finding = Finding(code="unsupported", message=message, file=str(path) if path else None, help="export it anew")
        raise KernelError(finding) from None


def name_nodes(model: ir.Model) -> None:
    """Gives a name of its own to each node that has none, or has that of an earlier node."""
    nodes = list(model.graph.all_nodes())
    taken, seen, counts = {node.name for node in nodes}, set(), collections.Counter[str]()
    for node in nodes:
        if not node.name or node.name in seen:
            stem = node.name or node.op_type
            while f"{stem}_{counts[stem]}" in taken:
                counts[stem] += 1
            node.name = f"{stem}_{counts[stem]}"
            taken.add(node.name)
        seen.add(node.name)


def _check_edges(model: ir.Model, path: Path | None) -> None:
    readers = [(f"node {node.name!r}", node.inputs) for node in model.graph.all_nodes()]
    for reader, values in [*readers, *(("the graph's output", graph.outputs) for graph in model.graphs())]:
        for value in values:
            if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                _corrupt(path, f"{reader} reads {value.name!r}, which nothing produces")
    try:
        model.graph.sort()
    except ValueError:
        _corrupt(path, "its nodes form a cycle")


def _load_tensors(model: ir.Model, path: Path | None) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = _in_memory(value.const_value, path)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.as_tensor(), path))


def _in_memory(tensor: ir.TensorProtocol, path: Path | None) -> ir.TensorProtocol:
    try:
        if not isinstance(tensor, ir.ExternalTensor):
            is_stored = isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.dtype != ir.DataType.STRING
            return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name) if is_stored else tensor
        file, needed = Path(tensor.path), (tensor.offset or 0) + tensor.nbytes
        if not file.is_file():
            advice = "put it beside the model" if path else "give the model's path, so that the file is found beside it"
            _bad_file(path, f"the external-data file {file} is missing; it holds {tensor.name!r}", advice)
        if (size := file.stat().st_size) < needed:
            _bad_file(path, f"{file} is cut short: it has {size:,} bytes, and {tensor.name!r} ends at {needed:,}")
        loaded = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
        tensor.release()
        return loaded
    except (ValueError, TypeError, OSError, AssertionError) as problem:
        _corrupt(path, f"the tensor {tensor.name!r} cannot be read: {first_cause(problem)}")
