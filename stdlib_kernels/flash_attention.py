"""Flash attention: the scores of 128 queries against a block of keys at a time, never stored in HBM."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import (
    Shape,
    Tensor,
    as_int,
    as_operand_dtype,
    check_floats,
    check_tensors,
    common_shape,
    refuse,
    wider,
)
from stdlib_kernels.functions import reciprocal
from stdlib_kernels.indexing import require_below
from stdlib_kernels.long_rows import apply_and_sum
from stdlib_kernels.output import result_tensor
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.tiling import PARTITIONS, WIDTH, ceil_div, has_one_stream, my_box, tiles
from stdlib_kernels.transfers import SHORTEST_TRANSPOSE, load, load_operand, store, transposed, transposed_pieces
from stdlib_kernels.views import broadcast, move_axis

_LOWEST = float(np.finfo(np.float32).min)
_UNIFORM_WIDTH = 256
_RESIDENT_BYTES = 64 * 1024
"""A head's keys and values stay in SBUF for all its queries, if they take no more of a partition than this."""

Operands = tuple[list[Tensor], list[Tensor]]
Resident = dict[int, Operands]
"""The blocks of keys and values that stay in SBUF, by their first key."""


@kl.jit
@reads_first()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    length: int | Tensor | None = None,
    operand_dtype: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(q @ k.T * scale + mask) @ v` on [..., heads, tokens, size]. `scale` defaults to `size ** -0.5`.

    `k` and `v` may have fewer heads, each of which serves a run of query heads. A `mask` of floats is added, and any
    other is true where a query may look. Only the first `length` keys exist: the rest of a cache may hold anything.
    `causal` lets the last query see the last of them. A query that sees no key gives zeros. A `length` in a tensor
    that is negative or past the keys is an `out-of-bounds` error.
    """
    leading, heads = _check(q, k, v, causal, mask, scale, length)
    widest, tokens = wider(q.dtype, wider(k.dtype, v.dtype)), q.shape[-2]
    out = result_tensor(out, (*leading, tokens, v.shape[-1]), widest)
    dtype = as_operand_dtype(operand_dtype, widest)
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    def grouped(x: Tensor, width: int, name: str = "q") -> Tensor:
        """As [..., heads of k, the heads of q that share one, tokens, width]."""
        return broadcast(x, (*leading, tokens, width), name).reshape((*leading[:-1], heads, -1, tokens, width))

    # Read from HBM like any other row, a query's distance from the last takes the same instructions on every core.
    lags = None
    if causal and tokens > 1:
        lags = grouped(nl.shared_constant(np.arange(1 - tokens, 1, dtype=np.float32)[:, None]), 1)
    mask = None if mask is None else grouped(mask, k.shape[-2], "mask")
    q, result = grouped(q, q.shape[-1]), grouped(out, v.shape[-1])
    k, v = (broadcast(x, (*q.shape[:-3], *x.shape[-2:])) for x in (k, v))
    mine = my_box(q.shape[:-1], (*[1] * (q.ndim - 2), PARTITIONS))
    if mine is None:
        return out
    if isinstance(length, Tensor):
        require_below("length", load(length.reshape((1, 1))), k.shape[-2] + 1)
    *of_heads, group, own = mine
    first_lag = 0 if lags is None else own.start + 1 - tokens
    for index in itertools.product(*(range(span.start, span.stop) for span in of_heads)):
        head = _Head(k[index], v[index], length, dtype, scale)
        _attend_with_head(head, _Queries(q, result, mask, lags).part(*index, group, own), first_lag)
    return out


class _Queries(NamedTuple):
    """Each is [heads, tokens, ...]. A causal query's lag is minus the number of live keys that it may not see."""

    q: Tensor
    result: Tensor
    mask: Tensor | None
    lags: Tensor | None

    def part(self, *box: int | slice) -> _Queries:
        return _Queries._make(None if x is None else x[box] for x in self)


class _Head(NamedTuple):
    """The keys and values of one head, of which the first `length` are live."""

    k: Tensor
    v: Tensor
    length: int | Tensor | None
    dtype: nl.DType
    scale: float

    @property
    def live(self) -> Tensor | None:
        return self.length if isinstance(self.length, Tensor) else None

    @property
    def keys(self) -> int:
        return len(self.k) if self.length is None or isinstance(self.length, Tensor) else int(self.length)

    @property
    def fitting(self) -> int:
        """How many keys fit in SBUF with their values, beside their scores."""
        width = ceil_div(self.k.shape[1], PARTITIONS) + self.v.shape[1] / PARTITIONS
        return int(_RESIDENT_BYTES / self.dtype.itemsize / width)

    def blocks(self, is_uniform: bool) -> list[slice]:
        widest = _UNIFORM_WIDTH if is_uniform else WIDTH
        return tiles(self.keys, min(widest, max(1, self.fitting // PARTITIONS) * PARTITIONS))

    def operands(self, block: slice) -> Operands:
        first = 0 if self.live is None else block.start
        return _load_block(self.k[block], self.v[block], self.live, first, self.dtype)


def _is_uniform(queries: _Queries) -> bool:
    """Whether causal tiles all take the same instructions for each block of keys, and differ only in how many."""
    return queries.lags is not None and kl.target().traits.compiles_each_shape


@kl.function
def _attend_with_head(head: _Head, queries: _Queries, lag: int) -> None:
    """`lag` is the first token's. A tile takes few tokens from several heads, as when decoding, or many from one."""
    heads, tokens, _ = queries.q.shape
    resident: Resident = {}
    if _is_uniform(queries) and head.keys <= head.fitting:
        resident = {block.start: head.operands(block) for block in head.blocks(True)}
    for shared in tiles(heads, max(1, PARTITIONS // tokens)):
        resident = _attend_tokens(head, queries.part(shared), lag, resident)


@kl.function
def _attend_tokens(head: _Head, queries: _Queries, lag: int, resident: Resident) -> Resident:
    for span in tiles(queries.q.shape[1], PARTITIONS):
        first, last = (0, 0) if queries.lags is None else (lag + span.start, lag + span.stop - 1)
        resident = _attend_tile(head, queries.part(slice(None), span), first, last, resident)
    return resident


@kl.function
def _attend_tile(head: _Head, rows: _Queries, first_lag: int, last_lag: int, resident: Resident) -> Resident:
    """Attends with queries that fill at most the partitions, and gives the blocks of keys that are then in SBUF."""
    q, live, lags = rows.q, head.live, None if rows.lags is None else load(rows.lags)
    queries = [load(move_axis(q[..., span], 2, 0), head.dtype, 2) for span in tiles(q.shape[2], PARTITIONS)]
    ends = head.keys if live is None else _in_each_row(live, queries[0].shape[1])
    ends = ends if lags is None else nl.add(lags, ends)
    # Every query here sees the first `fewest` keys, and none sees more than `most`.
    fewest, most = head.keys + first_lag if live is None else 0, max(1, head.keys + last_lag)
    resident, running = dict(resident), None
    if is_uniform := _is_uniform(rows):
        height, fewest = queries[0].shape[1], 0
        starts = ((1, _LOWEST), (1, 0.0), (head.v.shape[1], 0.0))
        running = _Running._make(nl.full((height, width), start, nl.float32) for width, start in starts)
    for block in head.blocks(is_uniform):
        if block.start >= most:
            break
        keys, values = resident.get(block.start) or head.operands(block)
        if head.keys <= head.fitting:
            resident[block.start] = keys, values
        pieces = ceil_div((block.stop if is_uniform else min(block.stop, most)) - block.start, PARTITIONS)
        width = min(block.stop - block.start, pieces * PARTITIONS)
        mask = None if rows.mask is None else rows.mask[..., nl.ds(block.start, width)]
        hidden = (block.start, ends, fewest) if block.start + width > fewest else None
        operands = [tile[:, :width] for tile in keys], values[:pieces]
        after = _attend_block(queries, operands, head.scale, mask, hidden, running)
        if is_uniform and running is not None:  # every block then finds the state in the same tiles
            for state, new in zip(running, after, strict=True):
                nisa.tensor_copy(state, new)
        else:
            running = after
    assert running is not None
    # The largest score has the weight 1, so a smaller total means that there were no keys.
    store(rows.result, nl.multiply(running.weighted, reciprocal(nl.maximum(running.total, 0.5))))
    return resident


class _Running(NamedTuple):
    """Weighted values and the sum of their weights, both relative to the largest score so far."""

    largest: Tensor
    total: Tensor
    weighted: Tensor


@kl.function
def _attend_block(
    queries: list[Tensor],
    operands: Operands,
    scale: float,
    mask: Tensor | None,
    hidden: tuple[int, Tensor | int, int] | None,
    before: _Running | None,
) -> _Running:
    """Takes a block of keys into the running softmax. `hidden` are the arguments of `_hide_later`."""
    keys, values = operands
    scores = _product(queries, keys, scale)
    if mask is not None:
        bias = load_operand(mask)
        scores = nl.add(scores, bias) if bias.dtype.kind == "float" else nl.where(bias, scores, -math.inf)
    if hidden is not None:
        scores = _hide_later(scores, *hidden)
    # A finite floor keeps a row that is masked entirely from computing infinity less infinity.
    largest = nl.maximum(nl.max(scores, axis=1), _LOWEST if before is None else before.largest)
    weights, total = apply_and_sum(nl.exp, scores, nl.negative(largest), values[0].dtype)
    weighted = _product(_transposed(weights), values, 1.0)
    if before is not None:
        decay = nl.exp(nl.subtract(before.largest, largest))
        for new, old in ((total, before.total), (weighted, before.weighted)):
            nisa.scalar_tensor_tensor(new, old, nl.multiply, decay, nl.add, new)
    return _Running(largest, total, weighted)


def _hide_later(scores: Tensor, first: int, ends: Tensor | int, seen_by_all: int) -> Tensor:
    """Hides the keys from `ends` on. A NeuronCore goes over only those that some query cannot see."""
    skipped = 0 if has_one_stream() else max(seen_by_all - first, 0)
    tail = scores[:, skipped:]
    kept = nl.where(nl.less(_positions(tail.shape, first + skipped), ends), tail, -math.inf)
    if not skipped:
        return kept
    nisa.tensor_copy(tail, kept)
    return scores


def _transposed(weights: Tensor) -> list[Tensor]:
    """As `transposed_pieces`, but in one DMA of long runs. On trn1 the tensor engine would spread a query's NaN."""
    height, width = weights.shape
    whole = width - width % PARTITIONS
    if has_one_stream() or height < SHORTEST_TRANSPOSE or not whole:
        return transposed_pieces(weights)
    turned = transposed(weights[:, :whole].reshape_dim(1, (-1, PARTITIONS)))
    pieces = [turned[:, number] for number in range(turned.shape[1])]
    return pieces if whole == width else [*pieces, *transposed_pieces(weights[:, whole:])]


def _product(lefts: Sequence[Tensor], rights: Sequence[Tensor], scale: float) -> Tensor:
    """`scale` times the sum of `left.T @ right`, in SBUF.

    The spatial chip computes its transpose, and turns that for free: the rows then lie as a softmax wants them.
    """
    result, turned = nl.ndarray((lefts[0].shape[1], rights[0].shape[1]), nl.float32), has_one_stream()
    for span in tiles(result.shape[1], PARTITIONS if turned else nl.tile_size.gemm_moving_fmax):
        sums = nl.ndarray(result[:, span].shape[:: -1 if turned else 1], nl.float32, nl.psum)
        for left, right in zip(lefts, rights, strict=True):
            nisa.nc_matmul(sums, *((right[:, span], left) if turned else (left, right[:, span])))
        nisa.activation(result[:, span], nl.copy, nl.transpose(nl.copy(sums)) if turned else sums, scale=scale)
    return result


@kl.function
def _load_block(k: Tensor, v: Tensor, live: Tensor | None, start: int, dtype: nl.DType) -> Operands:
    """Keys as [size, keys] and values as [keys, size], cut by partitions. Those that are not live become zeros."""
    key_tiles = [load(k[:, span].permute((1, 0)), dtype) for span in tiles(k.shape[1], PARTITIONS)]
    value_tiles = [load(v[span], dtype) for span in tiles(len(v), PARTITIONS)]
    if live is None:
        return key_tiles, value_tiles
    end = _in_each_row(live, PARTITIONS)

    def kept(tile: Tensor, first: int, down: bool) -> Tensor:
        return nl.where(nl.less(_positions(tile.shape, first, down), end[: tile.shape[0]]), tile, 0.0)

    values = [kept(tile, start + number * PARTITIONS, True) for number, tile in enumerate(value_tiles)]
    return [kept(tile, start, False) for tile in key_tiles], values


def _in_each_row(number: Tensor, height: int) -> Tensor:
    return load(number.ap([[0, height], [1, 1]]), nl.float32)


def _positions(shape: Sequence[int], first: int, down: bool = False) -> Tensor:
    """Counts from `first` along the free dimension, or down the partitions."""
    tile = nl.ndarray(shape, nl.float32)
    nisa.iota(tile, [[int(not down), shape[1]]], first, channel_multiplier=int(down))
    return tile


def _check(q: Tensor, k: Tensor, v: Tensor, causal: Any, mask: Any, scale: Any, length: Any) -> tuple[Shape, int]:
    """Gives the result's axes before its tokens, and the number of heads of k."""
    check_floats(q=q, k=k, v=v)
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if not 2 <= q.ndim == k.ndim == v.ndim or q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1]:
        refuse(shapes, "each is [..., heads, tokens, size]: q and k agree in size, and k and v in heads and tokens")
    if q.ndim > 2 and q.shape[-3] % k.shape[-3]:
        refuse(shapes, "the heads of q must be a multiple of those of k")
    if isinstance(causal, Tensor):
        refuse("causal is a tensor", "it is True or False: pass a mask as mask=")
    if mask is not None:
        check_tensors(mask=mask)
    if scale is not None and not isinstance(scale, numbers.Real):
        refuse(f"scale is {scale!r}", "it is a Python number")
    if isinstance(length, Tensor):
        check_tensors(length=length)
        if length.size != 1 or length.dtype.kind != "int":
            refuse(f"length is {length.dtype}{list(length.shape)}", "it is an int, or a tensor of one int32")
    elif length is not None and not 1 <= as_int(length, "length") <= k.shape[-2]:
        refuse(f"length is {length}, and k has {k.shape[-2]} tokens", f"use 1 to {k.shape[-2]}")
    return (*common_shape(*(x.shape[:-3] for x in (q, k, v))), *q.shape[-3:-2]), k.shape[-3] if k.ndim > 2 else 1
