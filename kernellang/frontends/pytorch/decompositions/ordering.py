"""Running extremes, ranks and searches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernellang.frontends.pytorch.decompositions.table import decomposition


def _positions(x: Any, dim: int) -> Any:
    """0, 1, 2 and so on along one axis, to broadcast against `x`."""
    return torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - dim % x.ndim - 1))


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


@decomposition("histc")
def _histogram(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """Without a range, it would take one from the data."""
    if min >= max:
        return NotImplemented
    values = x.flatten().float()
    places = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)[:, None]) & (values <= max)).sum(1).to(x.dtype)
