"""What it costs to compile and profile large work from shapes on trn2: CPU seconds by phase, and peak memory.

    python -m benchmarks.scale [--row NAME] [--spelling list|scan|onnx|written-out]

Each row runs in a fresh process, after a tiny model has loaded the libraries. The peak includes those. The `jax` rows
time the first call on that target, which holds XLA's compilation. MiniLM needs torch, and is downloaded.
"""

import argparse
import collections
import functools
import resource
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np

import kernellang as kl
from benchmarks import llama
from benchmarks.cpu_time import timed
from benchmarks.workloads import matmul_kernel
from kernellang.ir.functions import count_instructions, functions_in
from stdlib_kernels import attention

TARGET = "trn2"


def measure(model, *sample):
    """The CPU seconds of each phase, and a remark."""
    with mock.patch("kernellang.profiling.phases.time", mock.Mock(perf_counter=time.process_time)):
        compiled = kl.compile(model, *sample, target=TARGET)
    seconds = collections.Counter()
    for name, spent in compiled.phases:
        seconds[name] += spent
    profile, seconds["profile"] = timed(kl.profile, compiled)
    schedule = compiled.trace.program.schedule
    size = f"{count_instructions(schedule):,} instructions in {len(functions_in(schedule)):,} functions"
    return seconds, f"{size}, modelled {profile.seconds * 1e3:,.1f} ms"


def layers_of(sizes, layers, tokens, spelling):
    spelt, cores = llama.SPELLINGS[spelling], kl.target(TARGET).machine.max_cores
    measure(*spelt(llama.Sizes(64, 64, 2, 1, 32), 1, 8, cores))
    return measure(*spelt(sizes, layers, tokens, cores))


def own_matmul(size, spelling):
    """A hand-written kernel. Its profile includes a trace of its own, and the checks."""
    small, large = ([jax.ShapeDtypeStruct((n, n), "bfloat16")] * 2 for n in (512, size))
    kl.profile(matmul_kernel, *small, target=TARGET)
    program, bare = timed(kl.trace, matmul_kernel, *large, target=TARGET)
    _, whole = timed(kl.profile, matmul_kernel, *large, target=TARGET)
    count = count_instructions(program.schedule)
    remark = f"{whole / bare:.2f} times the bare trace of {count:,} instructions, at {bare / count * 1e6:.1f} us each"
    return collections.Counter(profile=whole), remark


def attention_on_jax(spelling):
    arrays = np.random.default_rng(0).standard_normal((3, 2, 2048, 128), np.float32)
    with kl.target("jax"):
        attention(*arrays[..., :8, :8])
        plain, causal = (timed(attention, *arrays, causal=causal)[1] for causal in (False, True))
    return collections.Counter(plain=plain, causal=causal), f"causal takes {causal / plain:.2f} times as long as plain"


def minilm_on_jax(spelling):
    from benchmarks import networks  # loads torch

    ones = np.ones((8, 8), np.float32)
    kl.compile(lambda x: x @ x, ones, target="jax")(ones)
    sample = networks.minilm_inputs(networks.SENTENCES[0])
    compiled = kl.compile(networks.minilm_path(), sample, target="jax")
    first, warm = (timed(compiled, sample)[1] for _ in range(2))
    return collections.Counter({"first call": first}), f"the second call takes {warm:.2f} s"


ROWS = {
    "8b-2-layers": functools.partial(layers_of, llama.LLAMA_8B, 2, 2048),
    "8b-32-layers": functools.partial(layers_of, llama.LLAMA_8B, 32, 2048),
    "8b-2k-tokens": functools.partial(layers_of, llama.LLAMA_8B, 1, 2048),
    "8b-16k-tokens": functools.partial(layers_of, llama.LLAMA_8B, 1, 16384),
    "70b-40-layers": functools.partial(layers_of, llama.LLAMA_70B, 40, 32768),
    "own-matmul-4096": functools.partial(own_matmul, 4096),
    "own-matmul-8192": functools.partial(own_matmul, 8192),
    "own-matmul-16384": functools.partial(own_matmul, 16384),
    "jax-attention": attention_on_jax,
    "jax-minilm": minilm_on_jax,
}
"""Each takes the spelling, and gives what `measure` does."""


def run_row(name, spelling):
    try:
        seconds, remark = ROWS[name](spelling)
    except kl.KernelError as error:
        print(f"{name}: refused, {error.code}: {error.finding.message}")
        return
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    phases = ", ".join(f"{phase} {spent:.2f}" for phase, spent in seconds.items())
    print(f"{name}: {seconds.total():.2f} s, {peak / 1e9:.2f} GB; {remark}\n  {phases}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--row", choices=ROWS)
    parser.add_argument("--spelling", choices=llama.SPELLINGS, default="list")
    asked = parser.parse_args()
    if asked.row:
        run_row(asked.row, asked.spelling)
    for row in () if asked.row else ROWS:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.scale", "--row", row, "--spelling", asked.spelling], check=True
        )
