"""Flash attention: the scores of 128 queries against a block of keys at a time, never stored in HBM."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor, as_dtype, as_int, check_floats, check_tensors, common_shape, refuse, wider
from stdlib_kernels.long_rows import apply_and_sum, reciprocal, transposed_pieces
from stdlib_kernels.output import result_tensor
from stdlib_kernels.tiling import PARTITIONS, WIDTH, boxes, ceil_div, is_spatial, my_box, tiles
from stdlib_kernels.transfers import load, load_operand, store
from stdlib_kernels.views import broadcast, move_axis

_LOWEST = float(np.finfo(np.float32).min)
_RESIDENT_BYTES = 64 * 1024
"""A head's keys and values stay in SBUF for all its queries, if they take no more of a partition than this."""

Operands = tuple[list[Tensor], list[Tensor]]


@kl.jit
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
    `causal` lets the last query see the last of them. A query that sees no key gives zeros.
    """
    leading, heads = _check(q, k, v, mask, scale, length)
    out = result_tensor(out, (*leading, q.shape[-2], v.shape[-1]), wider(q.dtype, wider(k.dtype, v.dtype)))
    dtype = wider(q.dtype, wider(k.dtype, v.dtype)) if operand_dtype is None else as_dtype(operand_dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    tokens, keys = q.shape[-2], k.shape[-2] if length is None or isinstance(length, Tensor) else length
    live = length if isinstance(length, Tensor) else None

    def grouped(x: Tensor, width: int, name: str) -> Tensor:
        """As [..., heads of k, the heads of q that share one, tokens, width]."""
        return broadcast(x, (*leading, tokens, width), name).reshape((*leading[:-1], heads, -1, tokens, width))

    # Read from HBM like any other row, a query's distance from the last takes the same instructions on every core.
    lags = nl.shared_constant(np.arange(1 - tokens, 1, dtype=np.float32)[:, None]) if causal and tokens > 1 else None
    lags = None if lags is None else grouped(lags, 1, "lags")
    mask = None if mask is None else grouped(mask, k.shape[-2], "mask")
    q, result = grouped(q, q.shape[-1], "q"), grouped(out, v.shape[-1], "out")
    k, v = (broadcast(x, (*q.shape[:-3], *x.shape[-2:]))[..., :keys, :] for x in (k, v))
    mine = my_box(q.shape[:-1], (*[1] * (q.ndim - 2), PARTITIONS))
    if mine is None:
        return out
    # The scores, their mask and the keys and values of one block all fit in SBUF, however large the heads.
    per_key = ceil_div(k.shape[-1], PARTITIONS) + v.shape[-1] / PARTITIONS
    fitting = int(_RESIDENT_BYTES / dtype.itemsize / per_key)
    blocks = tiles(keys, min(WIDTH, max(1, fitting // PARTITIONS) * PARTITIONS))
    for head in itertools.product(*(range(span.start, span.stop) for span in mine[:-2])):
        loader = functools.partial(_load_block, k[head], v[head], live, dtype)
        operands_of: Callable[[int, int], Operands] = functools.cache(loader) if keys <= fitting else loader
        for box in boxes(q[(*head, *mine[-2:])].shape[:2], PARTITIONS):
            rows = (
                *head,
                *(
                    slice(own.start + span.start, own.start + span.stop)
                    for own, span in zip(mine[-2:], box, strict=True)
                ),
            )
            queries = [load(move_axis(q[rows][..., span], 2, 0), dtype, 2) for span in tiles(q.shape[-1], PARTITIONS)]
            height = queries[0].shape[1]
            ends = keys if live is None else _in_each_row(live, height)
            ends = ends if lags is None else nl.add(load(lags[rows]), ends)
            # Every query here sees `fewest` keys, and none more than `most`.
            fewest, most = (keys - tokens + at if causal else keys for at in (rows[-1].start + 1, rows[-1].stop))
            running = _RunningSoftmax()
            for block in (block for block in blocks if not block.start or block.start < most):
                key_tiles, value_tiles = operands_of(block.start, block.stop)
                width = min(block.stop - block.start, ceil_div(max(most - block.start, 1), PARTITIONS) * PARTITIONS)
                scores = _product(queries, [tile[:, :width] for tile in key_tiles], scale)
                if mask is not None:
                    bias = load_operand(mask[rows][..., nl.ds(block.start, width)])
                    scores = nl.add(scores, bias) if bias.dtype.kind == "float" else nl.where(bias, scores, -math.inf)
                if live is not None or block.start + width > fewest:
                    scores = nl.where(nl.less(_positions(scores.shape, block.start), ends), scores, -math.inf)
                running.add(scores, value_tiles[: ceil_div(width, PARTITIONS)])
            store(result[rows], running.result())
    return out


class _RunningSoftmax:
    """Weighted values and the sum of their weights, both relative to the largest score so far."""

    def __init__(self) -> None:
        self._state: tuple[Tensor, Tensor, Tensor] | None = None

    def add(self, scores: Tensor, values: Sequence[Tensor]) -> None:
        # A finite floor keeps a row that is masked entirely from computing infinity less infinity.
        largest = nl.maximum(nl.max(scores, axis=1), _LOWEST if self._state is None else self._state[0])
        weights, total = apply_and_sum(nl.exp, scores, nl.negative(largest), values[0].dtype)
        weighted = _product(transposed_pieces(weights), values, 1.0)
        if self._state is not None:
            decay = nl.exp(nl.subtract(self._state[0], largest))
            for new, old in zip((total, weighted), self._state[1:], strict=True):
                nisa.scalar_tensor_tensor(new, old, nl.multiply, decay, nl.add, new)
        self._state = largest, total, weighted

    def result(self) -> Tensor:
        assert self._state is not None
        _, total, weighted = self._state
        # The largest score has the weight 1, so a smaller total means that there were no keys.
        return nl.multiply(weighted, reciprocal(nl.maximum(total, 0.5)))


def _product(lefts: Sequence[Tensor], rights: Sequence[Tensor], scale: float) -> Tensor:
    """`scale` times the sum of `left.T @ right`, in SBUF.

    The spatial chip computes its transpose, and turns that for free: the rows then lie as a softmax wants them.
    """
    result, turned = nl.ndarray((lefts[0].shape[1], rights[0].shape[1]), nl.float32), is_spatial()
    for span in tiles(result.shape[1], PARTITIONS if turned else nl.tile_size.gemm_moving_fmax):
        sums = nl.ndarray(result[:, span].shape[:: -1 if turned else 1], nl.float32, nl.psum)
        for left, right in zip(lefts, rights, strict=True):
            nisa.nc_matmul(sums, *((right[:, span], left) if turned else (left, right[:, span])))
        nisa.activation(result[:, span], nl.copy, nl.transpose(nl.copy(sums)) if turned else sums, scale=scale)
    return result


def _load_block(k: Tensor, v: Tensor, live: Tensor | None, dtype: nl.DType, start: int, stop: int) -> Operands:
    """Keys as [size, keys] and values as [keys, size], cut by partitions. Those that are not live become zeros."""
    key_tiles = [load(k[start:stop, span].permute((1, 0)), dtype) for span in tiles(k.shape[1], PARTITIONS)]
    value_tiles = [load(v[span], dtype) for span in tiles(slice(start, stop), PARTITIONS)]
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


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: Any, length: Any) -> tuple[tuple[int, ...], int]:
    """Gives the result's axes before its tokens, and the number of heads of k."""
    check_floats(q=q, k=k, v=v)
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if not 2 <= q.ndim == k.ndim == v.ndim or q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1]:
        refuse(shapes, "each is [..., heads, tokens, size]: q and k agree in size, and k and v in heads and tokens")
    if q.ndim > 2 and q.shape[-3] % k.shape[-3]:
        refuse(shapes, "the heads of q must be a multiple of those of k")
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
