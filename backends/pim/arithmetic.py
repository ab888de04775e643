"""BF16 values, which the device holds as uint16."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from backends.pim.instructions import Array


def to_bf16(values: ArrayLike) -> Array:
    """The bits of the nearest BF16 values, in a new C-contiguous array."""
    return np.asarray(values).astype(ml_dtypes.bfloat16, order="C").view(np.uint16)


def from_bf16(bits: Array) -> Array:
    values: Array = np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return values
