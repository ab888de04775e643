"""`kernellang demo`: one kernel on all four machines, with its agreement with JAX and its modelled time."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import typer

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.cli.flags import SetFlag, TargetFlag, overrides
from kernellang.profiling.units import aligned, duration
from kernellang.progress import progress_bar

_MACHINES = {"trn3": "NeuronCore-v4", "jax": "a JAX function", "spatial": "MN-Core 2", "pim": "GDDR6-AiM"}
_HEADINGS = ("target", "machine", "cores", "max error", "against JAX", "modelled time", "limited by")


@kl.jit
def layer(w: Any, x: Any) -> Any:
    out = nl.ndarray((w.shape[0], x.shape[1]), nl.float32, buffer=nl.shared_hbm)
    for m in range(128 * nl.program_id(0), w.shape[0], 128 * nl.num_programs(0)):
        sums = nl.ndarray((128, x.shape[1]), nl.float32, buffer=nl.psum)
        for k in range(0, w.shape[1], 128):
            weights = nl.load_transpose2d(w[m : m + 128, k : k + 128])
            nisa.nc_matmul(sums, stationary=weights, moving=nl.load(x[k : k + 128]))
        nl.store(out[m : m + 128], nl.relu(sums))
    return out


def demo(target: TargetFlag = None, settings: SetFlag = None) -> None:
    """Run one kernel on all four machines, or on the one that is named, and compare it with JAX."""
    import jax

    chosen = [kl.target(target, **overrides(settings))] if target or settings else map(kl.target, _MACHINES)
    random = np.random.default_rng(0)
    w = random.standard_normal((1024, 256), np.float32) / 16
    x = random.standard_normal((256, 4), np.float32)
    print(f"One kernel: relu(w @ x), with w of {w.shape} and x of {x.shape}.\n")
    print(inspect.getsource(layer.func), flush=True)

    expected = jax.nn.relu(jax.numpy.matmul(w, x, precision="highest"))
    rows, failures = [], []
    for each in chosen:
        cores = each.machine.max_cores
        with progress_bar(f"running on {each.name}; an emulator's first run also compiles it"):
            compiled = kl.compile(layer[cores], w, x, target=each)
            comparison, profile = kl.compare(compiled, w, x, reference=expected), kl.profile(compiled)
        (result,) = comparison.rows
        agreement = f"{result.max_error:.1e}", "ok" if comparison else "MISMATCH"
        time = "-" if profile.seconds is None else duration(profile.seconds)
        rows.append((each.name, _MACHINES.get(each.name, ""), str(cores), *agreement, time, profile.limit or "-"))
        failures += [] if comparison else [comparison]

    print(*aligned([_HEADINGS, *rows], right=(2, 3, 5)), *failures, sep="\n")
    print("\nEach machine rounds in its own way. Times are modelled, with the arguments already on the device.")
    if failures:
        raise typer.Exit(1)
