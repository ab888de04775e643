"""Where the elements of a tile lie on the tree of one L2B."""

from __future__ import annotations

import collections
import math

import numpy as np

from backends.spatial.chip import PES
from kernellang.profiling.record import Box, Picture
from lowering.spatial.image import Image
from lowering.spatial.layout.lanes import L1BS, LANES, MABS, Array, lane_of
from lowering.spatial.layout.layouts import parse_layout, places

_MOST = 4
_NAMES = 4


def layout_pictures(image: Image) -> list[Picture]:
    """One for each layout of the largest tiles."""
    alike = collections.defaultdict(list)
    for tile in image.tiles:
        alike[(tile.shape[0], math.prod(tile.shape[1:])), tile.layout].append(tile.name)
    pictures: list[Picture] = []
    for shape, layout in sorted(alike, key=lambda key: -math.prod(key[0])):
        if len(pictures) < _MOST:
            try:
                lanes = places(parse_layout(layout, shape)).reshape(shape) % LANES
            except ValueError:  # a tile that lies as a tensor of another shape does
                continue
            pictures.append(_picture(list(dict.fromkeys(alike[shape, layout])), layout, lanes))
    return pictures


def _span(indices: Array) -> str:
    distinct = np.unique(indices)
    first, last = distinct[0], distinct[-1]
    some = "" if len(distinct) == last - first + 1 else f"{len(distinct)} of "
    return str(first) if first == last else f"{some}{first} to {last}"


def _picture(names: list[str], layout: str, lanes: Array) -> Picture:
    height, width = lanes.shape
    order = np.argsort(lanes, axis=None, kind="stable")
    held = np.split(order, np.searchsorted(lanes.ravel()[order], range(1, LANES)))
    by_rows = len(np.unique(lanes[:, 0])) >= len(np.unique(lanes[0]))
    firsts = [each[0] // width if by_rows else each[0] % width for each in held if len(each)]
    boxes, axis = [], "row" if by_rows else "column"
    for l1b, mab, pe in np.ndindex(L1BS, MABS, PES):
        rows, columns = np.divmod(held[lane_of(*np.array([l1b, mab, pe]))], width)
        shade = float((rows if by_rows else columns)[0] / max(*firsts, 1)) if len(rows) else None
        contents = f"rows {_span(rows)}, columns {_span(columns)}" if len(rows) else "nothing"
        tip = f"L1B {l1b}, MAB {mab}, PE {pe}: {contents}"
        boxes.append(Box(mab + 0.06 + 0.44 * (pe % 2), l1b + 0.06 + 0.44 * (pe // 2), 0.42, 0.42, shade, tip))
    return Picture(
        title=f"Layout of {', '.join(names[:_NAMES])}{' and more' * (len(names) > _NAMES)}: by {axis}s",
        caption=f"{height} x {width} as {layout}, on {len(firsts)} of a core's {LANES} PEs. "
        f"The darker a PE, the later the first {axis} that it holds; a grey one is idle.",
        columns=MABS,
        rows=L1BS,
        across=("MAB", {mab + 0.5: str(mab) for mab in range(MABS)}),
        down=("L1B", {l1b + 0.5: str(l1b) for l1b in range(L1BS)}),
        boxes=boxes,
        hue=0 if by_rows else 2,
    )
