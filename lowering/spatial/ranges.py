"""Follows what is known of each buffer's floats while the code is written, so that a map checks only what can occur.

c = a.T @ b;  y = relu(c + constant)      ->      c is FINITE and the constant SMALL, so y needs no check for NaN
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

import numpy as np

from kernellang.ir.memory import Buffer
from lowering.spatial.functions import LARGEST
from lowering.spatial.tasks import is_in_dram


class Range(enum.IntEnum):
    """Each includes those before it. ANY has the one NaN that arithmetic makes, and BITS has every other too."""

    SMALL = enum.auto()
    FINITE = enum.auto()
    NUMBER = enum.auto()
    ANY = enum.auto()
    BITS = enum.auto()


BOUNDS = {Range.SMALL: 2.0**64, Range.FINITE: LARGEST, Range.NUMBER: math.inf}


def range_up_to(bound: float) -> Range:
    return next((each for each, most in BOUNDS.items() if bound <= most), Range.ANY)


class Ranges:
    """`empty` are the tensors that, like tiles, hold only what the program writes."""

    def __init__(self, empty: Iterable[Buffer]) -> None:
        self._known = dict.fromkeys(empty, Range.SMALL)

    def of(self, buffer: Buffer) -> Range:
        if buffer not in self._known:
            if buffer.bound is not None:
                self._known[buffer] = range_up_to(buffer.bound)
            elif buffer.data is not None and buffer.dtype.kind == "float":
                values = buffer.data.astype(np.float32, copy=False)
                self._known[buffer] = range_up_to(float(np.abs(values).max(initial=0)))
            else:
                self._known[buffer] = Range.ANY if is_in_dram(buffer) else Range.SMALL
        return self._known[buffer]

    def widen(self, buffer: Buffer, written: Range) -> None:
        self._known[buffer] = max(self.of(buffer), written)
