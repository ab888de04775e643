"""The timing model against kernels that were measured on Trainium, each predicted without fitting to its problem.

    python -m benchmarks.neuron_calibration [CHECKOUTS]

`neuron_latencies.csv` has the measurements, with the repository and the commit of each. CHECKOUTS is a folder with your
own checkout of each of those repositories, under its name. The kernels in it are then imported and timed, which takes
about 12 CPU minutes, and the file's last two columns and the plot in the docs are rewritten. Without it, the figures
come from those columns.
"""

import collections
import csv
import functools
import itertools
import math
import re
import runpy
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

import kernellang as kl
from kernellang import older

POINTS = Path(__file__).with_name("neuron_latencies.csv")
PLOT = Path(__file__).parents[1] / "docs" / "images" / "neuron-calibration.svg"
CANDIDATES = {
    ("trn1", "dma_issue_nanoseconds"): (0, 350, 600),
    ("trn1", "dma_short_run_share"): (0.75, 0.55, 0.385),
    ("trn2", "throttle_release_share"): (0.48, 0.45, 0.4),
}
"""The fitted numbers. The first value is the nearest to what the guides say, and stands unless another is better."""
_PUBLISHED_RATE = 23
_BETTER = 0.002
"""In the mean error of a problem, summed over the problems: less than this is no reason to change a number."""
_IDLE = 0.25
"""A point is not timed again for the sake of a unit that is busy for less than this share of it."""


def points():
    with POINTS.open() as file:
        return list(csv.DictReader(file))


def argument(text):
    if not (shaped := re.fullmatch(r"(\w+)\[(.*)\]", text)):
        return float(text)
    dtype = getattr(ml_dtypes, shaped[1], shaped[1])
    return np.broadcast_to(np.zeros((), dtype), tuple(map(int, shaped[2].split(","))))


def traced(checkouts, point):
    kernel = runpy.run_path(str(checkouts / point["repo"].split("/")[1] / point["path"]))[point["entry"]]
    return kl.trace(older.jit(kernel), *map(argument, point["inputs"].split()), target=point["target"])


def timer(point, program):
    """Gives the profile with some numbers changed."""
    shipped = kl.target(point["target"]).machine.description

    @functools.cache
    def profile(changes):
        whole = kl.target(point["target"], **dict(changes)).machine.profile(program)
        return whole.seconds, whole.limit, whole.busy

    return lambda **keys: profile(tuple(sorted(item for item in keys.items() if item[1] != getattr(shipped, item[0]))))


def errors_by_value(point, time):
    """The point's error for each value of each fitted number, while the others have their shipped values."""
    busy, errors = time()[2], {}
    for (target, key), values in CANDIDATES.items():
        if target == point["target"]:
            share = max(busy["DMA"], busy.get("DMA issue", 0)) if key.startswith("dma") else busy["tensor engine"]
            times = [time(**{key: value} if share >= _IDLE else {})[0] for value in values]
            errors[target, key] = [abs(math.log(each / float(point["seconds"]))) for each in times]
    return errors


def fitted(measured, errors, left_out=None):
    """Each number by itself, for the least mean error. Problems count alike, however many points they have."""
    sizes, chosen = collections.Counter(point["problem"] for point in measured), collections.defaultdict(dict)
    for (target, key), values in CANDIDATES.items():
        losses = np.zeros(len(values))
        for point, each in zip(measured, errors, strict=True):
            if point["problem"] != left_out and (target, key) in each:
                losses += np.array(each[target, key]) / sizes[point["problem"]]
        chosen[target][key] = values[np.flatnonzero(losses <= losses.min() + _BETTER)[0]]
    return dict(chosen)


def fastest_rate(measured, timers, left_out=None):
    """Of a DMA engine of trn2, in whole bytes a nanosecond. No kernel can beat the peak, so it is the best one's."""
    core, rates = kl.target("trn2").machine.description, [_PUBLISHED_RATE]
    for point, time in zip(measured, timers, strict=True):
        if point["target"] == "trn2" and point["problem"] != left_out:
            seconds, _, busy = time()
            moved = busy["HBM"] * seconds * core.hbm_bytes_per_nanosecond
            rates.append(math.ceil(moved / float(point["seconds"]) / core.dma_engines))
    return max(rates)


def predict(measured, timers):
    errors, numbers = list(map(errors_by_value, measured, timers)), {}
    for left_out in dict.fromkeys([None, *(point["problem"] for point in measured)]):
        numbers[left_out] = fitted(measured, errors, left_out)
        numbers[left_out]["trn2"]["dma_bytes_per_nanosecond"] = fastest_rate(measured, timers, left_out)
        print(f"without {left_out}:" if left_out else "with all points:", numbers[left_out])
    for point, time in zip(measured, timers, strict=True):
        seconds, point["limit"], _ = time(**numbers[point["problem"]][point["target"]])
        point["predicted"] = f"{seconds:.6g}"


def ratios(measured):
    return np.array([float(point["seconds"]) / float(point["predicted"]) for point in measured])


def ordered_pairs(measured):
    """Of the pairs of one problem that were measured over 25% apart, whether each is predicted in that order."""
    return [
        (float(one["predicted"]) - float(other["predicted"])) * apart > 0
        for one, other in itertools.combinations(measured, 2)
        if one["problem"] == other["problem"]
        and abs(apart := math.log(float(one["seconds"]) / float(other["seconds"]))) > math.log(1.25)
    ]


def ranges(measured):
    """What `lowering.neuron.evidence.RATIOS` holds."""
    groups = {limit: [each for each in measured if each["limit"] == limit] for limit in {p["limit"] for p in measured}}
    groups = {limit: group for limit, group in sorted(groups.items()) if len(group) >= 10} | {"any limit": measured}
    return {name: tuple(np.percentile(ratios(group), (5, 95)).round(2).tolist()) for name, group in groups.items()}


def within_range(measured):
    """How many points lie in the range that the other problems give for their limit."""
    count = 0
    for point, ratio in zip(measured, ratios(measured), strict=True):
        others = ranges([each for each in measured if each["problem"] != point["problem"]])
        low, high = others.get(point["limit"], others["any limit"])
        count += low <= ratio <= high
    return count


def report(measured):
    problems = {name: list(group) for name, group in itertools.groupby(measured, lambda point: point["problem"])}
    for name, group in (problems | {"all": measured}).items():
        errors, pairs = abs(1 / ratios(group) - 1), ordered_pairs(group)
        print(
            f"| `{name}` | {len(group)} | {np.median(errors):.0%} | {np.percentile(errors, 90):.0%} "
            f"| {errors.max():.0%} | {sum(pairs)} of {len(pairs)} |"
        )
    print("measured over predicted:", ranges(measured))
    print(f"within the range of the other problems: {within_range(measured)} of the {len(measured)}")


def plot(measured):
    """On logarithmic axes from 10 us to 100 ms, as SVG."""

    def at(seconds, predicted):
        return round(70 + 110 * (math.log10(seconds) + 5), 1), round(460 - 110 * (math.log10(predicted) + 5), 1)

    def line(*ends, colour):
        return '<path d="M{} {}L{} {}" stroke="{}"/>'.format(*at(*ends[:2]), *at(*ends[2:]), colour)

    def text(x, y, words, more=""):
        return f'<text x="{x}" y="{y}" {more}>{words}</text>'

    def dot(x, y, target):
        colour = {"trn1": "#d95f02", "trn2": "#1f6fb4"}[target]
        return f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}" fill-opacity="0.65"/>'

    parts = ['<rect width="540" height="510" fill="white"/>']
    for power, label in enumerate(("10 us", "100 us", "1 ms", "10 ms", "100 ms"), -5):
        tick = 10.0**power
        x, y = at(tick, tick)
        parts += line(tick, 1e-5, tick, 0.1, colour="#e4e4e4"), line(1e-5, tick, 0.1, tick, colour="#e4e4e4")
        parts += text(x, 478, label, 'text-anchor="middle"'), text(64, y + 4, label, 'text-anchor="end"')
    parts += line(1e-5, 1e-5, 0.1, 0.1, colour="#444"), line(1e-5, 1.35e-5, 0.1 / 1.35, 0.1, colour="#aaa")
    parts.append(line(1e-5 / 0.65, 1e-5, 0.1, 0.065, colour="#aaa"))
    parts += (dot(*at(float(each["seconds"]), float(each["predicted"])), each["target"]) for each in measured)
    parts += dot(90, 40, "trn1"), text(100, 44, "trn1"), dot(90, 58, "trn2"), text(100, 62, "trn2")
    parts += text(86, 80, "grey lines: 35% off"), text(290, 500, "measured", 'text-anchor="middle"')
    parts.append(text(-240, 14, "predicted", 'text-anchor="middle" transform="rotate(-90)"'))
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="540" height="510" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


def save(measured):
    with POINTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(measured[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(measured)
    PLOT.write_text(plot(measured))


if __name__ == "__main__":
    measured = points()
    if sys.argv[1:]:
        kl.install_as_nki()
        warnings.simplefilter("ignore", kl.KernelWarning)
        predict(measured, [timer(point, traced(Path(sys.argv[1]), point)) for point in measured])
        save(measured)
    report(measured)
