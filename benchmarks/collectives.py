"""Modelled collectives against AWS's published nccom-test tables, and what more ranks cost to check and profile.

Run `python -m benchmarks.collectives`. The tables are in
aws-neuron/aws-neuron-sdk:tools/neuron-sys-tools/nccom-test.rst.
"""

import time

import jax

import kernellang as kl
import kernellang.collectives as ncc
import kernellang.language as nl
import stdlib_kernels

KIB, MIB = 1 << 10, 1 << 20
# The tables name no chip. Each has the target and the cores of a rank that it is taken to be of, and microseconds.
TABLES = [
    ("all_reduce", 2, "trn1", 1, {KIB: 58, 64 * KIB: 58, MIB: 68, 4 * MIB: 107, 16 * MIB: 332, 1024 * MIB: 18930}),
    ("all_gather", 32, "trn1", 1, {KIB: 151, 64 * KIB: 150, 512 * KIB: 179}),
    ("all_gather", 8, "trn2", 2, {KIB: 10.0, 64 * KIB: 11.31, 512 * KIB: 14.83}),
    ("all_gather", 32, "trn2", 2, {KIB: 6.16, 64 * KIB: 8.17, 512 * KIB: 23.16}),
    ("all_reduce", 16, "trn2", 2, {8 * KIB: 299.74, 2 * MIB: 686.32, 512 * MIB: 9689.51}),
    ("all_reduce", 64, "trn1", 1, {8: 520, KIB: 840, MIB: 1328, 32 * MIB: 2711, 1024 * MIB: 41806}),
]


@kl.jit
def one_collective(name, size, ranks):
    parts = ranks if name == "all_gather" else 1
    src, dst = (nl.ndarray((size // 4 // each,), nl.float32, buffer=nl.shared_hbm) for each in (parts, 1))
    getattr(ncc, name)([src], [dst], ncc.ReplicaGroup([range(ranks)]), nl.add if name == "all_reduce" else 0)


@kl.jit
def layers(x, weights, ranks):
    for _ in range(32):
        part = stdlib_kernels.matmul(x, weights)
        x = nl.ndarray(part.shape, part.dtype, buffer=nl.shared_hbm)
        ncc.all_reduce([part], [x], ncc.ReplicaGroup([range(ranks)]), nl.add)
    return x


def cpu_seconds(tool, ranks):
    """The least of three, each with a new trace."""
    given, times = [jax.ShapeDtypeStruct((rows, 2048), "bfloat16") for rows in (1024, 2048)], []
    for _ in range(3):
        kl.clear_cache()
        start = time.process_time()
        tool(layers[2], *given, ranks, ranks=ranks, target="trn2")
        times.append(time.process_time() - start)
    return min(times)


def main():
    for name, ranks, target, cores, published in TABLES:
        print(f"{name} on {ranks} ranks, as {target}")
        for size, expected in published.items():
            profile = kl.profile(one_collective[cores], name, size, ranks, ranks=ranks, target=target)
            modelled = profile.busy["collectives"] * profile.seconds * 1e6
            print(f"  {size:>13,} B {expected:>10,.1f} us {modelled:>10,.1f} us {modelled / expected - 1:>+6.0%}")
    for tool in (kl.check, kl.profile):
        print(f"kl.{tool.__name__}: {cpu_seconds(tool, 2):.2f} s for 2 ranks, {cpu_seconds(tool, 64):.2f} s for 64")


if __name__ == "__main__":
    main()
