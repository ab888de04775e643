"""`kl.to_pim` against torch, and `kl.InferenceSession` against ONNX Runtime.

    python -m benchmarks.drop_ins

The error is the largest, against the largest output. The last columns are CPU seconds on one thread.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import kernellang as kl
from benchmarks import networks
from benchmarks.cpu_time import timed


def row(name, call, wanted, report):
    (_, first), (got, later) = (timed(lambda: np.asarray(call())) for _ in range(2))
    profile, placement = report().profile(), report().placement
    outside = sum(each.provider == report().outsider for each in placement)
    print(
        f"| {name} | {np.abs(got - wanted).max() / np.abs(wanted).max():.1e} | {len(report().programs)} "
        f"| {outside} of {len(placement)} | {profile.seconds * 1e6:,.1f} / {profile.host_only_seconds * 1e6:,.1f} "
        f"| {first:.1f} | {later:.2f} |",
        flush=True,
    )


def module_row(name, module, x):
    converted = kl.to_pim(module)
    row(name, lambda: converted(x)[0], module(x)[0].numpy(), lambda: converted.pim.report)


def session_row(name, model, feeds):
    session, wanted = kl.InferenceSession(model), onnxruntime.InferenceSession(model).run(None, feeds)[0]
    row(name, lambda: session.run(None, feeds)[0], wanted, lambda: session.report)


def optimized(path):
    """The model as ONNX Runtime rewrites it, with fused operators of its own for which we have no rule."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = f"{folder}/model.onnx"
        onnxruntime.InferenceSession(path, options)
        return Path(options.optimized_model_filepath).read_bytes()


def main():
    torch.manual_seed(0)
    print("| Model | Error | Programs run | Parts outside | Modelled us, PIM / host alone | First call | Later |")
    mlp = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 1000))
    module_row("MLP 1024-2048-2048-1000", mlp, torch.randn(1, 1024))
    module_row("LSTM, 2 layers of 512, 32 steps", nn.LSTM(512, 512, 2), torch.randn(32, 1, 512))
    path, feeds = networks.minilm_path(), networks.minilm_inputs(networks.SENTENCES[0], 16)
    session_row("MiniLM, 16 tokens", path, feeds)
    session_row("MiniLM as ONNX Runtime optimizes it", optimized(path), feeds)


if __name__ == "__main__":
    with threadpool_limits(1), torch.no_grad():
        main()
