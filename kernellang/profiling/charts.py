"""The geometry of the page's charts, in the units of their SVG. The templates draw it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernellang.profiling.record import Level, Picture, Roofline
from kernellang.profiling.units import duration, quantity

LEFT, RIGHT, TOP = 78, 540, 12
"""Every chart's plot lies between these."""
_BINS = RIGHT - LEFT
COLOURS = 10


class ChartAxes(NamedTuple):
    """Each tick has its position and its label."""

    bottom: float
    across: str
    down: str
    columns: list[tuple[float, str]]
    rows: list[tuple[float, str]]


class RooflineChart(NamedTuple):
    axes: ChartAxes
    roof: str
    point: tuple[float, float]
    above: float


class LevelChart(NamedTuple):
    """`bound` is None where the level stays so far from it that both cannot be seen."""

    axes: ChartAxes
    outline: str
    bound: float | None


class PictureChart(NamedTuple):
    """A box has x, y, width, height, its class, its opacity and its tip. `legend` has each name's class."""

    axes: ChartAxes
    boxes: list[tuple[float, float, float, float, str, float, str]]
    legend: dict[str, str]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / ((high - low) or 1) * (end - start), 1)


def _ticks(low: float, high: float, binary: bool = False) -> list[float]:
    """A few round values."""
    rough = (high - low) / 5
    if rough <= 0:
        return [low]
    steps = (each * 10.0 ** math.floor(math.log10(rough)) for each in (1, 2, 5, 10))
    step = 2.0 ** math.ceil(math.log2(rough)) if binary else next(each for each in steps if each >= rough)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def roofline_chart(roofline: Roofline) -> RooflineChart:
    """Both axes are logarithmic, and take in the ridge and the call."""
    peak, bandwidth, bottom = math.log10(roofline.peak), math.log10(roofline.bandwidth), 200
    intensity, rate = math.log10(roofline.intensity), math.log10(roofline.operations / roofline.seconds)
    ridge = peak - bandwidth
    first, last = math.floor(min(ridge, intensity) - 0.7), math.ceil(max(ridge, intensity) + 0.5)
    lowest, highest = math.floor(min(rate - 0.2, first + bandwidth)), max(peak, rate) + 0.35
    x, y = _scale(first, last, LEFT, RIGHT), _scale(lowest, highest, bottom, TOP)
    columns = [(x(power), f"{10.0**power:g}") for power in range(first, last + 1, 1 + (last - first) // 8)]
    powers = range(lowest, math.floor(highest) + 1, 1 + int(highest - lowest) // 8)
    rows = [(y(power), quantity(10.0**power, "op/s")) for power in powers]
    return RooflineChart(
        ChartAxes(bottom, f"operations for each byte ({roofline.link})", "", columns, rows),
        f"{LEFT},{y(first + bandwidth)} {x(ridge)},{y(peak)} {RIGHT},{y(peak)}",
        (x(intensity), y(rate)),
        y(min(peak, intensity + bandwidth)),
    )


def level_chart(level: Level, seconds: float) -> LevelChart:
    """Each column shows its extreme, so that no peak of a memory and no dip of a supply is lost."""
    is_memory, bottom = level.unit == "B", 112
    extreme = np.maximum if is_memory else np.minimum
    edges = np.arange(_BINS) * seconds / _BINS
    values = np.append(0 if is_memory else level.values[0], level.values)[np.searchsorted(level.times, edges, "right")]
    extreme.at(values, np.clip((level.times / (seconds or 1) * _BINS).astype(int), 0, _BINS - 1), level.values)
    most = float(values.max())
    if is_memory:
        low, high = 0.0, 1.1 * (max(level.bound, most) if 8 * most >= level.bound else most)
    else:
        least, most = min(float(values.min()), level.bound), max(float(level.values.max()), level.bound)
        low, high = least - (most - least) / 5, most + (most - least) / 10
    x, y = _scale(0, seconds, LEFT, RIGHT), _scale(low, high, bottom, TOP)
    steps = (f"H{LEFT + column}V{y(values[column])}" for column in np.flatnonzero(np.diff(values)) + 1)
    outline = f"M{LEFT} {y(values[0])}{''.join(steps)}H{RIGHT}" + f"V{bottom}H{LEFT}Z" * is_memory
    columns = [(x(tick), duration(tick)) for tick in _ticks(0, seconds)]
    rows = [(y(tick), quantity(tick, level.unit)) for tick in _ticks(low, high, is_memory)]
    return LevelChart(
        ChartAxes(bottom, "", "", columns, rows), outline, y(level.bound) if level.bound <= high else None
    )


def picture_chart(picture: Picture) -> PictureChart:
    bottom = TOP + (RIGHT - LEFT) // 2
    x, y = _scale(0, picture.columns, LEFT, RIGHT), _scale(0, picture.rows, TOP, bottom)
    names = dict.fromkeys(box.colour for box in picture.boxes if isinstance(box.colour, str))
    legend = {name: f"c{number % COLOURS}" for number, name in enumerate(names)}
    boxes = []
    for left, top, width, height, colour, tip in picture.boxes:
        kind = "idle" if colour is None else legend[colour] if isinstance(colour, str) else f"c{picture.hue % COLOURS}"
        opacity = round(0.3 + 0.7 * colour, 2) if isinstance(colour, float) else 1
        size = round(x(left + width) - x(left), 1), round(y(top + height) - y(top), 1)
        boxes.append((x(left), y(top), *size, kind, opacity, tip))
    (across, columns), (down, rows) = picture.across, picture.down
    ticks = [(x(at), label) for at, label in columns.items()], [(y(at), label) for at, label in rows.items()]
    return PictureChart(ChartAxes(bottom, across, down, *ticks), boxes, legend)
