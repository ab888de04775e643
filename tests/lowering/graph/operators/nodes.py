"""Models of one node, and their results here and in ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

import kernellang as kl
from tests.lowering.graph.graphs import expected


class Const:
    """An operand that is an initializer, not an input."""

    def __init__(self, data, dtype=None):
        self.data = np.asarray(data, dtype)


def node_model(op, opset, *operands, outputs=1, **attributes):
    """The model and its sample. A list stands for a constant of int64."""
    operands = [Const(each, np.int64) if isinstance(each, list) else each for each in operands]
    given = {f"x{place}": each for place, each in enumerate(operands) if each is not None}
    sample = {name: np.asarray(each) for name, each in given.items() if not isinstance(each, Const)}
    names = ["" if each is None else f"x{place}" for place, each in enumerate(operands)]
    results = [f"y{place}" for place in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "only", **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in sample.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [onnx.numpy_helper.from_array(each.data, name) for name, each in given.items() if name not in sample],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), sample


def results(model, sample, **keywords):
    return {name: np.asarray(each) for name, each in kl.compile(model, sample, **keywords)(sample).items()}


def run(op, opset, *operands, **attributes):
    return results(*node_model(op, opset, *operands, **attributes))["y0"]


def agrees(model, sample, **keywords):
    """Floats to within 1e-5 of the largest result, and everything else exactly."""
    wanted = expected(model, sample)
    for name, got in results(model, sample, **keywords).items():
        if got.dtype.kind == "f":
            largest = np.abs(wanted[name][np.isfinite(wanted[name])]).max(initial=0)
            np.testing.assert_allclose(got, wanted[name], rtol=0, atol=1e-5 * largest, strict=True, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted[name], strict=True, err_msg=name)


def whole(lowest, highest, *shape, dtype=np.int64):
    return np.random.default_rng([1, *shape]).integers(lowest, highest, shape, dtype, endpoint=True)
