"""`kernellang demo`: a two-core kernel, a little of its IR, and its comparison with JAX."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import typer

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.cli.flags import SetFlag, TargetFlag, overrides

_IR_LINES = 16


@kl.jit
def softmax(x: Any) -> Any:
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for start in range(128 * nl.program_id(0), x.shape[0], 128 * nl.num_programs(0)):
        rows = slice(start, min(start + 128, x.shape[0]))
        tile = nl.load(x[rows])
        peak, total = nl.max(tile, axis=1), nl.ndarray((tile.shape[0], 1), nl.float32)
        nisa.activation_reduce(tile, nl.exp, tile, nl.add, total, bias=nl.negative(peak))
        nisa.tensor_scalar(tile, tile, nl.multiply, nl.reciprocal(total))
        nisa.dma_copy(out[rows], tile)
    return out


def demo(target: TargetFlag = None, settings: SetFlag = None) -> None:
    """Run a softmax kernel on two cores, and compare it with JAX."""
    import jax

    chosen = kl.target(target, **overrides(settings))
    cores = min(2, chosen.machine.max_cores)
    x = np.random.default_rng(0).standard_normal((500, 384), np.float32)
    print(f"The kernel. Each core takes every other tile of 128 rows:\n\n{inspect.getsource(softmax.func)}")
    lines = str(kl.trace(softmax[cores], x, target=chosen)).splitlines()
    print(f"The first {_IR_LINES} of {len(lines)} lines of its IR, for softmax[{cores}](x) with x of {x.shape}:\n")
    print("\n".join(lines[:_IR_LINES]), end="\n\n")
    comparison = kl.compare(softmax[cores], x, reference=jax.nn.softmax, targets=[chosen, "jax"])
    print(comparison)
    if not comparison:
        raise typer.Exit(1)
