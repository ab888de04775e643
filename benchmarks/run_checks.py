"""What the checks of each run add to a warm launch, in CPU time. Launches with and without them take turns.

python -m benchmarks.run_checks
"""

import numpy as np

import kernellang as kl
import kernellang.language as nl
from benchmarks.cpu_time import timed
from benchmarks.workloads import WORKLOADS

CODES = ("race", "uninitialized-read", "unwritten-output", "precision-loss", "out-of-domain")
ROWS, WIDTH, ROUNDS = 4096, 512, 12


@kl.jit
def permute_rows(x, order):
    out, share = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), ROWS // nl.num_programs(0)
    for start in range(nl.program_id(0) * share, (nl.program_id(0) + 1) * share, 128):
        rows = nl.ds(start, 128)
        nl.store(out.vector_select(0, nl.load(order[rows])), nl.load(x[rows]))
    return out


def subjects():
    """Each is a name, a kernel, and a function that gives the arguments of the next launch."""
    for workload in WORKLOADS.values():
        yield workload.name, workload.kernel, lambda inputs=workload.inputs(False): inputs  # noqa: B008
    random, x = np.random.default_rng(0), np.ones((ROWS, WIDTH), np.float32)
    order = random.permutation(ROWS).astype(np.int32)[:, None]
    yield "two cores scatter, same indices", permute_rows[2], lambda: (x, order)
    yield "two cores scatter, new indices", permute_rows[2], lambda: (x, random.permutation(order))


def main():
    for name, kernel, arguments in subjects():
        cells = []
        for target in ("trn3", "jax"):
            seconds = {True: [], False: []}
            for checked in (True, False) * ROUNDS:
                with kl.target(target), kl.options(checks={} if checked else dict.fromkeys(CODES, "off")):
                    seconds[checked].append(timed(kernel, *arguments())[1])
            cells.append(f"{target} {min(seconds[True]) / min(seconds[False]):.2f}")
        print(f"{name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
