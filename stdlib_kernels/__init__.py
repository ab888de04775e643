"""Kernels in the public language, from which the graph compiler builds models. See docs/kernel-library.md."""

from stdlib_kernels.maps import ROW_LIMIT, elementwise, rowwise
from stdlib_kernels.moves import concatenate, copy, fill, slice, transpose

__all__ = [
    "ROW_LIMIT",
    "concatenate",
    "copy",
    "elementwise",
    "fill",
    "rowwise",
    "slice",
    "transpose",
]
