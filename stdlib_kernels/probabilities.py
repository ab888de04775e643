"""Softmax and cross entropy. Each row's maximum is taken off first, so that no exponential overflows."""

from __future__ import annotations

from collections.abc import Sequence

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor, TileFunction, as_axis, as_int, check_floats, check_tensors, refuse
from stdlib_kernels.blocks import my_rows, view_each
from stdlib_kernels.functions import reciprocal
from stdlib_kernels.indexing import require_below
from stdlib_kernels.long_rows import Rows, apply_and_sum, shifted
from stdlib_kernels.output import Destination, result_tensor
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.transfers import load, store
from stdlib_kernels.views import move_axis

_EXACT_IN_FLOAT32 = 1 << 24


@kl.jit
@reads_first(in_place="extras")
def softmax(
    x: Tensor,
    axis: int = -1,
    log: bool = False,
    out: Tensor | None = None,
    epilogue: TileFunction | None = None,
    extras: Sequence[Tensor] = (),
) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, or with `log` its logarithm."""
    check_floats(x=x)
    axis = as_axis(axis, x.ndim)
    result = Destination(out, x.shape, x.dtype, epilogue, extras)
    for target, block in my_rows(*view_each([result, x], lambda view: move_axis(view, axis))):
        _softmax_rows(target, block, log)
    return result.tensor


@kl.function
def _softmax_rows(target: Destination, block: Tensor, log: bool) -> None:
    rows = Rows(block)
    shift = rows.negated_maximum()
    # A row of several pieces needs their sum first, and computes its exponentials twice rather than keep them.
    total = rows.sum_of(nl.exp, shift) if log or len(rows.keys) > 1 else None
    for key, tile in rows:
        if log:
            target[key].store(shifted(tile, shift, nl.subtract, nl.log(total)))
        else:
            powers, sums = apply_and_sum(nl.exp, tile, shift)
            target[key].store(nl.multiply(powers, reciprocal(sums if total is None else total)))


@kl.jit
@reads_first()
def cross_entropy(logits: Tensor, labels: Tensor, out: Tensor | None = None, ignore_index: int = -100) -> Tensor:
    """`-log_softmax(logits)[label]` for each row of `logits` [..., classes].

    A row whose label is `ignore_index` has a loss of 0. Any other label that is no class is an `out-of-bounds` error.
    """
    check_floats(logits=logits)
    check_tensors(labels=labels)
    logits = logits if logits.ndim > 1 else logits.expand_dim(0)
    if labels.dtype.kind != "int" or labels.shape != logits.shape[:-1]:
        refuse(f"labels is {labels.dtype}{list(labels.shape)}", f"give integers of shape {logits.shape[:-1]}")
    if logits.shape[-1] > _EXACT_IN_FLOAT32:
        refuse(f"{logits.shape[-1]:,} classes are over the limit of {_EXACT_IN_FLOAT32:,}", "use softmax and gather")
    ignore_index = as_int(ignore_index, "ignore_index")
    out = result_tensor(out, labels.shape, logits.dtype)
    for block, wanted, target in my_rows(logits, labels.expand_dim(-1), out.expand_dim(-1)):
        _loss_of_rows(target, block, wanted, ignore_index)
    return out


@kl.function
def _loss_of_rows(target: Tensor, block: Tensor, wanted: Tensor, ignore_index: int) -> None:
    rows, given = Rows(block), load(wanted, nl.int32)
    counts = nl.not_equal(given, nl.full(given.shape, ignore_index, nl.int32))
    given = nl.multiply(given, counts)
    require_below("labels", given, rows.length)
    label = nl.copy(given, dtype=nl.float32)
    shift, chosen = rows.negated_maximum(), nl.zeros_like(label)
    for (_, span), tile in rows:
        classes = nl.ndarray(tile.shape, nl.float32)
        nisa.iota(classes, [[1, tile.shape[1]]], span.start)
        # A select, since a product with the mask would turn a logit of minus infinity into NaN.
        chosen = nl.add(chosen, nl.sum(nl.where(nl.equal(classes, label), tile, 0.0), axis=1))
    loss = nl.subtract(nl.log(rows.sum_of(nl.exp, shift)), nl.add(chosen, shift))
    store(target, nl.where(counts, loss, 0.0))
