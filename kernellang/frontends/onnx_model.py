"""The ONNX front end: a sample gives every input a static shape."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from kernellang.callsite import refuse
from kernellang.frontends.imported import Imported
from kernellang.frontends.model import Model
from kernellang.frontends.onnx_file import read_onnx
from kernellang.frontends.onnx_reference import run_onnx
from kernellang.runtime.ports import Port, as_array, by_name, masks_among
from kernellang.targets import arrays
from kernellang.tracing.trace import Output

_LARGEST_SAMPLE = 1 << 16  # only shapes, axes and the like are ever read


def import_onnx(
    source: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]] | None = None
) -> Imported:
    """`shapes` stands in for the sample of the inputs that it names."""
    name, model = read_onnx(source)
    graph = model.graph
    given = by_name(args, kwargs, [str(value.name) for value in graph.inputs if not value.is_initializer()])
    _keep_inputs(graph, [*given, *(shapes or {})])
    inputs = {str(value.name): value for value in graph.inputs}
    given = {key: as_array(value, key, _dtype(inputs[key])) for key, value in given.items()}
    _fix_shapes(graph, {**{key: tuple(map(int, array.shape)) for key, array in given.items()}, **(shapes or {})})
    ports = ports_of(model)
    for key, array in given.items():
        if not ports[key].takes(array.dtype):
            message = f"input {key} is {array.dtype} in the sample, and {ports[key].dtype} in the model"
            refuse("bad-argument", message, f"convert it to {ports[key].dtype} first")

    def native(*args: Any, **kwargs: Any) -> Any:
        feeds = {key: as_array(value, key, ports[key].dtype) for key, value in by_name(args, kwargs, [*ports]).items()}
        return run_onnx(model, feeds)

    return Imported(
        model=Model(name=name, onnx=model, samples=small_samples(given, ports), masks=masks_among(given)),
        positional=list(inputs),
        result={value.name: Output(number, ()) for number, value in enumerate(graph.outputs)},
        native=native,
        inner_values=functools.partial(run_onnx, model),
        framework="ONNX Runtime",
        by_name=True,
    )


def ports_of(model: ir.Model) -> dict[str, Port]:
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return {str(value.name): Port(value.shape.numpy() if value.shape else (), _dtype(value)) for value in inputs}


def small_samples(given: Mapping[str, Any], ports: Mapping[str, Port]) -> dict[str, Any]:
    return {
        name: arrays.to_numpy(array).astype(ports[name].dtype)
        for name, array in given.items()
        if arrays.kind_of(array) not in ("shape", "tracer") and ports[name].size <= _LARGEST_SAMPLE
    }


def _dtype(value: ir.Value) -> Any:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        message = f"input {value.name} has the type {value.type}, and only tensors of numbers can go to a device"
        refuse("unsupported", message, "cut that part off the model, and run it on the host")
    return value.type.dtype.numpy()


def _keep_inputs(graph: ir.Graph, given: Sequence[str]) -> None:
    """An input with an initializer has a default. It is a weight, unless the sample gives it."""
    names = [value.name for value in graph.inputs]
    for name in given:
        if name not in names:
            known = ", ".join(str(value.name) for value in graph.inputs if not value.is_initializer())
            refuse("bad-argument", f"the model has no input {name!r}", f"its inputs are {known}")
        graph.initializers.pop(name, None)
        graph.inputs[names.index(name)].const_value = None
    for value in [value for value in graph.inputs if value.is_initializer()]:
        graph.inputs.remove(value)


def _is_open(dim: int | ir.SymbolicDim) -> bool:
    return not isinstance(dim, int) or dim < 0


def _fix_shapes(graph: ir.Graph, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """An input that the sample leaves out takes the sizes that the others give to its named dimensions."""
    sizes: dict[Any, int] = {}
    for value in graph.inputs:
        if (shape := shapes.get(str(value.name))) is not None and value.shape is not None:
            pairs = list(zip(value.shape, shape, strict=False))
            if len(shape) != len(value.shape) or any(not _is_open(dim) and dim != size for dim, size in pairs):
                message = (
                    f"input {value.name} has the shape {list(shape)} in the sample, and {value.shape} in the model"
                )
                refuse("bad-argument", message, "only the model's named dimensions can be chosen")
            sizes |= {dim.value: size for dim, size in pairs if isinstance(dim, ir.SymbolicDim) and dim.value}
    unknown, changed = [], False
    for value in graph.inputs:
        dims = shapes.get(str(value.name), None if value.shape is None else _with_sizes(value.shape, sizes))
        if dims is None:
            unknown.append(f"the shape of input {value.name}")
        elif axes := [f"{axis} ({dim})" for axis, dim in enumerate(dims) if _is_open(dim)]:
            unknown.append(f"dimension {' and '.join(axes)} of input {value.name}")
        else:
            changed |= value.shape != ir.Shape(dims)
            value.shape = ir.Shape(dims)
    if unknown:
        advice = "give a sample of each such input or, on the command line, --shape NAME=1x3x32x32"
        refuse("bad-argument", f"the sample leaves open {'; '.join(unknown)}", advice)
    if changed:  # an exporter records the shapes of its own sample
        for node in graph.all_nodes():
            for value in node.outputs:
                value.shape = None


def _with_sizes(shape: ir.Shape, sizes: Mapping[Any, int]) -> tuple[Any, ...]:
    return tuple(sizes.get(dim.value, dim) if isinstance(dim, ir.SymbolicDim) else dim for dim in shape)


def output_ports(model: ir.Model) -> list[Port | None]:
    """The shape and dtype of each output, where ONNX can infer them."""
    if not all(value.shape is not None and value.shape.is_static() for value in model.graph.outputs):
        model = model.clone()
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return [
        Port(value.shape.numpy(), value.dtype.numpy())
        if value.dtype and value.shape is not None and value.shape.is_static()
        else None
        for value in model.graph.outputs
    ]
