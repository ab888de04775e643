"""Our own decompositions, in torch: where torch has none, or its own leaves out a check or needs an operator we lack.

One that returns `NotImplemented` leaves the operator to its rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernellang.frontends.pytorch.rules.table import Function, overloads

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposition(names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(overloads(names), function))
        return function

    return enter


def require(holds: Any, problem: str) -> None:
    """torch raises an error where any element is false, and so does the compiled model."""
    aten._assert_async.msg(holds.all(), problem)


def _require_range(index: Any, size: int, what: str = "an index") -> None:
    require((index >= 0) & (index < size), f"{what} is outside the range 0 to {size - 1}")


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(x: Any, dim: int) -> Any:
    """0, 1, 2 and so on along one axis, to broadcast against `x`."""
    return torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - dim % x.ndim - 1))


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    return [part for each in indices for part in (each.nonzero().unbind(1) if _is_mask(each) else [each])]


@decomposition("index.Tensor")
def _index(x: Any, indices: Sequence[Any]) -> Any:
    """A constant mask then gives a static shape."""
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@decomposition("index_put")
def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    (axis, mask), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    after = x.ndim - axis - mask.ndim
    if others or math.prod(values.shape[: max(values.ndim - after, 0)]) != 1:
        return aten.index_put(x, _without_masks(indices), values, accumulate)
    values = values.reshape(values.shape[max(values.ndim - after, 0) :]).to(x.dtype)
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * after), x + values if accumulate else values, x)


@decomposition("masked_select")
def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@decomposition("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    require(mask.sum() <= source.numel(), "the mask selects more elements than the source has")
    if not source.numel():
        return x.clone()
    taken = (mask.flatten().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten()[taken].reshape(x.shape), x)


def _put_along(x: Any, dim: int, index: Any, source: Any, accumulate: bool) -> Any:
    rows, dim = torch.atleast_1d(x), dim % max(x.ndim, 1)
    _require_range(index, rows.shape[dim])
    return aten.index_put(rows, [*[None] * dim, index.flatten()], source, accumulate).reshape(x.shape)


decomposition("index_copy")(lambda x, dim, index, source: _put_along(x, dim, index, source, False))


@decomposition("index_add")
def _index_add(x: Any, dim: int, index: Any, source: Any, *, alpha: float = 1) -> Any:
    return _put_along(x, dim, index, source if alpha == 1 else (source * alpha).to(x.dtype), True)


@decomposition("put")
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return aten.index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@decomposition("scatter_reduce.two")
def _scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    if include_self and reduce != "mean":
        return NotImplemented
    if not include_self:  # a minimum or a maximum may start from any of its own terms
        x = x.scatter(dim, index, source if reduce in ("amin", "amax") else int(reduce == "prod"))
    if reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce)
    counts = torch.full(x.shape, int(include_self)).scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
    rounding = None if x.is_floating_point() else "floor"
    return x.scatter_add(dim, index, source).div(counts.clamp(min=1), rounding_mode=rounding).to(x.dtype)


@decomposition("index_reduce")
def _index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    rows, source = torch.atleast_1d(x, source)
    spread = index.long().reshape(-1, *[1] * (rows.ndim - dim % rows.ndim - 1)).expand(source.shape)
    return rows.scatter_reduce(dim, spread, source, reduce, include_self=include_self).reshape(x.shape)


@decomposition("diagonal_scatter")
def _diagonal_scatter(x: Any, source: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    steps, matrices = torch.arange(source.shape[-1]), x.movedim((dim1, dim2), (-2, -1))
    indices = [*[None] * (x.ndim - 2), steps + max(-offset, 0), steps + max(offset, 0)]
    return aten.index_put(matrices, indices, source).movedim((-2, -1), (dim1, dim2))


@decomposition("one_hot")
def _one_hot(labels: Any, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return NotImplemented
    _require_range(labels, num_classes, "a class")
    return (labels[..., None] == torch.arange(num_classes)).long()


@decomposition("binary_cross_entropy")
def _binary_cross_entropy(x: Any, target: Any, weight: Any = None, reduction: int = 1) -> Any:
    require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is outside the range 0 to 1")
    return torch._decomp.decompositions.binary_cross_entropy(x, target, weight, reduction)


@decomposition("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Any,
    ids: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """The other three results serve only the gradient. What belongs to no bag goes to a spare last one."""
    count = len(offsets) - include_last_offset
    require(
        (offsets[:1] == 0).all() & (offsets.diff() >= 0).all() & (offsets <= len(ids)), "the offsets are not in order"
    )
    bags = torch.where(ids == padding_idx, count, (offsets[:count] <= torch.arange(len(ids))[:, None]).sum(1) - 1)
    rows = table.index_select(0, ids) * (1 if per_sample_weights is None else per_sample_weights[:, None])
    zeros, reduce = table.new_zeros(count + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    pooled = zeros.scatter_reduce(0, bags[:, None].expand(rows.shape), rows, reduce, include_self=False)
    return pooled[:count], *(offsets.new_zeros(0) for _ in range(3))


def _running_extreme(x: Any, dim: int, beats: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Each step looks twice as far back as the one before. A later element wins a tie, and NaN wins always."""
    if not x.ndim or not x.numel():
        return x.clone(), torch.zeros(x.shape, dtype=torch.int64)
    places = _positions(x, dim).expand(x.shape)
    for doubling in range((x.shape[dim] - 1).bit_length()):
        back = (torch.arange(x.shape[dim]) - (1 << doubling)).clamp(min=0)
        earlier = x.index_select(dim, back)
        stays = beats(x, earlier) | x.isnan()
        x, places = torch.where(stays, x, earlier), torch.where(stays, places, places.index_select(dim, back))
    return x, places


decomposition("cummax")(lambda x, dim: _running_extreme(x, dim, torch.ge))
decomposition("cummin")(lambda x, dim: _running_extreme(x, dim, torch.le))


def _ranked(x: Any, dim: int, keepdim: bool, rank: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The element at a place in the sorted order, and its index. `rank` finds the place from the sorted values."""
    values, places = torch.atleast_1d(x).sort(dim=dim, stable=True)
    picked = (each.gather(dim, rank(values)) for each in (values, places))
    return tuple(each if keepdim and x.ndim else each.squeeze(dim) for each in picked)


@decomposition("kthvalue")
def _kth_value(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _ranked(x, dim, keepdim, lambda values: torch.full(values.narrow(dim, 0, 1).shape, k - 1))


def _median(x: Any, dim: int, keepdim: bool = False, skips_nan: bool = False) -> Any:
    def rank(values: Any) -> Any:
        numbers = (~values.isnan()).sum(dim, keepdim=True)
        lower = (numbers - 1).clamp(min=0) // 2
        return lower if skips_nan else torch.where(numbers < values.shape[dim], numbers, lower)

    return _ranked(x, dim, keepdim, rank)


decomposition("median.dim")(_median)
decomposition("nanmedian.dim")(lambda x, dim, keepdim=False: _median(x, dim, keepdim, skips_nan=True))
decomposition("median")(lambda x: _median(x.flatten(), 0)[0] if x.numel() else NotImplemented)
decomposition("nanmedian")(lambda x: _median(x.flatten(), 0, skips_nan=True)[0] if x.numel() else NotImplemented)


@decomposition("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(
    edges: Any, x: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Any:
    """torch's own binary search, so the answers agree even for NaN."""
    x, size = x if torch.is_tensor(x) else torch.full((), x, dtype=torch.result_type(edges, x)), edges.shape[-1]
    edges = edges if sorter is None else edges.gather(-1, sorter)
    keys = x.flatten() if edges.ndim == 1 else x
    low, high = torch.zeros(keys.shape, dtype=torch.int64), torch.full(keys.shape, size)
    for _ in range(size.bit_length()):
        middle = low + ((high - low) >> 1)
        edge = edges.gather(-1, middle.clamp(max=size - 1))
        is_above = ~(edge > keys if right or side == "right" else edge >= keys) & (low < high)
        low, high = torch.where(is_above, middle + 1, low), torch.where(is_above, high, middle)
    return low.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


decomposition("bucketize.Tensor bucketize.Scalar")(lambda x, edges, **options: _search_sorted(edges, x, **options))


@decomposition("_cdist_forward")
def _distances(x: Any, y: Any, p: float, compute_mode: int | None = None) -> Any:
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1) if x.shape[-1] else NotImplemented


@decomposition("_pdist_forward")
def _pairwise_distances(x: Any, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1) if x.shape[-1] else NotImplemented


@decomposition("addbmm")
def _add_bmm(bias: Any, x: Any, y: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition("_trilinear")
def _trilinear(*arguments: Any) -> Any:
    factors, new_axes, summed = list(arguments[:3]), arguments[3:6], arguments[6]
    for place, axes in enumerate(new_axes):
        for axis in sorted(axes):
            factors[place] = factors[place].unsqueeze(axis)
    axes = list(range(factors[0].ndim))
    return torch.einsum(*(part for each in factors for part in (each, axes)), [n for n in axes if n not in summed])


@decomposition("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Any, sizes: Sequence[int]) -> Any:
    """A short window repeats its last element."""
    rank, places = len(sizes), torch.zeros((), dtype=torch.int64)
    for axis, (size, count) in enumerate(zip(x.shape[-rank:], sizes, strict=True)):
        spans = [range(step * size // count, -(-(step + 1) * size // count)) for step in range(count)]
        width = max(map(len, spans), default=1)
        taps = torch.tensor([[*span, *[span[-1]] * (width - len(span))] for span in spans], dtype=torch.int64)
        after = [1] * (rank - axis - 1)
        places = places * size + taps.reshape(count, *after, *[1] * axis, width, *after)
    places = places.flatten(rank)
    values, chosen = x.flatten(-rank)[..., places].max(-1)
    return values, places.expand(*values.shape, places.shape[-1]).gather(-1, chosen[..., None])[..., 0]


@decomposition("fake_quantize_per_tensor_affine_cachemask")
def _fake_quantize(x: Any, scale: float, zero_point: int, lowest: int, highest: int) -> Any:
    steps = (x.float() * torch.tensor(scale).reciprocal()).round() + zero_point
    return ((steps.clamp(lowest, highest) - zero_point) * scale).to(x.dtype), (steps >= lowest) & (steps <= highest)
