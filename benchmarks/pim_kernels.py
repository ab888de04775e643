"""The library's GEMV on the PIM target: its cycles beside CENT's, where the host wins, and the emulator's speed.

python -m benchmarks.pim_kernels [cycles] [batches] [speed]
"""

import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from rich.console import Console
from rich.table import Table

import kernellang as kl
from benchmarks.cpu_time import timed
from stdlib_kernels import gemv

BF16 = ml_dtypes.bfloat16
ACCUMULATORS = (1, 2, 32)
CENT = Path(__file__).parents[1] / "tests" / "lowering" / "pim" / "cent_cycles.csv"
FEW_OUTPUTS = (128, 4096, 32, None, None, None)


def operands(outputs, inputs):
    generator = np.random.default_rng(0)
    return generator.standard_normal((outputs, inputs), np.float32), generator.standard_normal(inputs, np.float32)


def check(result, expected):
    error = np.abs(np.asarray(result, np.float32) - expected).max() / np.abs(expected).max()
    assert error < 2e-2, f"the product is off by {error:.2g} of its largest value"


def cycles():
    table = Table("ours / CENT's cycles", "channels", *(f"{count} accumulators" for count in ACCUMULATORS), "GPR adds")
    for outputs, inputs, channels, *theirs in (*np.loadtxt(CENT, int, delimiter=",").tolist(), FEW_OUTPUTS):
        w, x = operands(outputs, inputs)
        cells, additions = [], []
        for accumulators, bound in zip(ACCUMULATORS, theirs, strict=True):
            machine = kl.target("pim", channels=channels, accumulators=accumulators, refresh=False)
            compiled = kl.compile(gemv[8], w, x, target=machine)
            check(compiled(w, x), w @ x)
            profile = compiled.profile()
            cells.append(f"{profile.cycles:,}" + (f" / {bound:,}" if bound else ""))
            additions.append(str(profile.gpr_additions))
        table.add_row(f"{outputs} x {inputs}", str(channels), *cells, ", ".join(additions))
    return table


def batches():
    table = Table('offload="auto"', "matrix", "us at batch 1: device / host", "the host wins from a batch of")
    for name, size in (("pim", 512), ("pim", 1024), ("pim", 4096), ("pim-fpga", 4096)):
        arrays = jax.ShapeDtypeStruct((size, size), BF16), jax.ShapeDtypeStruct((size,), BF16)
        profile = kl.profile(gemv, *arrays, target=name)
        verdict = kl.compile(gemv, *arrays, target=kl.target(name, offload="auto")).stages["products"].split("; ")[-1]
        times = f"{profile.seconds * 1e6:.1f} / {profile.host_only_seconds * 1e6:.1f}"
        table.add_row(name, f"{size} x {size}", times, verdict.removeprefix("the host wins from a batch of "))
    return table


def speed():
    w, x = operands(4096, 4096)
    resident, compiled = kl.device_put(w, target="pim"), kl.compile(gemv[8], w, x, target="pim")
    paths = {"pim": lambda: compiled(resident, x), "NumPy": lambda: w @ x}
    check(paths["pim"](), paths["NumPy"]())
    best = dict.fromkeys(paths, np.inf)
    for _ in range(20):
        for name, path in paths.items():
            best[name] = min(best[name], timed(path)[1])
    table = Table("4096 x 4096, resident", "CPU ms", "over NumPy")
    for name, seconds in best.items():
        table.add_row(name, f"{seconds * 1e3:.1f}", f"{seconds / best['NumPy']:.2f}")
    return table


if __name__ == "__main__":
    for part in (cycles, batches, speed):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            Console(width=140).print(part())
