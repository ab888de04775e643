"""The error of sampled timing on trn2, against a simulation of every instruction, and the CPU seconds of both.

    python -m benchmarks.neuron_sampling [NAME ...]

The last column is the largest difference in one node's time, as a share of the whole.
"""

import sys

import jax
import jax.numpy as jnp

import kernellang as kl
import stdlib_kernels as library
from benchmarks import llama, workloads
from benchmarks.cpu_time import timed
from benchmarks.llama import shaped
from kernellang.ir.functions import count_instructions


def kernel(function, *shapes, dtype=jnp.bfloat16, **keywords):
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return lambda: kl.trace(function, *arguments, kwargs=keywords, target="trn2")


def model(make, *arguments):
    return lambda: kl.compile(*make(*arguments), target="trn2", precision="16").trace.program


def bert(batch, tokens=512, width=768, heads=12, layers=12):
    """BERT-base's encoder, from shapes."""

    def encoder(x, weights):
        for *projections, mix, up, down in weights:
            q, k, v = ((x @ each).reshape(batch, tokens, heads, -1) for each in projections)
            x = jax.nn.standardize(x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ mix)
            x = jax.nn.standardize(x + jax.nn.gelu(x @ up) @ down)
        return x

    layer = [*[shaped(width, width)] * 4, shaped(width, 4 * width), shaped(4 * width, width)]
    return encoder, shaped(batch, tokens, width), [layer] * layers


def published(name, batch):
    from benchmarks.models import load  # which loads torch

    source, sample = load(name)
    return source, {key: array.repeat(batch, axis=0) for key, array in sample.items()}


PROGRAMS = {
    "own-matmul": kernel(workloads.matmul_kernel, (4096, 4096), (4096, 8192)),
    "own-attention": kernel(workloads.attention_kernel, *[(8, 128, 4096)] * 2, (8, 4096, 128), dtype=jnp.float32),
    "own-rms-norm": kernel(workloads.rms_norm_kernel, (1 << 20, 1024), (1, 1024), dtype=jnp.float32),
    "matmul": kernel(library.matmul[2], (12000, 7000), (7000, 9000)),
    "attention": kernel(library.attention[2], *[(24, 5000, 64)] * 3),
    "causal-attention": kernel(library.attention[2], (16, 8192, 128), *[(4, 8192, 128)] * 2, causal=True),
    "conv": kernel(library.conv[2], (512, 128, 56, 56), (128, 128, 3, 3), padding=1),
    "softmax": kernel(library.softmax[2], (900_000, 2048)),
    "layer-norm": kernel(library.layer_norm[2], (700_000, 768), (768,), (768,)),
    "bert": model(bert, 2),
    "llama-8b-6-layers": model(llama.as_list, llama.LLAMA_8B, 6, 1024, 2),
    "llama-8b-6k-tokens": model(llama.as_list, llama.LLAMA_8B, 1, 6144, 2),
    "minilm": model(published, "MiniLM", 32),
    "resnet-50": model(published, "ResNet-50x32", 1),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PROGRAMS:
        program = PROGRAMS[name]()
        count = count_instructions(program.schedule)
        sampled, quick = timed(kl.target("trn2").machine.profile, program)
        note = next((note for note in sampled.notes if "extrapolated" in note), None)
        if note is None:
            print(f"{name}: all {count:,} instructions simulated in {quick:.1f} s", flush=True)
            continue
        full, slow = timed(kl.target("trn2", exact_instructions=count).machine.profile, program)
        node = max((abs(sampled.nodes[node] - seconds) for node, seconds in full.nodes.items()), default=0)
        print(
            f"{name}: {note.split()[0]} of {count:,} instructions, {quick:.1f} s against {slow:.1f} s; "
            f"error {sampled.seconds / full.seconds - 1:+.3%}, node {node / full.seconds:.3%}",
            flush=True,
        )
