"""Times the trn3 and jax targets beside whole-array NumPy, jax.jit and Pallas's interpreter, in wall time.

    python -m benchmarks.kernel_speed [WORKLOAD ...] [--paths numpy,trn3,...]

Every path first runs a tiny input, so that a "first call" holds tracing, checks and compilation but no imports.
A warm time is the best of several calls, taken in turn with the other paths. Every result is checked.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import kernellang as kl
from benchmarks.workloads import WORKLOADS

ROUNDS, IN_A_ROW = 3, 4
SLOW = 8  # seconds; such a path is called only once more
# label, the slower path, the faster path, which time
RATIOS = [
    ("trn3 warm / whole-array NumPy", "trn3", "numpy", "warm"),
    ("Pallas warm / trn3 warm", "pallas", "trn3", "warm"),
    ("Pallas first / trn3 first", "pallas", "trn3", "first"),
    ("Pallas warm / jax warm", "pallas", "jax", "warm"),
    ("Pallas first / jax first", "pallas", "jax", "first"),
    ("jax gradient / whole-array gradient", "grad", "jit-grad", "warm"),
]


def on_target(name, kernel, *arrays):
    with kl.target(name):
        return kernel(*arrays)


def gradient(function, count):
    return jax.jit(jax.grad(lambda *arrays: jnp.square(function(*arrays).astype(jnp.float32)).sum(), range(count)))


def paths(workload):
    whole_in_jax = functools.partial(workload.whole, jnp)
    result = {
        "numpy": functools.partial(workload.whole, np),
        "trn3": functools.partial(on_target, "trn3", workload.kernel),
        "jit": jax.jit(whole_in_jax),
        "jax": functools.partial(on_target, "jax", workload.kernel),
        "pallas": jax.jit(workload.pallas),
    }
    if workload.differentiable:
        count = len(workload.inputs(True))
        result |= {"jit-grad": gradient(whole_in_jax, count), "grad": gradient(workload.kernel, count)}
    return result


def wall_timed(function, arrays):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arrays))
    return time.perf_counter() - start, result


def check(name, result, expected, tolerance):
    for got, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        assert error <= tolerance, f"{name} is off by {error:.2g} of the largest value"


def measure(workload, chosen):
    functions = {name: function for name, function in paths(workload).items() if not chosen or name in chosen}
    host = workload.inputs(False)
    device = jax.block_until_ready([jnp.asarray(array) for array in host])
    arrays = {name: host if name in ("numpy", "trn3") else device for name in functions}
    times, expected = {}, {}
    for name, function in functions.items():
        wall_timed(function, workload.inputs(True))
        first, result = wall_timed(function, arrays[name])
        times[name] = {"first": first, "warm": np.inf}
        check(name, result, expected.setdefault("grad" in name, result), workload.tolerance)
    for round_ in range(ROUNDS):
        for name, function in functions.items():
            # Calls come in a row, because BLAS and XLA keep their threads spinning for a moment after the last path.
            for _ in range(IN_A_ROW if times[name]["first"] < SLOW else int(round_ == 0)):
                times[name]["warm"] = min(times[name]["warm"], wall_timed(function, arrays[name])[0])
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--paths", default="", help="numpy, trn3, jit, jax, pallas, jit-grad, grad")
    arguments = parser.parse_args()
    chosen = [name for name in arguments.paths.split(",") if name]
    results = {WORKLOADS[name].name: measure(WORKLOADS[name], chosen) for name in arguments.workloads or WORKLOADS}
    table = Table("ms, first call / warm", *results)
    for name in dict.fromkeys(name for times in results.values() for name in times):
        cells = [times.get(name) for times in results.values()]
        table.add_row(
            name, *(f"{cell['first'] * 1e3:.0f} / {cell['warm'] * 1e3:.1f}" if cell else "" for cell in cells)
        )
    table.add_section()
    for label, slower, faster, which in RATIOS:
        cells = [
            f"{times[slower][which] / times[faster][which]:.2f}" if {slower, faster} <= times.keys() else ""
            for times in results.values()
        ]
        if any(cells):
            table.add_row(label, *cells)
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
