"""Padding, as copies of views of the input into the parts of the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np

import kernellang as kl
from stdlib_kernels.arguments import Tensor, check_choice, check_tensors, refuse
from stdlib_kernels.blocks import move
from stdlib_kernels.moves import fill
from stdlib_kernels.output import result_tensor
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.tiling import length
from stdlib_kernels.views import strided

Mode = Literal["constant", "edge", "reflect", "wrap"]


@kl.jit
@reads_first()
def pad(x: Tensor, widths: Any, value: float = 0, mode: Mode = "constant", out: Tensor | None = None) -> Tensor:
    """As `np.pad`: `widths` is a number, a pair (before, after), or a pair for each axis."""
    check_tensors(x=x)
    check_choice(mode, get_args(Mode), "a mode of padding")
    pairs = _pairs(widths, x.ndim)
    out = result_tensor(
        out, [before + size + after for size, (before, after) in zip(x.shape, pairs, strict=True)], x.dtype
    )
    if mode == "constant":
        inside = out
        for axis, (size, (before, after)) in enumerate(zip(x.shape, pairs, strict=True)):
            for start, count in ((0, before), (before + size, after)):
                if count:
                    fill.func(value, out=inside.slice(axis, start, start + count))
            inside = inside.slice(axis, before, before + size)
        move(inside, x)
        return out
    origins = [np.pad(np.arange(size), pair, mode).tolist() for size, pair in zip(x.shape, pairs, strict=True)]
    for runs in itertools.product(*map(_runs, origins)):
        box, starts, steps = zip(*runs, strict=True)
        offset, strides = int(np.dot(starts, x.strides)), np.multiply(steps, x.strides).tolist()
        move(out[box], strided(x, list(map(length, box)), strides, offset))
    return out


def _pairs(widths: Any, rank: int) -> list[list[int]]:
    try:
        pairs = np.broadcast_to(widths, (rank, 2)) if not isinstance(widths, Tensor) else None
    except ValueError:
        pairs = None
    if pairs is None or pairs.dtype.kind not in "iu" or pairs.min() < 0:
        refuse(f"cannot pad {rank} axes by {widths!r}", "give (before, after) for each axis, as ints from 0 on")
    return list(pairs.tolist())


def _runs(origins: list[int]) -> Iterator[tuple[slice, int, int]]:
    """The longest stretches of an axis whose origins are evenly spaced, each with its first origin and its step."""
    start = 0
    while start < len(origins):
        step = origins[start + 1] - origins[start] if start + 1 < len(origins) else 0
        stop = start + 1
        while stop < len(origins) and origins[stop] - origins[stop - 1] == step:
            stop += 1
        yield slice(start, stop), origins[start], step
        start = stop
