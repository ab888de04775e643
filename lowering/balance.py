"""Powers of two that even out a constant factor of a matrix product along its contracted axis.

    x @ w      ->      (x * s) @ (w / s[:, None])

Block floats share an exponent along that axis, so they lose a small weight beside a large one, and the small inputs
beside the large input that it goes with. After this, each scaled input has about the size of its terms.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

UNEVEN = 2.0**-3
"""A constant is left alone unless some row is this small."""
_GROWTH = 16
_SMALLEST = 2.0**-60
"""The scale of a row of zeros. It makes any likely input negligible, and lets no ordinary term underflow."""


def row_scales(weights: Array) -> Array:
    """For weights [..., K, N], the float32 scales [..., K], none above 1.

    A weight counts against the largest of its own column, since every column has an exponent of its own. So no weight
    grows past that one, and the bound on the error of a sum does not rise, whatever the inputs are. Where one row is
    far the largest, though, a column in which it happens to be small would hold back all other rows. Such a column
    may grow a little, and never past the usual column.
    """
    magnitudes = np.abs(weights.astype(np.float32, copy=False))
    if not np.isfinite(magnitudes).all():
        return np.ones(weights.shape[:-1], np.float32)
    largest = magnitudes.max(axis=-2, keepdims=True)
    leading = np.take_along_axis(magnitudes, magnitudes.max(axis=-1, keepdims=True).argmax(axis=-2, keepdims=True), -2)
    usual = np.median(largest, axis=-1, keepdims=True)
    largest = np.where(leading > 0, np.maximum(largest, np.minimum(largest, usual / _GROWTH) * _GROWTH), largest)
    levels = np.divide(magnitudes, largest, out=magnitudes, where=largest > 0).max(axis=-1)
    levels = np.where(largest.any(axis=-1), np.maximum(levels, _SMALLEST), 1)
    scales: Array = np.exp2(np.ceil(np.log2(levels, dtype=np.float64))).astype(np.float32)
    return scales


def is_uneven(scales: Array) -> bool:
    return bool(scales.min() <= UNEVEN)
