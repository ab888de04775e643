"""What flows between a PE's memories and its units during one step, for all PEs at once.

A bus is `uint32[cycle, word, PE, MAB]` with 1, 2 or 4 words, the most significant first; words left out are zero.
The MABs come last so that every loop runs over them. Nothing changes a bus in place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bus = NDArray[np.uint32]
Array = NDArray[Any]


class Blocks(NamedTuple):
    """Block floats, unpacked: `digits[block, term, MAB]`, which may be padded, and the others `[block, MAB]`."""

    digits: Array
    exponents: Array
    invalid: Array
    extended: bool


def fit(bus: Bus, words: int) -> Bus:
    """The first `words` words, contiguous."""
    if bus.shape[1] >= words:
        return np.ascontiguousarray(bus[:, :words])
    result = np.zeros((bus.shape[0], words, *bus.shape[2:]), np.uint32)
    result[:, : bus.shape[1]] = bus
    return result


def join(bus: Bus) -> NDArray[np.uint64]:
    """Pairs of words along the second axis, as long words."""
    result = bus[:, 0::2].astype(np.uint64)
    result <<= 32
    result |= bus[:, 1::2]
    return result


def split(long_words: NDArray[np.uint64]) -> Bus:
    result = np.empty((long_words.shape[0], 2 * long_words.shape[1], *long_words.shape[2:]), np.uint32)
    result[:, 0::2] = long_words >> 32
    result[:, 1::2] = long_words
    return result


def lanes(bus: Bus, bits: int) -> Array:
    """The unsigned elements, in an order that only `from_lanes` needs to know."""
    return join(bus) if bits == 64 else np.ascontiguousarray(bus).view(f"uint{bits}")


def from_lanes(elements: Array) -> Bus:
    return split(elements) if elements.itemsize == 8 else np.ascontiguousarray(elements).view(np.uint32)


def pack_halves(halves: Bus) -> Bus:
    """One half in each word, to two."""
    result: Array = halves[:, 0::2] << 16
    result |= halves[:, 1::2]
    return result


def flag_bits(condition: NDArray[np.bool_], bits: int) -> Bus:
    """A condition on each lane of one long word, as a mask: a bus whose flagged half words are all ones."""
    return from_lanes(np.negative(condition.astype(f"uint{bits}")))
