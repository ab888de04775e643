"""What an instruction takes on the DMA engines: its bytes, in runs, on the engines that serve its partitions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from backends.neuron.description import NeuronCore
from backends.neuron.dma import engines_for, run_nanoseconds
from backends.neuron.engines import DMA, FIRST_DMA_ENGINE, GPSIMD, Work
from kernellang.ir.memory import HBM, SBUF, SCRATCH, View, extent, is_message
from kernellang.ir.ops import ON_ENGINES, Copy
from lowering.neuron.costs import transpose_work
from lowering.neuron.issues import Issue, corner

TRANSPOSES = ("nisa.dma_transpose", "nl.load_transpose2d")
MERGED = "merged"
"""The mode of a transfer that an earlier instruction issues."""
THROUGH_PSUM = "through PSUM"
"""The mode of a transposing load that leaves the transpose to the tensor engine."""


def transfer_work(core: NeuronCore, issue: Issue) -> tuple[Work, ...]:
    """One task for the transfer, among those that its mode gives other engines. A message is charged to its sender."""
    if any(is_message(view.storage) for view in issue.reads):
        return ()
    name = issue.instruction.name
    mode, _, engines = issue.instruction.mode.partition(ON_ENGINES)
    most = int(engines or core.dma_engines)
    parts = [_part(core, dst, src, name in TRANSPOSES, most) for dst, src in _ends(issue)]
    if not parts:
        return ()
    work = Work(
        DMA,
        sum(part.nanoseconds for part in parts),
        range(min(part.units.start for part in parts), max(part.units.stop for part in parts)),
        moved_bytes=sum(part.moved_bytes for part in parts),
        hbm_bytes=sum(part.hbm_bytes for part in parts),
        run_bytes=parts[0].run_bytes,
    )
    if mode == "swdge":
        return Work(GPSIMD, core.dma_issue_nanoseconds), work
    share = {"none": core.dma_static_issue_share, MERGED: 0}.get(mode, 1)
    work = dataclasses.replace(work, issue_nanoseconds=share * core.dma_issue_nanoseconds)
    return (work, *transpose_work(core, issue.writes[0])) if mode == THROUGH_PSUM else (work,)


def _ends(issue: Issue) -> list[tuple[View, View]]:
    copies = [
        op for op in issue.ops if type(op) is Copy and SCRATCH not in (op.dst.storage.space, op.src.storage.space)
    ]
    if len(copies) == len(issue.ops):
        return [(op.dst, op.src) for op in copies]
    indices = {id(view.index.values) for view in issue.views if view.index is not None}
    sources = [view for view in issue.reads if view.storage.space is not SCRATCH and id(view) not in indices]
    return [(dst, src) for dst in issue.writes[-1:] for src in sources or [dst] if src.size == dst.size]


def _part(core: NeuronCore, dst: View, src: View, transposes: bool, most_engines: int) -> Work:
    width = max(dst.dtype.itemsize, src.dtype.itemsize)
    size = dst.size * width
    tiles = [view for view in (dst, src) if view.storage.space is SBUF]
    narrowest = min(tiles, key=_partitions, default=None)
    engines, share = engines_for(core, core.partitions if narrowest is None else _partitions(narrowest))
    if 0 < most_engines < engines:
        engines, share = most_engines, 1 / most_engines
    first = 0 if narrowest is None else corner(narrowest)[0] * core.dma_engines // core.partitions
    first = FIRST_DMA_ENGINE + min(first, core.dma_engines - engines)
    sides = [[src]] if transposes else [[dst, src]] if dst.shape == src.shape else [[dst], [src]]
    run = min(map(_run, sides))
    busiest = max(size * share, width)
    length = max(min(run * width, int(busiest)), 1)
    nanoseconds = busiest / length * run_nanoseconds(core, length)
    if transposes:
        nanoseconds /= core.dma_transpose_hbm_share if src.storage.space in HBM else core.dma_transpose_sbuf_share
    hbm_bytes = sum(view.size * view.dtype.itemsize for view in (dst, src) if view.storage.space in HBM)
    return Work(
        DMA, nanoseconds, range(first, first + engines), moved_bytes=size, hbm_bytes=hbm_bytes, run_bytes=length
    )


def _partitions(view: View) -> int:
    low, high = extent(view.shape, view.strides)
    return (high - low) * view.dtype.itemsize // view.storage.partition_bytes + 1


def _run(views: Sequence[View]) -> int:
    """The elements that follow each other in all of the views, which have one shape, within a partition."""
    shape, run = views[0].shape, 1
    indices = [view.index.values for view in views if view.index is not None]
    axes = [axis for axis, size in enumerate(shape) if size > 1 and not any(each.strides[axis] for each in indices)]
    for axis in sorted(axes, key=views[0].strides.__getitem__):
        if all(view.strides[axis] == run for view in views):
            run *= shape[axis]
    return min([run, *(view.size // _partitions_used(view) for view in views if view.storage.space is SBUF)])


def _partitions_used(view: View) -> int:
    """Fewer than it spans, if it steps over some."""
    steps_over = view.strides[0] * view.dtype.itemsize > view.storage.partition_bytes
    return view.shape[0] if steps_over else _partitions(view)


def spill_work(core: NeuronCore, partitions: int, length: int, purpose: int) -> Work:
    """A whole tile, of `length` bytes a partition, to HBM or back."""
    engines, share = engines_for(core, partitions)
    units, size = range(FIRST_DMA_ENGINE, FIRST_DMA_ENGINE + engines), partitions * length
    nanoseconds = partitions * share * run_nanoseconds(core, length)
    issue = core.dma_issue_nanoseconds
    return Work(DMA, nanoseconds, units, moved_bytes=size, hbm_bytes=size, purpose=purpose, issue_nanoseconds=issue)
