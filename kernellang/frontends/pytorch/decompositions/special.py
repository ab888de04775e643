"""Special functions, to about the precision of float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernellang.frontends.pytorch.decompositions.table import decomposition

_EULER = 0.5772156649015329
# The series of lgamma(2 + t) / t, from its highest power down. The zeta function is summed from its second term.
_LOG_GAMMA = [(-1) ** k / k * math.fsum(n**-k for n in range(2, 2000)) for k in range(13, 3, -1)]
_LOG_GAMMA += [(1 - 1.2020569031595942) / 3, (math.pi**2 / 6 - 1) / 2, 1 - _EULER]


def _in_float32(name: str) -> Callable[[Callable[[Any], Any]], Any]:
    """float64 stays whole, since it can only be a constant, which torch then computes."""

    def enter(function: Callable[[Any], Any]) -> Any:
        decomposition(name)(
            lambda x: NotImplemented if x.dtype == torch.float64 else function(x.float()).to(torch.result_type(x, 1.0))
        )
        return function

    return enter


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, each: total * x + each, coefficients)


@_in_float32("lgamma")
def _log_gamma(x: Any) -> Any:
    """A series around 2 with the recurrence, Stirling's series from 8 on, and the reflection for negative numbers."""
    size = x.abs()
    whole = size.round()
    t = size - whole
    product = math.prod(torch.where(whole > k, k + t, 1) for k in range(2, 8))
    near = t * _polynomial(t, _LOG_GAMMA) + torch.where(whole < 2, -t.log1p(), torch.log(torch.as_tensor(product)))
    series = _polynomial(size**-2, [1 / 1260, -1 / 360, 1 / 12]) / size
    far = (size - 0.5) * (size.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    positive = torch.where(size < 8, near - torch.where(whole < 1, size.log(), 0), far)
    reflected = math.log(math.pi) - (math.pi * t).sin().abs().log() - size.log() - positive
    return torch.where(size == math.inf, size, torch.where(x < 0, reflected, positive))


@_in_float32("digamma")
def _digamma(x: Any) -> Any:
    """The asymptotic series eight steps further on, and the reflection for negative numbers."""
    size = torch.where(x < 0, 1 - x, x)
    far = size + 8
    series = far.log() - 0.5 / far - _polynomial(far**-2, [1 / 252, -1 / 120, 1 / 12, 0])
    positive, t = series - sum(1 / (size + k) for k in range(7, 0, -1)) - 1 / size, x - x.round()
    return torch.where(x < 0, torch.where(t == 0, math.nan, positive - math.pi / (math.pi * t).tan()), positive)


@_in_float32("special_erfcx")
def _scaled_erfc(x: Any) -> Any:
    series = _polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in reversed(range(12))])
    return torch.where(x < 4, (x * x).exp() * x.erfc(), series / x / math.sqrt(math.pi))


def _inverse_erf(size: Any, rest: Any) -> Any:
    """Winitzki's estimate and Newton's method. `rest` is 1 - `size`, and the steps in the tail are on its logarithm."""
    is_near, slope = size < 0.5, 2 / math.sqrt(math.pi)
    log = torch.where(is_near, (-size * size).log1p(), (rest * (1 + size)).log())
    middle = 2 / (math.pi * 0.147) + log / 2
    near, far = size / slope, ((middle * middle - log / 0.147).sqrt() - middle).sqrt()
    for _ in range(3):
        scaled = _scaled_erfc(far)
        near = near - (near.erf() - size) * (near * near).exp() / slope
        far = far + (scaled.log() - far * far - rest.log()) * scaled / slope
    return torch.where(is_near, near, torch.where(rest == 0, math.inf, far))


@_in_float32("erfinv")
def _erfinv(x: Any) -> Any:
    return _inverse_erf(x.abs(), 1 - x.abs()).copysign(x)


@_in_float32("special_ndtri")
def _normal_quantile(p: Any) -> Any:
    return (math.sqrt(2) * _inverse_erf((2 * p - 1).abs(), 2 * torch.minimum(p, 1 - p))).copysign(p - 0.5)
