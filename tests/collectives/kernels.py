"""Small kernels around one collective, and ways to launch them."""

import inspect

import numpy as np

import kernellang as kl
import kernellang.collectives as ncc
import kernellang.isa as nisa
import kernellang.language as nl


def everyone(ranks):
    return ncc.ReplicaGroup([range(ranks)])


def staged(x, buffer=nl.private_hbm):
    copy = nl.ndarray(x.shape, x.dtype, buffer=buffer)
    nisa.dma_copy(copy, x)
    return copy


def given_back(x):
    return staged(x, nl.shared_hbm)


def shards(ranks, shape=(8, 6), dtype=np.float32):
    return list(np.random.default_rng(0).integers(-40, 40, (ranks, *shape)).astype(dtype))


def run(kernel, arrays, *constants):
    return kl.multi_rank_simulate(kernel, world_size=len(arrays), per_rank_inputs=inputs(arrays, *constants))


def inputs(arrays, *constants):
    return [((x, *constants), {}) for x in arrays]


@kl.jit
def collective(x, name, group, shape, buffer, options):
    result = nl.ndarray(shape, x.dtype, buffer=buffer)
    getattr(ncc, name)([staged(x, buffer)], [result], group, **options)
    return given_back(result)


@kl.jit
def summed(x, group, buffer=nl.private_hbm):
    total = nl.ndarray(x.shape, x.dtype, buffer=buffer)
    ncc.all_reduce([staged(x, buffer)], [total], group, nl.add)
    return given_back(total)


def line_of(function, text):
    """The number of the first line of the function that holds the text."""
    lines, first = inspect.getsourcelines(getattr(function, "func", function))
    return first + next(number for number, line in enumerate(lines) if text in line)
