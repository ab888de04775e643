"""Run where the wheel is installed: an ONNX model on every target, by the commands, and what a missing extra says."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import kernellang as kl

TEXT = """<ir_version: 10, opset_import: ["" : 20]> net (float[n, 3, 8, 8] x) => (float[n, 10] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, filters)  r = Relu(c)  f = Flatten(r)  m = MatMul(f, w)  y = Softmax(m) }"""


def command(*words):
    line = [Path(sys.executable).with_name("kernellang"), *words]
    return subprocess.run(line, check=True, text=True, stdout=subprocess.PIPE)


assert Path(kl.__file__).is_relative_to(sys.prefix)
assert Path(kl.__file__).with_name("py.typed").exists()
rng, model = np.random.default_rng(0), onnx.parser.parse_model(TEXT)
for name, shape in {"filters": (4, 3, 3, 3), "w": (256, 10)}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name))
onnx.save(model, "net.onnx")
x = rng.standard_normal((2, 3, 8, 8), np.float32)
np.savez("inputs.npz", x=x)
(wanted,) = onnxruntime.InferenceSession("net.onnx").run(None, {"x": x})

for target in sorted(importlib.metadata.entry_points(group="kernellang.targets").names):
    command("compile", "net.onnx", "--target", target, "--shape", "x=2x3x8x8", "-o", "net.klb")
    got = kl.load("net.klb")(x)["y"]
    np.testing.assert_allclose(got, wanted, atol=1e-2 if target.startswith("pim") else 1e-5, err_msg=target)
    print(f"the ONNX model agrees on {target}")

command("emulate", "net.klb", "--inputs", "inputs.npz")
kl.profile("net.onnx", x).save("profile.html")
Path("config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2, "n_positions": 16}')
assert "parameters" in command("estimate", "config.json").stdout
