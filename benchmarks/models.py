"""Real models through the graph compiler: agreement with ONNX Runtime, wall time, and modelled figures.

    python -m benchmarks.models [MODEL [TARGET]]

Times are CPU seconds on one thread. ONNX Runtime is timed beside each warm run.
"""

import math
import re
import sys

import numpy as np
import onnx
import onnxruntime
from threadpoolctl import threadpool_limits

import kernellang as kl
from benchmarks import networks
from benchmarks.cpu_time import timed

SPATIAL_PEAK = 262_144  # multiply-adds a cycle, at 16 bits
EVERYWHERE = [("trn3", None), ("jax", None), ("spatial", None), ("pim", "16")]
ONLY_TIMED = ("ResNet-50x16", "ResNet-50x32")
RUNS = {
    "MiniLM": [*EVERYWHERE, ("trn3", "16"), ("spatial", "16")],
    "ResNet-18": EVERYWHERE,
    "ResNet-50": EVERYWHERE[:2],
    **{name: [("spatial", "16")] for name in ONLY_TIMED},
    "LSTM": EVERYWHERE,
    "GRU": EVERYWHERE,
}


def load(name):
    if name == "MiniLM":
        return networks.minilm_path(), networks.minilm_inputs(networks.SENTENCES[0])
    if name.startswith("ResNet"):
        depth, _, batch = name.removeprefix("ResNet-").partition("x")
        module, x = networks.resnet(int(depth)), networks.photograph().repeat(int(batch or 1), 1, 1, 1)
    else:
        module, x = networks.recurrent(name)
    return networks.exported(module, x).SerializeToString(), {"x": x.numpy()}


def multiply_adds(model, sample):
    """Of the model's own products. A profile's `peak_share` also counts the lanes that a kernel leaves idle."""
    proto = onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)
    products = [node for node in proto.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    names = list({name for node in products for name in (node.input[0], node.output[0])} - sample.keys())
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, onnxruntime.InferenceSession(proto.SerializeToString()).run(names, sample), strict=True))
    filters = {each.name: math.prod(each.dims[1:]) for each in proto.graph.initializer}
    depths = (filters[n.input[1]] if n.op_type == "Conv" else values[n.input[0]].shape[-1] for n in products)
    return sum(values[node.output[0]].size * depth for node, depth in zip(products, depths, strict=True))


def traffic(compiled):
    line = next(line for line in compiled.stages["graph"].splitlines() if line.startswith("dram traffic"))
    return int(re.search(r"[\d,]+", line)[0].replace(",", ""))


def unplanned_traffic(model, sample, compiled, **keywords):
    """With the result of every node in DRAM, so that nothing is fused across nodes or kept on the chip."""
    operators = {record.op for record in compiled.placement if record.location != "constant"}
    return traffic(
        kl.compile(model, sample, hints=[{"trigger": op, "location": "dram"} for op in operators], **keywords)
    )


def agreement(model, sample, compiled, repeats):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, settings)
    results, first = timed(compiled, sample)
    pairs = list(zip(map(np.asarray, results.values()), session.run(None, sample), strict=True))
    error = max(np.abs(got - wanted).max() for got, wanted in pairs)
    norm = np.linalg.norm
    cosine = min(((got * wanted).sum(-1) / norm(got, axis=-1) / norm(wanted, axis=-1)).min() for got, wanted in pairs)
    ratio = np.median([timed(compiled, sample)[1] / timed(session.run, None, sample)[1] for _ in range(repeats)])
    return f"error {error:.1e}, cosine {cosine:.5f}, first run {first:.1f} s, warm {ratio:.1f}x ONNX Runtime's time"


def main(only_model=None, only_target=None):
    for name in [only_model] if only_model else RUNS:
        model, sample = load(name)
        for target, precision in RUNS[name]:
            if only_target not in (None, target):
                continue
            compiled, seconds = timed(kl.compile, model, sample, target=target, precision=precision)
            figures, profile = [f"compile {seconds:.1f} s"], compiled.profile()
            if name not in ONLY_TIMED:
                figures.append(agreement(model, sample, compiled, 1 if target == "spatial" else 5))
            if profile.seconds is not None:
                figures.append(f"modelled {profile.seconds * 1e3:.3f} ms, {profile.cycles:,} cycles")
            if target == "spatial" and precision:
                figures.append(f"{multiply_adds(model, sample) / SPATIAL_PEAK / profile.cycles:.1%} of peak")
            if target == "trn3":
                before = unplanned_traffic(model, sample, compiled, target=target, precision=precision)
                figures.append(f"DRAM traffic {traffic(compiled) / 1e6:.1f} MB, unplanned {before / 1e6:.1f} MB")
            print(f"{name} on {target} at {precision or 32} bits: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(*sys.argv[1:])
