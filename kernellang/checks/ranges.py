"""Describes a region as index ranges: `out[0:128, 512:1024] and out[128:256, 0:1024]`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from kernellang.ir import regions
from kernellang.ir.analysis.footprints import Array, flags_of
from kernellang.ir.memory import Buffer
from kernellang.ir.regions import Region

_SHOWN = 3
_MOST_FLAGS = 1 << 24

Box = tuple[range, ...]


def describe(buffer: Buffer, region: Region) -> str:
    """The elements that have a byte in the region, as the first few of their index ranges."""
    shape, size = buffer.shape, buffer.dtype.itemsize
    length = regions.row_bytes(buffer) // size
    height = -(-buffer.size // length)
    bands: list[tuple[Array, Array]] = [
        (flags_of(rows, height), np.asarray(flags_of(columns, length * size).reshape(length, size).any(axis=1)))
        for columns, rows in sorted(region.items(), key=lambda band: band[1] & -band[1])
    ]
    split = next((axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) == length), None)
    boxes: Iterator[Box]
    if split is not None:
        boxes = (
            (*down, *across)
            for rows, columns in bands
            for down in _boxes(rows.reshape(shape[:split]))
            for across in _boxes(columns.reshape(shape[split:]))
        )
    elif buffer.size <= _MOST_FLAGS:
        flags = np.zeros((height, length), np.bool_)
        for rows, columns in bands:
            flags[rows] = columns
        boxes = _boxes(flags.reshape(-1)[: buffer.size].reshape(shape))
    else:
        return _between(buffer, bands, length)
    texts = [f"{buffer.label}[{', '.join(map(_slice, box))}]" for box in itertools.islice(boxes, _SHOWN + 1)]
    if len(texts) > _SHOWN:
        texts[-1] = "more"
    return " and ".join([", ".join(texts[:-1]), texts[-1]]) if len(texts) > 1 else texts[0]


def _slice(span: range) -> str:
    return f"{span[0]}:{span[-1] + 1}" + (f":{span.step}" if len(span) > 1 and span.step > 1 else "")


def _boxes(flags: Array) -> Iterator[Box]:
    if not flags.ndim:
        yield ()
        return
    alike: dict[bytes, list[int]] = {}
    for position in np.flatnonzero(flags.reshape(len(flags), -1).any(axis=1)).tolist():
        alike.setdefault(flags[position].tobytes(), []).append(position)
    for positions in alike.values():
        for span in _spans(positions):
            yield from ((span, *rest) for rest in _boxes(flags[span[0]]))


def _spans(positions: list[int]) -> Iterator[range]:
    steps = np.diff(positions)
    if len(positions) > 2 and (steps == steps[0]).all():
        yield range(positions[0], positions[-1] + 1, int(steps[0]))
        return
    for run in np.split(np.array(positions), np.flatnonzero(steps != 1) + 1):
        yield range(int(run[0]), int(run[-1]) + 1)


def _between(buffer: Buffer, bands: list[tuple[Array, Array]], length: int) -> str:
    """For a tensor too large to lay out flag by flag."""
    ends = [np.flatnonzero(rows)[[0, -1]] * length + np.flatnonzero(columns)[[0, -1]] for rows, columns in bands]
    first, last = ([int(each) for each in np.unravel_index(end, buffer.shape)] for end in (np.min(ends), np.max(ends)))
    return f"elements from {buffer.label}{first} to {buffer.label}{last}"
