"""Losses, distances, products and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernellang.frontends.pytorch.decompositions.table import decomposition, require


@decomposition("binary_cross_entropy")
def _binary_cross_entropy(x: Any, target: Any, weight: Any = None, reduction: int = 1) -> Any:
    require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is outside the range 0 to 1")
    return torch._decomp.decompositions.binary_cross_entropy(x, target, weight, reduction)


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
def _fake_quantize(x: Any, scale: Any, zero_point: Any, lowest: int, highest: int) -> Any:
    steps = (x.float() * torch.as_tensor(scale).reciprocal()).round() + zero_point
    return ((steps.clamp(lowest, highest) - zero_point) * scale).to(x.dtype), (steps >= lowest) & (steps <= highest)


@decomposition("fake_quantize_per_channel_affine_cachemask")
def _fake_quantize_channels(x: Any, scales: Any, zero_points: Any, axis: int, lowest: int, highest: int) -> Any:
    shape = (-1, *[1] * (x.ndim - axis - 1))
    if zero_points.is_floating_point():
        return NotImplemented
    return _fake_quantize(x, scales.reshape(shape), zero_points.reshape(shape), lowest, highest)


@decomposition("rrelu")
def _rrelu(x: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


@decomposition("_grouped_mm")
def _grouped_product(x: Any, matrices: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """A mixture of experts. Every matrix multiplies all rows, and each row keeps the product of its own group."""
    if matrices.ndim != 3 or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    if offs is None:
        return x @ matrices
    rows = torch.arange(len(x))
    return (x @ matrices)[(offs[:-1] <= rows[:, None]).sum(1), rows]
