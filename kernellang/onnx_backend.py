"""kernellang as an `onnx.backend.base.Backend`, for ONNX's test suite and other tools that take one.

Every model goes through `kl.compile`, on the current target unless `target=` names another. Nothing falls back to
another runtime.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from kernellang.callsite import refuse, user_facing
from kernellang.compilation.compile import compile

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """Compiles at the first run, and again when a shape or an input that was compiled in has changed.

    `compiled` is the program of the last run.
    """

    def __init__(self, model: onnx.ModelProto, settings: Mapping[str, Any]) -> None:
        self._model, self._settings = model, settings
        self._compiled_for: Any = None
        self.compiled: Any = None

    @user_facing
    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` go by name or in order. The outputs are NumPy arrays, by position and by name."""
        feeds = self._by_name(inputs)
        shapes = {name: np.shape(value) for name, value in feeds.items() if not isinstance(value, list)}
        if shapes != self._compiled_for or any(
            not np.array_equal(feeds[name], value) for name, value in self.compiled.plan.fixed.items()
        ):
            self.compiled, self._compiled_for = compile(self._model, feeds, **self._settings), shapes
        results = self.compiled(feeds)
        names = [output.name for output in self._model.graph.output]
        return base.namedtupledict("Outputs", names)(*(np.asarray(results[name]) for name in names))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        graph = self._model.graph
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            weights = {tensor.name for tensor in graph.initializer} if len(given) != len(graph.input) else set()
            names = [value.name for value in graph.input if value.name not in weights]
            if len(given) != len(names):
                refuse("bad-argument", f"{len(given)} inputs are given", f"the model takes {', '.join(names)}")
            inputs = dict(zip(names, given, strict=True))
        tensors = {value.name for value in graph.input if value.type.HasField("tensor_type")}
        return {name: _as_array(value) if name in tensors else value for name, value in inputs.items()}


def _as_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return tuple(value) if isinstance(value, list) else value


class Backend(base.Backend):
    @classmethod
    @user_facing
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Takes `target`, `cores`, `precision` and `hints` as `kl.compile` does."""
        if not cls.supports_device(device):
            refuse("unsupported", f"there is no device {device!r}", "the machines are emulated: choose one by target=")
        # ONNX's runner passes a case's tolerances along with them.
        settings = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, settings)

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    @user_facing
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` defaults to the newest."""
        helper, names = onnx.helper, [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            refuse("bad-argument", f"{len(inputs)} inputs are given", f"the node takes {', '.join(names)}")
        given = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
        feeds = {name: np.asarray(_as_array(value)) for name, value in given}
        graph = helper.make_graph(
            [node],
            node.name or node.op_type,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                for name, array in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
