"""The reductions that data undergoes on its way up the tree."""

from __future__ import annotations

import numpy as np

from backends.spatial.execution import kernels
from backends.spatial.execution.bus import Array
from backends.spatial.formats import FORMATS, Format
from backends.spatial.instructions import BITS, Reduction
from backends.spatial.memory import LongWords


def add_floats(terms: Array, source: Format, result: Format) -> Array:
    """One stage of addition over the first axis. The results have the unsigned type of the terms."""
    flat = terms.astype(np.int64, order="C").reshape(len(terms), -1)
    return kernels.tree_add(flat, *source, *result).astype(terms.dtype).reshape(terms.shape[1:])


def reduce_lanes(terms: Array, reduction: Reduction) -> Array:
    """One stage over the first axis of unsigned elements."""
    result: Array
    match reduction.operation:
        case "fadd":
            result = add_floats(terms, FORMATS[reduction.precision], FORMATS[reduction.precision])
        case "max" | "min":
            # Sign and magnitude compare as integers, so +0 exceeds -0 and nothing is normalised.
            sign = terms.dtype.type(FORMATS[reduction.precision].sign)
            keys = np.where(terms & sign, ~terms, terms | sign)
            best = keys.max(axis=0) if reduction.operation == "max" else keys.min(axis=0)
            result = np.where(best & sign, best ^ sign, ~best)
        case "iadd":
            result = terms.sum(axis=0, dtype=terms.dtype)
        case "band":
            result = np.bitwise_and.reduce(terms)
        case "bor":
            result = np.bitwise_or.reduce(terms)
        case "and":
            result = np.logical_and.reduce(terms).astype(terms.dtype)
        case "or":
            result = np.logical_or.reduce(terms).astype(terms.dtype)
    return result


def reduce_long_words(terms: LongWords, reduction: Reduction) -> LongWords:
    elements = np.ascontiguousarray(terms).view(f"uint{BITS[reduction.precision]}")
    return reduce_lanes(elements, reduction).view(np.uint64)
