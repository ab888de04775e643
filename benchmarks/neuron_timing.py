"""What a profile on a trn target costs in CPU time, and the modelled speed of the library's matmul and attention.

    python benchmarks/neuron_timing.py

The first part is CPU time, the best of three runs, from shapes alone. The second is modelled time, which is exact.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from overhead import KERNELS

import kernellang as kl
import stdlib_kernels

INSTRUCTIONS = 200_000
TARGETS = ("trn1", "trn2", "trn3")


def stages(kernel, *arguments):
    """CPU seconds for tracing with the checks, and for the timing model."""
    kl.clear_cache()
    marks = [time.process_time()]
    compiled = kl.compile(kernel, *arguments, target="trn3")
    marks.append(time.process_time())
    kl.profile(compiled)
    marks.append(time.process_time())
    return np.diff(marks)


def halves(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


LIBRARY = {
    "matmul 4096x8192x8192": (stdlib_kernels.matmul, halves((4096, 8192), (8192, 8192)), {}),
    "attention 8x4096x128": (stdlib_kernels.attention, halves(*[(8, 4096, 128)] * 3), {}),
    "attention 8x4096x128, causal": (stdlib_kernels.attention, halves(*[(8, 4096, 128)] * 3), {"causal": True}),
}

if __name__ == "__main__":
    for name, call in KERNELS.items():
        tracing, timing = np.min([stages(*call(INSTRUCTIONS)) for _ in range(3)], axis=0)
        print(
            f"{name}, {INSTRUCTIONS:,} instructions: {tracing + timing:.1f} s "
            f"({tracing:.1f} tracing and checks, {timing:.1f} timing: {timing / tracing:.1f} times as long)"
        )
    for name, (kernel, arguments, keywords) in LIBRARY.items():
        for target in TARGETS:
            profile = kl.profile(kernel, *arguments, target=target, kwargs=keywords)
            print(
                f"{name}, bfloat16, {target}: {profile.seconds * 1e3:.2f} ms, {profile.peak_share:.1%} of peak, "
                f"limited by the {profile.limit} ({profile.busy[profile.limit]:.0%})"
            )
