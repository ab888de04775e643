"""What kernellang itself costs: per instruction of a first launch, per cached launch, and at import.

    python -m benchmarks.overhead

Times are CPU time, the best of several runs. Memory is what a trace and its plan keep, by tracemalloc,
apart from the tiles' own data.
"""

import gc
import subprocess
import sys
import time
import timeit
import tracemalloc

import jax
import numpy as np

import kernellang as kl
from benchmarks.workloads import TILE, WIDE, matmul_kernel, tiny_tiles_kernel
from kernellang import older
from kernellang.checks import find_faults
from kernellang.collector import collector_paused
from kernellang.ir.functions import count_instructions
from kernellang.targets.options import current_options


def shapes(*sizes):
    return [jax.ShapeDtypeStruct(size, np.float32) for size in sizes]


@older.jit
def older_matmul_kernel(left_t, right):
    nl = older.language
    (depth, rows), columns = left_t.shape, right.shape[1]
    out = nl.ndarray((rows, columns), left_t.dtype, buffer=nl.shared_hbm)
    down, narrow, wide = nl.arange(TILE)[:, None], nl.arange(TILE)[None, :], nl.arange(WIDE)[None, :]
    for row in nl.affine_range(0, rows, TILE):
        for column in nl.affine_range(0, columns, WIDE):
            total = nl.zeros((TILE, WIDE), nl.float32, buffer=nl.psum)
            for start in nl.affine_range(0, depth, TILE):
                stationary = nl.load(left_t[start + down, row + narrow])
                total += older.isa.nc_matmul(stationary, nl.load(right[start + down, column + wide]))
            nl.store(out[row + down, column + wide], nl.copy(total))
    return out


def matmul_shapes(count):
    return shapes((16 * TILE, count // 200 * TILE), (16 * TILE, 4 * WIDE))


KERNELS = {
    "tiny tiles": lambda count: (tiny_tiles_kernel, *shapes((count // 10 * TILE, 8))),
    "matmul": lambda count: (matmul_kernel, *matmul_shapes(count)),
    "matmul in the older API": lambda count: (older_matmul_kernel, *matmul_shapes(count)),
}


def stages(call):
    """CPU seconds for tracing with the operand rules, for planning and for the checks; and what they made."""
    machine, options = kl.target("trn3").machine, current_options()
    with collector_paused():
        marks = [time.thread_time()]
        program = kl.trace(*call, target="trn3")
        marks.append(time.thread_time())
        plan = machine.compile(program, options)
        marks.append(time.thread_time())
        assert not find_faults(program, machine.rules, options)
        marks.append(time.thread_time())
    return np.diff(marks), (program, plan)


def per_instruction(name, count):
    call = KERNELS[name](count)
    tracing, planning, checking = np.min([stages(call)[0] for _ in range(3)], axis=0) / count * 1e6
    gc.collect()
    tracemalloc.start()
    made = stages(call)[1]
    kept = sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.domain == 0) / count
    tracemalloc.stop()
    assert count_instructions(made[0].schedule) == count
    print(
        f"{name}, {count:,} instructions: {tracing + planning + checking:.1f} us and {kept:.0f} bytes each "
        f"({tracing:.1f} us tracing, {checking:.1f} checking, {planning:.1f} planning)"
    )


def cached_launch():
    x = np.ones((TILE, 8), np.float32)
    tiny_tiles_kernel(x)
    best = min(timeit.repeat(lambda: tiny_tiles_kernel(x), timer=time.thread_time, number=1000, repeat=9))
    print(f"a cached launch of a one-tile kernel of ten instructions: {best * 1e3:.0f} us")


def import_time():
    code = "import time; start = time.perf_counter(); import kernellang; print(time.perf_counter() - start)"
    best = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"import kernellang: {best:.2f} s of wall time")


if __name__ == "__main__":
    for kernel_name in KERNELS:
        for instructions in (20_000, 200_000):
            per_instruction(kernel_name, instructions)
    cached_launch()
    import_time()
