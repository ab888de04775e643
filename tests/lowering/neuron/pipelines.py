"""Kernels made from a description, with loops that differ in what limits them and in how their passes depend."""

from typing import NamedTuple

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.lowering.neuron.timelines import shaped

WIDEST = 4096
STEPS = ("load", "store", "vector", "scalar", "gpsimd", "product", "accumulate", "keep", "kept", "reused", "placed")


class Stage(NamedTuple):
    """A loop of `passes` over tiles of that width. Each core after the first runs `lag` fewer."""

    passes: int
    width: int
    steps: tuple[str, ...]
    lag: int = 0
    ends_with: str | None = None


def run_stage(stage, x, out, kept, growth):
    width, core = stage.width, nl.program_id(0)
    total, reused = nl.zeros((128, width), nl.bfloat16), nl.ndarray((128, width), nl.bfloat16)
    placed = nl.ndarray((128, width), nl.bfloat16, address=(0, 0)) if "placed" in stage.steps else None
    for number in range(max(stage.passes + growth - core * stage.lag, 1)):
        rows, tile = (core, number, slice(None), slice(width)), total
        for step in stage.steps:
            if step == "load":
                tile = nl.load(x[rows])
            elif step == "store":
                nl.store(out[rows], tile)
            elif step in ("reused", "placed"):
                tile = reused if step == "reused" else placed
                nisa.dma_copy(tile, x[rows])
            elif step == "keep":
                kept.append(tile)
            elif step == "kept":
                earlier = kept[number % len(kept)] if kept else tile
                nisa.tensor_tensor(total[:, :16], total[:, :16], earlier[:, :16], nl.add)
            elif step == "accumulate":
                nisa.tensor_tensor(total, total, tile, nl.add)
            elif step == "product":
                sums = nl.ndarray((min(width, 128), min(width, 512)), nl.float32, buffer=nl.psum)
                for _ in range(4):
                    nisa.nc_matmul(sums, tile[:, : sums.shape[0]], tile[:, : sums.shape[1]])
            else:
                before, tile = tile, nl.ndarray((128, width), nl.bfloat16)
                if step == "scalar":
                    nisa.activation(tile, nl.exp, before)
                elif step == "vector":
                    nisa.tensor_tensor(tile, before, before, nl.maximum)
                else:
                    nisa.affine_select(tile, [[1, width]], 0, before, 0.0)
    if nl.num_programs(0) > 1 and stage.ends_with == "barrier":
        nisa.core_barrier(out, (0, 1))
    elif nl.num_programs(0) > 1 and stage.ends_with == "exchange":
        nisa.sendrecv(total, reused, 1 - core, 1 - core, 0)
        nl.store(out[core, 0, :, :width], reused)
    elif stage.ends_with == "device loop":
        nl.fori_loop(0, 3, lambda _: nisa.tensor_tensor(total, total, total, nl.add))


@kl.jit
def pipeline(x, stages, rounds, growth):
    """With `growth`, each round is so many passes longer than the last, as in a causal mask."""
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for number in range(rounds):
        kept = []
        for stage in stages:
            run_stage(stage, x, out, kept, number * growth)
    return out


def traced(stages, rounds=1, growth=0, cores=1, target="trn2"):
    x = shaped(cores, max(stage.passes for stage in stages) + rounds * growth, 128, WIDEST, dtype=nl.bfloat16)
    unchecked = dict.fromkeys(("uninitialized-read", "unwritten-output", "capacity"), "off")
    with kl.options(checks=unchecked):
        keywords = {"stages": tuple(stages), "rounds": rounds, "growth": growth}
        return kl.trace(pipeline[cores], x, kwargs=keywords, target=kl.target(target, hbm_gibibytes=4096))
