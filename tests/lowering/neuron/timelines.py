"""Timelines of small kernels, traced from shapes."""

from types import SimpleNamespace

import numpy as np

import kernellang as kl
import kernellang.language as nl

UNCHECKED = {"uninitialized-read": "off", "unwritten-output": "off", "capacity": "off"}


def shaped(*shape, dtype=nl.float32):
    return SimpleNamespace(shape=shape, dtype=dtype.host)


def timeline(kernel, *args, target="trn1", **overrides):
    chosen = kl.target(target, **{"launch_nanoseconds": 0} | overrides)
    with kl.options(checks=UNCHECKED):
        return chosen.machine.timeline(kl.trace(kernel, *args, target=chosen))


def spans(timeline, name):
    """The start and the end of each task of the instructions of that name."""
    rows = [instruction.name == name for instruction in timeline.instructions] & (timeline.purpose == 0)
    return np.stack([timeline.start[rows], timeline.end[rows]], axis=1)


def duration(timeline, name):
    return np.diff(spans(timeline, name)).sum()
