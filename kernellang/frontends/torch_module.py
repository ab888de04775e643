"""The front end for torch modules and functions, through torch's exporter."""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import logging
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from kernellang.callsite import is_ours, refuse, user_site
from kernellang.errors import KernelError, Note
from kernellang.frontends.arguments import Arguments, name_of, split_result
from kernellang.frontends.imported import Imported
from kernellang.frontends.model import Model
from kernellang.frontends.onnx_file import first_cause, name_nodes
from kernellang.frontends.onnx_model import ports_of, small_samples
from kernellang.frontends.onnx_reference import run_onnx
from kernellang.frontends.torch_state import carried_state, held_tensors, not_among
from kernellang.runtime import arrays, ports
from kernellang.runtime.options import current_options
from kernellang.tracing.trees import replace_leaves

_OPSET = 23  # the first with whole Attention and RMSNormalization nodes
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_PASS_STATE = "pass that state as an argument, return its new value, and use donate="
_exporting = threading.Lock()  # the exporter patches torch while it runs


class NotTraced(Exception):
    """Torch could not trace the function. The cause says why."""


def import_torch(source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Imported:
    name, is_module = name_of(source), isinstance(source, torch.nn.Module)
    sample = Arguments(getattr(source, "forward") if is_module else source, args, kwargs)  # noqa: B009
    tensors = tuple(torch.empty(tuple(array.shape), dtype=_dtype(path, array)) for path, array in sample.arrays.items())
    skeleton, paths, stores = None, list[str](), False

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.training, self.source = False, source

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            nonlocal skeleton, paths, stores
            before = held_tensors(self)
            skeleton, results = split_result(sample.call(self.source, tensors), name)
            paths, stores = list(results), bool(not_among(held_tensors(self), before))
            return tuple(map(torch.as_tensor, results.values()))

    with _exporting, _quietly(), torch.no_grad():
        try:
            program = torch.export.export(Flat(), tensors, strict=False)
        except Exception as problem:
            if isinstance(problem, KernelError) and problem.code == "bad-result":
                raise
            raise NotTraced from problem
        _refuse_training(program, name)
        model, changed, state = _to_onnx(program, name)
        state += carried_state(Flat(), tensors) if stores else []
    if state:
        message = f"{name} keeps {_listed(state)} for its next call, but the compiled model starts afresh in each"
        current_options().report(user_site().finding("unsupported", message, _PASS_STATE, severity="warning"))
    for path in (path for place, path in enumerate(sample.arrays) if place in changed):
        message = f"{name} changes {path} in place, but the compiled model leaves the caller's tensor as it is"
        advice = "return its new value and use donate=, or work on a clone"
        current_options().report(user_site().finding("unsupported", message, advice, severity="warning"))
    _rename(model, list(sample.arrays), paths)
    return Imported(
        model=Model(name=name, onnx=model, samples=small_samples(sample.arrays, ports_of(model))),
        positional=sample.positional,
        constants=sample.constants,
        result=skeleton,
        native=functools.partial(_run_natively, source),
        inner_values=functools.partial(run_onnx, model),
        framework="torch",
    )


def _dtype(path: str, array: Any) -> Any:
    """NumPy's float64 is seldom meant, and a module's weights are float32."""
    name = ports.dtype_name(array.dtype)
    if arrays.dtype_of(ports.narrow_name(name)) is None or not hasattr(torch, name):
        refuse("bad-argument", f"argument {path} is {name}, which the device does not have", "convert it to float32")
    return torch.float32 if name == "float64" else getattr(torch, name)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _refuse_training(program: Any, name: str) -> None:
    """Training mode matters only to what drops at random, or normalises by the batch in place of its own statistics."""
    found = []
    for node in program.graph.nodes:
        if (schema := getattr(node.target, "_schema", None)) is not None:
            given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
            trains = any(given.get(key) for key in ("train", "training", "use_input_stats"))
            depends = given.get("p") or given.get("dropout") or given.get("running_mean") or "rrelu" in schema.name
            if (trains and depends) or given.get("dropout_p"):
                found.append(schema.name.removeprefix("aten::"))
    if found:
        message = f"{name} is in training mode, which changes what {', '.join(dict.fromkeys(found))} computes"
        refuse("unsupported", message, "call .eval() on the module first; to train, compile a JAX step function")


def _to_onnx(program: Any, name: str) -> tuple[ir.Model, set[int], list[str]]:
    """The model with a copy of every weight, the inputs that it changes and drops, and the parameters it changes."""
    if any(weight.dtype == torch.float64 for weight in program.parameters()):
        refuse(
            "unsupported", f"{name} has float64 weights, which the device does not have", "call .float() on it first"
        )
    try:
        exported = torch.onnx.export(program, dynamo=True, opset_version=_OPSET, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as problem:
        notes = _lacking(program)
        listed = ", ".join(dict.fromkeys(note.label.rpartition("/")[2] for note in notes))
        message = f"torch cannot export {name} to ONNX: {f'it uses {listed}' if notes else first_cause(problem)}"
        raise KernelError(
            user_site().finding("unsupported", message, "write those parts in other terms", *notes)
        ) from None
    signature = exported.exported_program.graph_signature
    if changed := signature.buffers_to_mutate.values():
        refuse("unsupported", f"{name} changes its own {_listed(changed)} in each call", _PASS_STATE)
    model: ir.Model = exported.model
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        if getattr(getattr(value.const_value, "raw", None), "is_meta", False):
            refuse("bad-argument", f"{name} has weights on the meta device, with no data", "load its weights first")
        value.const_value = ir.Tensor(value.const_value.numpy().copy(), value.const_value.dtype, name=value.name)
    dropped = {given for new, given in signature.user_inputs_to_mutate.items() if new not in signature.user_outputs}
    places = {place for place, given in enumerate(signature.user_inputs) if given in dropped}
    # A changed parameter is not refused, since a mask or a clamp changes it only once.
    return model, places, list(signature.parameters_to_mutate.values())


def _listed(paths: Iterable[str]) -> str:
    return ", ".join(path.removeprefix("source.") for path in paths)


def _lacking(program: Any) -> list[Note]:
    """Each operator that the exporter lacks. It stops at the first, and has no public way to ask for the rest."""
    try:
        from torch.onnx._internal.exporter import _dispatching, _fx_passes, _registration

        registry = _registration.ONNXRegistry.from_torchlib()
        graph = _fx_passes.remove_assertion_nodes(
            _fx_passes.decompose_with_registry(program, registry).graph_module
        ).graph
        nodes = [node for node in graph.nodes if hasattr(node.target, "_schema")]
        lacking = [node for node in nodes if _dispatching.dispatch(node, registry)[0] is None]
    except Exception:  # the exporter failed earlier than that, and its own words say why
        return []
    notes, site = [], user_site()
    for node in lacking:
        label = _node_name([scope for scope, _ in node.meta.get("nn_module_stack", {}).values()], node.target._opname)
        file, line = _users_line(node.meta.get("stack_trace") or "") or (site.file, site.line)
        notes.append(Note(label, file, int(line)))
    return list(dict.fromkeys(notes))


def _node_name(scopes: Sequence[str], op: str) -> str:
    inner = [scope.removeprefix("source.") for scope in scopes if scope.startswith("source.")]
    return "/".join([*inner[-1:], op])


def _users_line(stack_trace: str) -> tuple[str, str] | None:
    frames = reversed(re.findall(r'File "(.+?)", line (\d+)', stack_trace))
    return next(((file, line) for file, line in frames if not is_ours(file) and not file.startswith(_TORCH)), None)


def _rename(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Inputs are named for their places among the arguments, and nodes for their submodules."""
    graph = model.graph
    assert (len(graph.inputs), len(graph.outputs)) == (len(inputs), len(outputs))
    for value in [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]:
        if (name := str(value.name).removeprefix("source.")) not in inputs and name not in graph.initializers:
            value.name = name
        elif value.name in inputs:
            value.name = f"%{value.name}"
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = _node_name(scopes, node.op_type)
        source = _users_line(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        node.metadata_props.clear()
        node.metadata_props.update(zip(("file", "line"), source or (), strict=False))
    name_nodes(model)


def _run_natively(source: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def tensor(array: Any, path: str) -> Any:
        if arrays.kind_of(array) is None:
            return None
        host = arrays.to_numpy(array)
        dtype = arrays.dtype_of(host.dtype)
        copied = torch.from_numpy(host.copy()) if dtype is None else arrays.from_carrier(host.copy(), dtype, "torch")
        return copied.to(_dtype(path, array))

    given = replace_leaves(ports.with_scalars_as_arrays((args, kwargs)), "", tensor)
    with torch.no_grad():
        return source(*given[0], **given[1])
