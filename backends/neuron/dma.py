"""How long a DMA engine takes. It moves a run of contiguous bytes at a time, and short runs waste it."""

from __future__ import annotations

from backends.neuron.description import NeuronCore


def run_nanoseconds(core: NeuronCore, length: int) -> float:
    """One engine's time for a run of that many bytes. Between short and full runs it rises in a straight line."""
    rate, short, full = core.dma_bytes_per_nanosecond, core.dma_short_run_bytes, core.dma_full_run_bytes
    if length >= full:
        return length / rate
    slow = rate * core.dma_short_run_share
    if length <= short:
        return max(length, core.dma_least_run_bytes) / slow
    return short / slow + (full / rate - short / slow) * (length - short) / (full - short)


def engines_for(core: NeuronCore, partitions: int) -> tuple[int, float]:
    """How many engines serve that many partitions, and the share of the bytes that the busiest of them moves."""
    each = core.partitions // core.dma_engines
    return min(-(-partitions // each), core.dma_engines), min(partitions, each) / partitions
