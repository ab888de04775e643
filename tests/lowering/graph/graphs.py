"""Small ONNX models for the tests of the plan, and ONNX Runtime's results for them."""

import math

import numpy as np
import onnx
import onnxruntime

import kernellang as kl

HEADER = '<ir_version: 10, opset_import: ["" : 24]>'


def model_of(text, **weights):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def sample_of(model):
    shapes = {each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in model.graph.input}
    return {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def expected(model, sample):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return dict(zip([each.name for each in model.graph.output], session.run(None, sample), strict=True))


def checked(model, sample=None, error=1e-5, **keywords):
    """The compiled model, once its results are within `error` of the largest of ONNX Runtime's."""
    sample = sample or sample_of(model)
    wanted = expected(model, sample)
    compiled = kl.compile(model, sample, **keywords)
    for name, got in compiled(sample).items():
        np.testing.assert_allclose(got, wanted[name], rtol=0, atol=error * np.abs(wanted[name]).max(), err_msg=name)
    return compiled


def kernels(compiled):
    return [paragraph.split()[0] for paragraph in compiled.stages["graph"].split("\n\n")[1:]]


def records(compiled):
    return {record.node: record for record in compiled.placement}


def random_model(seed):
    """A graph of views, maps, sums and products, in which any earlier value may be read again."""
    rng = np.random.default_rng(seed)
    sizes = [1, 2, 3, 4, 6, 8, 12, 33, 40]
    shapes, lines, weights = {"x": tuple(rng.choice(sizes, rng.integers(2, 5)).tolist())}, [], {}

    def weight(array):
        weights[f"w{len(weights)}"] = array
        return f"w{len(weights) - 1}"

    def integers(*values):
        return weight(np.array(values, np.int64))

    def broadcasts(shape, other):
        return len(other) <= len(shape) and all(b in (1, a) for a, b in zip(shape[::-1], other[::-1], strict=False))

    for number in range(rng.integers(3, 14)):
        x = list(shapes)[-1] if rng.random() < 0.75 else rng.choice(list(shapes))
        probe, kind = np.empty(shapes[x], bool), rng.integers(9)
        axis = int(rng.integers(probe.ndim))
        if kind == 0:
            order = rng.permutation(probe.ndim).tolist()
            call, probe = f"Transpose<perm={order}>({x})", probe.transpose(order)
        elif kind == 1:
            first = math.gcd(probe.size, int(rng.choice(sizes)))
            second = math.gcd(probe.size // first, int(rng.choice(sizes)))
            probe = probe.reshape(first, second, -1) if rng.random() < 0.5 else probe.reshape(-1, first)
            call = f"Reshape({x}, {integers(*probe.shape)})"
        elif kind == 2:
            start, step = int(rng.integers(probe.shape[axis])), int(rng.choice([1, 1, 2, -1]))
            call = f"Slice({x}, {integers(start)}, {integers(step * 10**6)}, {integers(axis)}, {integers(step)})"
            probe = probe[(*[slice(None)] * axis, slice(start, None, step))]
        elif kind == 3:
            keep = int(probe.ndim < 2 or rng.random() < 0.8)
            call = f"{rng.choice(['ReduceMean', 'ReduceMax'])}<keepdims={keep}>({x}, {integers(axis)})"
            probe = probe.any(axis, keepdims=keep)
        elif kind == 4:
            columns = int(rng.choice(sizes))
            call = f"MatMul({x}, {weight(normal(probe.shape[-1], columns) / probe.shape[-1])})"
            probe = np.empty((*probe.shape[:-1], columns) if probe.ndim > 1 else columns, bool)
        elif kind == 5:
            call = f"{rng.choice(['Tanh', 'Abs', 'Neg', f'Softmax<axis={axis}>'])}({x})"
        elif kind == 6:
            call = f"Add({x}, {weight(normal(*[size if rng.random() < 0.5 else 1 for size in probe.shape]))})"
        else:
            last = list(shapes)[-1]
            x = rng.choice([name for name, shape in shapes.items() if broadcasts(shape, shapes[last])])
            call, probe = f"{rng.choice(['Add', 'Max'])}({x}, {last})", np.empty(shapes[x], bool)
        shapes[f"v{number}"] = probe.shape
        lines.append(f"v{number} = {call}")
    outputs = dict.fromkeys([list(shapes)[-1], rng.choice(list(shapes)[1:])])
    declared = ", ".join(f"float{list(shapes[name])} {name}" for name in outputs)
    return model_of(f"g (float{list(shapes['x'])} x) => ({declared}) {{ {' '.join(lines)} }}", **weights)
