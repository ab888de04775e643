"""Rotary position embedding."""

from __future__ import annotations

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor, check_floats, refuse
from stdlib_kernels.blocks import my_rows
from stdlib_kernels.maps import ROW_LIMIT
from stdlib_kernels.output import result_tensor
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.transfers import load, store
from stdlib_kernels.views import broadcast


@kl.jit
@reads_first()
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, out: Tensor | None = None
) -> Tensor:
    """Turns pairs of the last axis of `x` by angles whose `cos` and `sin` broadcast to [..., pairs].

    Pair i is the elements (i, pairs + i), or with `interleaved` (2i, 2i + 1). Elements after the pairs are kept.
    """
    check_floats(x=x, cos=cos, sin=sin)
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1] or sin.shape[-1] != pairs:
        advice = "cos and sin hold one value for each pair: cut tables that repeat their first half"
        refuse(f"x has shape {x.shape}, cos {cos.shape} and sin {sin.shape}", advice)
    if x.shape[-1] > ROW_LIMIT:
        refuse(f"heads of {x.shape[-1]} elements are over the limit of {ROW_LIMIT}", "make the heads an axis of x")
    out = result_tensor(out, x.shape, x.dtype)
    tables = [broadcast(table, (*x.shape[:-1], pairs), name) for name, table in (("cos", cos), ("sin", sin))]
    halves = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), nl.ds(pairs, pairs))
    for target, *blocks in my_rows(out, x, *tables):
        _rotate_rows(target, blocks, halves)
    return out


@kl.function
def _rotate_rows(target: Tensor, blocks: list[Tensor], halves: tuple[slice, slice]) -> None:
    tile, cosine, sine = (load(block, nl.float32) for block in blocks)
    real, imaginary = (tile[:, half] for half in halves)
    real_part, imaginary_part = nl.multiply(real, sine), nl.multiply(imaginary, sine)
    nisa.tensor_tensor(real, nl.multiply(real, cosine), imaginary_part, nl.subtract)
    nisa.tensor_tensor(imaginary, nl.multiply(imaginary, cosine), real_part, nl.add)
    store(target, tile)
