"""What `kl.compare` catches, and what it costs.

python -m benchmarks.compare mutants [--count 12] [--seed 0] [--reference function|array|rounded] [target ...]
python -m benchmarks.compare cost
"""

import argparse
import collections
import functools
import warnings

import numpy as np

import kernellang as kl
import kernellang.language as nl
from benchmarks.compare_subjects import SUBJECTS
from benchmarks.cpu_time import best
from kernellang.profiling.units import aligned

DTYPES = (nl.bfloat16, nl.float16, nl.float8_e4m3, nl.float8_e5m2)
SMALLEST_CHANGE = 0.002


def fault(rng, shape):
    """One element, column, row or block of rows, or everything, is left out or is off by 0.2% to 10%."""
    factors, (row, column) = np.ones(shape, np.float32), map(rng.integers, shape)
    column -= column % 8 * rng.integers(2)  # often one of the small columns
    kinds = {"element": (row, column), "column": (..., column), "row": row, "tile": slice(row, row + 128), "all": ...}
    kind = rng.choice(list(kinds), p=[0.35, 0.3, 0.15, 0.1, 0.1])
    is_left_out = kind in ("element", "row", "tile") and shape[1] > 1 and rng.random() < 0.5
    factors[kinds[kind]] = 0 if is_left_out else 1 + rng.choice([-1, 1]) * np.exp(rng.uniform(*np.log([0.002, 0.1])))
    return kind, factors


def change(right, wrong):
    """The largest change of an element, over its own size or, if larger, the usual size of its row or column."""
    rows, columns = (np.sqrt(np.mean(right**2, axis, keepdims=True)) for axis in (1, 0))
    return np.max(np.abs(wrong - right) / np.maximum(np.abs(right), np.minimum(rows, columns)))


def reference_of(subject, count, rounded_to):
    """Computes in float32. It takes the kernel's other arguments, and uses none of them."""

    def reference(*arrays):
        values = subject.whole(lambda site, value: value, *(each.astype(np.float32) for each in arrays[:count]))
        return values.astype(rounded_to.numpy) if rounded_to else values

    return reference


def mutants(subject, dtype, rng, count):
    """Gives the arguments of right kernels, as None's, and of wrong ones, each with its kind."""
    for site, shape in subject.sites.items():
        arrays = [each.astype(dtype.numpy) for each in subject.inputs(rng)]
        wide = [each.astype(np.float64) for each in arrays]
        right = subject.whole(lambda name, value: value, *wide)
        yield None, (*arrays, np.ones(shape, np.float32), site)
        for kind, factors in (fault(rng, shape) for _ in range(count)):
            with np.errstate(all="ignore"):
                wrong = subject.whole(functools.partial(spoiled, site, factors), *wide)
                if not change(right, wrong) <= SMALLEST_CHANGE:
                    yield kind, (*arrays, factors, site)


def spoiled(site, factors, name, value):
    return value * factors if name == site else value


def judge(target, dtype, seed, count, form="function"):
    """Counts the mutants and those refused, and the right kernels and the false alarms."""
    counts, rng = collections.Counter(), np.random.default_rng(seed)
    for name, subject in SUBJECTS.items():
        for kind, arguments in mutants(subject, dtype, rng, count):
            reference = reference_of(subject, len(arguments) - 2, dtype if form == "rounded" else None)
            reference = reference(*arguments) if form == "array" else reference
            try:
                with warnings.catch_warnings(action="ignore"):
                    comparison = kl.compare(subject.kernel, *arguments, reference=reference, target=target)
            except kl.KernelError as error:  # no verdict of the comparison's, so it counts on neither side
                counts[f"stopped by {error.code}"] += 1
                continue
            counts.update(
                ["mutants"] + ["refused"] * (not comparison) if kind else ["right"] + ["alarms"] * (not comparison)
            )
            if comparison.ok == (kind is not None):
                print(f"{target}, {dtype}, {name}, {arguments[-1]}: {f'missed {kind}' if kind else comparison}")
    return counts


def report_mutants(options):
    rows = [["target", "type", "mutants", "refused", "right kernels", "false alarms", ""]]
    for target in options.targets or ("trn3", "pim", "spatial"):
        for dtype in DTYPES:
            counts = judge(target, dtype, options.seed, options.count, options.reference)
            stopped = ", ".join(f"{count} {what}" for what, count in counts.items() if what.startswith("stopped"))
            numbers = (str(counts[what]) for what in ("mutants", "refused", "right", "alarms"))
            rows.append([target, str(dtype), *numbers, stopped])
    print(*aligned(rows), sep="\n")


def report_cost():
    """CPU time without the reference's, in warm launches. The wrong reference is off by 1%."""
    from benchmarks.workloads import WORKLOADS

    rows = [["workload", "launch, ms", "ok", "mismatch"]]
    for workload in WORKLOADS.values():
        arrays = workload.inputs(False)
        expected = workload.whole(np, *(each.astype(np.float32) for each in arrays))
        launch, costs = best(workload.kernel, *arrays), []
        for wanted in (expected, expected * np.float32(1.01)):
            compare = functools.partial(kl.compare, workload.kernel, *arrays, reference=wanted)
            assert compare().ok == (wanted is expected)
            costs.append(f"{best(compare, times=3) / launch:.1f}")
        rows.append([workload.name, f"{1e3 * launch:.0f}", *costs])
    print(*aligned(rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["mutants", "cost"])
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--count", type=int, default=12, help="faults for each site of each kernel")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--reference",
        choices=["function", "array", "rounded"],
        default="function",
        help="a function in float32, its result, or one that rounds its result to the kernel's type",
    )
    chosen = parser.parse_intermixed_args()
    report_mutants(chosen) if chosen.what == "mutants" else report_cost()
